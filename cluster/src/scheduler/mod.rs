//! The reporter's interface to Kubernetes and YARN, and the code that their controllers share.

mod amount;
mod blocker;
mod budget;
mod counters;
mod environment;
mod queue;
mod retry;
#[cfg(test)]
pub mod simulation;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use giveway_api::Removal;

pub use amount::Amount;
pub use blocker::{Blocker, LENDING, Reason};
pub use environment::Environment;
pub use queue::{Throttle, Urgency, WorkQueue};
pub use retry::RetryTimer;

use crate::config::{Config, SchedulerKind};
use crate::protocol::ReportRequest;

/// A cluster scheduler, as the reporter sees it. No method may block: each scheduler reconciles in
/// the background, so that one that is down does not delay the other.
pub trait Scheduler: Send + Sync {
    fn kind(&self) -> SchedulerKind;

    /// The nodes that it manages, so that silent ones can be found.
    fn nodes(&self) -> Vec<String>;

    /// Receives each report before the node's desired state is computed.
    fn on_report(&self, _request: &ReportRequest) {}

    /// Returns `None` if the scheduler has no such node.
    fn view(&self, node: &str) -> Option<NodeView>;

    /// Replaces the node's desired state. It is called for each report and at each resync.
    fn set_desired(&self, node: &str, desired: DesiredState);

    /// The containers that the node's link is to ask to leave.
    fn leaving(&self, _node: &str) -> Vec<String> {
        Vec::new()
    }

    /// Returns the scheduler's current faults.
    fn problems(&self) -> Vec<String>;
}

/// What a scheduler knows of a node.
#[derive(Clone, Debug, Default)]
pub struct NodeView {
    pub labels: Arc<BTreeMap<String, String>>,
    pub advertised: Amount,
    pub allocated: Amount,
    /// The most that the scheduler could allocate on the node without a new desired state, counting
    /// writes whose outcome is unknown. It is `None` until the scheduler knows.
    pub ceiling: Option<Amount>,
    pub demand: Demand,
    /// The part of its share that the other scheduler may not borrow, even while this one is idle.
    pub reserve: Amount,
    /// The scheduler's own reason for placing no batch work on the node.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Demand {
    /// The scheduler has not responded yet, and may turn out to have borrowed capacity.
    Unknown,
    /// The scheduler cannot place work on this node.
    Blocked,
    #[default]
    Idle,
    /// Batch work has recently been pending somewhere in the scheduler's cluster.
    Pending,
}

impl Demand {
    /// Demand stays `Pending` for a while, or each short job would resize every node twice.
    pub fn since(last_pending_at: Option<Instant>, ctx: &Context) -> Demand {
        let lasts = ctx.config.fleet.growth_interval.duration();
        match last_pending_at.filter(|&time| ctx.now <= time + lasts) {
            Some(_) => Demand::Pending,
            None => Demand::Idle,
        }
    }
}

/// The inputs of a reconcile, other than the scheduler's own cache.
pub struct Context<'a> {
    pub config: &'a Config,
    pub now: Instant,
    /// The fleet's cap on evictions has room.
    pub may_evict: bool,
    /// Another replica may have taken over.
    pub is_lease_in_doubt: bool,
}

/// Returns how much of one resource to advertise. The target is 5% under the offer, so that a small
/// decrease needs no write. Growth must be at least a tenth and at least `step`. Without a `step`,
/// there is no growth.
pub fn with_hysteresis(advertised: u64, floor: u64, offer: u64, step: Option<u64>) -> u64 {
    let target = (offer - offer / 20).max(floor);
    let is_worth_it = |step: u64| target >= advertised.saturating_add(step.max(advertised / 10));
    if advertised > offer.max(floor) || step.is_some_and(is_worth_it) {
        target
    } else {
        advertised.max(floor)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DesiredState {
    /// The total that batch work may be allocated, or the reason why no more may start.
    pub offer: Result<Amount, Blocker>,
    /// How much may stay allocated, if the node has reported it. Anything more is capacity that
    /// services need.
    pub keep: Option<Amount>,
    pub removals: Vec<Removal>,
    /// Remove all batch work.
    pub drain: bool,
}

impl DesiredState {
    /// Returns a desired state that evicts nothing.
    pub fn of(offer: Result<Amount, Blocker>) -> DesiredState {
        DesiredState {
            keep: offer.as_ref().ok().copied(),
            offer,
            removals: Vec::new(),
            drain: false,
        }
    }
}
