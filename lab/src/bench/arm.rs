//! The ways of protecting a service that are compared.

use std::any::Any;
use std::cell::RefCell;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use giveway_api::{Class, Mode};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};

use super::layered;
use crate::command::command;
use crate::rig::{Agent, Cgroup, Process, loaded_scheduler, wait_until};

/// A way to run a service beside batch work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Arm {
    /// No batch work, under the kernel's own scheduler (EEVDF)
    Alone,
    /// EEVDF, with default settings
    Unprotected,
    /// EEVDF, with cpu.weight 10000 against 1
    CpuWeight,
    /// EEVDF, with cpu.idle on batch
    CpuIdle,
    /// ionice -c3 on batch, with the disk on mq-deadline
    Ionice,
    /// io.cost at 85% of the disk's true speed, with equal weights and a period of 20 ms
    IoCost,
    /// The same, at 70%
    IoCostSlow,
    /// io.cost at 85%, with io.weight 10000 against 1 and the kernel's own period
    IoCostWeighted,
    /// EEVDF, with giveway's probes alone
    Observe,
    /// scx_layered, with a preempting layer for the service
    Layered,
    /// scx_bpfland, with batch at the lowest nice value and weight
    Bpfland,
    /// giveway-rustland, the user-space scheduler
    Rustland,
    /// giveway
    Giveway,
    /// giveway, with no batch work
    GivewayAlone,
}

impl Arm {
    /// The name shown in tables.
    pub fn title(self) -> &'static str {
        match self {
            Arm::Alone => "alone",
            Arm::Unprotected => "unprotected",
            Arm::CpuWeight => "cpu.weight",
            Arm::CpuIdle => "cpu.idle",
            Arm::Ionice => "ionice",
            Arm::IoCost => "io.cost 85%",
            Arm::IoCostSlow => "io.cost 70%",
            Arm::IoCostWeighted => "io.cost 85%, weighted",
            Arm::Observe => "giveway --observe",
            Arm::Layered => "scx_layered",
            Arm::Bpfland => "scx_bpfland",
            Arm::Rustland => "giveway-rustland",
            Arm::Giveway => "giveway",
            Arm::GivewayAlone => "giveway, no batch",
        }
    }

    /// Whether batch work runs beside the service.
    pub fn has_batch(self) -> bool {
        !matches!(self, Arm::Alone | Arm::GivewayAlone)
    }

    /// The part of the disk's speed that io.cost gives out, if the arm is one of those.
    pub fn io_cost_percent(self) -> Option<u32> {
        match self {
            Arm::IoCostSlow => Some(70),
            Arm::IoCost | Arm::IoCostWeighted => Some(85),
            _ => None,
        }
    }

    /// Whether it changes nothing but how a disk is shared.
    pub fn is_for_disks(self) -> bool {
        self == Arm::Ionice || self.io_cost_percent().is_some()
    }

    /// The program from elsewhere that it needs.
    pub fn peer(self) -> Option<&'static str> {
        matches!(self, Arm::Layered | Arm::Bpfland).then(|| self.title())
    }
}

/// Two cgroups, with an arm in force on them.
pub struct Fixture {
    pub arm: Arm,
    /// Whatever keeps the arm in force. It is dropped before the cgroups are.
    enforcer: RefCell<Option<Box<dyn Any>>>,
    scheduler: Option<String>,
    pub online: Cgroup,
    pub batch: Cgroup,
    /// In memory, for what is costly to make and can serve every run.
    pub cache: TempDir,
}

