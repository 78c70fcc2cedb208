//! Decides the next action for one node. It does no I/O, so the same state and time always give the
//! same action.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use giveway_api::Removal;

use super::info::{CONDITION, Condition, NodeInfo, ObjectRef, PodInfo};
use super::kueue::GangId;
use crate::kubernetes::antagonists::JobKind;
use crate::kubernetes::host::pod_uid_in;
use crate::scheduler::{
    Amount, Blocker, Context, Demand, DesiredState, LENDING, NodeView, Reason, RetryTimer, Urgency,
    with_hysteresis,
};

/// Smaller growth is not worth a write, and a smaller offer counts as no offer.
const STEP_MIN: Amount = Amount { cpu_millis: 50, memory_bytes: 32 << 20 };
/// After this many failed updates, an eviction no longer waits for the capacity to be withdrawn.
const FAILURES_BEFORE_EVICTING: u32 = 3;
const EVICTION_RETRY_MIN: Duration = Duration::from_secs(5);
const EVICTION_RETRY_MAX: Duration = Duration::from_secs(40);
/// A conflicting writer leaves no field manager if it removes the resources, or if the Node has
/// lost its `managedFields`. It is then detected by this many overwrites within the window.
const OVERWRITES_FOR_CONFLICT: usize = 3;
const OVERWRITE_WINDOW: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct NodeState {
    pub node: Option<NodeInfo>,
    /// The node's batch pods, by UID.
    pub pods: HashMap<String, PodInfo>,
    pub desired: Option<DesiredState>,
    pub written_at: Option<Instant>,
    /// The most that a write to this version of the Node has asked for. It may yet take effect.
    pub in_flight: Amount,
    /// Writes to the Node that have failed in a row.
    pub failures: u32,
    overwritten_at: Vec<Instant>,
    /// The pods whose eviction has failed, by UID.
    pub refusals: HashMap<String, RetryTimer>,
    /// When each pod was last left for Kueue to stop, by UID.
    pub deferrals: HashMap<String, Instant>,
}

/// What a node has for Kueue's gangs.
#[derive(Debug, Default, PartialEq)]
pub struct Supply {
    /// This includes what they hold already.
    pub for_gangs: Amount,
    /// What its pods hold beyond what it lends.
    pub shortfall: Amount,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Patches the Node's status. A field that is `None` is left unchanged.
    UpdateStatus { amount: Option<Amount>, condition: Option<Condition> },
    Evict {
        pod: ObjectRef,
        why: String,
        /// The gang that is to be requeued in its place.
        gang: Option<GangId>,
        /// On the first attempt, the kind of job that is to be kept away from the node.
        antagonist: Option<JobKind>,
    },
}

impl NodeState {
    pub fn next_action(&self, ctx: &Context) -> Option<(Urgency, Action)> {
        let status_update = self.status_update(self.node.as_ref()?, ctx);
        let eviction = self.eviction(ctx).filter(|_| ctx.may_evict);
        match (status_update, eviction) {
            (_, Some(eviction)) if self.failures >= FAILURES_BEFORE_EVICTING => Some(eviction),
            // Withdraw capacity first, or a new pod would take the place of the evicted one.
            (Some((first, action)), Some((second, _))) if first != Urgency::Growth => {
                Some((first.min(second), action))
            }
            (status_update, eviction) => {
                status_update.into_iter().chain(eviction).min_by_key(|(urgency, _)| *urgency)
            }
        }
    }

    /// Records that another writer has changed the advertised resources.
    pub fn note_overwrite(&mut self, now: Instant) {
        self.overwritten_at.insert(0, now);
        self.overwritten_at.truncate(OVERWRITES_FOR_CONFLICT);
    }

    /// Delays the next eviction of this pod. Returns how often its eviction has failed.
    pub fn record_refusal(&mut self, uid: String, now: Instant) -> u32 {
        let new = || RetryTimer::new(EVICTION_RETRY_MIN, EVICTION_RETRY_MAX);
        let retry = self.refusals.entry(uid).or_insert_with(new);
        retry.back_off(now);
        retry.attempts()
    }

