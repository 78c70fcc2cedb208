//! Decides the next step for one NodeManager. It does no I/O, so the same state and time always give
//! the same step.

mod executors;
mod fair;
mod reclaim;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use executors::Executors;

use super::units::Units;
use crate::scheduler::{Blocker, Context, DesiredState, Reason, RetryTimer, Urgency};
use crate::yarn::YarnAmount;
use crate::yarn::api::{NodeManager, NodeManagerState, OvercommitTimeout, SchedulerSettings};
use crate::yarn::container::ContainerId;

/// A change is queued in the ResourceManager, and a list asked for any sooner may not show it.
const PROPAGATION_DELAY: Duration = Duration::from_millis(500);
/// A request that got no answer may still be carried out.
const IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(30);
/// For this long, an overcommit deadline that giveway has set is certain to be distant.
const DISTANT_DEADLINE_TTL: Duration = Duration::from_secs(24 * 3600);
/// The pause between preemptions doubles each time that one of them frees nothing.
const PREEMPTION_RETRY_MIN: Duration = Duration::from_secs(2);
const PREEMPTION_RETRY_MAX: Duration = Duration::from_secs(512);
const RETRY_MIN: Duration = Duration::from_millis(500);
const RETRY_MAX: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct NodeManagerEntry {
    pub manager: NodeManager,
    /// This is `None` if giveway does not manage its size.
    pub desired: Option<DesiredState>,
    /// The size that the resize in progress asks for.
    pub writing: Option<YarnAmount>,
    /// The size that it must keep, if it is an [anchor](super::anchor).
    pub anchored: Option<YarnAmount>,
    pub executors: Executors,
    /// The last list was asked for after its last change.
    is_listed: bool,
    /// The vcores that it has lost only so that its memory can shrink safely.
    reopen_vcores: Option<u64>,
    /// The masters on it, if they have been listed since its last change.
    masters: Option<Vec<ContainerId>>,
    written_at: Option<Instant>,
    /// Covers recent writes that a list may not show yet.
    in_flight: Option<SizeBound>,
    /// Since when it has used more than it may keep.
    excess_since: Option<Instant>,
    /// Containers that the node still asks to remove, but that have ended or are masters.
    exempt: BTreeSet<ContainerId>,
    /// Its usage when it was last found to run only masters.
    used_by_masters: Option<YarnAmount>,
    preemptions: Option<PreemptionAttempts>,
    /// When its overcommit deadline was made distant, if nobody can have changed it since.
    deadline_set_at: Option<Instant>,
    /// When to make its deadline distant again, if it may ever have had one.
    renew_deadline_at: Option<Instant>,
    /// This is present if the last write failed.
    write_retry: Option<RetryTimer>,
    /// It has been seen at the minimum size since its node stopped reporting.
    reached_minimum: bool,
}

/// A size that a NodeManager may still have for a while, although no list shows it.
#[derive(Clone, Copy)]
pub struct SizeBound {
    pub size: YarnAmount,
    pub until: Instant,
}

/// The preemptions that have been made since the NodeManager's usage last changed.
struct PreemptionAttempts {
    used: YarnAmount,
    retry: RetryTimer,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Resize(Resize),
    /// Has the node's link ask an executor to leave.
    Decommission {
        executor: ContainerId,
        why: String,
    },
}

