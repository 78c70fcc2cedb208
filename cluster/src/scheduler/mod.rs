//! The one thing that the reporter knows of Kubernetes and of YARN, and what those two share.

mod amount;
mod blocker;
mod budget;
mod environment;
mod queue;
mod retry;
#[cfg(test)]
pub mod simulation;
mod tally;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use giveway_api::Removal;

pub use amount::Amount;
pub use blocker::{Halt, LENDING, Reason};
pub use environment::Environment;
pub use queue::{Pace, Queue, Urgency};
pub use retry::RetryTimer;

use crate::config::{Config, SchedulerKind};
use crate::protocol::Letter;

/// No method may wait: a scheduler catches up with its orders at its own pace, so that one that is
/// down holds up nothing else.
pub trait Scheduler: Send + Sync {
    fn kind(&self) -> SchedulerKind;

    /// The nodes on which it has ever advertised capacity, so that silent ones can be found.
    fn nodes(&self) -> Vec<String>;

    /// Each report passes here first.
    fn hear(&self, _letter: &Letter) {}

    /// `None` if it has no such node.
    fn view(&self, node: &str) -> Option<View>;

    /// Replaces the last order for this node. It comes with each report, and each second.
    fn instruct(&self, node: &str, order: Order);

    /// What it cannot do at present.
    fn problems(&self) -> Vec<String>;
}

/// What a scheduler knows of a node.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub labels: Arc<BTreeMap<String, String>>,
    pub advertised: Amount,
    pub allocated: Amount,
    /// The most that it can come to hold there without a new order: it counts the standing order,
    /// and writes whose fate is unknown. `None` if it has yet to find out.
    pub ceiling: Option<Amount>,
    pub appetite: Appetite,
    /// What it does not lend out of its share, even while it is idle.
    pub reserve: Amount,
    /// A reason of its own for which it places no batch work there.
    pub halt: Option<Halt>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Appetite {
    /// It is about to answer for the first time, and may turn out to have borrowed.
    Unheard,
    /// It can place nothing on this node.
    Closed,
    #[default]
    Sated,
    /// Batch work has lately waited for room, somewhere in its cluster.
    Hungry,
}

impl Appetite {
    /// Hunger lasts a while, or each job that comes and goes would resize every node twice.
    pub fn since(waited_at: Option<Instant>, setting: &Setting) -> Appetite {
        let lasts = setting.config.fleet.growth_interval.duration();
        match waited_at.filter(|&time| setting.now <= time + lasts) {
            Some(_) => Appetite::Hungry,
            None => Appetite::Sated,
        }
    }
}

/// What a scheduler's next step depends on, beside its own knowledge.
pub struct Setting<'a> {
    pub config: &'a Config,
    pub now: Instant,
    /// The fleet's cap on evictions has room.
    pub may_evict: bool,
    /// Another replica may have taken over.
    pub is_lease_in_doubt: bool,
}

/// What to advertise of one resource. It is set 5% under the offer, so that a small fall needs no
/// write, and it grows only by a tenth or more, and by `step`. Without a `step` it does not grow.
pub fn damp(advertised: u64, floor: u64, offer: u64, step: Option<u64>) -> u64 {
    let aim = (offer - offer / 20).max(floor);
    let is_worth_it = |step: u64| aim >= advertised.saturating_add(step.max(advertised / 10));
    if advertised > offer.max(floor) || step.is_some_and(is_worth_it) {
        aim
    } else {
        advertised.max(floor)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// What batch may hold in all, or why no more may come.
    pub offer: Result<Amount, Halt>,
    /// What it may go on holding, if the node has said. Beyond that, batch lives on what services need.
    pub keep: Option<Amount>,
    pub removals: Vec<Removal>,
    /// Remove all batch work.
    pub drain: bool,
}

impl Order {
    /// One that asks for no removal.
    pub fn of(offer: Result<Amount, Halt>) -> Order {
        Order { keep: offer.as_ref().ok().copied(), offer, removals: Vec::new(), drain: false }
    }
}