    pub fn view(&self, demand: Demand, ctx: &Context) -> Option<NodeView> {
        let (node, conflict) = (self.node.as_ref()?, self.conflict(ctx));
        let (advertised, allocated) =
            (node.advertised.unwrap_or_default(), self.allocated(|_| true));
        let offered = self.desired.as_ref().and_then(|desired| desired.offer.as_ref().ok());
        let upper_bound = offered.map_or(self.in_flight, |offer| offer.max(self.in_flight));
        Some(NodeView {
            labels: node.labels.clone(),
            advertised,
            allocated,
            ceiling: Some(advertised.max(allocated).max(upper_bound)),
            demand: if conflict.is_some() { Demand::Blocked } else { demand },
            reserve: Amount::default(),
            blocker: conflict.or_else(|| self.offer(node)?.err()),
        })
    }

    /// Returns `None` until a new leader has heard from the node. The gangs that are `leaving` hold
    /// nothing, so that a node which takes no new work does not seem to have their room.
    pub fn supply(&self, leaving: &HashSet<GangId>, ctx: &Context) -> Option<Supply> {
        let Some(node) = self.node.as_ref().filter(|node| node.condition.is_some()) else {
            return Some(Supply::default());
        };
        let (advertised, running) = (
            node.advertised.unwrap_or_default(),
            self.allocated(|pod| {
                !pod.is_terminating && pod.gang.as_ref().is_none_or(|it| !leaving.contains(it))
            }),
        );
        let was_stale = node.condition.as_ref().is_some_and(|it| it.reason == Reason::Stale.name());
        let lent = match self.desired.as_ref().map(|desired| (desired.drain, desired.keep)) {
            None if !was_stale => return None,
            _ if self.conflict(ctx).is_some() => running,
            Some((true, _)) => Amount::default(),
            Some((_, Some(keep))) if node.is_cordoned => keep.min(running),
            Some((_, Some(keep))) => keep.min(advertised),
            // It takes no new work, and asks for evictions itself if it needs any.
            _ => running,
        };
        let unqueued = self.allocated(|pod| !pod.is_queued);
        Some(Supply { for_gangs: lent.minus(unqueued), shortfall: running.minus(lent) })
    }

    fn allocated(&self, counts: impl Fn(&PodInfo) -> bool) -> Amount {
        self.pods.values().filter(|pod| counts(pod)).map(|pod| pod.requests).sum()
    }

    /// The least that may be advertised. It covers the pods, because a restarting kubelet kills
    /// those that do not fit. Pods that the kubelet has not admitted cannot raise it, or anyone
    /// could create capacity by binding a pod themselves.
    fn floor(&self, advertised: Amount) -> Amount {
        self.allocated(|_| true).min(advertised).max(self.allocated(|pod| pod.is_admitted))
    }

    fn offer(&self, node: &NodeInfo) -> Option<Result<Amount, Blocker>> {
        let needed = self.floor(node.advertised.unwrap_or_default()).max(STEP_MIN);
        let offer = self.desired.as_ref()?.offer.clone();
        Some(offer.and_then(|offer| {
            offer.covers(needed).then_some(offer).ok_or_else(Blocker::no_spare_capacity)
        }))
    }

    fn conflict(&self, ctx: &Context) -> Option<Blocker> {
        let may_take = |writer: &String| {
            ctx.config.kubernetes.take_over_from.iter().any(|name| name.trim() == writer)
        };
        let overwrites =
            self.overwritten_at.iter().filter(|&&time| ctx.now < time + OVERWRITE_WINDOW);
        let why = match self.node.as_ref()?.other_managers.iter().find(|writer| !may_take(writer)) {
            Some(writer) => format!(
                "{writer:?} writes the batch resources; remove them, or name it in take_over_from"
            ),
            None if overwrites.count() >= OVERWRITES_FOR_CONFLICT => {
                "another system keeps changing the batch resources".to_owned()
            }
            None => return None,
        };
        Some(Blocker::new(Reason::OtherWriter, why))
    }

