//! What the node controller has decided, and why.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Resources;

/// The [`Restraint::cgroup`] of a limit that is on no one cgroup.
pub const ALL_BATCH: &str = "all batch";

record! {
    /// What the controller has in force.
    pub struct Controller {
        /// It decides, and changes nothing. Nobody should act on its decisions either.
        pub dry_run: bool,
        /// Whether the node takes new batch work.
        pub admitting: bool,
        /// Why it does not.
        pub not_admitting_because: Option<String>,
        /// What holds batch cgroups back, beyond the scheduler.
        pub restraints: Vec<Restraint>,
        /// The jobs that an orchestrator should remove.
        pub evictions: Vec<Eviction>,
        /// Each source that cannot be read, with the reason.
        pub missing: BTreeMap<String, String>,
        /// Changes that the kernel refused.
        pub problems: Vec<String>,
        /// How often each [`Action`] has been decided.
        pub actions: BTreeMap<String, u64>,
    }

    /// One limit on one batch cgroup, or on all.
    pub struct Restraint {
        /// Its path, or [`ALL_BATCH`].
        pub cgroup: String,
        /// The kind of limit.
        pub action: Action,
        /// The limit, in words.
        pub detail: String,
    }

    /// A request to remove a batch job.
    pub struct Eviction {
        /// Its path.
        pub cgroup: String,
        /// The kernel's id for it.
        pub id: u64,
        /// Why it must go.
        pub evidence: Evidence,
        /// When the agent will kill it, in milliseconds since 1970.
        pub deadline_unix_ms: i64,
    }

    /// What `giveway explain --json` prints.
    pub struct Explanation {
        /// The version of this format.
        pub version: u32,
        /// The time that it is of, in milliseconds since 1970, if it comes from the history.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub at_unix_ms: Option<i64>,
        /// What is in force.
        pub controller: Controller,
        /// How the CPU on offer comes about, in thousandths of a CPU.
        pub cpu: Option<Budget>,
        /// How the memory on offer comes about, in bytes.
        pub memory: Option<Budget>,
        /// The whole host's pressure.
        pub pressure: Option<Pressure>,
        /// Links, file systems, NUMA nodes and the cache.
        pub resources: Resources,
        /// Each service's last second.
        pub services: Vec<Vitals>,
        /// The last 256 decisions, oldest first.
        pub decisions: Vec<Decision>,
    }

    /// One resource of the node.
    pub struct Budget {
        /// All that there is.
        pub capacity: u64,
        /// What everything but batch uses now.
        pub online: u64,
        /// The most that it is expected to use in the next hour, with the margin.
        pub predicted: u64,
        /// What is never lent.
        pub reserve: u64,
        /// The part of the rest that may be lent: a half with no history, and 1 with a day's.
        pub confidence: f64,
        /// What is lent.
        pub reclaimable: u64,
    }

    /// The part of the time in which some task waited, from the kernel's PSI.
    pub struct Pressure {
        /// For a CPU.
        pub cpu: f32,
        /// For memory.
        pub memory: f32,
        /// For IO.
        pub io: f32,
    }

    /// How a service fares. What could not be measured is absent.
    pub struct Vitals {
        /// Its path.
        pub cgroup: String,
        /// The CPU that it uses, in thousandths.
        pub cpu_millis: Option<u64>,
        /// The memory that it uses.
        pub memory_bytes: Option<u64>,
        /// Its pressure.
        pub pressure: Option<Pressure>,
        /// Each signal that it has, against its threshold.
        pub signals: Vec<Evidence>,
    }

    /// One step that the controller took.
    pub struct Decision {
        /// When, in milliseconds since 1970.
        pub at_unix_ms: i64,
        /// What kind of step.
        pub action: Action,
        /// The batch cgroup that it applies to, if it is only one.
        pub cgroup: Option<String>,
        /// The step, in words.
        pub detail: String,
        /// The measurement behind it.
        pub evidence: Option<Evidence>,
    }

    /// A measurement, against the threshold that it is held to.
    pub struct Evidence {
        /// What was measured. It also says in which unit.
        pub signal: Signal,
        /// The service that it was measured on, unless it is of the whole host.
        pub service: Option<String>,
        /// The disk, link, file system or NUMA node that it was measured on.
        pub device: Option<String>,
        /// The measurement.
        pub measured: f64,
        /// Absent while a baseline is being learned.
        pub threshold: Option<f64>,
        /// The jobs responsible, the most responsible first.
        pub culprits: Vec<Culprit>,
    }

    /// A batch job's part in some harm.
    pub struct Culprit {
        /// Its path.
        pub cgroup: String,
        /// Its share of batch's use of the resource, from 0 to 1.
        pub share: f64,
    }
}

named! {
    /// A kind of step.
    Action {
        /// Take no new batch work.
        #[default]
        StopAdmitting = "stop_admitting",
        /// Take new batch work again.
        Admit = "admit",
        /// Lower a job's `cpu.max`.
        Throttle = "throttle",
        /// Raise it, or thaw the job.
        Ease = "ease",
        /// Freeze a job.
        Freeze = "freeze",
        /// Let a job run freely.
        Release = "release",
        /// Give up, because holding batch back did not help.
        Acquit = "acquit",
        /// Ask the orchestrator to remove a job.
        RequestEviction = "request_eviction",
        /// Take that request back.
        WithdrawEviction = "withdraw_eviction",
        /// Kill a job.
        Kill = "kill",
        /// Try a limit on a disk, to see whether services' IO is faster with it.
        SoundDisk = "sound_disk",
        /// Keep a disk's own queue short with `io.cost`, or lower that limit.
        LimitDisk = "limit_disk",
        /// Take that limit or that scheduler away.
        ReleaseDisk = "release_disk",
        /// Stop batch's memory from growing, and take back its cache.
        CapMemory = "cap_memory",
        /// Pace batch on a link that online traffic uses.
        YieldLink = "yield_link",
        /// Batch has the link again, or no longer wants it.
        ReleaseLink = "release_link",
        /// Give batch less of the cache and of memory bandwidth.
        NarrowCache = "narrow_cache",
        /// Give it more again.
        WidenCache = "widen_cache",
        /// Move a job's memory to another NUMA node.
        Migrate = "migrate",
        /// Keep batch off the CPUs that services have to themselves.
        AvoidCpus = "avoid_cpus",
        /// Give a disk a scheduler that serves batch last.
        PrioritizeDisk = "prioritize_disk",
        /// Keep batch off the other hardware threads of the cores that run a service.
        ReserveCores = "reserve_cores",
        /// Let batch use them again.
        ShareCores = "share_cores",
    }

    /// Something that is measured.
    Signal {
        /// The 99th percentile of waits for a CPU, in seconds.
        #[default]
        RunqP99 = "runq_p99",
        /// The 99th percentile of reads and synchronous writes, in seconds.
        IoP99 = "io_p99",
        /// Seconds a second spent in direct reclaim.
        ReclaimStall = "reclaim_stall",
        /// Cycles for each instruction.
        Cpi = "cpi",
        /// The service's own series, in its own unit.
        App = "app",
        /// Bytes that the host can give out. Here, less is worse.
        MemoryAvailable = "memory_available",
        /// 1 while a time window is open, and 0 otherwise.
        Window = "window",
        /// Bytes a second that a link carries for everything but batch. It has no threshold.
        OnlineTraffic = "online_traffic",
        /// Bytes that a file system can still take. Less is worse.
        SpaceAvailable = "space_available",
        /// Files that it can still take. Less is worse.
        InodesAvailable = "inodes_available",
    }
}