#[derive(Debug, PartialEq)]
pub struct Resize {
    /// The size at which the NodeManager is left.
    pub size: YarnAmount,
    pub overcommit: OvercommitTimeout,
    pub preemption: Option<Preemption>,
    reopen_vcores: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub struct Preemption {
    /// A size that is too small by one container.
    pub size: YarnAmount,
    /// The container that the node wants removed. YARN preempts any newer ones first.
    pub victim: Option<ContainerId>,
    pub why: String,
}

pub enum ResizeOutcome {
    Resized(OvercommitTimeout),
    /// With the timeout of its last write.
    Preempted(OvercommitTimeout),
    /// The victim had already ended, so nothing was done.
    Ended(ContainerId),
    Failed,
}

impl NodeManagerEntry {
    /// `asked_at` is when the list was asked for.
    pub fn update(
        &mut self,
        mut manager: NodeManager,
        masters: Option<Vec<ContainerId>>,
        asked_at: Instant,
    ) {
        let is_up_to_date = self.writing.is_none()
            && self.written_at.is_none_or(|time| asked_at >= time + PROPAGATION_DELAY);
        if is_up_to_date {
            self.in_flight.take_if(|bound| asked_at >= bound.until);
            self.deadline_set_at.take_if(|_| {
                (manager.total, manager.state) != (self.manager.total, NodeManagerState::Running)
            });
            self.preemptions.take_if(|attempts| attempts.used != manager.used);
        } else {
            manager.total = self.manager.total;
        }
        if manager.used != self.manager.used {
            self.executors.note_change_of_usage(asked_at);
        }
        self.is_listed = is_up_to_date;
        (self.manager, self.masters) = (manager, masters.filter(|_| is_up_to_date));
        if let Some(masters) = &self.masters {
            self.exempt.extend(masters.iter().cloned());
            self.used_by_masters =
                (masters.len() >= self.manager.containers).then_some(self.manager.used);
        }
    }

    /// Updates the timers. Call it whenever the observed or the desired state changes.
    pub fn observe(&mut self, settings: &SchedulerSettings, ctx: &Context) {
        let (units, now) = (Units::of(settings, &ctx.config.yarn), ctx.now);
        let anchored = units.amount(self.anchored.unwrap_or_default());
        let used = units.amount(self.manager.used);
        let is_over = self
            .desired
            .as_ref()
            .and_then(|desired| desired.keep)
            .is_some_and(|keep| !keep.max(anchored).covers(used));
        self.excess_since = is_over.then(|| self.excess_since.unwrap_or(now));
        let removal_requests =
            BTreeSet::from_iter(self.removal_requests().map(|(container, _)| container));
        self.exempt.retain(|container| removal_requests.contains(container));
        let is_closed = |total: YarnAmount| {
            total == units.floor
                || settings.must_not_overfill() && total.vcores == units.floor.vcores
        };
        self.reached_minimum = self.is_blocked_by(&[Reason::Stale])
            && (self.reached_minimum || self.manager.total.is_some_and(is_closed));
        // Only a preemption leaves such a size, and it may have been another leader's.
        if self.manager.total.is_some_and(|total| total.mib % 2 == 1 && units.floor.mib % 2 == 0) {
            self.renew_deadline_at = Some(now);
        }
    }

    fn least_size(&self, settings: &SchedulerSettings) -> YarnAmount {
        settings.minimum.max(self.anchored.unwrap_or_default())
    }

    pub fn has_failed_write(&self) -> bool {
        self.write_retry.is_some()
    }

    /// The largest size that it may have.
    pub fn max_size(&self) -> YarnAmount {
        let sizes = [self.manager.total, self.writing, self.in_flight.map(|bound| bound.size)];
        sizes.into_iter().flatten().fold(self.manager.used, YarnAmount::max)
    }

    /// The size that it has, and will still have after the resize in progress.
    pub fn settled_size(&self) -> Option<YarnAmount> {
        self.manager.total.map(|total| self.writing.map_or(total, |new| new.min(total)))
    }

    /// Why it cannot be lent to, whatever the node offers.
    pub fn blocker(&self) -> Option<Blocker> {
        let NodeManager { id, state, custom_resources, .. } = &self.manager;
        match state {
            _ if !custom_resources.is_empty() => Some(Blocker::new(
                Reason::CustomResources,
                format!(
                    "the NodeManager {id} is left as it is: a resize would erase its {}",
                    custom_resources.join(", ")
                ),
            )),
            NodeManagerState::Unhealthy => Some(Blocker::new(
                Reason::NoNodeManager,
                format!("the NodeManager {id} is unhealthy"),
            )),
            NodeManagerState::Decommissioning => Some(Blocker::new(
                Reason::NoNodeManager,
                format!("the NodeManager {id} is being decommissioned"),
            )),
            NodeManagerState::Running => None,
        }
    }

