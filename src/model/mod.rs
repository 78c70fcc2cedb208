//! Plain data: the cgroup tree, classes, what was measured, and what should be in force.

mod classes;
mod coin;
mod failure;
mod plan;
pub mod snapshot;
mod tree;
mod units;

pub use classes::{Assignment, Classes};
pub use coin::toss;
pub use failure::Failure;
pub use plan::{
    CacheLimit, Cap, DiskSetup, Freeze, JobPlan, Limits, LinkLimit, Migration, Plan, Reasons,
    Shaping, Step,
};
pub use snapshot::Snapshot;
pub use tree::{MATCH_CGROUP_PREFIX, Marks, Node, Tree, id_in_path, is_match_cgroup};
pub use units::{Duplex, Space, SpaceKind, TrafficDirection};

/// The kernel's id for a cgroup. It is the directory's inode number, and is never reused.
pub type Id = u64;

/// The kernel chooses ids, so a fast hash is safe.
pub type IdMap<V> = rustc_hash::FxHashMap<Id, V>;
pub type IdSet = rustc_hash::FxHashSet<Id>;

/// The name that a cgroup would have as a systemd unit. Below a service or a scope it has none,
/// because a workload names its own cgroups there, and could pose as any unit.
pub fn unit_of(cgroup: &std::path::Path) -> Option<&std::ffi::OsStr> {
    let mut above = cgroup.ancestors().skip(1).filter(|above| above.parent().is_some());
    cgroup
        .file_name()
        .filter(|_| above.all(|above| above.extension().is_some_and(|e| e == "slice")))
}
