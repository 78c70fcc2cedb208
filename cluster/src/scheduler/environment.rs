//! What the reporter provides to every scheduler. It outlives changes of leader.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::Context;
use super::budget::EvictionBudget;
use super::counters::Counters;
use crate::config::{Config, LiveConfig};

pub struct Environment {
    pub config: LiveConfig,
    pub budget: EvictionBudget,
    pub counters: Counters,
    is_lease_in_doubt: AtomicBool,
}

impl Environment {
    pub fn new(config: LiveConfig) -> Environment {
        let (budget, counters, is_lease_in_doubt) = Default::default();
        Environment { config, budget, counters, is_lease_in_doubt }
    }

    /// Whether this replica has failed to renew the Lease, so that another may have taken over.
    pub fn is_lease_in_doubt(&self) -> bool {
        self.is_lease_in_doubt.load(Ordering::Relaxed)
    }

    pub fn set_lease_in_doubt(&self, is_in_doubt: bool) {
        self.is_lease_in_doubt.store(is_in_doubt, Ordering::Relaxed);
    }

    pub fn context<'a>(&self, config: &'a Config) -> Context<'a> {
        let now = Instant::now();
        Context {
            config,
            now,
            may_evict: self.budget.spent(now) < config.fleet.evictions_per_minute.0,
            is_lease_in_doubt: self.is_lease_in_doubt(),
        }
    }
}
