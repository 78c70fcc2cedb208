//! Divides one node's offer between two schedulers.
//!
//! Each is offered only what the other can no longer allocate. Capacity therefore moves in two
//! steps, and a scheduler that is down keeps what it had without blocking the other.

use crate::scheduler::{Amount, Demand, NodeView};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    pub offer: Amount,
    /// How much it may keep allocated. Borrowed capacity is returned as work ends, without
    /// evictions.
    pub keep: Amount,
}

/// `share` is this scheduler's fraction of `lent`, from 0 to 1. The rest belongs to the other.
pub fn portion(
    lent: Amount,
    share: f64,
    may_borrow: bool,
    own: &NodeView,
    other: &NodeView,
) -> Portion {
    let less = |held: Amount| lent.minus(held);
    let owned = lent.times(share);
    let needs = |idle: &NodeView, owned| idle.allocated.max(idle.reserve).min(owned);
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
    Portion { offer: target.min(free), keep: owned.max(less(other.allocated)) }
}
