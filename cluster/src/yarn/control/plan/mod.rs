//! What one NodeManager needs next. It is pure: the same facts, order and time give the same step.
//!
//! YARN counts a container as preempted only if it was killed for not fitting in its node, and it
//! picks the container itself: the newest, and a master only when no other is left. So a node is
//! first closed, and then set 1 MiB under what it holds, once for each container that must go.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::units::Units;
use crate::scheduler::{Halt, Order, Reason, RetryTimer, Setting, Urgency};
use crate::yarn::Size;
use crate::yarn::api::{Excess, NodeManager, Rules, State};
use crate::yarn::container::ContainerId;

/// A change is queued in the ResourceManager, and a list asked for any sooner may not show it.
const SETTLING: Duration = Duration::from_millis(500);
/// A request that got no answer may still be carried out.
const DOUBT: Duration = Duration::from_secs(30);
/// A deadline that giveway has set is surely far off for this long.
const DEFERRAL: Duration = Duration::from_secs(24 * 3600);
/// The pause between preemptions doubles each time that one of them frees nothing.
const PREEMPTION_RETRY_MIN: Duration = Duration::from_secs(2);
const PREEMPTION_RETRY_MAX: Duration = Duration::from_secs(512);
const RETRY_MIN: Duration = Duration::from_millis(500);
const RETRY_MAX: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Account {
    pub manager: NodeManager,
    /// `None` if it is not giveway's to size.
    pub order: Option<Order>,
    /// The step under way asks for this size.
    pub writing: Option<Size>,
    /// The masters on it, if they have been listed since its last change.
    masters: Option<Vec<ContainerId>>,
    written_at: Option<Instant>,
    /// The largest size that it may have until then, whatever a list says.
    doubt: Option<SizeBound>,
    /// Since when it has held more than it may keep.
    excess_since: Option<Instant>,
    /// Containers that the node still names, and that have ended or are masters.
    exempt: BTreeSet<ContainerId>,
    /// What it held when it was last found to have only masters.
    held_by_masters: Option<Size>,
    squeezed: Option<PreemptionAttempts>,
    /// When its deadline was set far off, if nobody can have changed that since.
    deferred_at: Option<Instant>,
    /// This is present if the last write failed.
    failures: Option<RetryTimer>,
    /// It has been seen at the floor since its node fell silent.
    was_floored: bool,
}

/// A size that a NodeManager may still have for a while, although no list shows it.
#[derive(Clone, Copy)]
pub struct SizeBound {
    pub size: Size,
    pub until: Instant,
}

/// Why a container must be preempted.
struct Reclaim<'a> {
    urgency: Urgency,
    culprit: Option<ContainerId>,
    why: &'a str,
}

/// The preemptions that have been made since the NodeManager's usage last changed.
struct PreemptionAttempts {
    used: Size,
    retry: RetryTimer,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    /// Where it is left.
    pub size: Size,
    pub excess: Excess,
    pub preemption: Option<Preemption>,
}

#[derive(Debug, PartialEq)]
pub struct Preemption {
    /// One container does not fit in this.
    pub size: Size,
    /// The one that the node wants gone. Those that are newer go first.
    pub culprit: Option<ContainerId>,
    pub why: String,
}

pub enum Outcome {
    Resized(Excess),
    Preempted,
    /// The culprit had gone already, so nothing was done.
    Ended(ContainerId),
    Failed,
}

impl Account {
    /// `asked_at` is when the list was asked for.
    pub fn learn(
        &mut self,
        mut manager: NodeManager,
        masters: Option<Vec<ContainerId>>,
        asked_at: Instant,
    ) {
        let is_settled = self.writing.is_none()
            && self.written_at.is_none_or(|time| asked_at >= time + SETTLING);
        if is_settled {
            self.doubt.take_if(|bound| asked_at >= bound.until);
            self.deferred_at.take_if(|_| {
                (manager.total, manager.state) != (self.manager.total, State::Running)
            });
            self.squeezed.take_if(|attempts| attempts.used != manager.used);
        } else {
            manager.total = self.manager.total;
        }
        (self.manager, self.masters) = (manager, masters.filter(|_| is_settled));
        if let Some(masters) = &self.masters {
            self.exempt.extend(masters.iter().cloned());
            self.held_by_masters =
                (masters.len() >= self.manager.containers).then_some(self.manager.used);
        }
    }

