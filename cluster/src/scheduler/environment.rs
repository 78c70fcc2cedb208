//! What the reporter provides to every scheduler. It outlives changes of leader.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::Setting;
use super::budget::Budget;
use super::tally::Tally;
use crate::config::{Config, Live};

pub struct Environment {
    pub config: Live,
    pub budget: Budget,
    pub tally: Tally,
    is_lease_in_doubt: AtomicBool,
}

impl Environment {
    pub fn new(config: Live) -> Environment {
        let (budget, tally, is_lease_in_doubt) = Default::default();
        Environment { config, budget, tally, is_lease_in_doubt }
    }

    /// Whether this replica has failed to renew the Lease, so that another may have taken over.
    pub fn is_lease_in_doubt(&self) -> bool {
        self.is_lease_in_doubt.load(Ordering::Relaxed)
    }

    pub fn set_lease_in_doubt(&self, is_in_doubt: bool) {
        self.is_lease_in_doubt.store(is_in_doubt, Ordering::Relaxed);
    }

    pub fn setting<'a>(&self, config: &'a Config) -> Setting<'a> {
        let now = Instant::now();
        Setting {
            config,
            now,
            may_evict: self.budget.spent(now) < config.fleet.evictions_per_minute.0,
            is_lease_in_doubt: self.is_lease_in_doubt(),
        }
    }
}
