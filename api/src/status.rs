//! What `giveway status --json` prints.
//!
//! Counts and totals run from the agent's start and include descendants, living or removed.
//! Percentiles cover the last 10 to 20 seconds, and are 0 if nothing happened in them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Class, Controller, Protection, Resources, Traffic};

record! {
    /// The state of one node.
    pub struct Status {
        /// The version of this format.
        pub version: u32,
        /// The process that answered.
        pub agent: Agent,
        /// What holds batch back.
        pub scheduler: Scheduler,
        /// What is measured.
        pub probes: Probes,
        /// What the node offers to batch.
        pub reclaimable: Reclaimable,
        /// What the controller has in force.
        pub controller: Controller,
        /// Which protections are active, and why any is not.
        pub protections: Vec<Protection>,
        /// Links, file systems, NUMA nodes and the cache.
        pub resources: Resources,
        /// Every living cgroup, parents before their children.
        pub cgroups: Vec<Cgroup>,
    }

    /// The `giveway run` process.
    pub struct Agent {
        /// Its release.
        pub version: String,
        /// Its process id.
        pub pid: u32,
        /// Time since it started.
        pub uptime_ns: u64,
        /// Why the last reload was refused, while the old config is still in force.
        pub config_error: Option<String>,
    }

    /// The state of the CPU scheduler.
    pub struct Scheduler {
        /// What is in force.
        pub mode: Mode,
        /// Why the mode is `fallback`.
        pub reason: Option<String>,
        /// How often the kernel has unloaded the scheduler, CPU hotplug aside.
        pub ejections: u64,
        /// The kernel's reason for the last of those.
        pub last_ejection: Option<String>,
        /// How often each decision has been taken.
        pub decisions: BTreeMap<String, u64>,
    }

    /// The state of the probes.
    pub struct Probes {
        /// Why disk latency is not measured, if it is not.
        pub disk_missing: Option<String>,
        /// Samples lost because a map was full or memory was short.
        pub dropped_samples: u64,
    }

    /// Capacity that batch may use, including what it uses now.
    pub struct Reclaimable {
        /// Thousandths of a CPU.
        pub cpu_millis: u64,
        /// Bytes of memory.
        pub memory_bytes: u64,
    }

    /// One cgroup, with its descendants.
    pub struct Cgroup {
        /// As in /proc/PID/cgroup. A byte that is not UTF-8 becomes U+FFFD and two hex digits.
        pub path: String,
        /// The kernel's id for it, which is its directory's inode number.
        pub id: u64,
        /// What its orchestrator calls it, such as a pod's `namespace/name`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<String>,
        /// Its class.
        pub class: Class,
        /// Where the class comes from.
        pub origin: Origin,
        /// Why `cpu.idle` would not hold it back, or not fully, without the scheduler.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub warning: Option<String>,
        /// What it uses. Absent until it has been measured.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub usage: Option<Usage>,
        /// Waits for a CPU.
        pub runq: RunQueue,
        /// Disk IO.
        pub io: Io,
        /// Network traffic.
        pub network: Traffic,
        /// What giveway's scheduler did to enforce this cgroup's own `cpu.max`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub throttling: Option<Throttling>,
    }

    /// What a cgroup used, as of the controller's last round.
    pub struct Usage {
        /// CPU time since the cgroup was made. The root's is since the agent's start.
        pub cpu_ns: u64,
        /// Thousandths of a CPU, over that round.
        pub cpu_millis: u64,
        /// Absent without the memory controller.
        pub memory_bytes: Option<u64>,
    }

    /// A distribution of waits.
    pub struct Delay {
        /// How many there were.
        pub count: u64,
        /// Their sum.
        pub total_ns: u64,
        /// The recent median.
        pub p50_ns: u64,
        /// The recent 99th percentile.
        pub p99_ns: u64,
        /// The buckets that are not empty, since the agent's start. Sent only when asked for.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub histogram: Vec<Bucket>,
    }

    /// Waits of at least `from_ns` and less than `below_ns`.
    pub struct Bucket {
        /// The lower bound.
        pub from_ns: u64,
        /// The upper bound.
        pub below_ns: u64,
        /// How many fell in it.
        pub count: u64,
    }

    /// Time spent runnable but not running.
    pub struct RunQueue {
        /// All waits.
        #[serde(flatten)]
        pub all: Delay,
        /// The part of `total_ns` during which batch had the CPU that was waited for.
        pub behind_batch_ns: u64,
        /// Waits that began with a wake-up.
        pub after_wakeup: Delay,
        /// Waits that began with a preemption.
        pub after_preemption: Delay,
    }

    /// Disk IO on all devices.
    pub struct Io {
        /// From submission to completion.
        #[serde(flatten)]
        pub all: Delay,
        /// Bytes read and written.
        pub bytes: u64,
        /// The same, by device and direction.
        pub devices: Vec<DeviceIo>,
    }

    /// Disk IO in one direction on one device.
    pub struct DeviceIo {
        /// The disk's name, as in /sys/block.
        pub device: String,
        /// The direction.
        pub direction: Direction,
        /// Bytes moved.
        pub bytes: u64,
        /// From submission to completion.
        #[serde(flatten)]
        pub all: Delay,
        /// From submission until the device was given it.
        pub queued: Delay,
        /// From then to completion.
        pub on_device: Delay,
    }

    /// What `cpu.stat` would say, were the kernel's fair class enforcing `cpu.max`.
    pub struct Throttling {
        /// Periods in which the cgroup ran.
        pub periods: u64,
        /// Periods in which it ran out of quota.
        pub throttled_periods: u64,
        /// Time from running out to the end of those periods.
        pub throttled_ns: u64,
    }
}

named! {
    /// What holds batch back.
    Mode {
        /// giveway's scheduler, with `cpu.idle` as the fallback.
        SchedExt = "sched_ext",
        /// `cpu.idle` alone.
        Fallback = "fallback",
        /// Nothing: the agent only measures.
        #[default]
        Observe = "observe",
    }

    /// Where a cgroup's class comes from.
    Origin {
        /// Its own attribute.
        Label = "label",
        /// A rule in the config.
        Rule = "rule",
        /// Its nearest ancestor with a label or a rule.
        Inherited = "inherited",
        /// Nothing, so it is normal.
        #[default]
        Default = "default",
    }

    /// The kind of a disk IO.
    Direction {
        /// A read.
        #[default]
        Read = "read",
        /// A write that a task waits for: direct, or forced by a sync.
        Write = "write",
        /// A buffered write, flushed in the background.
        Writeback = "writeback",
    }
}

impl Status {
    /// The cgroup with this path.
    pub fn cgroup(&self, path: &str) -> Option<&Cgroup> {
        self.cgroups.iter().find(|cgroup| cgroup.path == path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_from_a_later_release_can_be_read() {
        let later =
            r#"{"version":1,"new":[],"cgroups":[{"path":"/a","class":"batch","origin":"pod"}]}"#;
        let cgroup = &serde_json::from_str::<Status>(later).unwrap().cgroups[0];
        assert_eq!((cgroup.class, cgroup.origin), (Class::Batch, Origin::Unknown));
    }
}
