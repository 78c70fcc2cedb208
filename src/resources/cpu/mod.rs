//! CPU time. The BPF scheduler makes batch give way at once, and `cpu.idle` holds it back whenever the
//! scheduler is not loaded. Neither needs a plan: both follow the classes.

pub mod app_signal;
mod collect;
pub mod config;
pub mod exposition;
mod fallback;
pub mod metrics;
pub mod policy;
mod preemption;
mod scheduler;
pub mod smt;
mod supervisor;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::BTreeSet;
use std::io;

use anyhow::{Result, anyhow};
use giveway_api::{Class, Mode, Protection};

use crate::engine::protection::protection;
use crate::engine::{Change, EnforcementLevel, Host, Resource, Settings, Sources};
use crate::kernel::controllers::CgroupController;
use crate::kernel::labels::Label;
use crate::kernel::{Debugfs, Journal, Probes, View, sched_ext};
use crate::model::{Failure, Id, Plan, Snapshot, Step};
use config::SchedulerConfig;
use fallback::IdleFallback;
pub use fallback::RECORD as IDLE_RECORD;
use preemption::Preemption;
pub use supervisor::Supervisor;

/// How many cgroups' `cpu.idle` is read back each second, in case a write to one was missed.
const RESYNC_COUNT: usize = 4;
const KERNEL_PREEMPTION: &str = "kernel_preemption";

pub struct Cpu {
    pub scheduler: Supervisor,
    pub fallback: IdleFallback,
    is_fallback_undone: bool,
    /// The services that have their cores to themselves.
    exclusive_cores: BTreeSet<Id>,
    has_new_exclusive_cores: bool,
    preemption: Preemption,
    /// Why the kernel's preemption mode may not be changed, if it may not.
    may_switch: Result<(), String>,
    sees_whole_host: bool,
    collector: collect::Collector,
}

/// For `giveway doctor`.
pub fn protections(config: &SchedulerConfig) -> Vec<Protection> {
    let may_switch = preemption::is_allowed(config.kernel_preemption);
    let is_fallback = sched_ext::require_usable().is_err();
    let preemption = Preemption::new(Debugfs::mount()).map_err(|error| error.to_string());
    let coverage = preemption.and_then(|it| it.coverage(may_switch, is_fallback));
    vec![protection(KERNEL_PREEMPTION, coverage)]
}

impl Cpu {
    /// An agent that only observes never loads the scheduler.
    pub fn new(observe: bool, sees_whole_host: bool, debugfs: io::Result<Debugfs>) -> Result<Cpu> {
        Ok(Cpu {
            scheduler: Supervisor::new(observe),
            fallback: IdleFallback::default(),
            is_fallback_undone: true,
            exclusive_cores: BTreeSet::new(),
            has_new_exclusive_cores: false,
            preemption: Preemption::new(debugfs)?,
            may_switch: Ok(()),
            sees_whole_host,
            collector: collect::Collector::default(),
        })
    }

    /// Keeps `value` until the kernel's preemption mode is as the last `reconcile` wanted it.
    pub fn hold_until_switched(&self, value: impl Send + 'static) {
        self.preemption.hold_until_done(value);
    }

    /// What the scheduler is to know of a cgroup that has a class of its own.
    pub fn label(&self, id: Id, class: Class) -> Label {
        let smt_exclusive = self.exclusive_cores.contains(&id);
        Label {
            class,
            erased_weight: self.fallback.erased_weight(id),
            smt_exclusive,
            is_boosted: false,
            has_batch_io: class == Class::Batch,
        }
    }

    /// Whether `label` may say something new since this was last asked.
    pub fn take_has_new_labels(&mut self) -> bool {
        self.fallback.take_has_new_weight() | std::mem::take(&mut self.has_new_exclusive_cores)
    }

    /// Once switched, the mode stays while jobs come and go.
    fn reconcile_preemption(&mut self, host: &Host) -> Result<()> {
        let (config, root) = (host.config.section::<SchedulerConfig>(), host.view.mount.root());
        self.may_switch = match host.is_enforcing() {
            // The undo record would go with the container's cgroup.
            true if !self.sees_whole_host => Err("the agent is in a cgroup namespace".into()),
            true => preemption::is_allowed(config.kernel_preemption),
            false => Err("this is a dry run".into()),
        };
        if self.may_switch.is_err() {
            return self.preemption.release(root, !host.timeout.is_zero());
        }
        if !host.view.classes.all_batch_roots.is_empty() {
            self.preemption.claim(root);
        }
        Ok(())
    }
}

impl Resource for Cpu {
    fn probe(&self) -> Vec<Protection> {
        let coverage = match self.scheduler.mode() {
            Mode::SchedExt => Ok("giveway's scheduler".into()),
            Mode::Fallback => Ok("cpu.idle alone".into()),
            _ => Err("the agent only observes".into()),
        };
        let is_fallback = self.scheduler.mode() == Mode::Fallback;
        let in_kernel = self.preemption.coverage(self.may_switch.clone(), is_fallback);
        vec![protection("cpu", coverage), protection(KERNEL_PREEMPTION, in_kernel)]
    }

    fn configure(&mut self, config: &Settings, _: &mut Probes) {
        self.scheduler.configure(*config.section());
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        (snapshot.mode, snapshot.has_smt) = (Some(self.scheduler.mode()), self.scheduler.has_smt());
        self.collector.collect(sources, &self.scheduler.newly_throttled(), snapshot);
    }

    fn recover(&mut self, host: &mut Host) {
        self.fallback.recover(host.view, host.journal);
        self.preemption.may_have_record =
            !host.journal.take_leftovers(preemption::RECORD).is_empty();
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        self.has_new_exclusive_cores |= self.exclusive_cores != plan.limits.exclusive_cores;
        self.exclusive_cores.clone_from(&plan.limits.exclusive_cores);
        let failure = || Failure::new(Step::CpuIdle, &anyhow!("cannot restore cpu.idle"));
        let unrestored = self.reconcile_preemption(host).err();
        let unrestored = unrestored.map(|error| Failure::new(Step::Preemption, &error));
        (!self.is_fallback_undone).then(failure).into_iter().chain(unrestored).collect()
    }

    fn resync(&mut self, host: &mut Host, change: Change) {
        let (view, controllers) = (host.view, &mut host.journal.controllers);
        match change {
            Change::Classes => {
                let is_wanted = |&id: &Id| {
                    host.level != EnforcementLevel::Observe
                        && view.tree.get(id).is_some_and(|node| !node.marks.is_resizing)
                };
                let wanted =
                    view.classes.all_batch_roots.iter().copied().filter(is_wanted).collect();
                self.is_fallback_undone = self.fallback.reconcile(view, &wanted, controllers);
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

    /// The fallback and the preemption mode stay, because they are all that protects services while no agent runs.
    fn free_jobs(_: View, _: &mut Journal) -> Result<()> {
        Ok(())
    }
}
