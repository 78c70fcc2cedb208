//! Disk time.

mod collect;
mod limit;
mod moment;
pub mod policy;

use std::collections::BTreeMap;

use giveway_api::Protection;
use libbpf_rs::MapHandle;

use crate::engine::{Host, Resource};
use crate::host::protections::protection;
use crate::kernel::knob::{self, Knob};
use crate::model::{Failure, Plan, Snapshot, Step};
use crate::workloads::Roster;

pub struct DiskIo {
    stats: MapHandle,
    collector: collect::Collector,
}

impl DiskIo {
    /// Takes the disk probe's counts.
    pub fn new(stats: MapHandle) -> DiskIo {
        DiskIo { stats, collector: Default::default() }
    }
}

impl Resource for DiskIo {
    fn probe(&self) -> Vec<Protection> {
        vec![protection("disk_latency", Ok("disks that services use".into()))]
    }

    fn collect(&mut self, workloads: &Roster, snapshot: &mut Snapshot) {
        let disks = self.collector.read(&self.stats, workloads);
        snapshot.disks = snapshot.unless_missing("disk", disks).unwrap_or_default();
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let (mut wanted, mut failures) = (BTreeMap::new(), Vec::new());
        for ((id, disk), limit) in &plan.limits.io_max {
            // The kernel keeps a count in 32 bits, and reads back the largest as "max".
            let [reads, writes] = limit.count.map(|count| count.min(u64::from(u32::MAX) - 1));
            let value = [limit.bytes[0], limit.bytes[1], reads, writes];
            match knob::device_numbers(disk) {
                Ok(device) => _ = wanted.insert((*id, Knob::IoMax(device)), value),
                Err(error) => failures.push(Failure::new(Step::IoMax, &error).on_disk(disk)),
            }
        }
        wanted.retain(|&(id, _), _| host.view.may_restrain(id));
        let is_own = |knob: &Knob| matches!(knob, Knob::IoMax(_));
        failures.extend(host.journal.reconcile(host.view, is_own, wanted));
        failures
    }
}
