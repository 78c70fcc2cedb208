//! All that the controller knows of one second. It is also the format of a recording.
//!
//! Counts and times are those since the snapshot before. What could not be measured is `None`.

use std::collections::BTreeMap;
use std::sync::Arc;

use giveway_api::{Mode, Pressure};
use serde::{Deserialize, Serialize};

use super::{Duplex, Failure, Id, Space, Step};

/// Services' cache counts as their demand up to one part in this of the host. Stale cache can look
/// active for ever, and protecting all of it would squeeze the rest of the host.
const CACHE_PARTS: u64 = 4;
const BRIEF_MS: u64 = 500;

/// A recording leaves out each field that has its default value.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub at_unix_ms: i64,
    /// By a clock that nobody can set.
    pub interval_ms: u64,
    /// What held batch back. Only reports use it.
    pub mode: Option<Mode>,
    /// Cores have several threads, and the scheduler is loaded, so it can keep batch off them.
    pub has_smt: bool,
    /// A trial has asked that no batch run.
    pub is_paused: bool,
    pub cpu: Option<Cpu>,
    pub memory: Option<Memory>,
    pub pressure: Option<Pressure>,
    pub services: Vec<Service>,
    pub pools: Vec<Pool>,
    /// Cgroups that are not batch, but that count as pools on disks and links.
    pub batch_io: Vec<Pool>,
    /// Those that have processes.
    pub jobs: Vec<Job>,
    /// Those that did any IO.
    pub disks: Vec<Disk>,
    /// Those whose rate is known.
    pub links: Vec<Link>,
    /// Those that batch has lately written to.
    pub file_systems: Vec<FileSystem>,
    /// Present if resctrl is to be used.
    pub cache: Option<Cache>,
    /// Empty on a host with one NUMA node.
    pub nodes: Vec<NumaNode>,
    /// Present if batch is to avoid the rest, which services have to themselves.
    pub cpus_for_batch: Option<Vec<usize>>,
    /// Each source that could not be read, and why.
    pub missing: BTreeMap<String, String>,
    /// The steps of the last plan that did not work.
    pub failures: Vec<Failure>,
    /// The jobs that were let run against the plan, because others waited for their file locks.
    pub awaited: Vec<Id>,
}

/// In thousandths of a CPU.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub capacity: u64,
    /// The use of everything but batch.
    pub online: u64,
}

/// The host's, in bytes.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub total: u64,
    pub available: u64,
}

/// A cgroup's, in bytes.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryUsage {
    pub current: u64,
    /// What the kernel can drop without swapping.
    pub cache: u64,
    /// The part of that which is in repeated use.
    pub active_cache: u64,
    /// Files in a tmpfs that no process has mapped. They outlast a kill.
    pub tmpfs: u64,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub cycles: u64,
    pub instructions: u64,
    pub cache_misses: u64,
    /// They are CPU time in nanoseconds, context switches and page faults.
    pub stand_ins: bool,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_millis: Option<u64>,
    pub memory: Option<MemoryUsage>,
    pub pressure: Option<Pressure>,
    pub reclaim_stall_ns: Option<u64>,
    pub counters: Option<Counters>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunqDelay {
    pub count: u64,
    pub total_ns: u64,
    pub behind_batch_ns: u64,
    pub p99_ns: u64,
}

/// A cgroup that is `latency` by a label or rule of its own.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub id: Id,
    pub path: Arc<str>,
    pub usage: Usage,
    pub runq: Option<RunqDelay>,
    /// A `cpu.max` on it, in it or above it ran out.
    pub hit_own_limit: bool,
    /// The value of its application signal.
    pub app: Option<f64>,
}

/// The top of a subtree that holds only batch.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub id: Id,
    pub path: Arc<str>,
    pub memory: Option<MemoryUsage>,
    /// Processes that the kernel has killed for memory. It is read only when a job has ended.
    pub oom_kills: u64,
}

/// What is throttled, frozen and evicted as one.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: Id,
    pub path: Arc<str>,
    pub pool: Id,
    pub priority: i32,
    /// The CPU time that its cgroup has had in all.
    pub work_ms: u64,
    /// That of the checkpoint from which it was restored.
    pub earlier_work_ms: u64,
    pub can_checkpoint: bool,
    /// By its profile, it will be evicted before its end in any case.
    pub cannot_finish: bool,
    /// systemd is stopping it. This is looked for only in jobs that are held back.
    pub is_stopping: bool,
    /// It is its orchestrator's to remove.
    pub is_spared: bool,
    /// An orchestrator has started it, and deletes its scratch files when it ends.
    pub is_managed: bool,
    /// The private memory of its processes. It is read only while memory is short.
    pub resident_bytes: Option<u64>,
    /// By NUMA node. It is read only while one is short.
    pub movable_bytes: BTreeMap<usize, u64>,
    pub network_bytes: Duplex<u64>,
    pub usage: Usage,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub name: String,
    /// The summed latencies of IO that is not batch's. Here, none counts a wait for `io.max`.
    pub online_busy_ns: u64,
    pub online_bytes: u64,
    pub online_count: u64,
    pub services: Vec<ServiceIo>,
    pub batch: Vec<BatchIo>,
    pub load: Option<DiskLoad>,
}

