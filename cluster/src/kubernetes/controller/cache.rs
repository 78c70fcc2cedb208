//! The cached state of every node, and the work queue of those that need an action.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use giveway_api::Class;
use giveway_common::backoff::Backoff;
use kube::ResourceExt;
use kube::runtime::watcher::Event;

use super::info::{Node, NodeInfo, ObjectRef, PodInfo};
use super::plan::{Action, NodeState};
use crate::kubernetes::class::Classification;
use crate::kubernetes::pod::Pod;
use crate::scheduler::{Amount, Context, Demand, DesiredState, NodeView, WorkQueue};

/// Events beyond this number are dropped, oldest first. The Node's condition still shows its state.
const EVENTS_MAX: usize = 500;
const EVICTED: &str = "GivewayEvicted";
const RETRY_MIN: Duration = Duration::from_millis(200);
const RETRY_MAX: Duration = Duration::from_millis(3200);

#[derive(Default)]
struct Entry {
    state: NodeState,
    /// An action is in progress, and no other starts until it ends.
    is_processing: bool,
    retry_at: Option<Instant>,
    /// This is present after a status update has failed, until an action has any other outcome.
    backoff: Option<Backoff>,
}

/// An Event to be written.
pub struct PendingEvent {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub object: ObjectRef,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl PendingEvent {
    pub fn about_pod(pod: ObjectRef, reason: &str, message: String) -> PendingEvent {
        PendingEvent {
            api_version: "v1",
            kind: "Pod",
            object: pod,
            is_warning: true,
            reason: reason.into(),
            message,
        }
    }

    pub fn refusal(pod: ObjectRef, message: String) -> PendingEvent {
        PendingEvent::about_pod(pod, "GivewayEvictionRefused", message)
    }

    pub fn eviction(pod: ObjectRef, message: String) -> PendingEvent {
        PendingEvent::about_pod(pod, EVICTED, message)
    }
}

pub enum WorkItem {
    Action { node: String, info: NodeInfo, action: Action },
    PendingEvent(PendingEvent),
}

pub enum ActionOutcome {
    StatusUpdated(NodeInfo),
    Evicted(String),
    NotEvicted(String),
    /// Kueue is to stop the pod, with the rest of its gang.
    Deferred(String),
    Failed,
}

#[derive(Default)]
pub struct NodeCache {
    entries: HashMap<String, Entry>,
    queue: WorkQueue,
    /// Events about evictions are written before all other work, and other Events after it.
    eviction_events: VecDeque<PendingEvent>,
    events: VecDeque<PendingEvent>,
    /// The objects seen so far in a relist. All others are dropped when it ends.
    listed_nodes: HashSet<String>,
    listed_pods: HashSet<String>,
    has_listed_nodes: bool,
    has_listed_pods: bool,
    warned_pods: HashSet<String>,
    /// The unscheduled pods that request batch resources, and when one last left this set.
    pending_pods: HashSet<String>,
    last_pending_at: Option<Instant>,
}

impl NodeCache {
    pub fn is_synced(&self) -> bool {
        self.has_listed_nodes && self.has_listed_pods
    }

    pub fn has_work(&self) -> bool {
        self.is_synced()
            && !(self.queue.is_empty() && self.events.is_empty() && self.eviction_events.is_empty())
    }

