//! Runs a scheduler's real cache against a model of its cluster, in which writes can be delayed or
//! fail.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::{Amount, Context, DesiredState, NodeView, Scheduler};
use crate::config::{Config, SchedulerKind};
use crate::lock;
use crate::protocol::ReportRequest;

pub const NODE: &str = "node";

pub trait Model: Send {
    fn on_report(&mut self, _request: &ReportRequest, _ctx: &Context) {}
    fn view(&self, ctx: &Context) -> Option<NodeView>;
    fn set_desired(&mut self, desired: DesiredState, ctx: &Context);
    /// Starts the cache's next write, if it has one.
    fn send(&mut self, ctx: &Context);
    /// The cluster carries out the oldest write that was sent.
    fn land(&mut self, ctx: &Context);
    /// The write under way gets no answer, and may still land.
    fn time_out(&mut self, ctx: &Context);
    /// Updates the cache with the cluster's current state.
    fn observe(&mut self, has_pending_work: bool, ctx: &Context);
    /// Starts a piece of work, or ends one.
    fn set_running(&mut self, pieces: u64, ctx: &Context);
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
    pub fn with<T>(&self, act: impl FnOnce(&mut dyn Model, &Context) -> T) -> T {
        let now = *lock(&self.clock);
        let ctx = Context { config: &self.config, now, may_evict: false, is_lease_in_doubt: false };
        act(&mut **lock(&self.model), &ctx)
    }
}

impl Scheduler for Simulated {
    fn kind(&self) -> SchedulerKind {
        self.kind
    }

    fn nodes(&self) -> Vec<String> {
        Vec::new()
    }

    fn on_report(&self, request: &ReportRequest) {
        self.with(|model, ctx| model.on_report(request, ctx));
    }

    fn view(&self, _node: &str) -> Option<NodeView> {
        self.with(|model, ctx| model.view(ctx))
    }

    fn set_desired(&self, _node: &str, desired: DesiredState) {
        self.with(|model, ctx| model.set_desired(desired, ctx));
    }

    fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}
