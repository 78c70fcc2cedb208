//! When something that keeps failing may be tried again.

use std::time::{Duration, Instant};

use giveway_common::backoff::Backoff;

pub struct RetryTimer {
    backoff: Backoff,
    attempts: u32,
    due_at: Option<Instant>,
}

impl RetryTimer {
    pub fn new(min: Duration, max: Duration) -> RetryTimer {
        RetryTimer { backoff: Backoff::new(min, max), attempts: 0, due_at: None }
    }

    /// Counts an attempt, and delays the next one.
    pub fn back_off(&mut self, now: Instant) {
        self.attempts = self.attempts.saturating_add(1);
        self.due_at = Some(now + self.backoff.next_delay());
    }

    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due_at.is_none_or(|time| now >= time)
    }
}
