//! Applies the cache's work items concurrently, within the configured rate of writes.

use std::time::Instant;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PostParams};
use serde_json::json;
use tracing::{debug, info};

use super::KubernetesController;
use super::cache::{ActionOutcome, PendingEvent, WorkItem};
use super::eviction::{evict, is_outdated, is_refused_by_budget};
use super::info::{Condition, FIELD_MANAGER, NodeInfo, ObjectRef, all_nodes, as_field_manager};
use super::plan::Action;
use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY, status_code, with_timeout};
use crate::lock;
use crate::scheduler::{Amount, Reason};

const WRITERS: usize = 16;

impl KubernetesController {
    pub(super) async fn write(&self) {
        let writer = |_| async {
            loop {
                match self.next_item().await {
                    (WorkItem::Action { node, info, action }, started) => {
                        self.apply(&node, &info, action, started).await
                    }
                    (WorkItem::PendingEvent(event), _) => self.create_event(event).await,
                }
            }
        };
        futures::future::join_all((0..WRITERS).map(writer)).await;
    }

    async fn next_item(&self) -> (WorkItem, Instant) {
        let take = || {
            self.with_cache(|cache, ctx| {
                let item = cache.next_work(ctx)?;
                if let WorkItem::Action { action: Action::Evict { .. }, .. } = item {
                    self.env.budget.spend(ctx.now);
                }
                Some((item, ctx.now))
            })
        };
        self.throttle.next(|| self.env.config.get().kubernetes.writes_per_second.0, take).await
    }

    async fn apply(&self, node: &str, info: &NodeInfo, action: Action, started: Instant) {
        let finish = |outcome| self.with_cache(|cache, ctx| cache.finish(node, outcome, ctx));
        let (counters, fault) = (&self.env.counters, &self.write_fault);
        match action {
            Action::UpdateStatus { amount, condition } => {
                let (count, outcome) =
                    match self.update_status(node, info, amount, condition.as_ref()).await {
                        Err(error) if is_outdated(&error) => ("conflict", None),
                        outcome => {
                            (if outcome.is_ok() { "done" } else { "failed" }, fault.check(outcome))
                        }
                    };
                counters.node_writes.add(count);
                let event = condition
                    .filter(|_| outcome.is_some())
                    .and_then(|new| condition_event(node, info, new));
                event.into_iter().for_each(|event| lock(&self.cache).queue_event(event));
                finish(outcome.map_or(ActionOutcome::Failed, ActionOutcome::StatusUpdated));
            }
            Action::Evict { pod, why, gang, antagonist } => {
                // This comes first, so that the pod that takes its place gets the hint.
                if let Some(kind) = antagonist {
                    self.mark(node, kind).await;
                }
                let uid = pod.uid.clone();
                if gang.is_some_and(|gang| {
                    self.ask_to_requeue(&gang, format!("on {node}, {why}"), started)
                }) {
                    finish(ActionOutcome::Deferred(uid));
                    return;
                }
                match self.try_to_evict(&pod, started).await {
                    Ok(()) => {
                        finish(ActionOutcome::Evicted(uid));
                        self.record_eviction(PendingEvent::eviction(
                            pod,
                            format!("Evicted from {node}: {why}"),
                        ));
                    }
                    Err(error) => {
                        if finish(ActionOutcome::NotEvicted(uid)) && !is_outdated(&error) {
                            let message =
                                format!("Not evicted from {node} yet, although {why}. {error:#}");
                            self.record_eviction(PendingEvent::refusal(pod, message));
                        }
                    }
                }
            }
        }
    }

    /// Counts the outcome. The caller has spent from the cap on evictions at `spent_at`.
    pub(super) async fn try_to_evict(&self, pod: &ObjectRef, spent_at: Instant) -> Result<()> {
        let outcome = evict(&self.client, pod).await;
        self.env.counters.evictions.add(match &outcome {
            Ok(()) => "done",
            Err(error) if is_outdated(error) => "gone",
            Err(error) if is_refused_by_budget(error) => "refused",
            Err(error) => {
                self.write_fault.check(Err::<(), _>(anyhow!("{error:#}")));
                "failed"
            }
        });
        // Without a response the pod may have been evicted anyway, so the budget stays spent.
        if outcome.as_ref().is_err_and(|error| status_code(error).is_some()) {
            self.env.budget.refund(spent_at);
        }
        outcome
    }

    /// Fails if the Node has changed since it was cached, so no other writer's change is
    /// overwritten.
    async fn update_status(
        &self,
        node: &str,
        info: &NodeInfo,
        amount: Option<Amount>,
        condition: Option<&Condition>,
    ) -> Result<NodeInfo> {
        let mut status = json!({});
        if let Some(Amount { cpu_millis, memory_bytes }) = amount {
            let resources = json!({ BATCH_CPU: cpu_millis.to_string(), BATCH_MEMORY: memory_bytes.to_string() });
            status = json!({ "capacity": resources, "allocatable": resources });
        }
        if let Some(new) = condition {
            let (mut entry, now) = (json!(new), json!(Time(Timestamp::now())));
            if info.condition.as_ref().is_none_or(|old| old.status != new.status) {
                entry["lastTransitionTime"] = now.clone();
            }
            entry["lastHeartbeatTime"] = now;
            status["conditions"] = json!([entry]);
        }
        let patch = Patch::Strategic(
            json!({ "metadata": { "resourceVersion": info.resource_version }, "status": status }),
        );
        let options = as_field_manager();
        debug!(node, ?amount, ?condition, "updating the Node's status");
        Ok(with_timeout(all_nodes(self.client.clone()).patch_status(node, &options, &patch))
            .await?
            .into())
    }

    pub(super) fn record_eviction(&self, event: PendingEvent) {
        let ObjectRef { namespace, name, .. } = &event.object;
        info!(kind = event.kind, namespace, name, "{:?}", event.message);
        self.with_cache(|cache, _| cache.queue_event(event));
    }

    async fn create_event(
        &self,
        PendingEvent { api_version, kind, object, is_warning, reason, message }: PendingEvent,
    ) {
        let namespace = if object.namespace.is_empty() { "default" } else { &object.namespace };
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": { "generateName": "giveway-" },
            "involvedObject": { "apiVersion": api_version, "kind": kind, "namespace": object.namespace, "name": object.name, "uid": object.uid },
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": giveway_common::text::printable(message),
            "source": { "component": FIELD_MANAGER },
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        let events = Api::<v1::Event>::namespaced(self.client.clone(), namespace);
        let create = async {
            with_timeout(events.create(&PostParams::default(), &serde_json::from_value(event)?))
                .await
        };
        self.write_fault.check(create.await);
    }
}

fn condition_event(node: &str, info: &NodeInfo, new: Condition) -> Option<PendingEvent> {
    info.condition.as_ref().is_none_or(|old| old.reason != new.reason).then(|| PendingEvent {
        api_version: "v1",
        kind: "Node",
        object: ObjectRef {
            namespace: String::new(),
            name: node.to_owned(),
            uid: info.uid.clone(),
        },
        is_warning: new.reason.parse().is_ok_and(|reason: Reason| !reason.is_routine()),
        reason: format!("Giveway{}", new.reason),
        message: new.message,
    })
}
