//! Decides the next resize for one NodeManager. It does no I/O, so the same state and time always
//! give the same resize.
//!
//! YARN counts a container as preempted only if it was killed for not fitting in its node. YARN
//! picks the container itself: the newest, and a master only when no other is left. A node is
//! therefore first shrunk until nothing new fits, and then set 1 MiB under its usage, once for each
//! container that must go.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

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

/// Why a container must be preempted.
struct Reclaim<'a> {
    urgency: Urgency,
    victim: Option<ContainerId>,
    why: &'a str,
}

/// The preemptions that have been made since the NodeManager's usage last changed.
struct PreemptionAttempts {
    used: YarnAmount,
    retry: RetryTimer,
}

#[derive(Debug, PartialEq)]
pub struct Resize {
    /// The size at which the NodeManager is left.
    pub size: YarnAmount,
    pub overcommit: OvercommitTimeout,
    pub preemption: Option<Preemption>,
}

#[derive(Debug, PartialEq)]
pub struct Preemption {
    /// A temporary size that is too small by one container.
    pub size: YarnAmount,
    /// The container that the node wants removed. YARN preempts any newer ones first.
    pub victim: Option<ContainerId>,
    pub why: String,
}

pub enum ResizeOutcome {
    Resized(OvercommitTimeout),
    Preempted,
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
        (self.manager, self.masters) = (manager, masters.filter(|_| is_up_to_date));
        if let Some(masters) = &self.masters {
            self.exempt.extend(masters.iter().cloned());
            self.used_by_masters =
                (masters.len() >= self.manager.containers).then_some(self.manager.used);
        }
    }

    /// Updates the timers. Call it whenever the observed or the desired state changes.
    pub fn observe(&mut self, units: &Units, now: Instant) {
        let used = units.amount(self.manager.used);
        let is_over = self
            .desired
            .as_ref()
            .and_then(|desired| desired.keep)
            .is_some_and(|keep| !keep.covers(used));
        self.excess_since = is_over.then(|| self.excess_since.unwrap_or(now));
        let removal_requests =
            BTreeSet::from_iter(self.removal_requests().map(|(container, _)| container));
        self.exempt.retain(|container| removal_requests.contains(container));
        self.reached_minimum = self.is_blocked_by(&[Reason::Stale])
            && (self.reached_minimum || self.manager.total == Some(units.floor));
    }

    /// The largest size that it may have.
    pub fn max_size(&self) -> YarnAmount {
        let sizes = [self.manager.total, self.writing, self.in_flight.map(|bound| bound.size)];
        sizes.into_iter().flatten().fold(self.manager.used, YarnAmount::max)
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

    pub fn next_resize(
        &self,
        settings: &SchedulerSettings,
        ctx: &Context,
    ) -> Option<(Urgency, Resize)> {
        let (desired, total, used) =
            (self.desired.as_ref()?, self.manager.total?, self.manager.used);
        if self.is_paused(ctx) {
            return None;
        }
        let units = Units::of(settings, &ctx.config.yarn);
        let interval = ctx.config.fleet.growth_interval.duration();
        let may_grow = self.written_at.is_none_or(|time| ctx.now >= time + interval);
        let offer = desired.offer.as_ref().ok().filter(|_| self.blocker().is_none());
        let mut size = offer.map_or(units.floor, |&offer| units.fit(offer, total, may_grow));

        let reason = self.reason_to_reclaim(settings, ctx).filter(|_| settings.can_preempt);
        if reason.is_some() {
            size.mib = size.mib.min((used.mib - 2) / units.floor.mib * units.floor.mib);
        }
        if size != total {
            let urgency = match (&reason, &desired.offer) {
                (Some(Reclaim { urgency: Urgency::Request, .. }), _) => Urgency::Request,
                // The next failover would end a NodeManager that is under the floor.
                _ if !total.covers(units.floor) => Urgency::Withdrawal,
                _ if size.covers(total) => Urgency::Growth,
                (_, Err(blocker)) if blocker.reason.is_fleet_wide() => Urgency::FleetWithdrawal,
                _ => Urgency::Withdrawal,
            };
            let is_deferred =
                self.deadline_set_at.is_some_and(|time| ctx.now < time + DISTANT_DEADLINE_TTL);
            let overcommit = if is_deferred && !size.covers(used) {
                OvercommitTimeout::Unchanged
            } else {
                OvercommitTimeout::Distant
            };
            return Some((urgency, Resize { size, overcommit, preemption: None }));
        }
        let Reclaim { urgency, victim, why } = reason.filter(|_| self.may_preempt(ctx))?;
        self.masters.as_ref().filter(|masters| masters.len() < self.manager.containers)?;
        let shrunk = YarnAmount { mib: used.mib - 1, vcores: used.vcores.max(size.vcores) };
        Some((
            urgency,
            Resize {
                size,
                overcommit: OvercommitTimeout::Distant,
                preemption: Some(Preemption { size: shrunk, victim, why: why.to_owned() }),
            },
        ))
    }

    pub fn finish(&mut self, outcome: ResizeOutcome, now: Instant) {
        let (max_size, write_retry) = (self.max_size(), self.write_retry.take());
        let size = self.writing.take();
        match outcome {
            ResizeOutcome::Ended(container) => return self.exempt.extend([container]),
            ResizeOutcome::Resized(OvercommitTimeout::Unchanged) => {}
            ResizeOutcome::Resized(_) => self.deadline_set_at = Some(now),
            ResizeOutcome::Preempted => {
                let retry = RetryTimer::new(PREEMPTION_RETRY_MIN, PREEMPTION_RETRY_MAX);
                let retry = self.preemptions.take().map_or(retry, |attempts| attempts.retry);
                let attempts = PreemptionAttempts { used: self.manager.used, retry };
                self.preemptions.insert(attempts).retry.back_off(now);
                self.deadline_set_at = Some(now);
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
        (self.in_flight, self.masters) = (Some(SizeBound { size: max_size, until }), None);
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

    fn removal_requests(&self) -> impl Iterator<Item = (ContainerId, &str)> {
        let removals = self.desired.iter().flat_map(|desired| &desired.removals);
        removals.filter_map(|removal| {
            Some((ContainerId::in_path(&removal.cgroup)?, removal.why.as_str()))
        })
    }

    fn reason_to_reclaim(
        &self,
        settings: &SchedulerSettings,
        ctx: &Context,
    ) -> Option<Reclaim<'_>> {
        // Never go under the minimum: a heartbeat could pass that size to the NodeManager, which
        // would then shut down.
        if self.manager.used.mib <= settings.minimum.mib + 1 {
            return None;
        }
        let mut victims =
            self.removal_requests().filter(|(container, _)| !self.exempt.contains(container));
        let grace_period = ctx.config.yarn.reclaim_after.duration();
        if let Some((container, why)) = victims.next() {
            Some(Reclaim { urgency: Urgency::Request, victim: Some(container), why })
        } else if self.used_by_masters == Some(self.manager.used) {
            None
        } else if self.desired.as_ref()?.drain {
            Some(Reclaim {
                urgency: Urgency::Drain,
                victim: None,
                why: "all batch work is being drained",
            })
        } else {
            self.excess_since.filter(|&time| ctx.now >= time + grace_period)?;
            Some(Reclaim {
                urgency: Urgency::Drain,
                victim: None,
                why: "YARN holds more than the node lends",
            })
        }
    }
}

#[cfg(test)]
mod tests;