    pub fn managed_nodes(&self) -> Vec<String> {
        let is_managed =
            |entry: &Entry| entry.state.node.as_ref().is_some_and(|node| node.condition.is_some());
        self.entries
            .iter()
            .filter(|(_, entry)| is_managed(entry))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn view(&self, node: &str, ctx: &Context) -> Option<NodeView> {
        let last_pending_at =
            if self.pending_pods.is_empty() { self.last_pending_at } else { Some(ctx.now) };
        self.entries.get(node)?.state.view(Demand::since(last_pending_at, ctx), ctx)
    }

    pub fn states(&self) -> impl Iterator<Item = (&String, &NodeState)> {
        self.entries.iter().map(|(name, entry)| (name, &entry.state))
    }

    pub fn note_demand(&mut self, now: Instant) {
        self.last_pending_at = Some(now);
    }

    /// Forgets all but what the watches have shown. A standby has taken the leader's writes for
    /// another system's, and an earlier term may have ended in mid-action.
    pub fn start_term(&mut self, ctx: &Context) {
        for entry in self.entries.values_mut() {
            let mut old = std::mem::take(entry).state;
            (entry.state.node, entry.state.pods) = (old.node.take(), std::mem::take(&mut old.pods));
        }
        (self.events, self.eviction_events) = Default::default();
        self.requeue_all(ctx);
    }

    pub fn set_desired(&mut self, node: &str, desired: DesiredState, ctx: &Context) {
        if let Some(entry) = self.entries.get_mut(node) {
            entry.state.desired = Some(desired);
            self.requeue(node, ctx);
        }
    }

    pub fn queue_event(&mut self, event: PendingEvent) {
        let events =
            if event.reason == EVICTED { &mut self.eviction_events } else { &mut self.events };
        if events.len() == EVENTS_MAX {
            events.pop_front();
        }
        events.push_back(event);
    }

    pub fn on_node_event(&mut self, event: Event<Node>, ctx: &Context) {
        let (name, info) = match event {
            Event::Init => return self.listed_nodes.clear(),
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed_nodes);
                let gone = self.entries.iter_mut().filter(|(name, _)| !listed.contains(*name));
                gone.for_each(|(_, entry)| entry.state.node = None);
                self.has_listed_nodes = true;
                return self.requeue_all(ctx);
            }
            Event::InitApply(node) => {
                self.listed_nodes.insert(node.name_any());
                (node.name_any(), Some(NodeInfo::from(node)))
            }
            Event::Apply(node) => (node.name_any(), Some(node.into())),
            Event::Delete(node) => (node.name_any(), None),
        };
        let entry = self.entries.entry(name.clone()).or_default();
        match (&entry.state.node, &info) {
            (Some(old), Some(new)) if old.uid == new.uid => {
                // The response to a write can arrive before the watch events that preceded it.
                if is_older(new, old) && self.listed_nodes.is_empty() {
                    return;
                } else if old.advertised.is_some()
                    && new.advertised != old.advertised
                    && !entry.is_processing
                {
                    entry.state.note_overwrite(ctx.now);
                }
            }
            _ => (entry.state.desired, entry.state.written_at) = (None, None),
        }
        if entry.state.node.as_ref().map(|old| &old.resource_version)
            != info.as_ref().map(|new| &new.resource_version)
        {
            entry.state.in_flight = Amount::default();
        }
        (entry.state.node, entry.retry_at) = (info, None);
        self.requeue(&name, ctx);
    }

