//! One census, as the usage of each service, pool and job.

use std::time::Duration;

use super::Sources;
use super::census::CgroupStats;
use super::memory_usage::MemoryStats;
use crate::config;
use crate::kernel::bpf::intf;
use crate::model::snapshot::{Counters, MemoryUsage, Usage};
use crate::model::{Id, IdMap};
use crate::workloads::WorkloadIndex;

/// Stalls, then the counters. The kernel has them for each cgroup's own tasks.
type Tally = [u64; 1 + intf::counter_NR_COUNTERS as usize];

pub struct UsageMeter<'a> {
    census: &'a CgroupStats,
    footprints: &'a MemoryStats,

    tallies: IdMap<Tally>,
    stand_ins: bool,
    interval: Duration,
}

impl<'a> UsageMeter<'a> {
    pub fn new(
        census: &'a CgroupStats,
        workloads: &WorkloadIndex,
        footprints: &'a mut MemoryStats,
        sources: &Sources,
        interval: Duration,
    ) -> Self {
        let measured = workloads.services.iter().chain(&workloads.pools).chain(&workloads.jobs);
        let current = measured.filter_map(|node| Some((node.id, census.memory_bytes(node.id)?)));
        footprints
            .refresh(&current.collect(), |id| Some(sources.mount.dir(&sources.tree.get(id)?.path)));

        let mut tallies: IdMap<Tally> = IdMap::default();
        tallies.reserve(workloads.services.len() + workloads.jobs.len());
        for (&id, owner) in &workloads.owners {
            let Some((owner, entry)) = owner.service.or(owner.job).zip(census.of(id)) else {
                continue;
            };
            let [stalls, counters @ ..] = tallies.entry(owner).or_default();
            *stalls += entry.gain(|row| row.tally.reclaim_stall_ns).unwrap_or(0);
            for (index, sum) in counters.iter_mut().enumerate() {
                *sum += entry.gain(|row| row.tally.counters[index]).unwrap_or(0);
            }
        }
        let stand_ins = sources.config.controller.counters == config::CounterKind::Software;
        UsageMeter { census, footprints, tallies, stand_ins, interval }
    }

    pub fn cpu_millis(&self, id: Id) -> Option<u64> {
        Some(self.census.of(id)?.gain(|row| row.cpu_ns)? / self.interval.as_micros() as u64)
    }

    pub fn memory_usage(&self, id: Id) -> Option<MemoryUsage> {
        self.footprints.of(id, self.census.memory_bytes(id)?)
    }

    pub fn usage(&self, id: Id) -> Usage {
        let cpu_millis = self.cpu_millis(id);
        // The first census has no gains.
        let tally = cpu_millis.and(self.tallies.get(&id));
        let counters = |&[_, cycles, instructions, cache_misses]: &Tally| Counters {
            cycles,
            instructions,
            cache_misses,
            stand_ins: self.stand_ins,
        };
        Usage {
            cpu_millis,
            memory: self.memory_usage(id),
            pressure: self.census.of(id).and_then(|entry| entry.pressure()),
            reclaim_stall_ns: tally
                .filter(|_| self.census.reclaim_missing().is_none())
                .map(|t| t[0]),
            // Others may have had the counters all the while.
            counters: tally
                .filter(|t| {
                    self.census.counters_missing().is_none() && (t[1] > 0 || cpu_millis == Some(0))
                })
                .map(counters),
        }
    }
}
