//! The whole host's figures, from /proc.

use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::Pressure;
use procfs::{CpuPressure, Current, CurrentSI, IoPressure, KernelStats, Meminfo, MemoryPressure};

use crate::model::snapshot::Memory;
use crate::wire;

#[derive(Default)]
pub struct HostStats {
    /// Since boot, with the number of CPUs that were online.
    idle_ms: Option<(u64, usize)>,
    stalled_us: Option<[u64; 3]>,
}

pub fn online_cpus() -> Result<Vec<usize>> {
    scx_utils::read_cpulist(std::fs::read_to_string("/sys/devices/system/cpu/online")?.trim())
}

/// Parses a list of CPUs or nodes, such as `0-3,8`. The kernel writes `(null)` for some empty ones.
pub fn parse_list(list: &str) -> Vec<usize> {
    scx_utils::read_cpulist(list.trim()).unwrap_or_default()
}

/// The list in a file of sysfs. It is empty if this kernel has no such file.
pub fn read_list(path: &str) -> Vec<usize> {
    parse_list(&std::fs::read_to_string(path).unwrap_or_default())
}

/// The NUMA nodes that have memory.
pub fn memory_nodes() -> Vec<usize> {
    read_list("/sys/devices/system/node/has_memory")
}

pub fn memory() -> Result<Memory> {
    let info = Meminfo::current()?;
    Ok(Memory { total: info.mem_total, available: info.mem_available.context("no MemAvailable")? })
}

/// From the shares of time stalled on CPU, memory and IO. They are rounded to thousandths, which keeps recordings short.
pub fn rounded_pressure(shares: [f32; 3]) -> Pressure {
    let [cpu, memory, io] = shares.map(|share| (share.min(1.0) * 1e3).round() / 1e3);
    wire!(Pressure { cpu: cpu, memory: memory, io: io })
}

impl HostStats {
    /// In thousandths of a CPU. From idle time, which the kernel measures; the rest it samples.
    pub fn busy(&mut self, cpus: usize, interval: Duration) -> Result<Option<u64>> {
        let total = KernelStats::current()?.total;
        let idle_ms = total.idle_ms() + total.iowait_ms().unwrap_or(0);
        let before = self.idle_ms.replace((idle_ms, cpus)).filter(|&(_, were)| were == cpus);
        let idle = before.map(|(ms, _)| idle_ms.saturating_sub(ms) as f64 / interval.as_secs_f64());
        Ok(idle.map(|idle| (cpus as u64 * 1000).saturating_sub(idle as u64)))
    }

    pub fn pressure(&mut self, interval: Duration) -> Result<Option<Pressure>> {
        let now = [
            CpuPressure::current()?.some.total,
            MemoryPressure::current()?.some.total,
            IoPressure::current()?.some.total,
        ];
        let share = |before: [u64; 3], i: usize| {
            now[i].saturating_sub(before[i]) as f32 / interval.as_micros() as f32
        };
        Ok(self
            .stalled_us
            .replace(now)
            .map(|before| rounded_pressure([0, 1, 2].map(|i| share(before, i)))))
    }
}
