//! Which cgroup is which service or job: the walk over the hierarchy, labels and rules.

mod classify;
mod container_labels;
mod engines;
mod index;
pub mod label_store;
mod match_cgroups;
mod memory_stats;
mod names;
pub mod pod_bounds;
mod rule;
mod scanner;
pub mod selector;
mod unit_labels;
mod usage;
mod walk;
mod watch;

pub use classify::classify;
pub use container_labels::ContainerLabels;
pub use index::{Contents, Workload, WorkloadIndex};
pub use match_cgroups::MatchCgroups;
pub use memory_stats::MemoryStats;
pub use names::Named;
pub use rule::{CommandRule, Rule};
pub use scanner::{Match, Scanner};
pub use unit_labels::UnitLabels;
pub use usage::{UsageMeter, resident_bytes};
pub use walk::walk;
pub use watch::{Watcher, Writes};
