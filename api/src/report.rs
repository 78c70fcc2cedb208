//! What a node tells its cluster, and the policy that it gets back.

use serde::{Deserialize, Serialize};

use crate::{Mode, Reclaimable};

record! {
    /// One round of the controller, in the little that a cluster needs.
    pub struct NodeReport {
        /// The version of this format.
        pub version: u32,
        /// What holds batch back.
        pub mode: Mode,
        /// The controller only decides. Nobody should act on this report.
        pub dry_run: bool,
        /// What batch may use, including what it uses now.
        pub reclaimable: Reclaimable,
        /// Why the node takes no new batch work, if it does not.
        pub not_admitting_because: Option<String>,
        /// Batch has lately harmed a service, or holds memory or disk space that is short.
        pub suffering: bool,
        /// The worst service's 99th percentile of waits for a CPU, in the last second.
        pub runq_p99_ns: Option<u64>,
        /// The same for disk IO.
        pub io_p99_ns: Option<u64>,
        /// The jobs that an orchestrator should remove.
        pub removals: Vec<Removal>,
        /// The id of the [`Policy`] in force. It is empty if there is none.
        pub policy_id: String,
    }

    /// An [`Eviction`](crate::Eviction), with its evidence in words.
    pub struct Removal {
        /// The job's path.
        pub cgroup: String,
        /// The kernel's id for it.
        pub id: u64,
        /// Why it must go.
        pub why: String,
        /// It must go because it harms a service, and would do so again on this node.
        pub is_harmful: bool,
    }

    /// What a cluster lays over a node's own config. The default changes nothing.
    pub struct Policy {
        /// Differs whenever the rest does.
        pub id: String,
        /// The pool of nodes that it is for.
        pub pool: String,
        /// The part of the CPUs, from 0 to 1, up to which batch may fill the node.
        pub cpu_watermark: Option<f64>,
        /// The same for memory.
        pub memory_watermark: Option<f64>,
        /// Some of the config file's tables, in TOML.
        pub settings: String,
    }
}