    /// Whether it may be resized and is larger than the minimum size.
    pub fn needs_shrinking(&self, settings: &SchedulerSettings) -> bool {
        !self.is_resize_forbidden()
            && self.manager.total.is_some_and(|total| !settings.minimum.covers(total))
    }

    /// Whether the next list must have the masters too.
    pub fn is_reclaiming(&self, settings: &SchedulerSettings, ctx: &Context) -> bool {
        !self.is_paused(ctx)
            && self.may_preempt(ctx)
            && self.reason_to_reclaim(settings, ctx).is_some()
    }

    pub fn ignores_preemption(&self) -> bool {
        self.preemptions.as_ref().is_some_and(|attempts| attempts.retry.attempts() > 3)
    }

    /// Whether its node is open to batch, though it may have no room.
    pub fn may_anchor(&self) -> bool {
        let is_open = |it: &DesiredState| it.offer.is_ok() && it.removals.is_empty();
        self.desired.as_ref().is_some_and(is_open) && self.blocker().is_none()
    }

    pub fn next_step(
        &self,
        settings: &SchedulerSettings,
        ctx: &Context,
    ) -> Option<(Urgency, Step)> {
        let (desired, total, used) =
            (self.desired.as_ref()?, self.manager.total?, self.manager.used);
        if self.is_paused(ctx) {
            return None;
        }
        let units = Units::of(settings, &ctx.config.yarn);
        let interval = ctx.config.fleet.growth_interval.duration();
        let may_grow = self.written_at.is_none_or(|time| ctx.now >= time + interval);
        let offer = desired.offer.as_ref().ok().filter(|_| self.blocker().is_none());
        let present = YarnAmount { vcores: self.reopen_vcores.unwrap_or(total.vcores), ..total };
        let least = self.least_size(settings);
        let mut wanted =
            offer.map_or(least, |&offer| units.fit(offer, present, may_grow).max(least));

        let reason = self.reason_to_reclaim(settings, ctx).filter(|_| settings.can_preempt);
        if reason.is_some() {
            wanted.mib =
                wanted.mib.min((used.mib - 2) / units.floor.mib * units.floor.mib).max(least.mib);
        }
        let size = if settings.must_not_overfill() {
            let node = fair::Node { total, used_mib: used.mib, is_listed: self.is_listed };
            fair::next_size(node, wanted, least.vcores)
        } else {
            wanted
        };
        if size == total {
            let reason = reason.filter(|_| self.may_preempt(ctx))?;
            return Some((reason.urgency(), self.reclaim(&reason, size, settings, ctx)?));
        }
        let urgency = match &desired.offer {
            _ if reason.is_some_and(|it| it.urgency() == Urgency::Request) => Urgency::Request,
            // The next failover would end a NodeManager that is under the floor.
            _ if !total.covers(least) => Urgency::Withdrawal,
            _ if size.covers(total) => Urgency::Growth,
            Err(blocker) if blocker.reason.is_fleet_wide() => Urgency::FleetWithdrawal,
            _ => Urgency::Withdrawal,
        };
        let (overcommit, reopen_vcores) =
            (self.overcommit_for(size, settings, ctx), (size != wanted).then_some(wanted.vcores));
        Some((urgency, Step::Resize(Resize { size, overcommit, preemption: None, reopen_vcores })))
    }

