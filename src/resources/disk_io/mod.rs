//! Disk time: priority before limits.
//!
//! Batch always has the idle IO priority, and a disk on which it queues in the kernel gets a scheduler
//! that heeds that. Where the queue is in the device, or is of writeback, `io.cost` keeps it short.

mod collect;
mod detect;
mod enforce;
mod io_max;
pub mod metrics;
pub mod policy;
mod priority;
mod queue;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;
use giveway_api::Protection;

use crate::engine::protection::protection;
use crate::engine::{Change, Host, Resource, Sources};
use crate::kernel::controllers::CgroupController;
use crate::kernel::knob::{Knob, Target};
use crate::kernel::{Journal, View};
use crate::model::{Failure, Plan, Snapshot, Step};
use enforce::Disks;
use priority::IdlePriority;

pub const BLOCK_DEVICES: &str = "/sys/block";
const SOURCE: &str = "disk";
const WEIGHT: Knob =
    Knob { prefix: "default ", ..Knob::new("io.weight", CgroupController::IO, Step::IoCost) };

pub struct DiskIo {
    collector: collect::Collector,
    /// Why disks are not measured.
    missing: Option<String>,
    priority: IdlePriority,
    disks: Disks,
    io_max: io_max::Leftovers,
}

impl DiskIo {
    /// Takes the folder in which sysfs lists the disks.
    pub fn new(devices: &Path) -> Result<DiskIo> {
        let (collector, missing, priority, io_max) = Default::default();
        Ok(DiskIo { collector, missing, priority, io_max, disks: Disks::new(devices)? })
    }
}

impl Resource for DiskIo {
    fn probe(&self) -> Vec<Protection> {
        let coverage = self.missing.clone().map_or(Ok("disks that services use".into()), Err);
        vec![protection("disk_latency", coverage)]
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        snapshot
            .missing
            .extend(sources.probes.disk_missing().map(|why| (SOURCE.into(), why.into())));
        snapshot.disks =
            snapshot.unless_missing(SOURCE, self.collector.read(sources)).unwrap_or_default();
        self.missing = snapshot.missing.get(SOURCE).cloned();
    }

    fn recover(&mut self, host: &mut Host) {
        self.io_max = io_max::Leftovers::recover(host.journal);
        self.priority.recover(host.view);
        self.disks.recover(host.view.mount.root());
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let view = host.view;
        let may_weigh = |id| view.may_restrain(id) || view.classes.batch_io.contains_key(&id);
        let pools = plan.limits.io_weight.iter().filter(|&(&id, _)| may_weigh(id));
        let mut failures = host.journal.reconcile(
            view,
            WEIGHT,
            pools.map(|(&id, &weight)| (id, Target::AtMost(weight))),
        );
        failures.extend(self.disks.reconcile(view.mount.root(), &plan.limits.disks, host.timeout));
        failures.extend(
            self.io_max.restore(view).err().map(|error| Failure::new(Step::IoCost, &error)),
        );
        failures.extend(self.priority.failure());
        failures
    }

    fn resync(&mut self, host: &mut Host, change: Change) {
        match change {
            Change::Classes => self.priority.reconcile_classes(host.view, host.is_enforcing()),
            Change::Arrivals(cgroups) => {
                cgroups.iter().for_each(|&id| self.priority.visit(host.view, id))
            }
            Change::Writes(_) => {}
            Change::Periodic => self.priority.resync_some(host.view, &self.collector.active),
        }
    }

    fn free_jobs(view: View, journal: &mut Journal) -> Result<()> {
        journal.reconcile(view, WEIGHT, []);
        io_max::Leftovers::recover(journal)
            .restore(view)
            .and(enforce::lift_limits(view.mount.root()))
    }
}