    pub fn on_pod_event(&mut self, event: Event<Pod>, ctx: &Context) {
        let (pod, exists) = match event {
            // Until the relist is complete, pods may be missing from the sums.
            Event::Init => {
                self.has_listed_pods = false;
                return self.listed_pods.clear();
            }
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed_pods);
                for Entry { state, .. } in self.entries.values_mut() {
                    state.pods.retain(|uid, _| listed.contains(uid));
                    state.refusals.retain(|uid, _| listed.contains(uid));
                    state.deferrals.retain(|uid, _| listed.contains(uid));
                }
                self.warned_pods.retain(|uid| listed.contains(uid));
                self.pending_pods.retain(|uid| listed.contains(uid));
                self.has_listed_pods = true;
                return self.requeue_all(ctx);
            }
            Event::InitApply(pod) => {
                self.listed_pods.extend(pod.uid());
                (pod, true)
            }
            Event::Apply(pod) => (pod, true),
            Event::Delete(pod) => (pod, false),
        };
        let (id, node) = (ObjectRef::from(&pod), &pod.spec.node_name);
        let Classification { class, warning } = Classification::of(&pod, &ctx.config.kubernetes);
        if exists && node.is_empty() && !pod.spec.is_gated() && pod.spec.uses_batch_resources() {
            self.pending_pods.insert(id.uid.clone());
        } else if self.pending_pods.remove(&id.uid) {
            self.last_pending_at = Some(ctx.now);
        }
        if exists && !node.is_empty() && class == Some(Class::Batch) {
            let pods = &mut self.entries.entry(node.clone()).or_default().state.pods;
            let mut info = PodInfo::from(&pod);
            // An eviction sets a condition before it deletes the pod, and the event for that can
            // arrive after the eviction's response.
            info.is_terminating |= pods.get(&id.uid).is_some_and(|old| old.is_terminating);
            pods.insert(id.uid.clone(), info);
        } else if let Some(Entry { state, .. }) = self.entries.get_mut(node) {
            state.pods.remove(&id.uid);
            state.refusals.remove(&id.uid);
            state.deferrals.remove(&id.uid);
        }
        // Warnings found in a list are skipped, so a new leader does not repeat the last one's.
        match warning.filter(|_| exists) {
            Some(message) if self.warned_pods.insert(id.uid.clone()) && self.has_listed_pods => {
                self.queue_event(PendingEvent::about_pod(id, "GivewayClass", message));
            }
            Some(_) => {}
            None => drop(self.warned_pods.remove(&id.uid)),
        }
        self.requeue(node, ctx);
    }

    /// Pops the most urgent work. It is planned again here, because it may have been queued for
    /// long.
    pub fn next_work(&mut self, ctx: &Context) -> Option<WorkItem> {
        if !self.is_synced() || ctx.is_lease_in_doubt {
            return None;
        } else if let Some(event) = self.eviction_events.pop_front() {
            return Some(WorkItem::PendingEvent(event));
        }
        while let Some(node) = self.queue.pop() {
            let Some(entry) = self.entries.get_mut(&node) else { continue };

            if let Some(((_, action), info)) =
                entry.state.next_action(ctx).zip(entry.state.node.clone())
            {
                if let Action::UpdateStatus { amount: Some(amount), .. } = action {
                    entry.state.in_flight = entry.state.in_flight.max(amount);
                }
                entry.is_processing = true;
                return Some(WorkItem::Action { node, info, action });
            }
        }
        self.events.pop_front().map(WorkItem::PendingEvent)
    }

    /// Returns whether an eviction has been refused for the first time.
    pub fn finish(&mut self, node: &str, outcome: ActionOutcome, ctx: &Context) -> bool {
        let Some(entry) = self.entries.get_mut(node) else { return false };
        let state = &mut entry.state;
        let failures = std::mem::take(&mut state.failures);
        let mut backoff = entry.backoff.take();
        let mut is_first_refusal = false;
        match outcome {
            ActionOutcome::StatusUpdated(new) => {
                (state.written_at, state.in_flight) = (Some(ctx.now), Amount::default());
                if state.node.as_ref().is_some_and(|old| old.uid == new.uid && !is_older(&new, old))
                {
                    state.node = Some(new);
                }
            }
            ActionOutcome::Evicted(uid) => {
                drop(state.pods.entry(uid).and_modify(|pod| pod.is_terminating = true))
            }
            ActionOutcome::NotEvicted(uid) if state.pods.contains_key(&uid) => {
                is_first_refusal = state.record_refusal(uid, ctx.now) == 1;
            }
            ActionOutcome::Deferred(uid) if state.pods.contains_key(&uid) => {
                state.deferrals.insert(uid, ctx.now);
            }
            ActionOutcome::NotEvicted(_) | ActionOutcome::Deferred(_) => {}
            // The first retry is immediate, because most failures are conflicts with the kubelet's
            // writes.
            ActionOutcome::Failed => {
                state.failures = failures.saturating_add(1);
                entry.retry_at = backoff.as_mut().map(|backoff| ctx.now + backoff.next_delay());
                entry.backoff = backoff.or_else(|| Some(Backoff::new(RETRY_MIN, RETRY_MAX)));
            }
        }
        entry.is_processing = false;
        self.requeue(node, ctx);
        is_first_refusal
    }

    fn requeue_all(&mut self, ctx: &Context) {
        for node in Vec::from_iter(self.entries.keys().cloned()) {
            self.requeue(&node, ctx);
        }
    }

    fn requeue(&mut self, node: &str, ctx: &Context) {
        let Some(entry) = self.entries.get_mut(node).filter(|entry| !entry.is_processing) else {
            return;
        };
        let is_due = entry.retry_at.is_none_or(|time| ctx.now >= time);
        let urgency = entry.state.next_action(ctx).filter(|_| is_due).map(|(urgency, _)| urgency);
        self.queue.set(node, urgency);
        if entry.state.node.is_none() && entry.state.pods.is_empty() {
            self.entries.remove(node);
        }
    }
}

