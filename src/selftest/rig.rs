//! What the checks share: the sandbox, the CPUs that they use, and the agent.

use std::fs::File;
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use giveway_api::{Cgroup, Class, Client, ClientError, Mode, Scheduler};
use nix::sched::sched_getaffinity;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use procfs::{CurrentSI, KernelStats};

use super::line::Line;
use crate::agent::store::handover;
use crate::config::Config;
use crate::kernel::systemd::{self, Systemd};
use crate::kernel::{Dir, Mount, host_stats};
use crate::sandbox::load::{Kind, Load, Outcome};
use crate::sandbox::{Process, Sandbox};

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Background load is ended by its check. This is for a selftest that has been stopped.
const BACKGROUND_TIME: Duration = Duration::from_secs(15);
const POLL_PERIOD: Duration = Duration::from_millis(50);
const GLANCE: Duration = Duration::from_millis(300);

pub struct Rig {
    /// It stops before the sandbox goes, so that it can undo its changes there.
    own_agent: Option<Process>,
    pub sandbox: Sandbox,
    pub mount: Mount,
    pub config: Config,
    /// One or two, for a client and a server.
    pub cpus: Vec<usize>,
    pub scratch: Option<File>,
    client: Client,
    /// As the agent first had it. `None` if there is no agent that answers.
    found: Option<Scheduler>,
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::this())?;
    let mut cpus = host_stats::online_cpus()?;
    cpus.retain(|&cpu| allowed.is_set(cpu).unwrap_or(false));
    Ok(cpus)
}

/// The two that are idle most, over a moment.
pub fn quietest_cpus() -> Result<Vec<usize>> {
    let (online, allowed, before) =
        (host_stats::online_cpus()?, allowed_cpus()?, KernelStats::current()?);
    sleep(GLANCE);
    let times = KernelStats::current()?.cpu_time.into_iter().zip(before.cpu_time);
    let mut idle =
        Vec::from_iter(times.map(|(now, before)| now.idle.saturating_sub(before.idle)).zip(online));
    idle.retain(|(_, cpu)| allowed.contains(cpu));
    idle.sort_unstable();
    let mut cpus = Vec::from_iter(idle.into_iter().rev().take(2).map(|(_, cpu)| cpu));
    cpus.sort_unstable();
    ensure!(!cpus.is_empty(), "this process may use no CPU that is online");
    Ok(cpus)
}

/// It is being started or restarted, and the selftest's own would keep it out.
fn is_agent_expected() -> bool {
    let unit = || Systemd::connect().ok()?.units(Some(&["giveway.service"])).ok()?.pop();
    handover::is_waiting() || systemd::is_running() && unit().is_some_and(|unit| !unit.has_ended())
}

impl Rig {
    pub fn new(config: Config, cpus: Vec<usize>, scratch: Option<File>) -> Result<Rig> {
        let (mount, client) = (Mount::find()?, Client::default());
        let sandbox = Sandbox::create(&mount)?;
        Ok(Rig { own_agent: None, sandbox, mount, config, cpus, scratch, client, found: None })
    }

    pub fn start_agent(&mut self) -> Result<Line> {
        let start = Instant::now();
        let status = loop {
            match self.client.status() {
                Ok(status) => break status,
                Err(ClientError::NotRunning) | Err(ClientError::TimedOut(_))
                    if self.own_agent.is_some() && start.elapsed() < START_TIMEOUT => {}
                Err(ClientError::NotRunning)
                    if start.elapsed() < START_TIMEOUT && is_agent_expected() => {}
                Err(ClientError::NotRunning) if self.own_agent.is_none() => {
                    let arguments = ["run", "--temporary"];
                    self.own_agent =
                        Some(Process::start(&arguments, Signal::SIGTERM, Stdio::null())?);
                }
                Err(error) => {
                    let remedy = "look at its log and at its process's state, and then restart it";
                    return Ok(Line::failed(error.to_string(), remedy));
                }
            }
            let has_ended = self.own_agent.as_mut().map_or(Ok(false), Process::has_ended);
            ensure!(!has_ended.context("an agent cannot start")?, "its agent was stopped");
            sleep(POLL_PERIOD);
        };
        self.found = Some(status.scheduler);
        Ok(Line::passed(match self.own_agent {
            Some(_) => "none was running, so the selftest has started its own".into(),
            None => format!("release {} is running, and answers", status.agent.version),
        }))
    }