/// As the kernel counts it, after it has split and merged IO into requests.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskLoad {
    pub requests: u64,
    pub bytes: u64,
    /// The time for which it had any.
    pub busy_ms: u64,
}

/// Reads and synchronous writes.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceIo {
    pub service: Id,
    pub count: u64,
    pub p99_ns: u64,
    /// The same, but with few IOs up to the slowest four are left out, as they are mostly chance.
    pub tail_ns: u64,
    /// The summed latencies, and the part of that which was on the device.
    pub busy_ns: u64,
    pub device_ns: u64,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchIo {
    pub pool: Id,
    pub job: Option<Id>,
    pub is_write: bool,
    pub count: u64,
    pub bytes: u64,
    pub busy_ns: u64,
    pub device_ns: u64,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub name: String,
    /// For each second.
    pub rate_bytes: u64,
    /// Batch's packets may take the pacing path.
    pub is_paced: bool,
    pub lanes: Duplex<LinkTraffic>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkTraffic {
    pub online_bytes: u64,
    pub batch_bytes: u64,
    /// For each second, if batch was paced.
    pub allowance_bytes: Option<u64>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileSystem {
    pub path: String,
    pub total: Space,
    pub available: Space,
    pub jobs: Vec<JobSpace>,
    pub scratch: Vec<Scratch>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpace {
    pub job: Id,
    /// Since the agent's start.
    pub added: Space,
    /// The part of that which is in deleted files that it has open.
    pub unlinked: Space,
}

/// A directory with a project quota.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scratch {
    pub path: String,
    pub used: Space,
}

/// Batch's, in the last-level cache and to and from memory.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    pub occupancy_bytes: Option<u64>,
    pub moved_bytes: Option<u64>,
}

/// In bytes.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NumaNode {
    pub id: usize,
    pub total: u64,
    pub available: u64,
    /// What batch holds there.
    pub batch: u64,
    /// What was wanted there, and came from another node.
    pub spilled_bytes: u64,
}

impl NumaNode {
    /// Its part of an amount, by its part of the host's `total`.
    pub fn share_of(&self, amount: u64, total: u64) -> u64 {
        (amount as f64 * self.total as f64 / total.max(1) as f64) as u64
    }
}

impl Job {
    /// The CPU time that an eviction would waste. A checkpoint takes time.
    pub fn loss_ms(&self, has_grace: bool) -> u64 {
        let is_free = self.cannot_finish || self.can_checkpoint && has_grace;
        if is_free { 0 } else { self.work_ms.saturating_add(self.earlier_work_ms) }
    }
}

impl MemoryUsage {
    /// What only swap or a kill can free.
    pub fn held(&self) -> u64 {
        self.current.saturating_sub(self.cache)
    }
}

impl Snapshot {
    /// Those whose disk and network traffic is batch's.
    pub fn io_pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.iter().chain(&self.batch_io)
    }

    /// The CPU use of all jobs together, in thousandths.
    pub fn batch_millis(&self) -> u64 {
        self.jobs.iter().filter_map(|job| job.usage.cpu_millis).fold(0, u64::saturating_add)
    }

    pub fn seconds(&self) -> f64 {
        self.interval_ms.max(1) as f64 / 1e3
    }

    /// An alarm has brought it forward, so its rates and percentiles say little.
    pub fn is_brief(&self) -> bool {
        self.interval_ms < BRIEF_MS
    }

    pub fn has_failed(&self, step: Step, cgroup: Id) -> bool {
        self.failures.iter().any(|failure| (failure.step, failure.cgroup) == (step, Some(cgroup)))
    }

    /// Batch with no memory controller counts as online, which errs towards lending less.
    pub fn held_by_batch(&self) -> u64 {
        let footprints = self.pools.iter().filter_map(|pool| pool.memory.as_ref());
        footprints.map(MemoryUsage::held).fold(0, u64::saturating_add)
    }

    /// Notes why a source could not be read, if so.
    pub fn unless_missing<T>(&mut self, source: &str, reading: anyhow::Result<T>) -> Option<T> {
        reading.map_err(|why| self.missing.insert(source.to_owned(), format!("{why:#}"))).ok()
    }

    /// One kind of services' cache: all that there is, and the part that counts.
    pub fn service_cache(&self, memory: &Memory, kind: fn(&MemoryUsage) -> u64) -> (u64, u64) {
        let footprints = self.services.iter().filter_map(|service| service.usage.memory.as_ref());
        let all = footprints.map(kind).fold(0, u64::saturating_add);
        (all, all.min(memory.total / CACHE_PARTS))
    }

    pub fn active_cache(&self, memory: &Memory) -> u64 {
        self.service_cache(memory, |memory_usage| memory_usage.active_cache).1
    }

    /// What everything but batch needs.
    pub fn online_memory(&self, memory: &Memory) -> u64 {
        let in_use = memory.total.saturating_sub(memory.available);
        in_use.saturating_sub(self.held_by_batch()).saturating_add(self.active_cache(memory))
    }
}
