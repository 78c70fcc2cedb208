//! The half of a resource that touches the kernel.

use std::time::Duration;

use anyhow::Result;
use giveway_api::Protection;

use super::Settings;
use crate::kernel::cgroup_stats::CgroupStats;
use crate::kernel::controllers::CgroupController;
use crate::kernel::{Journal, Probes, View};
use crate::model::{Failure, Id, IdSet, Plan, Snapshot};
use crate::workloads::WorkloadIndex;

/// The agent's loop calls these, so none may wait for a disk, a file system or another process.
pub trait Resource {
    /// Which of its protections this host and config allow, and why the others are not active.
    fn probe(&self) -> Vec<Protection>;

    /// Takes the config: at the start, and after each change.
    fn configure(&mut self, _config: &Settings, _probes: &mut Probes) {}

    /// Adds its part to a snapshot, which already lists the services, pools and jobs. It only reads.
    fn collect(&mut self, _sources: &Sources, _snapshot: &mut Snapshot) {}

    /// Takes over what an agent that crashed has left in force. The journal does that for knobs.
    fn recover(&mut self, _host: &mut Host) {}

    /// Puts its part of a plan in force, and undoes all else. Returns each step that did not work.
    /// A dry run and a stop pass an empty plan.
    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure>;

    /// Answers a change that came from outside.
    fn resync(&mut self, _host: &mut Host, _change: Change) {}

    /// The cgroup controllers that it needs for anything but knobs. They are not turned off.
    fn controllers(&self) -> Vec<(Id, CgroupController)> {
        Vec::new()
    }

    /// Lifts whatever a dead agent has left to hold batch back. What only protects services stays.
    /// The guard calls it, with no probes and no config.
    fn free_jobs(view: View, journal: &mut Journal) -> Result<()>
    where
        Self: Sized;
}

/// What a resource may read when it collects.
pub struct Sources<'a> {
    pub config: &'a Settings,
    pub view: View<'a>,
    pub workloads: &'a WorkloadIndex,
    pub probes: &'a Probes,
    /// `None` if the walk over the cgroups has failed.
    pub stats: Option<&'a CgroupStats>,
    pub online_cpus: &'a [usize],
}

/// How much the agent may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EnforcementLevel {
    /// Nothing. A stop comes down to this level too.
    Observe,
    /// Classes, and the accounting that is needed to measure them.
    DryRun,
    Full,
}

/// What a resource may change, and through what.
pub struct Host<'a> {
    pub config: &'a Settings,
    pub view: View<'a>,
    pub journal: &'a mut Journal,
    pub level: EnforcementLevel,
    /// False when the last plan is put in force again, after a change of classes.
    pub is_new_plan: bool,
    /// How long it may wait for a slow write. It is zero until the agent stops.
    pub timeout: Duration,
}

impl Host<'_> {
    pub fn is_enforcing(&self) -> bool {
        self.level == EnforcementLevel::Full
    }

    /// Whether it is time for work that is too costly to repeat at each change of classes.
    pub fn is_due(&self) -> bool {
        self.is_new_plan || !self.is_enforcing()
    }
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    /// The tree, its classes or the enforcement level has changed.
    Classes,
    /// Someone has written to the files of these cgroups.
    Writes(&'a IdSet),
    /// Processes may have joined these cgroups.
    Arrivals(&'a IdSet),
    /// No change is known, but a second has passed.
    Periodic,
}
