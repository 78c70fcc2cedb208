//! Keeps the BPF scheduler loaded, and says why when it is not.

mod backoff;
mod load;
mod topology;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use giveway_api::{Mode, Scheduler, Throttling};
use tracing::{error, info, warn};

use crate::kernel::Mount;
use crate::kernel::bpf::intf;
use crate::kernel::labels::Labels;
use crate::kernel::sched_ext::{self, SchedExtState};
use crate::model::{Id, IdSet, Tree};
use crate::text::printable;
use crate::{config, wire};
use backoff::Backoff;
use load::{Exit, Loaded};

const MAX_CGROUPS: usize = intf::limits_MAX_CGROUPS as usize;
/// How often to look again at an obstacle that costs nothing to check.
const RECHECK: Duration = Duration::from_secs(1);

enum State {
    Observing,
    Running { loaded: Box<Loaded>, since: Instant },
    Fallback { reason: String, retry_at: Instant },
}

pub struct Supervisor {
    config: config::SchedulerConfig,
    state: State,
    backoff: Backoff,
    ejections: u64,
    last_ejection: Option<String>,
    /// The counts of schedulers that are no longer loaded.
    past_decisions: BTreeMap<String, u64>,
    past_throttles: HashMap<Id, Throttling>,
}

impl Supervisor {
    /// Loads nothing until the first `supervise`.
    pub fn new(config: config::SchedulerConfig, observe: bool) -> Supervisor {
        Supervisor {
            config,
            state: if observe { State::Observing } else { due_now("it is starting") },
            backoff: Backoff::default(),
            ejections: 0,
            last_ejection: None,
            past_decisions: BTreeMap::new(),
            past_throttles: HashMap::new(),
        }
    }

    /// Notices that the scheduler has gone, and loads it when that is due.
    pub fn supervise(&mut self, labels: &Labels, mount: &Mount) {
        if let State::Running { loaded, since } = &self.state
            && let Some(exit) = loaded.exit()
        {
            let lasted = since.elapsed();
            self.note_exit(exit, lasted);
        }
        if matches!(self.state, State::Fallback { retry_at, .. } if retry_at <= Instant::now()) {
            self.try_to_load(labels, mount);
        }
    }

    fn note_exit(&mut self, exit: Exit, lasted: Duration) {
        match exit {
            Exit::Hotplug => {
                info!("a CPU came or went; loading the scheduler for the new topology");
                self.replace_state(due_now("the CPU topology has changed"));
            }
            Exit::Ejected(why) => {
                let pause = self.backoff.after(lasted);
                let reason = format!("the kernel unloaded the scheduler: {why}");
                error!("{}; cpu.idle holds batch back; reloading in {pause:?}", printable(&reason));
                self.ejections += 1;
                self.last_ejection = Some(why);
                self.replace_state(State::Fallback { reason, retry_at: Instant::now() + pause });
            }
        }
    }

    fn try_to_load(&mut self, labels: &Labels, mount: &Mount) {
        let (error, pause) = match check_obstacles(mount) {
            Err(error) => (error, RECHECK),
            Ok(()) => match Loaded::attach(self.config, labels) {
                Ok(loaded) => {
                    info!("the scheduler is loaded");
                    self.state = State::Running { loaded: Box::new(loaded), since: Instant::now() };
                    return;
                }
                Err(error) => {
                    (error.context("cannot load the scheduler"), self.backoff.after(Duration::ZERO))
                }
            },
        };
        let reason = format!("{error:#}");
        if self.reason() != Some(&reason) {
            warn!("running in fallback mode (cpu.idle and the probes): {}", printable(&reason));
        }
        self.state = State::Fallback { reason, retry_at: Instant::now() + pause };
    }

    /// Takes effect at the next `supervise`. A reload of the config also cuts a back-off short.
    pub fn configure(&mut self, config: config::SchedulerConfig) {
        let changed = std::mem::replace(&mut self.config, config) != config;
        match &mut self.state {
            State::Running { .. } if changed => self.replace_state(due_now("its config changed")),
            State::Fallback { retry_at, .. } => *retry_at = Instant::now(),
            _ => {}
        }
    }

    pub fn set_label_generation(&mut self, generation: u64) {
        if let State::Running { loaded, .. } = &mut self.state {
            loaded.set_label_generation(generation);
        }
    }

    fn replace_state(&mut self, state: State) {
        self.past_throttles = self.throttles();
        self.past_decisions = self.decisions();
        self.state = state;
    }

    fn loaded(&self) -> Option<&Loaded> {
        match &self.state {
            State::Running { loaded, .. } => Some(loaded),
            _ => None,
        }
    }

    fn reason(&self) -> Option<&String> {
        match &self.state {
            State::Fallback { reason, .. } => Some(reason),
            _ => None,
        }
    }

    fn decisions(&self) -> BTreeMap<String, u64> {
        let mut decisions = self.past_decisions.clone();
        self.loaded().inspect(|loaded| loaded.add_decisions_to(&mut decisions));
        decisions
    }

    pub fn throttles(&self) -> HashMap<Id, Throttling> {
        let mut all = self.past_throttles.clone();
        for (id, stats) in self.loaded().into_iter().flat_map(Loaded::throttles) {
            let sum = all.entry(id).or_default();
            sum.periods += stats.periods;
            sum.throttled_periods += stats.throttled_periods;
            sum.throttled_ns += stats.throttled_ns;
        }
        all
    }

    pub fn newly_throttled(&mut self) -> IdSet {
        match &mut self.state {
            State::Running { loaded, .. } => loaded.newly_throttled(),
            _ => IdSet::default(),
        }
    }

    pub fn forget_removed(&mut self, tree: &Tree) {
        self.past_throttles.retain(|&id, _| tree.contains(id));
        self.loaded().inspect(|loaded| loaded.forget_removed(tree));
    }

    pub fn status(&self) -> Scheduler {
        wire!(Scheduler {
            mode: match self.state {
                State::Observing => Mode::Observe,
                State::Running { .. } => Mode::SchedExt,
                State::Fallback { .. } => Mode::Fallback,
            },
            reason: self.reason().cloned(),
            ejections: self.ejections,
            last_ejection: self.last_ejection.clone(),
            decisions: self.decisions(),
        })
    }
}

fn due_now(reason: &str) -> State {
    State::Fallback { reason: reason.to_owned(), retry_at: Instant::now() }
}

fn check_obstacles(mount: &Mount) -> Result<()> {
    if sched_ext::state() == SchedExtState::Unsupported {
        bail!("this kernel has no sched_ext");
    }
    if let Some(cpus) = sched_ext::isolated_cpus() {
        bail!("isolcpus= isolates CPUs {cpus}, and the kernel then loads no BPF scheduler");
    }
    let stat = mount.root().read("cgroup.stat")?.unwrap_or_default();
    let with_controller =
        stat.lines().find_map(|line| line.strip_prefix("nr_subsys_cpu ")?.parse().ok());
    if with_controller.is_some_and(|count: usize| count > MAX_CGROUPS) {
        bail!(
            "more cgroups use the CPU controller than the {MAX_CGROUPS} that the scheduler takes"
        );
    }
    sched_ext::require_free()
}