    /// Notes how long things have lasted. It is called whenever the facts or the order change.
    pub fn observe(&mut self, units: &Units, now: Instant) {
        let held = units.amount(self.manager.used);
        let is_over =
            self.order.as_ref().and_then(|order| order.keep).is_some_and(|keep| !keep.covers(held));
        self.excess_since = is_over.then(|| self.excess_since.unwrap_or(now));
        let named = BTreeSet::from_iter(self.named().map(|(container, _)| container));
        self.exempt.retain(|container| named.contains(container));
        self.was_floored = self.is_halted_for(&[Reason::Stale])
            && (self.was_floored || self.manager.total == Some(units.floor));
    }

    /// The largest size that it may have.
    pub fn reach(&self) -> Size {
        let sizes = [self.manager.total, self.writing, self.doubt.map(|bound| bound.size)];
        sizes.into_iter().flatten().fold(self.manager.used, Size::max)
    }

    /// Why it is left as it is, or at the floor, whatever the node lends.
    pub fn obstacle(&self) -> Option<Halt> {
        let NodeManager { id, state, custom_resources, .. } = &self.manager;
        match state {
            _ if !custom_resources.is_empty() => Some(Halt::new(
                Reason::CustomResources,
                format!(
                    "the NodeManager {id} is left as it is: a resize would erase its {}",
                    custom_resources.join(", ")
                ),
            )),
            State::Unhealthy => {
                Some(Halt::new(Reason::NoNodeManager, format!("the NodeManager {id} is unhealthy")))
            }
            State::Leaving => Some(Halt::new(
                Reason::NoNodeManager,
                format!("the NodeManager {id} is being decommissioned"),
            )),
            State::Running => None,
        }
    }

    /// It is over the floor, and giveway would set it there if YARN took its writes.
    pub fn owes_closing(&self, rules: &Rules) -> bool {
        !self.is_off_limits()
            && self.manager.total.is_some_and(|total| !rules.minimum.covers(total))
    }

    /// Whether the next list must have the masters too.
    pub fn is_reclaiming(&self, rules: &Rules, setting: &Setting) -> bool {
        !self.is_left_alone(setting)
            && self.may_squeeze(setting)
            && self.reason_to_reclaim(rules, setting).is_some()
    }

    pub fn ignores_preemption(&self) -> bool {
        self.squeezed.as_ref().is_some_and(|attempts| attempts.retry.attempts() > 3)
    }

    pub fn next_step(&self, rules: &Rules, setting: &Setting) -> Option<(Urgency, Step)> {
        let (order, total, used) = (self.order.as_ref()?, self.manager.total?, self.manager.used);
        if self.is_left_alone(setting) {
            return None;
        }
        let units = Units::of(rules, &setting.config.yarn);
        let interval = setting.config.fleet.growth_interval.duration();
        let may_grow = self.written_at.is_none_or(|time| setting.now >= time + interval);
        let offer = order.offer.as_ref().ok().filter(|_| self.obstacle().is_none());
        let mut size = offer.map_or(units.floor, |&offer| units.fit(offer, total, may_grow));

        let reason = self.reason_to_reclaim(rules, setting).filter(|_| rules.can_preempt);
        if reason.is_some() {
            size.mib = size.mib.min((used.mib - 2) / units.floor.mib * units.floor.mib);
        }
        if size != total {
            let urgency = match (&reason, &order.offer) {
                (Some(Reclaim { urgency: Urgency::Request, .. }), _) => Urgency::Request,
                // The next failover would end a NodeManager that is under the floor.
                _ if !total.covers(units.floor) => Urgency::Withdrawal,
                _ if size.covers(total) => Urgency::Growth,
                (_, Err(halt)) if halt.reason.is_fleet_wide() => Urgency::FleetWithdrawal,
                _ => Urgency::Withdrawal,
            };
            // Some masters act on a notice of preemption, so one is sent only if it must be.
            let is_deferred = self.deferred_at.is_some_and(|time| setting.now < time + DEFERRAL);
            let excess = if is_deferred && !size.covers(used) {
                Excess::KeepsDeadline
            } else {
                Excess::Stays
            };
            return Some((urgency, Step { size, excess, preemption: None }));
        }
        let Reclaim { urgency, culprit, why } = reason.filter(|_| self.may_squeeze(setting))?;
        self.masters.as_ref().filter(|masters| masters.len() < self.manager.containers)?;
        let squeezed = Size { mib: used.mib - 1, vcores: used.vcores.max(size.vcores) };
        Some((
            urgency,
            Step {
                size,
                excess: Excess::Stays,
                preemption: Some(Preemption { size: squeezed, culprit, why: why.to_owned() }),
            },
        ))
    }

