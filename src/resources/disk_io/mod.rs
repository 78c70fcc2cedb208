//! Disk time: priority before limits.
//!
//! Batch always has the idle IO priority, and a disk on which it queues in the kernel gets a scheduler
//! that heeds that. Where the queue is in the device, or is of writeback, `io.cost` keeps it short.

mod collect;
mod detect;
mod enforce;
pub mod policy;
mod priority;
mod queue;

use anyhow::Result;
use giveway_api::Protection;
use libbpf_rs::MapHandle;

use crate::engine::{Change, Host, Resource};
use crate::host::protections::protection;
use crate::kernel::knob::{Knob, single};
use crate::model::{Failure, Plan, Snapshot, Step};
use crate::workloads::WorkloadIndex;
use enforce::Disks;
pub use enforce::lift_limits;
use priority::IdlePriority;

pub struct DiskIo {
    stats: MapHandle,
    collector: collect::Collector,
    priority: IdlePriority,
    disks: Disks,
}

impl DiskIo {
    /// Takes the disk probe's counts.
    pub fn new(stats: MapHandle) -> Result<DiskIo> {
        let (collector, priority) = Default::default();
        Ok(DiskIo { stats, collector, priority, disks: Disks::new()? })
    }
}

impl Resource for DiskIo {
    fn probe(&self) -> Vec<Protection> {
        vec![protection("disk_latency", Ok("disks that services use".into()))]
    }

    fn collect(&mut self, workloads: &WorkloadIndex, snapshot: &mut Snapshot) {
        let disks = self.collector.read(&self.stats, workloads);
        snapshot.disks = snapshot.unless_missing("disk", disks).unwrap_or_default();
    }

    fn recover(&mut self, host: &mut Host) {
        self.priority.recover(host.view);
        self.disks.recover(host.view.mount.root());
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let pools = plan.limits.io_weight.iter().filter(|&(&id, _)| host.view.may_restrain(id));
        let weights = pools.map(|(&id, &weight)| ((id, Knob::IoWeight), single(weight))).collect();
        let is_own = |knob: &Knob| knob.step() == Step::IoCost;
        let mut failures = host.journal.reconcile(host.view, is_own, weights);
        failures.extend(self.disks.reconcile(
            host.view.mount.root(),
            &plan.limits.disks,
            host.timeout,
        ));
        failures.extend(self.priority.failure());
        failures
    }

    fn resync(&mut self, host: &mut Host, change: Change) {
        match change {
            Change::Classes => self.priority.reconcile_classes(host.view, host.is_enforcing),
            Change::Arrivals(cgroups) => {
                cgroups.iter().for_each(|&id| self.priority.visit(host.view, id))
            }
            Change::Unknown => self.priority.resync_some(host.view, &self.collector.active),
        }
    }
}
