//! The link's interface to Kubernetes and YARN. `scheduler::Scheduler` is the reporter's.

use std::path::PathBuf;

use crate::config::Pattern;
use crate::protocol::Confinement;

/// The part of a scheduler's integration that runs on each node, and gives its workloads a class.
/// It works in the background. No method may block, because the link calls them between reports.
pub trait NodePlugin: Send + Sync {
    /// Receives the reason why no new batch work may start on this node, or `None` if it may.
    fn block_admission(&self, _reason: Option<&str>) {}

    /// In a dry run, a plugin gives workloads their classes, and limits or refuses none.
    fn set_dry_run(&self, _is_dry_run: bool) {}

    /// Receives, with each of the reporter's answers, the containers that are to leave.
    fn set_leaving(&self, _containers: &[String]) {}

    /// Returns the faults that the reporter should show in its status.
    fn problems(&self) -> Vec<String> {
        Vec::new()
    }

    /// Returns `None` unless this plugin manages a NodeManager on this node.
    fn confinement(&self) -> Option<Confinement> {
        None
    }
}

/// Finds pods for a plugin whose own daemon runs in one.
pub trait PodLocator: Send + Sync {
    /// Returns the cgroups of the pods whose `namespace/name` matches.
    fn pods_named(&self, pattern: &Pattern) -> Vec<PathBuf>;
}
