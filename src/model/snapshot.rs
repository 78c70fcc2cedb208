//! All that the controller knows of one second. It is also the format of a recording.
//!
//! Counts and times are those since the snapshot before. What could not be measured is `None`.

use std::collections::BTreeMap;

use giveway_api::{Mode, Pressure};
use serde::{Deserialize, Serialize};

use super::{Failure, Id, Step};

/// Services' cache counts as their demand up to one part in this of the host. Stale cache can look
/// active for ever, and protecting all of it would squeeze the rest of the host.
const CACHE_PARTS: u64 = 4;
const BRIEF_MS: u64 = 500;

macro_rules! recorded {
    ($($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$about])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }
    )*};
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

recorded! {
    Snapshot {
        at_unix_ms: i64,
        /// By a clock that nobody can set.
        interval_ms: u64,
        /// What held batch back. Only reports use it.
        mode: Option<Mode>,
        cpu: Option<Cpu>,
        memory: Option<Memory>,
        pressure: Option<Pressure>,
        services: Vec<Service>,
        pools: Vec<Pool>,
        /// Those that have processes.
        jobs: Vec<Job>,
        /// Those that did any IO.
        disks: Vec<Disk>,
        /// Those whose rate is known.
        links: Vec<Link>,
        /// Those that batch has lately written to.
        file_systems: Vec<FileSystem>,
        /// Present if resctrl is to be used.
        cache: Option<Cache>,
        /// Empty on a host with one NUMA node.
        nodes: Vec<NumaNode>,
        /// Present if batch is to avoid the rest, which services have to themselves.
        cpus_for_batch: Option<Vec<usize>>,
        /// Each source that could not be read, and why.
        missing: BTreeMap<String, String>,
        /// The steps of the last plan that did not work.
        failures: Vec<Failure>,
        /// The jobs that were let run against the plan, because others waited for their file locks.
        awaited: Vec<Id>,
    }

    /// In thousandths of a CPU.
    Cpu {
        capacity: u64,
        /// The use of everything but batch.
        online: u64,
    }

    /// The host's, in bytes.
    Memory {
        total: u64,
        available: u64,
    }

    /// A cgroup's, in bytes.
    MemoryUsage {
        current: u64,
        /// What the kernel can drop without swapping.
        cache: u64,
        /// The part of that which is in repeated use.
        active_cache: u64,
        /// Files in a tmpfs that no process has mapped. They outlast a kill.
        tmpfs: u64,
    }

    Counters {
        cycles: u64,
        instructions: u64,
        cache_misses: u64,
        /// They are CPU time in nanoseconds, context switches and page faults.
        stand_ins: bool,
    }

    Usage {
        cpu_millis: Option<u64>,
        memory: Option<MemoryUsage>,
        pressure: Option<Pressure>,
        reclaim_stall_ns: Option<u64>,
        counters: Option<Counters>,
    }

    RunqDelay {
        count: u64,
        total_ns: u64,
        behind_batch_ns: u64,
        p99_ns: u64,
    }

    /// A cgroup that is `latency` by a label or rule of its own.
    Service {
        id: Id,
        path: String,
        usage: Usage,
        runq: Option<RunqDelay>,
        /// A `cpu.max` on it, in it or above it ran out.
        hit_own_limit: bool,
        /// The value of its application signal.
        app: Option<f64>,
    }

    /// The top of a subtree that holds only batch.
    Pool {
        id: Id,
        path: String,
        memory: Option<MemoryUsage>,
        /// Processes that the kernel has killed for memory. It is read only when a job has ended.
        oom_kills: u64,
    }

    /// What is throttled, frozen and evicted as one.
    Job {
        id: Id,
        path: String,
        pool: Id,
        priority: i32,
        /// The CPU time that it has had in all: what an eviction would waste.
        work_ms: u64,
        /// It is its orchestrator's to remove.
        is_spared: bool,
        /// An orchestrator has started it, and deletes its scratch files when it ends.
        is_managed: bool,
        /// The private memory of its processes. It is read only while memory is short.
        resident_bytes: Option<u64>,
        /// By NUMA node. It is read only while one is short.
        movable_bytes: BTreeMap<usize, u64>,
        /// Sent and received.
        network_bytes: [u64; 2],
        usage: Usage,
    }

    Disk {
        name: String,
        /// The summed latencies of IO that is not batch's. Here, none counts a wait for `io.max`.
        online_busy_ns: u64,
        online_bytes: u64,
        online_count: u64,
        services: Vec<ServiceIo>,
        batch: Vec<BatchIo>,
        load: Option<DiskLoad>,
    }

    /// As the kernel counts it, after it has split and merged IO into requests.
    DiskLoad {
        requests: u64,
        bytes: u64,
        /// The time for which it had any.
        busy_ms: u64,
    }

    /// Reads and synchronous writes.
    ServiceIo {
        service: Id,
        count: u64,
        p99_ns: u64,
        /// The same, but with few IOs up to the slowest four are left out, as they are mostly chance.
        tail_ns: u64,
        /// The summed latencies, and the part of that which was on the device.
        busy_ns: u64,
        device_ns: u64,
    }

    BatchIo {
        pool: Id,
        job: Option<Id>,
        is_write: bool,
        count: u64,
        bytes: u64,
        busy_ns: u64,
        device_ns: u64,
    }

    Link {
        name: String,
        /// For each second.
        rate_bytes: u64,
        /// Batch's packets may take the detour that paces them.
        is_paced: bool,
        /// Sent and received.
        lanes: [LinkTraffic; 2],
    }

    LinkTraffic {
        online_bytes: u64,
        batch_bytes: u64,
        /// For each second, if batch was paced.
        allowance_bytes: Option<u64>,
    }

    /// Each pair is of bytes and of inodes.
    FileSystem {
        path: String,
        total: [u64; 2],
        available: [u64; 2],
        jobs: Vec<JobSpace>,
        scratch: Vec<Scratch>,
    }

    JobSpace {
        job: Id,
        /// Since the agent's start.
        added: [u64; 2],
        /// The part of that which is in deleted files that it has open.
        unlinked: [u64; 2],
    }

    /// A directory with a project quota.
    Scratch {
        path: String,
        used: [u64; 2],
    }

    /// Batch's, in the last-level cache and to and from memory.
    Cache {
        occupancy_bytes: Option<u64>,
        moved_bytes: Option<u64>,
    }

    /// In bytes.
    NumaNode {
        id: usize,
        total: u64,
        available: u64,
        /// What batch holds there.
        batch: u64,
        /// What was wanted there, and came from another node.
        spilled_bytes: u64,
    }
}

impl NumaNode {
    /// Its part of an amount, by its part of the host's `total`.
    pub fn share_of(&self, amount: u64, total: u64) -> u64 {
        (amount as f64 * self.total as f64 / total.max(1) as f64) as u64
    }
}

impl MemoryUsage {
    /// What only swap or a kill can free.
    pub fn held(&self) -> u64 {
        self.current.saturating_sub(self.cache)
    }
}

impl Snapshot {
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