    pub fn finish(&mut self, outcome: Outcome, now: Instant) {
        let (reach, failures) = (self.reach(), self.failures.take());
        let size = self.writing.take();
        match outcome {
            Outcome::Ended(container) => return self.exempt.extend([container]),
            Outcome::Resized(Excess::KeepsDeadline) => {}
            Outcome::Resized(_) => self.deferred_at = Some(now),
            Outcome::Preempted => {
                let retry = RetryTimer::new(PREEMPTION_RETRY_MIN, PREEMPTION_RETRY_MAX);
                let retry = self.squeezed.take().map_or(retry, |attempts| attempts.retry);
                let attempts = PreemptionAttempts { used: self.manager.used, retry };
                self.squeezed.insert(attempts).retry.back_off(now);
                self.deferred_at = Some(now);
            }
            Outcome::Failed => {
                let retry = failures.unwrap_or_else(|| RetryTimer::new(RETRY_MIN, RETRY_MAX));
                self.failures.insert(retry).back_off(now);
                self.deferred_at = None;
            }
        }
        if self.failures.is_none() {
            (self.manager.total, self.written_at) = (size, Some(now));
        }
        let lasts = if self.failures.is_some() { DOUBT } else { SETTLING };
        let until = self.doubt.map_or(now, |bound| bound.until).max(now + lasts);
        (self.doubt, self.masters) = (Some(SizeBound { size: reach, until }), None);
    }

    fn is_left_alone(&self, setting: &Setting) -> bool {
        self.writing.is_some()
            || self.failures.as_ref().is_some_and(|retry| !retry.is_due(setting.now))
            || self.is_off_limits()
            // The node may be silent because it has found a new leader, which must not be fought.
            || setting.is_lease_in_doubt && self.was_floored
    }

    fn is_off_limits(&self) -> bool {
        self.manager.state == State::Leaving
            || !self.manager.custom_resources.is_empty()
            // A dry run takes back only what this leader has given.
            || self.written_at.is_none() && self.is_halted_for(&[Reason::DryRun, Reason::PolicyPending])
    }

    fn may_squeeze(&self, setting: &Setting) -> bool {
        setting.may_evict
            && self.squeezed.as_ref().is_none_or(|attempts| attempts.retry.is_due(setting.now))
    }

    fn is_halted_for(&self, reasons: &[Reason]) -> bool {
        self.order.as_ref().is_some_and(|order| {
            order.offer.as_ref().is_err_and(|halt| reasons.contains(&halt.reason))
        })
    }

    fn named(&self) -> impl Iterator<Item = (ContainerId, &str)> {
        let removals = self.order.iter().flat_map(|order| &order.removals);
        removals.filter_map(|removal| {
            Some((ContainerId::in_path(&removal.cgroup)?, removal.why.as_str()))
        })
    }

    fn reason_to_reclaim(&self, rules: &Rules, setting: &Setting) -> Option<Reclaim<'_>> {
        // Under the floor, a heartbeat could carry the size to the NodeManager, and so end it.
        if self.manager.used.mib <= rules.minimum.mib + 1 {
            return None;
        }
        let mut culprits = self.named().filter(|(container, _)| !self.exempt.contains(container));
        let patience = setting.config.yarn.reclaim_after.duration();
        if let Some((container, why)) = culprits.next() {
            Some(Reclaim { urgency: Urgency::Request, culprit: Some(container), why })
        } else if self.held_by_masters == Some(self.manager.used) {
            None
        } else if self.order.as_ref()?.drain {
            Some(Reclaim {
                urgency: Urgency::Drain,
                culprit: None,
                why: "all batch work is being drained",
            })
        } else {
            self.excess_since.filter(|&time| setting.now >= time + patience)?;
            Some(Reclaim {
                urgency: Urgency::Drain,
                culprit: None,
                why: "YARN holds more than the node lends",
            })
        }
    }
}

#[cfg(test)]
mod tests;