/// Versions that are not numbers cannot be compared, and the last to arrive wins.
fn is_older(one: &NodeInfo, other: &NodeInfo) -> bool {
    let number = |info: &NodeInfo| info.resource_version.parse::<u128>().ok();
    number(one).zip(number(other)).is_some_and(|(one, other)| one < other)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Config;
    use crate::kubernetes::BATCH_CPU;

    fn context(config: &Config) -> Context<'_> {
        Context { config, now: Instant::now(), may_evict: true, is_lease_in_doubt: false }
    }

    #[test]
    fn an_evicted_pod_stays_terminating_when_an_older_event_arrives() {
        let (config, mut cache) = (Config::default(), NodeCache::default());
        let ctx = &context(&config);
        let containers = json!([{ "resources": { "requests": { BATCH_CPU: "100" } } }]);
        let pod = json!({ "metadata": { "uid": "1" }, "spec": { "nodeName": "web", "containers": containers } });
        let event = || Event::Apply(serde_json::from_value(pod.clone()).unwrap());
        let is_terminating =
            |cache: &NodeCache| cache.entries["web"].state.pods["1"].is_terminating;
        cache.on_pod_event(event(), ctx);
        assert!(!is_terminating(&cache));
        cache.finish("web", ActionOutcome::Evicted("1".into()), ctx);
        cache.on_pod_event(event(), ctx);
        assert!(is_terminating(&cache));
    }

    #[test]
    fn the_writes_that_a_standby_has_seen_are_not_taken_for_another_systems() {
        let (config, mut cache) = (Config::default(), NodeCache::default());
        let ctx = &context(&config);
        for millis in ["1", "2", "3", "4"] {
            let node = json!({ "metadata": { "name": "web" }, "spec": {}, "status": { "capacity": { BATCH_CPU: millis } } });
            cache.on_node_event(Event::Apply(serde_json::from_value(node).unwrap()), ctx);
        }
        assert!(cache.view("web", ctx).unwrap().blocker.is_some());
        cache.start_term(ctx);
        let view = cache.view("web", ctx).unwrap();
        assert_eq!((view.blocker, view.advertised.cpu_millis), (None, 4));
    }

    #[test]
    fn nothing_is_written_until_the_pods_are_known_and_then_withdrawals_go_first() {
        let (config, mut cache) = (Config::default(), NodeCache::default());
        let ctx = &context(&config);
        for (name, offer) in
            [("grows", 9000), ("falls", 100), ("grows-too", 9000), ("falls-too", 100)]
        {
            let node = json!({ "metadata": { "name": name }, "spec": {}, "status": { "capacity": { BATCH_CPU: "1k" } } });
            cache.on_node_event(Event::InitApply(serde_json::from_value(node).unwrap()), ctx);
            let offer = Ok(Amount { cpu_millis: offer, memory_bytes: 1 << 30 });
            cache.set_desired(name, DesiredState::of(offer), ctx);
        }
        cache.on_node_event(Event::InitDone, ctx);
        assert!(cache.next_work(ctx).is_none());
        cache.on_pod_event(Event::InitDone, ctx);
        let served = std::iter::from_fn(|| match cache.next_work(ctx)? {
            WorkItem::Action { node, .. } => Some(node[..5].to_owned()),
            WorkItem::PendingEvent(_) => None,
        });
        assert_eq!(Vec::from_iter(served), ["falls", "falls", "grows", "grows"]);
    }
}
