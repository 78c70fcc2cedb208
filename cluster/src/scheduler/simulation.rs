//! A scheduler's real ledger against a model of its cluster, whose writes can lag, fail and land late.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::{Amount, Order, Scheduler, Setting, View};
use crate::config::{Config, SchedulerKind};
use crate::lock;
use crate::protocol::Letter;

pub const NODE: &str = "node";

pub trait Model: Send {
    fn hear(&mut self, _letter: &Letter, _setting: &Setting) {}
    fn view(&self, setting: &Setting) -> Option<View>;
    fn instruct(&mut self, order: Order, setting: &Setting);
    /// Starts the ledger's next write, if it has one.
    fn send(&mut self, setting: &Setting);
    /// The cluster carries out the oldest write that was sent.
    fn land(&mut self, setting: &Setting);
    /// The write under way gets no answer, and may still land.
    fn time_out(&mut self, setting: &Setting);
    /// The ledger learns how things stand.
    fn observe(&mut self, has_waiting_work: bool, setting: &Setting);
    /// Starts a piece of work, or ends one.
    fn set_running(&mut self, pieces: u64, setting: &Setting);
    /// What the cluster really has.
    fn capacity(&self) -> Amount;
}

pub struct Simulated {
    pub kind: SchedulerKind,
    pub model: Mutex<Box<dyn Model>>,
    pub config: Arc<Config>,
    pub clock: Arc<Mutex<Instant>>,
}

/// Each piece of work takes this.
pub const PIECE: Amount = Amount { cpu_millis: 1000, memory_bytes: 1 << 30 };

impl Simulated {
    pub fn with<T>(&self, act: impl FnOnce(&mut dyn Model, &Setting) -> T) -> T {
        let now = *lock(&self.clock);
        let setting =
            Setting { config: &self.config, now, may_evict: false, is_lease_in_doubt: false };
        act(&mut **lock(&self.model), &setting)
    }
}

impl Scheduler for Simulated {
    fn kind(&self) -> SchedulerKind {
        self.kind
    }

    fn nodes(&self) -> Vec<String> {
        Vec::new()
    }

    fn hear(&self, letter: &Letter) {
        self.with(|model, setting| model.hear(letter, setting));
    }

    fn view(&self, _node: &str) -> Option<View> {
        self.with(|model, setting| model.view(setting))
    }

    fn instruct(&self, _node: &str, order: Order) {
        self.with(|model, setting| model.instruct(order, setting));
    }

    fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}