    fn status_update(&self, node: &NodeInfo, ctx: &Context) -> Option<(Urgency, Action)> {
        let advertised = node.advertised.unwrap_or_default();
        let interval = ctx.config.fleet.growth_interval.duration();
        let may_grow = self.written_at.is_none_or(|time| ctx.now >= time + interval);
        let (floor, conflict, offer) =
            (self.floor(advertised), self.conflict(ctx), self.offer(node));
        let amount = match (&conflict, &offer) {
            (Some(_), _) => advertised,
            (_, None) if node.condition.is_none() => advertised,
            (_, None) => advertised.max(floor),
            (_, Some(Err(_))) => floor,
            (_, Some(Ok(offer))) => {
                let smoothed = |of: fn(Amount) -> u64| {
                    with_hysteresis(
                        of(advertised),
                        of(floor),
                        of(*offer),
                        may_grow.then(|| of(STEP_MIN).min(of(*offer) / 2)),
                    )
                };
                Amount {
                    cpu_millis: smoothed(|a| a.cpu_millis),
                    memory_bytes: smoothed(|a| a.memory_bytes),
                }
            }
        };
        let blocker = offer.map(|offer| conflict.or(offer.err()));
        let is_fleet_wide = blocker.iter().flatten().any(|blocker| blocker.reason.is_fleet_wide());
        let needs_update = |new: &Condition| match &node.condition {
            Some(old) => {
                new != old && (may_grow || new.reason != old.reason && new.reason != LENDING)
            }
            None => true,
        };
        let condition = blocker.map(condition_for).filter(needs_update);
        let urgency = match amount.covers(advertised) {
            _ if !advertised.covers(floor) => Urgency::Withdrawal,
            true => Urgency::Growth,
            false if is_fleet_wide => Urgency::FleetWithdrawal,
            false => Urgency::Withdrawal,
        };
        let amount = Some(amount).filter(|&amount| amount != advertised);
        (amount.is_some() || condition.is_some())
            .then_some((urgency, Action::UpdateStatus { amount, condition }))
    }

    /// The pods that the node has asked to evict. It can name only batch pods that the API has on
    /// it.
    fn requested(&self) -> impl Iterator<Item = (&Removal, &PodInfo)> {
        self.desired.iter().flat_map(|desired| &desired.removals).filter_map(|removal| {
            let pod = self.pods.get(&pod_uid_in(&removal.cgroup)?)?;
            (!pod.is_terminating && !pod.is_static).then_some((removal, pod))
        })
    }

    fn eviction(&self, ctx: &Context) -> Option<(Urgency, Action)> {
        let refusal = |pod: &PodInfo| self.refusals.get(&pod.id.uid);
        let deferral = |pod: &PodInfo| self.deferrals.get(&pod.id.uid);
        let is_due = |pod: &PodInfo| {
            refusal(pod).is_none_or(|retry| retry.is_due(ctx.now))
                && deferral(pod).is_none_or(|&last| ctx.now >= last + EVICTION_RETRY_MIN)
        };
        let evict = |urgency, pod: &PodInfo, why: &str, is_harmful: bool| {
            let is_first = refusal(pod).is_none() && deferral(pod).is_none();
            let action = Action::Evict {
                pod: pod.id.clone(),
                why: why.to_owned(),
                gang: pod.gang.clone(),
                antagonist: pod.kind.filter(|_| is_first && is_harmful),
            };
            Some((refusal(pod).map_or(urgency, |_| Urgency::Retry), action))
        };
        let due = self.requested().filter(|(_, pod)| is_due(pod));
        if let Some((removal, pod)) = due.min_by_key(|(_, pod)| refusal(pod).is_some()) {
            return evict(Urgency::Request, pod, &removal.why, removal.is_harmful);
        }
        self.desired.as_ref().filter(|desired| desired.drain && self.conflict(ctx).is_none())?;
        let movable = self
            .pods
            .values()
            .filter(|pod| !(pod.is_terminating || pod.is_static || pod.is_daemon) && is_due(pod));
        let first =
            movable.min_by_key(|pod| (refusal(pod).is_some(), pod.priority, &pod.id.uid))?;
        evict(Urgency::Drain, first, "all batch work is being drained", false)
    }
}

fn condition_for(blocker: Option<Blocker>) -> Condition {
    let (status, reason, message) = match blocker {
        Some(Blocker { reason, message }) => ("False", reason.name(), message),
        None => ("True", LENDING, "spare capacity is offered to batch pods".to_owned()),
    };
    Condition { kind: CONDITION.into(), status: status.into(), reason: reason.into(), message }
}

#[cfg(test)]
mod tests;
