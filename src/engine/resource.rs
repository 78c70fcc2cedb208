//! The half of a resource that touches the kernel.

use std::time::Duration;

use giveway_api::Protection;

use crate::config::Config;
use crate::kernel::{Journal, View};
use crate::model::{Failure, IdSet, Plan, Snapshot};
use crate::workloads::WorkloadIndex;

/// The agent's loop calls these, so none may wait for a disk, a file system or another process.
pub trait Resource {
    /// Which of its protections this host and config allow.
    fn probe(&self) -> Vec<Protection> {
        Vec::new()
    }

    /// Called at the start, and after each change of config.
    fn configure(&mut self, _config: &Config) {}

    /// Adds its part to a snapshot. It only reads.
    fn collect(&mut self, _workloads: &WorkloadIndex, _snapshot: &mut Snapshot) {}

    /// Takes over what an agent that crashed has left in force, outside the journal's settings.
    fn recover(&mut self, _host: &mut Host) {}

    /// Puts its part of a plan in force, and undoes all else. Returns each step that did not work.
    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure>;

    /// Follows a change that came from outside.
    fn resync(&mut self, _host: &mut Host, _change: Change) {}
}

/// What a resource may change, and through what.
pub struct Host<'a> {
    pub config: &'a Config,
    pub view: View<'a>,
    pub journal: &'a mut Journal,
    /// False in a dry run and at a stop, when everything is to be undone.
    pub is_enforcing: bool,
    /// How long it may wait for a slow write. It is zero until the agent stops.
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    /// The tree, its classes or `Host::is_enforcing`.
    Classes,
    /// Processes may have joined these cgroups.
    Arrivals(&'a IdSet),
    /// None is known, but a second has passed.
    Unknown,
}
