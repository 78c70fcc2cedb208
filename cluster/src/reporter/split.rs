//! One node's offer, divided between two schedulers.
//!
//! Each is offered only what the other can no longer give out. So capacity moves in two steps, and
//! a scheduler that is down keeps what it had and holds up nothing else.

use crate::scheduler::{Amount, Demand, NodeView};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    pub offer: Amount,
    /// What it may go on holding. A loan comes back as work ends, and no work is lost for it.
    pub keep: Amount,
}

/// `share` is the part of `lent` that is its own, from 0 to 1. The rest is the other's.
pub fn portion(
    lent: Amount,
    share: f64,
    may_borrow: bool,
    own: &NodeView,
    other: &NodeView,
) -> Portion {
    let less = |held: Amount| lent.zip(held, u64::saturating_sub);
    let owned = lent.zip(lent, |whole, _| (whole as f64 * share) as u64);
    let needs = |idle: &NodeView, owned| idle.allocated.max(idle.reserve).zip(owned, u64::min);
    let target = match (own.demand, other.demand) {
        (Demand::Blocked, _) => Amount::default(),
        (_, Demand::Blocked | Demand::Unknown) if may_borrow => lent,
        (Demand::Pending, Demand::Idle) if may_borrow => less(needs(other, less(owned))),
        (Demand::Idle, Demand::Pending) if may_borrow => needs(own, owned),
        _ => owned,
    };
    let free = match other.ceiling {
        Some(ceiling) => less(ceiling),
        None if other.demand == Demand::Unknown => own.advertised,
        None => owned,
    };
    Portion { offer: target.zip(free, u64::min), keep: owned.zip(less(other.allocated), u64::max) }
}