impl Fixture {
    pub fn new(arm: Arm, layered_config: Option<&Path>) -> Result<Fixture> {
        if let Some(name) = loaded_scheduler() {
            bail!("the scheduler {} is loaded: stop it first", name.trim());
        }
        let online = Cgroup::root().child("giveway-bench-online")?;
        let batch = Cgroup::root().child("giveway-bench-batch")?;
        if matches!(arm, Arm::Observe | Arm::Rustland | Arm::Giveway | Arm::GivewayAlone) {
            online.label(Class::Latency)?;
            batch.label(Class::Batch)?;
        }
        if matches!(arm, Arm::CpuWeight | Arm::Bpfland) {
            online.set("cpu.weight", 10_000)?;
            batch.set("cpu.weight", 1)?;
        }
        if arm == Arm::CpuIdle {
            batch.set("cpu.idle", 1)?;
        }
        let enforcer: Option<Box<dyn Any>> = match arm {
            Arm::Observe => Some(Box::new(agent("--observe", Mode::Observe)?)),
            Arm::Giveway | Arm::GivewayAlone => Some(Box::new(agent("", Mode::SchedExt)?)),
            Arm::Bpfland => Some(Box::new(Scheduler::start("scx_bpfland")?)),
            Arm::Rustland => Some(Box::new(Scheduler::start("giveway-rustland")?)),
            Arm::Layered => {
                let mut config = NamedTempFile::new()?;
                match layered_config {
                    Some(path) => std::io::copy(&mut File::open(path)?, &mut config).map(drop),
                    None => config.write_all(layered::CONFIG.as_bytes()),
                }?;
                let scheduler =
                    Scheduler::start(&format!("scx_layered file:{}", config.path().display()))?;
                layered::confirm_matching(&online, &batch)
                    .context("scx_layered's layers do not match")?;
                Some(Box::new(scheduler))
            }
            _ => None,
        };
        let (enforcer, cache) = (enforcer.into(), tempfile::tempdir_in("/dev/shm")?);
        Ok(Fixture { arm, enforcer, scheduler: loaded_scheduler(), online, batch, cache })
    }

    /// Starts one of the lab's workloads as batch, unless the arm has none.
    pub fn start_batch(&self, load: &str) -> Result<Option<Process>> {
        self.arm.has_batch().then(|| self.batch.load_under(self.batch_wrapper(), load)).transpose()
    }

    /// For a workload that has killed the agent.
    pub fn replace_agent(&self, agent: Agent) {
        self.enforcer.replace(Some(Box::new(agent)));
    }

    /// What to put before a batch command. scx_bpfland heeds nice values, and not cgroups.
    pub fn batch_wrapper(&self) -> &'static str {
        match self.arm {
            Arm::Bpfland => "nice -n 19",
            Arm::Ionice => "ionice -c3",
            _ => "",
        }
    }

    /// A figure means nothing if the kernel ejected the scheduler on the way.
    pub fn confirm_in_force(&self) -> Result<()> {
        ensure!(loaded_scheduler() == self.scheduler, "the kernel unloaded {}", self.arm.title());
        let enforcer = self.enforcer.borrow();
        let agent = enforcer.as_ref().and_then(|enforcer| enforcer.downcast_ref::<Agent>());
        match agent
            .map(Agent::status)
            .transpose()?
            .and_then(|status| status.scheduler.last_ejection)
        {
            Some(why) => bail!("the kernel unloaded giveway: {why}"),
            None => Ok(()),
        }
    }
}

fn agent(arguments: &str, mode: Mode) -> Result<Agent> {
    let agent = Agent::start(arguments)?;
    agent.sync()?;
    let scheduler = agent.status()?.scheduler;
    ensure!(scheduler.mode == mode, "giveway fell back: {}", scheduler.reason.unwrap_or_default());
    Ok(agent)
}

/// Another sched_ext scheduler. It is unloaded when dropped.
struct Scheduler(Process);

impl Scheduler {
    fn start(line: &str) -> Result<Scheduler> {
        let log = NamedTempFile::new()?;
        let file = log.reopen()?;
        let mut process = Process::start(command(line).stdout(file.try_clone()?).stderr(file))?;
        wait_until("a scheduler to load", || match process.ended()? {
            Some(exit) => {
                bail!("`{line}` ended ({exit}): {}", std::fs::read_to_string(log.path())?)
            }
            None => Ok(loaded_scheduler().is_some()),
        })?;
        Ok(Scheduler(process))
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let _ = self.0.stop();
        let _ = wait_until("a scheduler to unload", || Ok(loaded_scheduler().is_none()));
    }
}
