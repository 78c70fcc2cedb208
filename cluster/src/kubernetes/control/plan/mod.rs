//! What one node needs next. It is pure: the same facts, order and time give the same step.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::facts::{CONDITION, Condition, Identity, NodeFacts, PodFacts};

use crate::kubernetes::host::pod_uid_in;
use crate::scheduler::{
    Amount, Appetite, Halt, LENDING, Order, Reason, RetryTimer, Setting, Urgency, View, damp,
};

/// Growth by less is not worth a write, and an offer of less is none.
const STEP_MIN: Amount = Amount { cpu_millis: 50, memory_bytes: 32 << 20 };
/// After so many, an eviction no longer waits for the capacity to be withdrawn.
const FAILURES_TO_GO_ON: u32 = 3;
const EVICTION_RETRY_MIN: Duration = Duration::from_secs(5);
const EVICTION_RETRY_MAX: Duration = Duration::from_secs(40);
/// A system that removes the resources leaves no name behind, nor does any on a Node that has lost
/// its `managedFields`. It is known by its persistence.
const OVERWRITES_OF_A_RIVAL: usize = 3;
const OVERWRITES_COUNT_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Account {
    pub node: Option<NodeFacts>,
    /// Its batch pods, by UID.
    pub pods: HashMap<String, PodFacts>,
    pub order: Option<Order>,
    pub written_at: Option<Instant>,
    /// The most that a write to this version of the Node has asked for. It may yet take effect.
    pub in_flight: Amount,
    /// Writes to the Node that have failed in a row.
    pub failures: u32,
    overwritten_at: Vec<Instant>,
    /// The pods whose eviction has failed, by UID.
    pub refusals: HashMap<String, RetryTimer>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// `amount` is absent if it stays as it is.
    Publish {
        amount: Option<Amount>,
        condition: Option<Condition>,
    },
    Evict {
        pod: Identity,
        why: String,
    },
}

impl Account {
    pub fn next_step(&self, setting: &Setting) -> Option<(Urgency, Step)> {
        let publication = self.publication(self.node.as_ref()?, setting);
        let eviction = self.eviction(setting).filter(|_| setting.may_evict);
        match (publication, eviction) {
            (_, Some(eviction)) if self.failures >= FAILURES_TO_GO_ON => Some(eviction),
            // Capacity goes first, or a new pod would take the place of the one evicted.
            (Some((first, step)), Some((second, _))) if first != Urgency::Growth => {
                Some((first.min(second), step))
            }
            (publication, eviction) => {
                publication.into_iter().chain(eviction).min_by_key(|(urgency, _)| *urgency)
            }
        }
    }

    /// Someone else has changed what is advertised.
    pub fn note_overwrite(&mut self, now: Instant) {
        self.overwritten_at.insert(0, now);
        self.overwritten_at.truncate(OVERWRITES_OF_A_RIVAL);
    }

    /// Delays the next eviction of this pod. Returns how often its eviction has failed.
    pub fn record_refusal(&mut self, uid: String, now: Instant) -> u32 {
        let new = || RetryTimer::new(EVICTION_RETRY_MIN, EVICTION_RETRY_MAX);
        let retry = self.refusals.entry(uid).or_insert_with(new);
        retry.back_off(now);
        retry.attempts()
    }

    pub fn view(&self, appetite: Appetite, setting: &Setting) -> Option<View> {
        let (node, rival) = (self.node.as_ref()?, self.rival(setting));
        let (advertised, allocated) =
            (node.advertised.unwrap_or_default(), self.allocated(|_| true));
        let offered = self.order.as_ref().and_then(|order| order.offer.as_ref().ok());
        let reach = offered.map_or(self.in_flight, |offer| offer.max(self.in_flight));
        Some(View {
            labels: node.labels.clone(),
            advertised,
            allocated,
            ceiling: Some(advertised.max(allocated).max(reach)),
            appetite: if rival.is_some() { Appetite::Closed } else { appetite },
            reserve: Amount::default(),
            halt: rival.or_else(|| self.offer(node)?.err()),
        })
    }

    fn allocated(&self, counts: impl Fn(&PodFacts) -> bool) -> Amount {
        self.pods.values().filter(|pod| counts(pod)).map(|pod| pod.requests).sum()
    }

    /// A kubelet that restarts kills the pods for which there is no room. But a pod that it has
    /// not admitted earns no new room, or anyone could make some by binding a pod themselves.
    fn floor(&self, advertised: Amount) -> Amount {
        self.allocated(|_| true)
            .zip(advertised, u64::min)
            .zip(self.allocated(|pod| pod.is_admitted), u64::max)
    }

    fn offer(&self, node: &NodeFacts) -> Option<Result<Amount, Halt>> {
        let needed = self.floor(node.advertised.unwrap_or_default()).zip(STEP_MIN, u64::max);
        let offer = self.order.as_ref()?.offer.clone();
        Some(offer.and_then(|offer| {
            offer.covers(needed).then_some(offer).ok_or_else(Halt::no_spare_capacity)
        }))
    }

