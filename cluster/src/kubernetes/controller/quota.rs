//! Charges batch requests to each namespace's ResourceQuotas, which do not count them.
//!
//! The webhook gives a batch pod a scheduling gate, and only the leader lifts it, so two pods never
//! take the same room. Ordinary pods never wait for batch: when they take its room, batch is evicted.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::watcher::Event;

use super::info::ObjectRef;
use super::kueue::GangId;
use crate::kubernetes::QUOTA_GATE;
use crate::kubernetes::namespaces::{Quota, room_in};
use crate::kubernetes::pod::Pod;
use crate::scheduler::Amount;

/// Kubernetes counts a little late, so a quota can seem too small for a moment.
const EVICTION_DELAY: Duration = Duration::from_secs(10);
const EVICTION_RETRY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Gated,
    /// An Event has said why it waits.
    Waiting,
    /// The gate may or may not have been lifted.
    Releasing,
    Released,
    Terminating,
}

struct Claim {
    pod: ObjectRef,
    charge: Amount,
    /// The part of that which Kubernetes counts, even while the pod waits.
    ordinary: Amount,
    stage: Stage,
    rank: (Reverse<i32>, Option<Timestamp>),
    priority_class: String,
    has_deadline: bool,
    /// It was created under the quota. A pod from before is counted, and left alone.
    is_evictable: bool,
    refused_at: Option<Instant>,
    gang: Option<GangId>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Release,
    /// These two name the quota that has no room.
    Wait(String),
    Evict(String),
}

/// The pods that request batch resources, by UID.
#[derive(Default)]
pub struct Claims {
    by_uid: HashMap<String, Claim>,
    listed: HashSet<String>,
    /// Since when each plan has found no room for a pod that runs.
    in_excess_since: HashMap<String, Instant>,
}

impl Claims {
    pub fn on_pod_event(&mut self, event: &Event<Pod>) {
        match event {
            Event::Init => self.listed.clear(),
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed);
                self.by_uid.retain(|uid, _| listed.contains(uid));
            }
            Event::InitApply(pod) => {
                self.listed.extend(pod.uid());
                self.update(pod);
            }
            Event::Apply(pod) => self.update(pod),
            Event::Delete(pod) => _ = self.by_uid.remove(&pod.uid().unwrap_or_default()),
        }
    }

    fn update(&mut self, pod: &Pod) {
        if !(pod.spec.uses_batch_resources() || pod.spec.waits_for_quota()) {
            return;
        }
        let (meta, spec, id) = (&pod.metadata, &pod.spec, ObjectRef::from(pod));
        let claim = self.by_uid.entry(id.uid.clone()).or_insert_with(|| Claim {
            pod: id,
            charge: Amount::default(),
            ordinary: Amount::default(),
            stage: Stage::Gated,
            rank: (Reverse(spec.priority), meta.creation_timestamp.as_ref().map(|time| time.0)),
            priority_class: spec.priority_class_name.clone(),
            has_deadline: false,
            is_evictable: pod.annotations().contains_key(QUOTA_GATE),
            refused_at: None,
            gang: None,
        });
        (claim.charge, claim.has_deadline) =
            (spec.quota_charge(), spec.active_deadline_seconds.is_some());
        (claim.ordinary, claim.gang) = (spec.ordinary_requests(), GangId::of_pod(pod));
        let uid = claim.pod.uid.clone();
        match (&meta.deletion_timestamp, spec.waits_for_quota()) {
            // One that goes from behind its gate has never held anything.
            (Some(_), true) => _ = self.by_uid.remove(&uid),
            (Some(_), false) => self.advance(&uid, Stage::Terminating),
            (None, false) => self.advance(&uid, Stage::Released),
            (None, true) => {}
        }
    }

    /// A stage never goes back, because the answer to a write can arrive before older events.
    pub fn advance(&mut self, uid: &str, stage: Stage) {
        if let Some(claim) = self.by_uid.get_mut(uid).filter(|claim| claim.stage < stage) {
            claim.stage = stage;
        }
    }

    pub fn gang_of(&self, uid: &str) -> Option<GangId> {
        self.by_uid.get(uid)?.gang.clone()
    }

    pub fn start_term(&mut self) {
        self.in_excess_since.clear();
    }

    /// Returns whether it is the first.
    pub fn note_refusal(&mut self, uid: &str, now: Instant) -> bool {
        self.by_uid.get_mut(uid).is_some_and(|claim| claim.refused_at.replace(now).is_none())
    }

    /// Each namespace's steps, in the order in which to take them.
    pub fn plan(&mut self, quotas: &[Arc<Quota>], now: Instant) -> Vec<Vec<(ObjectRef, Step)>> {
        let mut by_namespace: HashMap<&str, Vec<&Quota>> = HashMap::new();
        for quota in quotas.iter().filter(|quota| quota.spec.counts_requests()) {
            let namespace = quota.metadata.namespace.as_deref().unwrap_or_default();
            by_namespace.entry(namespace).or_default().push(quota);
        }
        let mut claims: HashMap<&str, Vec<&Claim>> = HashMap::new();
        for claim in self.by_uid.values() {
            if claim.stage < Stage::Released || by_namespace.contains_key(&*claim.pod.namespace) {
                claims.entry(&claim.pod.namespace).or_default().push(claim);
            }
        }
        let plan = |(namespace, mut claims): (&str, Vec<&Claim>)| {
            claims.sort_by_key(|claim| (claim.rank, &claim.pod.name));
            let quotas = by_namespace.get(namespace).into_iter().flatten();
            let accounts: Option<Vec<_>> =
                quotas.map(|quota| Account::open(quota, &claims)).collect();
            Some(plan_namespace(&mut accounts?, &claims, now))
        };
        let mut plans = Vec::from_iter(claims.into_iter().filter_map(plan));
        let before = std::mem::take(&mut self.in_excess_since);
        for steps in &mut plans {
            steps.retain(|(ObjectRef { uid, .. }, step)| {
                let Step::Evict(_) = step else { return true };
                let since = before.get(uid).copied().unwrap_or(now);
                now >= *self.in_excess_since.entry(uid.clone()).or_insert(since) + EVICTION_DELAY
            });
        }
        plans
    }
}

