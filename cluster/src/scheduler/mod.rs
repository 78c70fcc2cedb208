//! The one thing that the reporter knows of Kubernetes and of YARN, and what those two share.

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

/// No method may wait: a scheduler catches up with its orders at its own pace, so that one that is
/// down holds up nothing else.
pub trait Scheduler: Send + Sync {
    fn kind(&self) -> SchedulerKind;

    /// The nodes on which it has ever advertised capacity, so that silent ones can be found.
    fn nodes(&self) -> Vec<String>;

    /// Each report passes here first.
    fn on_report(&self, _letter: &ReportRequest) {}

    /// `None` if it has no such node.
    fn view(&self, node: &str) -> Option<NodeView>;

    /// Replaces the last order for this node. It comes with each report, and each second.
    fn set_desired(&self, node: &str, desired: DesiredState);

    /// What it cannot do at present.
    fn problems(&self) -> Vec<String>;
}

/// What a scheduler knows of a node.
#[derive(Clone, Debug, Default)]
pub struct NodeView {
    pub labels: Arc<BTreeMap<String, String>>,
    pub advertised: Amount,
    pub allocated: Amount,
    /// The most that it can come to hold there without a new order: it counts the standing order,
    /// and writes whose fate is unknown. `None` if it has yet to find out.
    pub ceiling: Option<Amount>,
    pub demand: Demand,
    /// What it does not lend out of its share, even while it is idle.
    pub reserve: Amount,
    /// A reason of its own for which it places no batch work there.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Demand {
    /// It is about to answer for the first time, and may turn out to have borrowed.
    Unknown,
    /// It can place nothing on this node.
    Blocked,
    #[default]
    Idle,
    /// Batch work has lately waited for room, somewhere in its cluster.
    Pending,
}

impl Demand {
    /// Hunger lasts a while, or each job that comes and goes would resize every node twice.
    pub fn since(last_pending_at: Option<Instant>, ctx: &Context) -> Demand {
        let lasts = ctx.config.fleet.growth_interval.duration();
        match last_pending_at.filter(|&time| ctx.now <= time + lasts) {
            Some(_) => Demand::Pending,
            None => Demand::Idle,
        }
    }
}

/// What a scheduler's next step depends on, beside its own knowledge.
pub struct Context<'a> {
    pub config: &'a Config,
    pub now: Instant,
    /// The fleet's cap on evictions has room.
    pub may_evict: bool,
    /// Another replica may have taken over.
    pub is_lease_in_doubt: bool,
}

/// What to advertise of one resource. It is set 5% under the offer, so that a small fall needs no
/// write, and it grows only by a tenth or more, and by `step`. Without a `step` it does not grow.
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
    /// What batch may hold in all, or why no more may come.
    pub offer: Result<Amount, Blocker>,
    /// What it may go on holding, if the node has said. Beyond that, batch lives on what services need.
    pub keep: Option<Amount>,
    pub removals: Vec<Removal>,
    /// Remove all batch work.
    pub drain: bool,
}

impl DesiredState {
    /// One that asks for no removal.
    pub fn of(offer: Result<Amount, Blocker>) -> DesiredState {
        DesiredState {
            keep: offer.as_ref().ok().copied(),
            offer,
            removals: Vec::new(),
            drain: false,
        }
    }
}
