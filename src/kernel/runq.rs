//! Drains the run-queue probe. The waits are kept for two readers, which come at their own times: the
//! controller's round, and the totals.

use anyhow::{Context, Result, ensure};
use libbpf_rs::ProgramInput;

use super::bpf::probes::ProbesSkel;
use super::bpf::{self, intf};
use super::histogram::Histogram;
use crate::model::{Id, IdMap};

const BUCKETS: usize = intf::histogram_shape_HIST_BUCKETS as usize;
const BUCKETS_PER_BIT: usize = intf::runq_shape_RUNQ_BUCKETS_PER_BIT as usize;
const IN_OTHERS_QUEUE: u64 =
    1 << (intf::runq_shape_RUNQ_FIRST_QUEUE_BIT + intf::runq_queue_RUNQ_OF_OTHERS);

/// Waits for a CPU.
#[derive(Clone, Debug, Default)]
pub struct Runq<H> {
    pub behind_batch_ns: u64,
    pub after_wakeup: H,
    pub after_preemption: H,
}

/// The same, whatever they came after.
#[derive(Default)]
pub struct Waits {
    pub behind_batch_ns: u64,
    pub delays: Histogram,
}

impl Waits {
    pub fn clear(&mut self) {
        self.behind_batch_ns = 0;
        self.delays.clear();
    }
}

#[derive(Default)]
pub struct RunqReader {
    /// How many entries have been drained from each of the kernel's queues.
    drained: [u64; intf::runq_queue_NR_RUNQ_QUEUES as usize],
    /// What each reader has yet to see of each cgroup's own tasks. The round sees only `latency` ones.
    pub for_round: IdMap<Waits>,
    pub for_totals: IdMap<Runq<Histogram>>,
}

/// The keys of the probe's two maps.
pub struct RunqKeys {
    shared: Vec<Id>,
    by_cpu: Vec<intf::runq_key>,
}

impl RunqKeys {
    pub fn of(skel: &ProbesSkel) -> RunqKeys {
        let maps = &skel.maps;
        RunqKeys { shared: bpf::keys(&maps.runq_by_cgroup), by_cpu: bpf::keys(&maps.runq_by_cpu) }
    }
}

impl RunqReader {
    fn add(&mut self, id: Id, stats: &intf::runq_stats) {
        let totals = self.for_totals.entry(id).or_default();
        // Waits from before it was a service would spoil its baseline.
        let is_service =
            stats.class == intf::qos_class_CLASS_LATENCY && stats.changed & IN_OTHERS_QUEUE == 0;
        let mut round = is_service.then(|| self.for_round.entry(id).or_default());
        let [after_wakeup_ns, after_preemption_ns] = stats.total_ns;
        totals.behind_batch_ns += stats.behind_batch_ns;
        totals.after_wakeup.add_ns(after_wakeup_ns);
        totals.after_preemption.add_ns(after_preemption_ns);
        if let Some(round) = &mut round {
            round.behind_batch_ns += stats.behind_batch_ns;
            round.delays.add_ns(after_wakeup_ns + after_preemption_ns);
        }
        let (runs, _) = stats.buckets.as_chunks::<BUCKETS_PER_BIT>();
        let mut changed = stats.changed % (1 << runs.len());
        while changed != 0 {
            let bit = changed.trailing_zeros() as usize;
            changed &= changed - 1;
            let (kind, first) = match (bit * BUCKETS_PER_BIT).checked_sub(BUCKETS) {
                None => (&mut totals.after_wakeup, bit * BUCKETS_PER_BIT),
                Some(first) => (&mut totals.after_preemption, first),
            };
            for (offset, &count) in runs[bit].iter().enumerate().filter(|&(_, &it)| it > 0) {
                let (bucket, count) = ((first + offset) as u8, count.into());
                kind.add_to_bucket(bucket, count);
                round.iter_mut().for_each(|round| round.delays.add_to_bucket(bucket, count));
            }
        }
    }

    /// An entry that changes again meanwhile is left for the next time.
    pub fn drain(&mut self, skel: &ProbesSkel, queue: intf::runq_queue) -> Result<()> {
        let globals = || skel.maps.bss_data.as_ref().context("the probes have no counters");
        let changes = globals()?.runq_changes[queue as usize];
        while let left @ 1.. = changes - self.drained[queue as usize] {
            let count = left.min(intf::runq_shape_RUNQ_DRAIN_MAX.into());
            let mut request = intf::runq_request { queue, count: count as u32 };
            let context_in = Some(bytemuck::bytes_of_mut(&mut request));
            let input = ProgramInput { context_in, ..ProgramInput::default() };
            let output = skel.progs.runq_drain.test_run(input);
            let count = output.context("cannot drain the run-queue probe")?.return_value;
            ensure!(count > 0, "the run-queue probe's queue is locked");
            self.drained[queue as usize] += u64::from(count);
            let entries = globals()?.runq_drained_ids.iter().zip(&globals()?.runq_drained);
            for (&id, stats) in entries.take(count as usize).filter(|(_, it)| it.changed != 0) {
                self.add(id, bytemuck::cast_ref(stats));
            }
        }
        Ok(())
    }

    /// Frees the entries of removed cgroups, and returns what the totals have yet to see of each.
    pub fn take_removed(
        &mut self,
        skel: &ProbesSkel,
        keys: RunqKeys,
        is_removed: impl Fn(&Id) -> bool,
    ) -> Result<Vec<(Id, Runq<Histogram>)>> {
        let mut removed = Vec::new();
        let mut add = |id, stats: Option<intf::runq_stats>| {
            stats.inspect(|stats| self.add(id, stats));
            removed.push(id);
        };
        for id in keys.shared.into_iter().filter(&is_removed) {
            add(id, bpf::take(&skel.maps.runq_by_cgroup, &id)?);
        }
        for key in keys.by_cpu.into_iter().filter(|key| is_removed(&key.cgroup_id)) {
            add(key.cgroup_id, bpf::take(&skel.maps.runq_by_cpu, &key)?);
        }
        removed.iter().for_each(|id| _ = self.for_round.remove(id));
        let take = |id| self.for_totals.remove_entry(&id);
        Ok(removed.into_iter().filter_map(take).collect())
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    /// Three waits after a wake-up, and two after a preemption.
    fn entry_of_service(queue_bits: u64) -> intf::runq_stats {
        let mut stats = intf::runq_stats::zeroed();
        (stats.class, stats.total_ns) = (intf::qos_class_CLASS_LATENCY, [700, 50]);
        for (bucket, count) in [(9, 3), (BUCKETS + 40, 2)] {
            stats.buckets[bucket] = count;
            stats.changed |= queue_bits | 1 << (bucket / BUCKETS_PER_BIT);
        }
        // An earlier drain has left this behind.
        stats.buckets[100] = 77;
        stats
    }

    #[test]
    fn the_round_sees_no_waits_from_before_a_cgroup_was_a_service() {
        let mut reader = RunqReader::default();
        reader.add(7, &entry_of_service(IN_OTHERS_QUEUE));
        reader.add(7, &entry_of_service(0));
        let (round, totals) = (&reader.for_round[&7].delays, &reader.for_totals[&7]);
        assert_eq!((round.count(), round.total_ns()), (5, 750));
        assert_eq!([totals.after_wakeup.count(), totals.after_preemption.count()], [6, 4]);
    }
}
