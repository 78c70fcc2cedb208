//! What each job has sent and received in the last second.

use anyhow::Result;

use crate::engine::Sources;
use crate::model::snapshot::Job;
use crate::model::{Duplex, IdMap};

#[derive(Default)]
pub struct Collector {
    /// What the kernel had counted for each cgroup at the last snapshot.
    bytes: IdMap<Duplex<u64>>,
}

impl Collector {
    pub fn collect(&mut self, sources: &Sources, jobs: &mut [Job]) -> Result<()> {
        let (workloads, mut by_job) = (sources.workloads, IdMap::<Duplex<u64>>::default());
        self.bytes.retain(|&id, _| workloads.owner(id).job.is_some());
        sources.probes.for_each_traffic(sources.view.tree, |id, counts| {
            let Some(job) = workloads.owner(id).job else { return };
            let before = self.bytes.insert(id, counts.bytes).unwrap_or_default();
            let sum = by_job.entry(job).or_default();
            sum.sent += counts.bytes.sent.saturating_sub(before.sent);
            sum.received += counts.bytes.received.saturating_sub(before.received);
        })?;
        jobs.iter_mut()
            .for_each(|job| job.network_bytes = by_job.get(&job.id).copied().unwrap_or_default());
        Ok(())
    }
}