    /// Why the agent's part cannot be checked, if it cannot.
    pub fn without_agent(&self) -> Option<Line> {
        self.found
            .is_none()
            .then(|| Line::not_available("no agent answers", "mend the agent first"))
    }

    /// The same for what needs batch to be held back.
    pub fn without_protection(&self) -> Option<Line> {
        let only_observes = self.found.as_ref().is_some_and(|it| it.mode == Mode::Observe);
        let remedy = "stop the agent, and run the selftest again";
        self.without_agent()
            .or(only_observes.then(|| Line::not_available("the agent only observes", remedy)))
    }

    /// It comes last, so that it covers the whole test.
    pub fn scheduler(&self) -> Line {
        if let Some(line) = self.without_protection() {
            return line;
        }
        let found = self.found.clone().unwrap_or_default();
        let now = match self.client.status() {
            Ok(status) => status.scheduler,
            Err(error) => return Line::failed(error.to_string(), "look at the agent's log"),
        };
        match (
            now.last_ejection.filter(|_| now.ejections > found.ejections),
            now.reason.or(found.reason),
        ) {
            (Some(why), _) => Line::failed(
                format!("the kernel unloaded it during the test: {}", without_detail(&why, 1)),
                "unless you did that yourself, report it as a bug, with this result and the kernel's log",
            ),
            (None, Some(why)) => Line::failed(
                format!("only cpu.idle holds batch back: {}", without_detail(&why, 2)),
                "`giveway doctor` has the remedy",
            ),
            (None, None) => Line::passed("it was loaded throughout"),
        }
    }

    /// The agent knows of it when this returns.
    pub fn cgroup(&self, name: &str, class: Class) -> Result<Dir> {
        let dir = self.sandbox.cgroup(name, class)?;
        self.sync().map(|()| dir)
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.found.as_ref().map_or(Ok(()), |_| self.client.sync())?)
    }

    /// What the agent's probes have seen of a cgroup.
    pub fn probed(&self, dir: &Dir) -> Result<Cgroup> {
        let (id, cgroups) = (dir.id()?, self.client.status()?.cgroups);
        cgroups
            .into_iter()
            .find(|it| it.id == id)
            .context("the agent does not see the test's cgroups")
    }

    /// Runs a load as a service would. It is not labelled as one, or the agent would restrain real jobs for it.
    pub fn measure(&self, kind: Kind, cpus: &[usize], seconds: u64) -> Result<Outcome> {
        let load = Load { kind, cpus: cpus.to_vec(), time: Duration::from_secs(seconds) };
        Process::load(&self.cgroup("service", Class::Normal)?, &load, None)?.outcome()
    }

    /// Keeps these CPUs busy until the process is dropped.
    pub fn hog(&self, cgroup: &Dir, cpus: &[usize]) -> Result<Process> {
        let load = Load { kind: Kind::Compute, cpus: cpus.to_vec(), time: BACKGROUND_TIME };
        let (mut process, start) = (Process::load(cgroup, &load, None)?, Instant::now());
        while cgroup.threads().len() < cpus.len()
            && !process.has_ended()?
            && start.elapsed() < BACKGROUND_TIME
        {
            sleep(POLL_PERIOD);
        }
        Ok(process)
    }

    /// Whether the agent reads the hardware counters.
    pub fn has_counters(&self) -> bool {
        self.client.status().is_ok_and(|it| !it.controller.missing.contains_key("counters"))
    }

    pub fn batch(&self) -> Result<Dir> {
        self.cgroup("batch", Class::Batch)
    }
}

/// So many of a reason's parts. Those after them can name a task.
fn without_detail(reason: &str, parts: usize) -> String {
    Vec::from_iter(reason.split(": ").take(parts)).join(": ")
}

/// How many CPUs each cgroup uses while something is done.
pub fn cpus_used<T, const N: usize>(
    cgroups: [&Dir; N],
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<([f64; N], T)> {
    let used = |dir: &Dir| dir.count("cpu.stat", "usage_usec") as f64 / 1e6;
    let (before, start) = (cgroups.map(used), Instant::now());
    let outcome = meanwhile()?;
    let rate =
        |index: usize| (used(cgroups[index]) - before[index]) / start.elapsed().as_secs_f64();
    Ok((std::array::from_fn(rate), outcome))
}