impl Claim {
    fn is_under(&self, quota: &Quota) -> bool {
        quota.spec.covers(&self.priority_class, self.has_deadline)
    }
}

struct Account<'a> {
    quota: &'a Quota,
    room: Amount,
}

impl<'a> Account<'a> {
    fn open(quota: &'a Quota, claims: &[&Claim]) -> Option<Account<'a>> {
        let held = claims.iter().filter(|claim| claim.is_under(quota)).map(|claim| claim.ordinary);
        Some(Account { quota, room: room_in(quota, held.sum())? })
    }

    fn refuses(&self, claim: &Claim) -> bool {
        claim.is_under(self.quota) && !self.room.covers(claim.charge)
    }
}

fn plan_namespace(
    accounts: &mut [Account],
    claims: &[&Claim],
    now: Instant,
) -> Vec<(ObjectRef, Step)> {
    let charge = |accounts: &mut [Account], claim: &Claim| {
        for account in accounts.iter_mut().filter(|account| claim.is_under(account.quota)) {
            account.room = account.room.minus(claim.charge);
        }
    };
    let full = |accounts: &[Account], claim: &Claim| {
        accounts.iter().find(|account| account.refuses(claim)).map(|it| it.quota.name_any())
    };
    let may_go = |claim: &Claim| {
        claim.is_evictable && claim.refused_at.is_none_or(|time| now >= time + EVICTION_RETRY)
    };
    let at = |stage| claims.iter().copied().filter(move |claim| claim.stage == stage);
    let mut steps = Vec::from_iter(at(Stage::Releasing).map(|it| (it.pod.clone(), Step::Release)));

    let (movable, fixed): (Vec<_>, Vec<_>) = at(Stage::Released).partition(|claim| may_go(claim));
    fixed.into_iter().chain(at(Stage::Releasing)).for_each(|claim| charge(accounts, claim));
    let mut leaving = Vec::from_iter(at(Stage::Terminating));
    for claim in movable {
        match full(accounts, claim) {
            Some(quota) => {
                steps.push((claim.pod.clone(), Step::Evict(quota)));
                leaving.push(claim);
            }
            None => charge(accounts, claim),
        }
    }
    // As for ordinary pods, the room is free only when the pod has gone.
    leaving.into_iter().for_each(|claim| charge(accounts, claim));
    for claim in claims.iter().filter(|claim| claim.stage <= Stage::Waiting) {
        match full(accounts, claim) {
            None => {
                charge(accounts, claim);
                steps.push((claim.pod.clone(), Step::Release));
            }
            Some(quota) if claim.stage == Stage::Gated => {
                steps.push((claim.pod.clone(), Step::Wait(quota)))
            }
            Some(_) => {}
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::BATCH_CPU;

    fn add(claims: &mut Claims, name: &str, millis: u64, stage: Stage) {
        let resources = json!({ "requests": { BATCH_CPU: millis.to_string(), "cpu": "100m" } });
        let pod = json!({
            "metadata": { "name": name, "uid": name, "namespace": "etl", "annotations": { QUOTA_GATE: "" } },
            "spec": {
                "containers": [{ "resources": resources }],
                "schedulingGates": [{ "name": QUOTA_GATE }],
                "priorityClassName": "low",
            },
        });
        claims.on_pod_event(&Event::Apply(serde_json::from_value(pod).unwrap()));
        claims.advance(name, stage);
    }

    /// Those that are taken when the quota has stood like this for a while.
    fn steps(claims: &mut Claims, mut spec: Value, used: &str) -> Vec<String> {
        spec["hard"] = json!({ "requests.cpu": "2" });
        let quota = json!({
            "metadata": { "name": "q", "namespace": "etl" },
            "spec": spec,
            "status": { "used": BTreeMap::from_iter((!used.is_empty()).then_some(("requests.cpu", used))) },
        });
        let (quotas, now) = ([Arc::new(serde_json::from_value(quota).unwrap())], Instant::now());
        claims.in_excess_since.clear();
        let first = claims.plan(&quotas, now);
        assert!(first.iter().flatten().all(|(_, step)| !matches!(step, Step::Evict(_))));
        let plan = claims.plan(&quotas, now + EVICTION_DELAY);
        plan.iter()
            .flatten()
            .map(|(pod, step)| format!("{} {step:?}", pod.name).replace("(\"q\")", ""))
            .collect()
    }

    #[test]
    fn a_pod_that_does_not_fit_waits_and_holds_up_no_smaller_one() {
        let mut claims = Claims::default();
        for (name, millis) in [("a", 1100), ("b", 900), ("c", 700), ("d", 250)] {
            add(&mut claims, name, millis, Stage::Gated);
        }
        assert_eq!(
            steps(&mut claims, json!({}), "600m"),
            ["a Release", "b Wait", "c Release", "d Wait"]
        );
    }

    #[test]
    fn room_is_held_from_the_first_try_to_lift_a_gate_until_the_pod_has_gone() {
        for (stage, expected) in [(Stage::Releasing, &["b Release"][..]), (Stage::Terminating, &[])]
        {
            let mut claims = Claims::default();
            add(&mut claims, "a", 1100, Stage::Waiting);
            add(&mut claims, "b", 1100, stage);
            add(&mut claims, "b", 1100, Stage::Gated);
            assert_eq!(steps(&mut claims, json!({}), "200m"), expected);
        }
    }

    #[test]
    fn ordinary_pods_take_the_room_of_the_last_batch_pod_that_can_be_evicted() {
        let mut claims = Claims::default();
        ["a", "b", "c"].iter().for_each(|name| add(&mut claims, name, 600, Stage::Released));
        assert_eq!(steps(&mut claims, json!({}), "500m"), [""; 0]);
        assert_eq!(steps(&mut claims, json!({}), ""), [""; 0], "it has yet to be counted");
        assert_eq!(steps(&mut claims, json!({}), "900m"), ["c Evict"]);
        claims.note_refusal("c", Instant::now());
        assert_eq!(steps(&mut claims, json!({}), "900m"), ["b Evict"]);
        claims.advance("b", Stage::Terminating);
        assert_eq!(steps(&mut claims, json!({}), "900m"), [""; 0]);
    }

    #[test]
    fn a_pod_that_kueue_admits_later_joins_its_gang() {
        let mut claims = Claims::default();
        add(&mut claims, "a", 600, Stage::Released);
        let metadata = json!({ "uid": "a", "annotations": { "kueue.x-k8s.io/workload": "job" } });
        let spec = json!({ "schedulingGates": [{ "name": QUOTA_GATE }] });
        let admitted = serde_json::from_value(json!({ "metadata": metadata, "spec": spec }));
        claims.on_pod_event(&Event::Apply(admitted.unwrap()));
        assert!(claims.gang_of("a").is_some());
    }

    #[test]
    fn pods_that_wait_take_no_room_from_each_other() {
        let mut claims = Claims::default();
        (10..30).for_each(|name| add(&mut claims, &name.to_string(), 1000, Stage::Waiting));
        assert_eq!(steps(&mut claims, json!({}), "2"), ["10 Release", "11 Release"]);
    }

    #[test]
    fn a_quota_counts_only_the_pods_in_its_scopes() {
        let mut claims = Claims::default();
        add(&mut claims, "a", 3000, Stage::Gated);
        let of_class = |operator| {
            let expression =
                json!({ "scopeName": "PriorityClass", "operator": operator, "values": ["low"] });
            json!({ "scopeSelector": { "matchExpressions": [expression] } })
        };
        for (spec, step) in [
            (of_class("In"), "a Wait"),
            (of_class("NotIn"), "a Release"),
            (json!({ "scopes": ["Terminating"] }), "a Release"),
            (json!({ "scopes": ["NotTerminating", "NotBestEffort"] }), "a Wait"),
        ] {
            assert_eq!(steps(&mut claims, spec, "0"), [step]);
        }
    }
}
