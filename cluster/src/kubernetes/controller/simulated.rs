//! A model of one Node. As in the API, a write lands only on the version that it was made for.

use std::collections::VecDeque;

use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use super::cache::{ActionOutcome, NodeCache, WorkItem};
use super::info::{Condition, Node};
use super::plan::Action;
use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY};
use crate::scheduler::simulation::{Model, NODE, PIECE};
use crate::scheduler::{Amount, Context, DesiredState, NodeView};

#[derive(Default)]
pub struct KubernetesModel {
    cache: NodeCache,
    resource_version: u64,
    capacity: Amount,
    condition: Option<Condition>,
    sent: VecDeque<(String, Option<Amount>, Option<Condition>)>,
    is_waiting_for_answer: bool,
    running: u64,
}

fn resources(amount: Amount) -> Value {
    json!({ BATCH_CPU: amount.cpu_millis.to_string(), BATCH_MEMORY: amount.memory_bytes.to_string() })
}

impl KubernetesModel {
    fn node(&self) -> Node {
        let status = json!({ "capacity": resources(self.capacity), "conditions": Vec::from_iter(&self.condition) });
        let metadata =
            json!({ "name": NODE, "resourceVersion": self.resource_version.to_string() });
        serde_json::from_value(json!({ "metadata": metadata, "spec": {}, "status": status }))
            .unwrap()
    }

    fn set_pod(&mut self, uid: &str, node: &str, exists: bool, ctx: &Context) {
        let spec = json!({ "nodeName": node, "containers": [{ "name": "main", "resources": { "requests": resources(PIECE) } }] });
        let pod =
            serde_json::from_value(json!({ "metadata": { "uid": uid }, "spec": spec })).unwrap();
        self.cache.on_pod_event(if exists { Event::Apply(pod) } else { Event::Delete(pod) }, ctx);
    }
}

impl Model for KubernetesModel {
    fn view(&self, ctx: &Context) -> Option<NodeView> {
        self.cache.view(NODE, ctx)
    }

    fn set_desired(&mut self, desired: DesiredState, ctx: &Context) {
        self.cache.set_desired(NODE, desired, ctx);
    }

    fn send(&mut self, ctx: &Context) {
        if let Some(WorkItem::Action {
            info,
            action: Action::UpdateStatus { amount, condition },
            ..
        }) = self.cache.next_work(ctx)
        {
            self.sent.push_back((info.resource_version, amount, condition));
            self.is_waiting_for_answer = true;
        }
    }

    fn land(&mut self, ctx: &Context) {
        let Some((resource_version, amount, condition)) = self.sent.pop_front() else { return };
        let mut outcome = ActionOutcome::Failed;
        if resource_version == self.resource_version.to_string() {
            self.resource_version += 1;
            self.capacity = amount.unwrap_or(self.capacity);
            self.condition = condition.or(self.condition.take());
            outcome = ActionOutcome::StatusUpdated(self.node().into());
        }
        if self.sent.is_empty() && std::mem::take(&mut self.is_waiting_for_answer) {
            self.cache.finish(NODE, outcome, ctx);
        }
    }

    fn time_out(&mut self, ctx: &Context) {
        if std::mem::take(&mut self.is_waiting_for_answer) {
            self.cache.finish(NODE, ActionOutcome::Failed, ctx);
        }
    }

    fn observe(&mut self, has_pending_work: bool, ctx: &Context) {
        if !self.cache.is_synced() {
            self.cache.on_node_event(Event::InitDone, ctx);
            self.cache.on_pod_event(Event::InitDone, ctx);
        }
        self.cache.on_node_event(Event::Apply(self.node()), ctx);
        self.set_pod("waiting", "", has_pending_work, ctx);
    }

    fn set_running(&mut self, pieces: u64, ctx: &Context) {
        for piece in self.running.min(pieces)..self.running.max(pieces) {
            self.set_pod(&piece.to_string(), NODE, pieces > self.running, ctx);
        }
        self.running = pieces;
    }

    fn capacity(&self) -> Amount {
        self.capacity
    }
}
