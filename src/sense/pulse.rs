//! The last second's waits for a CPU, by service.

use anyhow::Result;

use super::Probes;
use crate::kernel::histogram::Buckets;
use crate::model::IdMap;
use crate::model::snapshot::RunqDelay;
use crate::workloads::WorkloadIndex;

#[derive(Default)]
pub struct Pulse {
    runq: IdMap<Box<Buckets>>,
    /// The kernel has entries for cgroups that are not in the tree.
    pub saw_strangers: bool,
}

impl Pulse {
    /// For each service that has waited.
    pub fn waits(
        &mut self,
        probes: &Probes,
        workloads: &WorkloadIndex,
    ) -> Result<IdMap<RunqDelay>> {
        let mut gains: IdMap<Box<Buckets>> = IdMap::default();
        gains.reserve(workloads.services.len());
        self.runq.retain(|&id, _| workloads.owner(id).service.is_some());
        probes.for_each_runq(|&id, stats| {
            self.saw_strangers |= !workloads.owners.contains_key(&id);
            let Some(service) = workloads.owner(id).service else { return };
            let kernel = [&stats.after_wakeup, &stats.after_preemption];
            match self.runq.get_mut(&id) {
                Some(last) => {
                    last.advance(kernel, stats.behind_batch_ns, gains.entry(service).or_default())
                }
                // What it holds may be from long before it was a service.
                None => self.runq.entry(id).or_default().advance(
                    kernel,
                    stats.behind_batch_ns,
                    &mut Buckets::default(),
                ),
            }
        })?;
        let summarise = |gain: &Buckets| RunqDelay {
            count: gain.count(),
            total_ns: gain.total_ns,
            behind_batch_ns: gain.amount,
            p99_ns: gain.p99_ns(),
        };
        Ok(gains.iter().map(|(&id, gain)| (id, summarise(gain))).collect())
    }
}
