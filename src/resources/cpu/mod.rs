//! CPU time. The BPF scheduler makes batch give way at once, and `cpu.idle` holds it back whenever the
//! scheduler is not loaded. Neither needs a plan: both follow the classes.

mod app_signal;
mod collect;
pub mod config;
mod exposition;
mod fallback;
pub mod metrics;
pub mod policy;
mod scheduler;
mod supervisor;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use giveway_api::{Mode, Protection};

use crate::engine::protection::protection;
use crate::engine::{Change, EnforcementLevel, Host, Resource, Settings, Sources};
use crate::kernel::controllers::CgroupController;
use crate::kernel::{Journal, Probes, View};
use crate::model::{Failure, Id, Plan, Snapshot, Step};
use fallback::IdleFallback;
use supervisor::Supervisor;

/// How many cgroups' `cpu.idle` is read back each second, in case a write to one was missed.
const RESYNC_COUNT: usize = 4;

pub struct Cpu {
    pub scheduler: Supervisor,
    pub fallback: IdleFallback,
    is_fallback_undone: bool,
    collector: collect::Collector,
}

impl Cpu {
    /// An agent that only observes never loads the scheduler.
    pub fn new(observe: bool) -> Cpu {
        let (fallback, collector) = Default::default();
        Cpu { scheduler: Supervisor::new(observe), fallback, is_fallback_undone: true, collector }
    }
}

impl Resource for Cpu {
    fn probe(&self) -> Vec<Protection> {
        let coverage = match self.scheduler.mode() {
            Mode::SchedExt => Ok("giveway's scheduler".into()),
            Mode::Fallback => Ok("cpu.idle alone".into()),
            _ => Err("the agent only observes".into()),
        };
        vec![protection("cpu", coverage)]
    }

    fn configure(&mut self, config: &Settings, _: &mut Probes) {
        self.scheduler.configure(*config.section());
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        snapshot.mode = Some(self.scheduler.mode());
        self.collector.collect(sources, &self.scheduler.newly_throttled(), snapshot);
    }

    fn recover(&mut self, host: &mut Host) {
        self.fallback.recover(host.view, host.journal);
    }

    fn reconcile(&mut self, _: &mut Host, _: &Plan) -> Vec<Failure> {
        let failure = || Failure::new(Step::CpuIdle, &anyhow!("cannot restore cpu.idle"));
        Vec::from_iter((!self.is_fallback_undone).then(failure))
    }

    fn resync(&mut self, host: &mut Host, change: Change) {
        let (view, controllers) = (host.view, &mut host.journal.controllers);
        match change {
            Change::Classes => {
                let wanted = match host.level {
                    EnforcementLevel::Observe => &BTreeSet::new(),
                    _ => &view.classes.all_batch_roots,
                };
                self.is_fallback_undone = self.fallback.reconcile(view, wanted, controllers);
            }
            Change::Writes(cgroups) => {
                cgroups.iter().for_each(|&id| self.fallback.resync(view, id, controllers))
            }
            Change::Arrivals(_) => {}
            Change::Periodic => self.fallback.resync_some(view, RESYNC_COUNT, controllers),
        }
    }

    fn controllers(&self) -> Vec<(Id, CgroupController)> {
        self.fallback.cgroups().map(|id| (id, CgroupController::CPU)).collect()
    }

    /// The fallback stays, because it is all that protects services while no agent runs.
    fn free_jobs(_: View, _: &mut Journal) -> Result<()> {
        Ok(())
    }
}
