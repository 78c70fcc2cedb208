//! Which node a scheduler writes to next, and when.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify};

/// After an idle period, this much time's worth of writes may be made at once.
const BURST: Duration = Duration::from_millis(200);

/// The most urgent variant comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// An eviction that the node has requested, and is waiting for with a deadline.
    Request,
    Withdrawal,
    FleetWithdrawal,
    Drain,
    Growth,
    /// Another attempt at an eviction that was refused.
    Retry,
}

/// A priority queue of node names. Nodes of equal urgency are served first in, first out.
#[derive(Default)]
pub struct WorkQueue {
    by_urgency: BTreeMap<(Urgency, u64), String>,
    positions: HashMap<String, (Urgency, u64)>,
    sequence: u64,
}

impl WorkQueue {
    /// A node keeps its place unless its urgency changes.
    pub fn set(&mut self, node: &str, urgency: Option<Urgency>) {
        if urgency == self.positions.get(node).map(|position| position.0) {
            return;
        }
        self.positions.remove(node).and_then(|old| self.by_urgency.remove(&old));
        if let Some(urgency) = urgency {
            self.sequence += 1;
            self.positions.insert(node.to_owned(), (urgency, self.sequence));
            self.by_urgency.insert((urgency, self.sequence), node.to_owned());
        }
    }

    pub fn pop(&mut self) -> Option<String> {
        let (_, node) = self.by_urgency.pop_first()?;
        self.positions.remove(&node);
        Some(node)
    }

    pub fn is_empty(&self) -> bool {
        self.by_urgency.is_empty()
    }
}

/// Hands out work items to several writers, at a limited rate.
#[derive(Default)]
pub struct Throttle {
    next: Mutex<Option<Instant>>,
    has_work: Notify,
}

impl Throttle {
    pub fn wake(&self) {
        self.has_work.notify_one();
    }

    /// Waits for the rate limit before it calls `take`, so that the item is the most urgent at that
    /// time.
    pub async fn next<T>(&self, per_second: impl Fn() -> usize, take: impl Fn() -> Option<T>) -> T {
        let mut next = self.next.lock().await;
        let due = *next.get_or_insert_with(Instant::now);
        tokio::time::sleep_until(due.into()).await;
        loop {
            if let Some(item) = take() {
                let (now, spacing) = (Instant::now(), Duration::from_secs(1) / per_second() as u32);
                *next = Some(due.max(now.checked_sub(BURST).unwrap_or(now)) + spacing);
                return item;
            }
            self.has_work.notified().await;
        }
    }
}