    fn rival(&self, setting: &Setting) -> Option<Halt> {
        let may_take = |writer: &String| {
            setting.config.kubernetes.take_over_from.iter().any(|name| name.trim() == writer)
        };
        let overwrites =
            self.overwritten_at.iter().filter(|&&time| setting.now < time + OVERWRITES_COUNT_FOR);
        let why = match self.node.as_ref()?.writers.iter().find(|writer| !may_take(writer)) {
            Some(writer) => format!(
                "{writer:?} writes the batch resources; remove them, or name it in take_over_from"
            ),
            None if overwrites.count() >= OVERWRITES_OF_A_RIVAL => {
                "another system keeps changing the batch resources".to_owned()
            }
            None => return None,
        };
        Some(Halt::new(Reason::OtherWriter, why))
    }

    fn publication(&self, node: &NodeFacts, setting: &Setting) -> Option<(Urgency, Step)> {
        let advertised = node.advertised.unwrap_or_default();
        let interval = setting.config.fleet.growth_interval.duration();
        let may_grow = self.written_at.is_none_or(|time| setting.now >= time + interval);
        let (floor, rival, offer) = (self.floor(advertised), self.rival(setting), self.offer(node));
        let amount = match (&rival, &offer) {
            (Some(_), _) => advertised,
            (_, None) if node.condition.is_none() => advertised,
            (_, None) => advertised.zip(floor, u64::max),
            (_, Some(Err(_))) => floor,
            (_, Some(Ok(offer))) => {
                let damped = |of: fn(Amount) -> u64| {
                    damp(
                        of(advertised),
                        of(floor),
                        of(*offer),
                        may_grow.then(|| of(STEP_MIN).min(of(*offer) / 2)),
                    )
                };
                Amount {
                    cpu_millis: damped(|a| a.cpu_millis),
                    memory_bytes: damped(|a| a.memory_bytes),
                }
            }
        };
        let halt = offer.map(|offer| rival.or(offer.err()));
        let is_fleet_wide = halt.iter().flatten().any(|halt| halt.reason.is_fleet_wide());
        let is_news = |new: &Condition| match &node.condition {
            Some(old) => {
                new != old && (may_grow || new.reason != old.reason && new.reason != LENDING)
            }
            None => true,
        };
        let condition = halt.map(condition_for).filter(is_news);
        let urgency = match amount.covers(advertised) {
            _ if !advertised.covers(floor) => Urgency::Withdrawal,
            true => Urgency::Growth,
            false if is_fleet_wide => Urgency::FleetWithdrawal,
            false => Urgency::Withdrawal,
        };
        let amount = Some(amount).filter(|&amount| amount != advertised);
        (amount.is_some() || condition.is_some())
            .then_some((urgency, Step::Publish { amount, condition }))
    }

    /// The node's word only picks among the batch pods that the API has on that node.
    fn requested(&self) -> impl Iterator<Item = (&str, &PodFacts)> {
        self.order.iter().flat_map(|order| &order.removals).filter_map(|removal| {
            let pod = self.pods.get(&pod_uid_in(&removal.cgroup)?)?;
            (!pod.is_leaving && !pod.is_static).then_some((removal.why.as_str(), pod))
        })
    }

    fn eviction(&self, setting: &Setting) -> Option<(Urgency, Step)> {
        let refusal = |pod: &PodFacts| self.refusals.get(&pod.id.uid);
        let is_due = |pod: &PodFacts| refusal(pod).is_none_or(|retry| retry.is_due(setting.now));
        let evict = |urgency, pod: &PodFacts, why: &str| {
            let step = Step::Evict { pod: pod.id.clone(), why: why.to_owned() };
            Some((refusal(pod).map_or(urgency, |_| Urgency::Retry), step))
        };
        let due = self.requested().filter(|(_, pod)| is_due(pod));
        if let Some((why, pod)) = due.min_by_key(|(_, pod)| refusal(pod).is_some()) {
            return evict(Urgency::Request, pod, why);
        }
        self.order.as_ref().filter(|order| order.drain && self.rival(setting).is_none())?;
        let movable = self
            .pods
            .values()
            .filter(|pod| !(pod.is_leaving || pod.is_static || pod.is_daemon) && is_due(pod));
        let first =
            movable.min_by_key(|pod| (refusal(pod).is_some(), pod.priority, &pod.id.uid))?;
        evict(Urgency::Drain, first, "all batch work is being drained")
    }
}

fn condition_for(halt: Option<Halt>) -> Condition {
    let (status, reason, message) = match halt {
        Some(Halt { reason, message }) => ("False", reason.name(), message),
        None => ("True", LENDING, "spare capacity is offered to batch pods".to_owned()),
    };
    Condition { kind: CONDITION.into(), status: status.into(), reason: reason.into(), message }
}

#[cfg(test)]
mod tests;
