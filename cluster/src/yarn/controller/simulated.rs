//! A model of one NodeManager, in a cluster that counts vcores.

use std::collections::VecDeque;
use std::time::Instant;

use super::cache::{Listing, NodeManagerCache};
use super::plan::{ResizeOutcome, Step};
use crate::protocol::ReportRequest;
use crate::scheduler::simulation::{Model, NODE};
use crate::scheduler::{Amount, Context, DesiredState, NodeView};
use crate::yarn::YarnAmount;
use crate::yarn::api::{Activity, NodeManager, OvercommitTimeout, SchedulerSettings};

const ID: &str = "node:1";
/// Its minimum is one piece of work.
pub const SETTINGS: SchedulerSettings = SchedulerSettings {
    minimum: YarnAmount { mib: 1024, vcores: 1 },
    maximum: YarnAmount { mib: 2048, vcores: 2 },
    counts_vcores: true,
    can_preempt: true,
    is_fair_scheduler: false,
    filters_applications: false,
};

pub struct YarnModel {
    cache: NodeManagerCache,
    total: YarnAmount,
    sent: VecDeque<YarnAmount>,
    is_waiting_for_answer: bool,
    running: u64,
}

impl YarnModel {
    pub fn new(now: Instant) -> YarnModel {
        YarnModel {
            cache: NodeManagerCache::new(now),
            total: SETTINGS.minimum,
            sent: VecDeque::new(),
            is_waiting_for_answer: false,
            running: 0,
        }
    }
}

impl Model for YarnModel {
    fn on_report(&mut self, request: &ReportRequest, ctx: &Context) {
        self.cache.on_report(NODE, request.yarn.as_ref(), ctx.now);
    }

    fn view(&self, ctx: &Context) -> Option<NodeView> {
        self.cache.view(NODE, ctx)
    }

    fn set_desired(&mut self, desired: DesiredState, ctx: &Context) {
        self.cache.set_desired(NODE, desired, ctx);
    }

    fn send(&mut self, ctx: &Context) {
        if let Some((_, Step::Resize(resize))) = self.cache.next_work(ctx) {
            self.sent.push_back(resize.size);
            self.is_waiting_for_answer = true;
        }
    }

    fn land(&mut self, ctx: &Context) {
        self.total = self.sent.pop_front().unwrap_or(self.total);
        if self.sent.is_empty() && std::mem::take(&mut self.is_waiting_for_answer) {
            self.cache.finish(ID, ResizeOutcome::Resized(OvercommitTimeout::Distant), ctx);
        }
    }

    fn time_out(&mut self, ctx: &Context) {
        if std::mem::take(&mut self.is_waiting_for_answer) {
            self.cache.finish(ID, ResizeOutcome::Failed, ctx);
        }
    }

    fn observe(&mut self, has_pending_work: bool, ctx: &Context) {
        let used = YarnAmount { mib: 1024 * self.running, vcores: self.running };
        let manager = NodeManager {
            id: ID.into(),
            host: NODE.into(),
            total: Some(self.total),
            used,
            ..NodeManager::default()
        };
        let listing = Listing {
            asked_at: ctx.now,
            settings: SETTINGS,
            managers: vec![manager],
            masters: None,
            activity: Activity { has_pending_work, has_applications: false },
        };
        self.cache.update(listing, ctx);
    }

    fn set_running(&mut self, pieces: u64, _: &Context) {
        self.running = pieces;
    }

    fn capacity(&self) -> Amount {
        Amount { cpu_millis: self.total.vcores * 1000, memory_bytes: self.total.mib << 20 }
    }
}
