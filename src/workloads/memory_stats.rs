//! How much of each cgroup's memory is cache. memory.stat is costly, so few are read each second.

use crate::kernel::Dir;
use crate::model::snapshot::MemoryUsage;
use crate::model::{Id, IdMap};

const READS: usize = 4;
const FIRST_READS: usize = 64;
/// A reading that is this many snapshots old is taken to be wholly wrong.
const LIFETIME: u64 = 30;

#[derive(Default)]
pub struct MemoryStats {
    /// The last reading of each, and its age.
    readings: IdMap<(MemoryUsage, u64)>,
}

impl MemoryStats {
    /// Given what each cgroup uses now, reads those whose last reading may be furthest out.
    pub fn refresh(&mut self, current: &IdMap<u64>, dir_of: impl Fn(Id) -> Option<Dir>) {
        self.readings.retain(|id, (_, age)| {
            *age += 1;
            current.contains_key(id)
        });
        let (mut unread, mut stale) = (Vec::new(), Vec::new());
        for (&id, &now) in current {
            match self.readings.get(&id) {
                None => unread.push((now, id)),
                Some((then, age)) => {
                    stale.push((now.abs_diff(then.current) + now / LIFETIME * age, id));
                }
            }
        }
        for (mut doubts, reads) in [(unread, FIRST_READS), (stale, READS)] {
            if doubts.len() > reads {
                doubts.select_nth_unstable_by(reads, |a, b| b.cmp(a));
            }
            for (_, id) in doubts.into_iter().take(reads) {
                let stat = dir_of(id).and_then(|dir| dir.read("memory.stat").ok().flatten());
                self.readings.extend(stat.map(|stat| (id, (parse(&stat, current[&id]), 0))));
            }
        }
    }

    /// What has come since the reading counts as held, and what has gone as cache.
    pub fn of(&self, id: Id, current: u64) -> Option<MemoryUsage> {
        let (then, _) = self.readings.get(&id)?;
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