    fn overcommit_for(
        &self,
        size: YarnAmount,
        settings: &SchedulerSettings,
        ctx: &Context,
    ) -> OvercommitTimeout {
        let may_stand = if settings.must_not_overfill() {
            // A node that has never had a deadline is never checked, even when its NodeManager restarts.
            self.renew_deadline_at.is_none_or(|time| ctx.now < time)
        } else {
            self.deadline_set_at.is_some_and(|time| ctx.now < time + DISTANT_DEADLINE_TTL)
                && !size.covers(self.manager.used)
        };
        if may_stand { OvercommitTimeout::Unchanged } else { OvercommitTimeout::Distant }
    }

    /// A resize must be followed by `finish`. A decommission is left to the link.
    pub fn begin(&mut self, step: &Step, now: Instant) {
        match step {
            Step::Resize(it) => {
                (self.writing, self.reopen_vcores) = (Some(it.size), it.reopen_vcores)
            }
            Step::Decommission { executor, .. } => self.executors.ask(executor.clone(), now),
        }
    }

    pub fn finish(&mut self, outcome: ResizeOutcome, now: Instant) {
        let (max_size, write_retry) = (self.max_size(), self.write_retry.take());
        let size = self.writing.take();
        match outcome {
            ResizeOutcome::Ended(container) => return self.exempt.extend([container]),
            ResizeOutcome::Resized(timeout) => self.note_deadline(timeout, now),
            ResizeOutcome::Preempted(timeout) => {
                let retry = RetryTimer::new(PREEMPTION_RETRY_MIN, PREEMPTION_RETRY_MAX);
                let retry = self.preemptions.take().map_or(retry, |attempts| attempts.retry);
                let attempts = PreemptionAttempts { used: self.manager.used, retry };
                self.preemptions.insert(attempts).retry.back_off(now);
                self.note_deadline(timeout, now);
            }
            ResizeOutcome::Failed => {
                let retry = write_retry.unwrap_or_else(|| RetryTimer::new(RETRY_MIN, RETRY_MAX));
                self.write_retry.insert(retry).back_off(now);
                self.deadline_set_at = None;
            }
        }
        if self.write_retry.is_none() {
            (self.manager.total, self.written_at) = (size, Some(now));
        }
        let lasts = if self.write_retry.is_some() { IN_FLIGHT_TIMEOUT } else { PROPAGATION_DELAY };
        let until = self.in_flight.map_or(now, |bound| bound.until).max(now + lasts);
        self.in_flight = Some(SizeBound { size: max_size, until });
        (self.masters, self.is_listed) = (None, false);
    }

    fn note_deadline(&mut self, timeout: OvercommitTimeout, now: Instant) {
        if timeout != OvercommitTimeout::Unchanged {
            self.deadline_set_at = (timeout == OvercommitTimeout::Distant).then_some(now);
            self.renew_deadline_at =
                Some(self.deadline_set_at.map_or(now, |now| now + DISTANT_DEADLINE_TTL));
        }
    }

    fn is_paused(&self, ctx: &Context) -> bool {
        self.writing.is_some()
            || self.write_retry.as_ref().is_some_and(|retry| !retry.is_due(ctx.now))
            || self.is_resize_forbidden()
            // The node may be silent because it reports to a new leader, whose writes must not be
            // undone.
            || ctx.is_lease_in_doubt && self.reached_minimum
    }

    fn is_resize_forbidden(&self) -> bool {
        self.manager.state == NodeManagerState::Decommissioning
            || !self.manager.custom_resources.is_empty()
            // A dry run takes back only what this leader has given.
            || self.written_at.is_none() && self.is_blocked_by(&[Reason::DryRun, Reason::PolicyPending])
    }

    fn may_preempt(&self, ctx: &Context) -> bool {
        ctx.may_evict
            && self.preemptions.as_ref().is_none_or(|attempts| attempts.retry.is_due(ctx.now))
    }

    fn is_blocked_by(&self, reasons: &[Reason]) -> bool {
        self.desired.as_ref().is_some_and(|desired| {
            desired.offer.as_ref().is_err_and(|blocker| reasons.contains(&blocker.reason))
        })
    }
}

#[cfg(test)]
mod tests;
