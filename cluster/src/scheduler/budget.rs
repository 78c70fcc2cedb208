//! The cap on evictions, which all schedulers share.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

const MINUTE: Duration = Duration::from_secs(60);

/// The times of the last minute's evictions. A token bucket would allow bursts of twice the cap.
#[derive(Default)]
pub struct EvictionBudget(Mutex<VecDeque<Instant>>);

impl EvictionBudget {
    pub fn spent(&self, now: Instant) -> usize {
        let mut times = lock(&self.0);
        while times.front().is_some_and(|&time| now >= time + MINUTE) {
            times.pop_front();
        }
        times.len()
    }

    pub fn spend(&self, now: Instant) {
        lock(&self.0).push_back(now);
    }

    /// Gives back the budget of an eviction that did not happen.
    pub fn refund(&self, spent_at: Instant) {
        let mut times = lock(&self.0);
        if let Some(index) = times.iter().rposition(|&time| time == spent_at) {
            times.remove(index);
        }
    }
}
