//! The whole host's figures, from /proc.

use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::Pressure;
use procfs::{CpuPressure, Current, CurrentSI, IoPressure, KernelStats, MemoryPressure};

use crate::model::snapshot::Memory;
use crate::wire;

#[derive(Default)]
pub struct HostStats {
    /// Each online CPU's, since boot.
    idle_ms: Vec<u64>,
    stalled_us: Option<StallTimes>,
}

/// For how long some task has waited for each resource, in all.
#[derive(Clone, Copy)]
pub struct StallTimes {
    pub cpu: u64,
    pub memory: u64,
    pub io: u64,
}

pub fn online_cpus() -> Result<Vec<usize>> {
    Ok(parse_list(&std::fs::read_to_string("/sys/devices/system/cpu/online")?))
}

/// Parses a list of CPUs or nodes, such as `0-3,8`. The kernel writes `(null)` for some empty ones.
/// scx_utils' parser compiles a regex at each call, which is too slow for each second.
pub fn parse_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// The list in a file of sysfs. It is empty if this kernel has no such file.
pub fn read_list(path: &str) -> Vec<usize> {
    parse_list(&std::fs::read_to_string(path).unwrap_or_default())
}

/// The NUMA nodes that have memory.
pub fn memory_nodes() -> Vec<usize> {
    read_list("/sys/devices/system/node/has_memory")
}

/// procfs puts every line in a map first, which is too slow for each second.
pub fn memory() -> Result<Memory> {
    let info = std::fs::read_to_string("/proc/meminfo")?;
    let bytes = |name: &str| {
        let line = info.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix(" kB"));
        let kib = line.and_then(|number| number.trim().parse::<u64>().ok());
        kib.map(|kib| kib << 10).with_context(|| format!("/proc/meminfo has no {name}"))
    };
    Ok(Memory { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
}

impl StallTimes {
    /// The shares of `span`, in the same unit. They are rounded to thousandths, which keeps recordings short.
    pub fn pressure_since(self, before: StallTimes, span: u64) -> Pressure {
        let share = |now: u64, before: u64| {
            ((now.saturating_sub(before).min(span) * 1000 + span / 2) / span.max(1)) as f32 / 1e3
        };
        wire!(Pressure {
            cpu: share(self.cpu, before.cpu),
            memory: share(self.memory, before.memory),
            io: share(self.io, before.io),
        })
    }
}

impl HostStats {
    /// Each online CPU's idle time in the interval, in thousandths. The kernel measures that, and only samples
    /// the rest. It is `None` at first, and when a CPU has come or gone.
    pub fn idle(&mut self, cpus: usize, interval: Duration) -> Result<Option<Vec<f64>>> {
        let each = KernelStats::current()?.cpu_time;
        let now = each.iter().map(|cpu| cpu.idle_ms() + cpu.iowait_ms().unwrap_or(0)).collect();
        let before = std::mem::replace(&mut self.idle_ms, now);
        let share = |(now, before): (&u64, &u64)| {
            now.saturating_sub(*before) as f64 / interval.as_secs_f64()
        };
        let is_comparable = before.len() == cpus && each.len() == cpus;
        Ok(is_comparable.then(|| self.idle_ms.iter().zip(&before).map(share).collect()))
    }

    pub fn pressure(&mut self, interval: Duration) -> Result<Option<Pressure>> {
        let now = StallTimes {
            cpu: CpuPressure::current()?.some.total,
            memory: MemoryPressure::current()?.some.total,
            io: IoPressure::current()?.some.total,
        };
        Ok(self
            .stalled_us
            .replace(now)
            .map(|before| now.pressure_since(before, interval.as_micros() as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_ranges_and_single_ids_or_is_empty() {
        assert_eq!(parse_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert!(parse_list("(null)\n").is_empty() && parse_list("\n").is_empty());
    }
}
