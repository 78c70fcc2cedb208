//! What killing each job would free, and whether the kernel has killed a job for memory.

use crate::engine::Sources;
use crate::kernel::View;
use crate::model::{Id, IdMap, IdSet, Snapshot};
use crate::workloads::{WorkloadIndex, resident_bytes};

/// It reads a file of each process, so it does nothing until memory is short.
pub fn resident_memory(sources: &Sources, snapshot: &mut Snapshot) {
    let lending = &sources.config.lending;
    if snapshot
        .memory
        .as_ref()
        .is_some_and(|host| host.available < lending.memory_reserve(host.total))
    {
        for job in &mut snapshot.jobs {
            job.resident_bytes = Some(resident_bytes(sources.view, job.id));
        }
    }
}

#[derive(Default)]
pub struct OomKills {
    /// By pool, when it was last read.
    counts: IdMap<u64>,
    /// Each job of the last snapshot, and its pool.
    jobs: Vec<(Id, Id)>,
}

impl OomKills {
    pub fn collect(&mut self, view: View, workloads: &WorkloadIndex, snapshot: &mut Snapshot) {
        let jobs = snapshot.jobs.iter().map(|job| (job.id, job.pool)).collect();
        let (before, mut with_ended_job) =
            (std::mem::replace(&mut self.jobs, jobs), IdSet::default());
        if before != self.jobs {
            let now = IdSet::from_iter(self.jobs.iter().map(|&(job, _)| job));
            with_ended_job
                .extend(before.iter().filter(|(job, _)| !now.contains(job)).map(|it| it.1));
        }
        if self.counts.len() > snapshot.pools.len() {
            self.counts.retain(|&id, _| workloads.owner(id).pool == Some(id));
        }
        for pool in &mut snapshot.pools {
            let before = self.counts.get(&pool.id).copied();
            if before.is_none() || with_ended_job.contains(&pool.id) {
                let events =
                    view.live_dir(pool.id).and_then(|dir| dir.read("memory.events").ok()?);
                let count = |text: String| {
                    text.lines().find_map(|l| l.strip_prefix("oom_kill ")?.parse().ok())
                };
                let now: u64 = events.and_then(count).unwrap_or(0);
                pool.oom_kills = now.saturating_sub(before.unwrap_or(now));
                self.counts.insert(pool.id, now);
            }
        }
    }
}
