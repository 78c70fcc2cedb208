//! The pure half of a resource. It gets the time and a snapshot and touches nothing, so a recorded
//! day replays in seconds.

use std::collections::BTreeMap;

use giveway_api::{Evidence, Reclaimable, Resources, Vitals};

use super::Settings;
use super::admission::Refusal;
use super::blame::Harm;
use super::eviction::{Evictions, Request};
use super::resume::Resumable;
use crate::engine::Cause;
use crate::model::snapshot::Job;
use crate::model::{Failure, Freeze, Id, IdMap, Limits, Migration, Reasons, Snapshot};

/// No policy sees another's proposal, so none depends on running before another.
pub trait Policy: Resumable {
    /// Takes the steps of the last plan that did not work. All others did.
    fn feedback(&mut self, _failures: &[Failure]) {}

    /// Adds its readings to `vitals`, which is in the order of the snapshot's services. It is not
    /// called for a brief snapshot.
    fn detect(&mut self, _context: &Context, _vitals: &mut [Vitals]) -> Vec<Harm> {
        Vec::new()
    }

    /// `harms` are those that any policy has detected in this round, less those that batch has
    /// turned out not to cause.
    fn plan(&mut self, context: &Context, harms: &[Harm]) -> Proposal;
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// Milliseconds of snapshots so far. Deadlines go by this, which nobody can set.
    pub now: u64,
    pub snapshot: &'a Snapshot,
    pub config: &'a Settings,
    pub jobs: &'a IdMap<&'a Job>,
    pub lent: &'a Reclaimable,
    /// As the last round left them.
    pub evictions: &'a Evictions,
}

impl<'a> Context<'a> {
    pub fn job(&self, id: Id) -> Option<&'a Job> {
        self.jobs.get(&id).copied()
    }

    /// When a job that is asked to leave now must have gone.
    pub fn after_grace(&self) -> u64 {
        self.now + self.config.controller.grace.ms()
    }
}

/// What one policy wants. `Controller::decide` states how proposals are merged.
#[derive(Default)]
pub struct Proposal {
    /// Its resource's own settings and actions, which are taken as they are.
    pub limits: Limits,
    pub reclaim: BTreeMap<Id, u64>,
    pub migration: Option<Migration>,

    /// What it asks of the engine.
    pub cpu_max: BTreeMap<Id, u64>,
    pub freeze: Vec<(Id, Freeze)>,
    pub evict: Vec<Request>,
    /// A need has passed: for one job, or for all.
    pub withdraw: Vec<(Cause, Option<Id>)>,
    pub refuse: Vec<Refusal>,
    /// The most that may be lent.
    pub cpu_millis_max: Option<u64>,
    pub memory_bytes_max: Option<u64>,
    /// Harms that it still has a remedy of its own for. The engine takes no step on these.
    pub handled: Vec<Evidence>,
    pub is_suffering: bool,

    pub resources: Resources,
    pub reasons: Reasons,
}
