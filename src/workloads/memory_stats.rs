//! How much of each cgroup's memory is cache. memory.stat is costly, so few are read each second.

use crate::kernel::Dir;
use crate::model::snapshot::MemoryUsage;
use crate::model::{Id, IdMap};

const READS: usize = 4;
const FIRST_READS: usize = 64;
/// A reading that is this many snapshots old is taken to be wholly wrong.
const LIFETIME: u64 = 30;
/// One that cannot be out by this much is not worth its cost.
const DOUBT_BYTES_MIN: u64 = 1 << 20;

#[derive(Default)]
pub struct MemoryStats {
    readings: IdMap<Reading>,
    round: u64,
}

struct Reading {
    usage: MemoryUsage,
    /// The rounds in which it was taken, and last asked for.
    taken_in: u64,
    wanted_in: u64,
}

impl MemoryStats {
    /// Given what each cgroup uses now, reads those whose last reading may be furthest out.
    pub fn refresh(
        &mut self,
        current: impl Iterator<Item = (Id, u64)>,
        dir_of: impl Fn(Id) -> Option<Dir>,
    ) {
        self.round += 1;
        let (round, mut unread, mut stale, mut wanted) = (self.round, Vec::new(), Vec::new(), 0);
        for (id, now) in current {
            let Some(last) = self.readings.get_mut(&id) else {
                unread.push((now, id, now));
                continue;
            };
            (last.wanted_in, wanted) = (round, wanted + 1);
            let doubt = now.abs_diff(last.usage.current) + now / LIFETIME * (round - last.taken_in);
            stale.extend((doubt >= DOUBT_BYTES_MIN).then_some((doubt, id, now)));
        }
        if self.readings.len() > wanted {
            self.readings.retain(|_, reading| reading.wanted_in == round);
        }
        for (mut doubts, reads) in [(unread, FIRST_READS), (stale, READS)] {
            if doubts.len() > reads {
                doubts.select_nth_unstable_by(reads, |a, b| b.cmp(a));
            }
            for (_, id, now) in doubts.into_iter().take(reads) {
                let stat = dir_of(id).and_then(|dir| dir.read("memory.stat").ok().flatten());
                let Some(usage) = stat.map(|stat| parse(&stat, now)) else { continue };
                self.readings.insert(id, Reading { usage, taken_in: round, wanted_in: round });
            }
        }
    }

    /// What has come since the reading counts as held, and what has gone as cache.
    pub fn of(&self, id: Id, current: u64) -> Option<MemoryUsage> {
        let then = &self.readings.get(&id)?.usage;
        let cache = then.cache.saturating_sub(then.current.saturating_sub(current)).min(current);
        let (active_cache, tmpfs) = (then.active_cache.min(cache), then.tmpfs.min(current - cache));
        Some(MemoryUsage { current, cache, active_cache, tmpfs })
    }
}

pub fn parse(stat: &str, current: u64) -> MemoryUsage {
    let of = |name: &str| {
        let value = stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.and_then(|value| value.parse::<u64>().ok()).unwrap_or(0)
    };
    MemoryUsage {
        current,
        cache: of("inactive_file") + of("active_file") + of("slab_reclaimable"),
        active_cache: of("active_file"),
        tmpfs: of("shmem").saturating_sub(of("file_mapped")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_is_not_cache() {
        let stat = "anon 10\nfile 70\nshmem 40\nfile_mapped 3\ninactive_file 20\nactive_file 10\nslab_reclaimable 5\n";
        assert_eq!(
            parse(stat, 90),
            MemoryUsage { current: 90, cache: 35, active_cache: 10, tmpfs: 37 }
        );
    }
}
