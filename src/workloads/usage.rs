//! Turns one walk over the cgroups into the usage of each service, pool and job.

use std::time::Duration;

use super::{MemoryStats, WorkloadIndex};
use crate::kernel::bpf::intf;
use crate::kernel::cgroup_stats::CgroupStats;
use crate::kernel::{View, process};
use crate::model::snapshot::{Counters, MemoryUsage, Usage};
use crate::model::{Id, IdMap};

/// The kernel counts these for a cgroup's own tasks, so they are summed over each workload here.
#[derive(Default)]
struct Sums {
    reclaim_stall_ns: u64,
    counters: Counters,
}

pub struct UsageMeter<'a> {
    stats: &'a CgroupStats,
    memory: &'a MemoryStats,
    sums: IdMap<Sums>,
    interval: Duration,
}

impl<'a> UsageMeter<'a> {
    pub fn new(
        view: View,
        stats: &'a CgroupStats,
        workloads: &WorkloadIndex,
        memory: &'a mut MemoryStats,
        interval: Duration,
    ) -> Self {
        let measured = workloads.services.iter().chain(&workloads.pools).chain(&workloads.jobs);
        let current = measured.filter_map(|node| Some((node.id, stats.memory_bytes(node.id)?)));
        memory.refresh(&current.collect(), |id| Some(view.mount.dir(&view.tree.get(id)?.path)));

        let mut sums: IdMap<Sums> = IdMap::default();
        sums.reserve(workloads.services.len() + workloads.jobs.len());
        for (&id, owner) in &workloads.owners {
            let Some((owner, entry)) = owner.service.or(owner.job).zip(stats.of(id)) else {
                continue;
            };
            let count = |counter: intf::counter| {
                entry.delta(|row| row.own.counters[counter as usize]).unwrap_or(0)
            };
            let sum = sums.entry(owner).or_default();
            sum.reclaim_stall_ns += entry.delta(|row| row.own.reclaim_stall_ns).unwrap_or(0);
            sum.counters.cycles += count(intf::counter_COUNTER_CYCLES);
            sum.counters.instructions += count(intf::counter_COUNTER_INSTRUCTIONS);
            sum.counters.cache_misses += count(intf::counter_COUNTER_CACHE_MISSES);
        }
        UsageMeter { stats, memory, sums, interval }
    }

    pub fn cpu_millis(&self, id: Id) -> Option<u64> {
        Some(self.stats.of(id)?.delta(|row| row.cpu_ns)? / self.interval.as_micros() as u64)
    }

    pub fn memory_usage(&self, id: Id) -> Option<MemoryUsage> {
        self.memory.of(id, self.stats.memory_bytes(id)?)
    }

    pub fn usage(&self, id: Id) -> Usage {
        let cpu_millis = self.cpu_millis(id);
        // The first walk has nothing to be compared with.
        let sums = cpu_millis.and(self.sums.get(&id));
        // Other programs may have had the counters all the while.
        let has_counters = |sums: &&Sums| {
            self.stats.counters_missing().is_none()
                && (sums.counters.cycles > 0 || cpu_millis == Some(0))
        };
        let stand_ins = self.stats.has_stand_ins();
        Usage {
            cpu_millis,
            memory: self.memory_usage(id),
            pressure: self.stats.of(id).and_then(|entry| entry.pressure()),
            reclaim_stall_ns: sums
                .filter(|_| self.stats.reclaim_missing().is_none())
                .map(|sums| sums.reclaim_stall_ns),
            counters: sums.filter(has_counters).map(|sums| Counters { stand_ins, ..sums.counters }),
        }
    }
}

/// The private memory of a job's processes. What was charged before the job had the memory controller
/// is not in its cgroup's own figure.
pub fn resident_bytes(view: View, job: Id) -> u64 {
    let pids = view.subtree_dirs(job).into_iter().flat_map(|dir| dir.processes());
    pids.filter_map(process::private_bytes).sum()
}
