//! A node's Spark executors. Each is asked to hand over its data before YARN may preempt it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::protocol::Confinement;
use crate::yarn::HAND_OVER_TIMEOUT;
use crate::yarn::container::ContainerId;

/// The link and the ResourceManager may see the same container end this far apart.
const SETTLING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Executors {
    /// Newest first.
    running: Vec<ContainerId>,
    is_first_the_newest_container: bool,
    /// Those that have been asked to leave, and until when each is waited for.
    asked: BTreeMap<ContainerId, Instant>,
    usage_changed_at: Option<Instant>,
}

impl Executors {
    pub fn update(&mut self, report: &Confinement, now: Instant) {
        self.running = report.executors.iter().filter_map(|id| ContainerId::parse(id)).collect();
        self.is_first_the_newest_container = report.is_executor_newest;
        self.asked.retain(|id, until| {
            let is_running = self.running.contains(id);
            if !is_running {
                *until = (now + SETTLING).min(*until);
            }
            is_running || now < *until
        });
    }

    pub fn note_change_of_usage(&mut self, now: Instant) {
        self.usage_changed_at = Some(now);
    }

    /// Whether a preemption could end an executor that has not had its time.
    pub fn is_any_at_risk(&self, now: Instant) -> bool {
        let is_order_unknown = self.usage_changed_at.is_some_and(|time| now < time + SETTLING);
        is_order_unknown && !self.running.is_empty()
            || self.next_preempted().is_some_and(|id| self.is_leaving(id, now))
    }

    pub fn ask(&mut self, id: ContainerId, now: Instant) {
        self.asked.insert(id, now + HAND_OVER_TIMEOUT);
    }

    pub fn leaving(&self, now: Instant) -> impl Iterator<Item = &ContainerId> {
        self.asked.iter().filter(move |(_, until)| now < **until).map(|(id, _)| id)
    }

    pub fn is_leaving(&self, id: &ContainerId, now: Instant) -> bool {
        self.asked.get(id).is_some_and(|&until| now < until)
    }

    pub fn unasked(&self) -> impl Iterator<Item = &ContainerId> {
        self.running.iter().filter(|id| !self.asked.contains_key(id))
    }

    /// The executor that a preemption would end, if it would end one.
    pub fn next_preempted(&self) -> Option<&ContainerId> {
        self.running.first().filter(|_| self.is_first_the_newest_container)
    }
}
