//! Carries out the ledger's jobs: several at once, and no more each second than the config allows.

use std::time::Instant;

use anyhow::Result;
use k8s_openapi::api::core::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use tracing::{debug, info};

use super::Cluster;
use super::facts::{Condition, Identity, MANAGER, NodeFacts, all_nodes};
use super::ledger::{EVICTED, Job, Notice, Outcome};
use super::plan::Step;
use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY, code_of, in_time};
use crate::lock;
use crate::scheduler::{Amount, Reason};

const WRITERS: usize = 16;
const CONFLICT: u16 = 409;
const NOT_FOUND: u16 = 404;
const TOO_MANY_REQUESTS: u16 = 429;

impl Cluster {
    pub(super) async fn write(&self) {
        let writer = |_| async {
            loop {
                match self.next_job().await {
                    (Job::Step { node, facts, step }, started) => {
                        self.take_step(&node, &facts, step, started).await
                    }
                    (Job::Notice(notice), _) => self.announce(notice).await,
                }
            }
        };
        futures::future::join_all((0..WRITERS).map(writer)).await;
    }

    async fn next_job(&self) -> (Job, Instant) {
        let take = || {
            self.edit(|ledger, setting| {
                let job = ledger.take_job(setting)?;
                if let Job::Step { step: Step::Evict { .. }, .. } = job {
                    self.shared.budget.spend(setting.now);
                }
                Some((job, setting.now))
            })
        };
        self.pace.next(|| self.shared.config.get().kubernetes.writes_per_second.0, take).await
    }

    async fn take_step(&self, node: &str, facts: &NodeFacts, step: Step, started: Instant) {
        let finish = |outcome| self.edit(|ledger, setting| ledger.finish(node, outcome, setting));
        let (tally, trouble) = (&self.shared.tally, &self.write_fault);
        match step {
            Step::Publish { amount, condition } => {
                let (count, outcome) =
                    match self.publish(node, facts, amount, condition.as_ref()).await {
                        Err(error) if matches!(code_of(&error), Some(CONFLICT | NOT_FOUND)) => {
                            ("conflict", None)
                        }
                        outcome => (
                            if outcome.is_ok() { "done" } else { "failed" },
                            trouble.check(outcome),
                        ),
                    };
                tally.node_writes.add(count);
                let notice = condition
                    .filter(|_| outcome.is_some())
                    .and_then(|new| notice_of(node, facts, new));
                notice.into_iter().for_each(|notice| lock(&self.ledger).notify(notice));
                finish(outcome.map_or(Outcome::Failed, Outcome::Published));
            }
            Step::Evict { pod, why } => {
                let (uid, outcome) = (pod.uid.clone(), self.evict(&pod).await);
                let notice = |reason: &str, message| Notice {
                    kind: "Pod",
                    about: pod,
                    is_warning: true,
                    reason: reason.into(),
                    message,
                };
                let Err(error) = outcome else {
                    tally.evictions.add("done");
                    finish(Outcome::Evicted(uid));
                    return self
                        .announce_eviction(notice(EVICTED, format!("Evicted from {node}: {why}")));
                };
                // With no answer, it may have been evicted all the same.
                if code_of(&error).is_some() {
                    self.shared.budget.refund(started);
                }
                if matches!(code_of(&error), Some(CONFLICT | NOT_FOUND)) {
                    tally.evictions.add("gone");
                    finish(Outcome::NotEvicted(uid));
                    return;
                }
                let message = format!("Not evicted from {node} yet, although {why}. {error:#}");
                if code_of(&error) == Some(TOO_MANY_REQUESTS) {
                    tally.evictions.add("refused");
                } else {
                    tally.evictions.add("failed");
                    trouble.check(Err::<(), _>(error));
                }
                if finish(Outcome::NotEvicted(uid)) {
                    self.announce_eviction(notice("GivewayEvictionRefused", message));
                }
            }
        }
    }

    /// It fails if the Node has changed since it was last seen, so no rival's write is overwritten.
    async fn publish(
        &self,
        node: &str,
        facts: &NodeFacts,
        amount: Option<Amount>,
        condition: Option<&Condition>,
    ) -> Result<NodeFacts> {
        let mut status = json!({});
        if let Some(Amount { cpu_millis, memory_bytes }) = amount {
            let resources = json!({ BATCH_CPU: cpu_millis.to_string(), BATCH_MEMORY: memory_bytes.to_string() });
            status = json!({ "capacity": resources, "allocatable": resources });
        }
        if let Some(new) = condition {
            let (mut entry, now) = (json!(new), json!(Time(Timestamp::now())));
            if facts.condition.as_ref().is_none_or(|old| old.status != new.status) {
                entry["lastTransitionTime"] = now.clone();
            }
            entry["lastHeartbeatTime"] = now;
            status["conditions"] = json!([entry]);
        }
        let patch = Patch::Strategic(
            json!({ "metadata": { "resourceVersion": facts.version }, "status": status }),
        );
        let options = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        debug!(node, ?amount, ?condition, "publishing");
        Ok(in_time(all_nodes(self.client.clone()).patch_status(node, &options, &patch))
            .await?
            .into())
    }

    /// By UID, so that a new pod of the same name is safe. kube's own `evict` does not send that.
    async fn evict(&self, pod: &Identity) -> Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": { "name": pod.name },
            "deleteOptions": { "preconditions": { "uid": pod.uid } },
        });
        let pods = Api::<v1::Pod>::namespaced(self.client.clone(), &pod.namespace);
        in_time(pods.create_subresource::<_, Value>(
            "eviction",
            &pod.name,
            &PostParams::default(),
            &eviction,
        ))
        .await
        .map(drop)
    }

    fn announce_eviction(&self, notice: Notice) {
        info!(namespace = notice.about.namespace, pod = notice.about.name, "{:?}", notice.message);
        self.edit(|ledger, _| ledger.notify(notice));
    }

    async fn announce(&self, Notice { kind, about, is_warning, reason, message }: Notice) {
        let namespace = if about.namespace.is_empty() { "default" } else { &about.namespace };
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": { "generateName": "giveway-" },
            "involvedObject": { "apiVersion": "v1", "kind": kind, "namespace": about.namespace, "name": about.name, "uid": about.uid },
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": giveway_common::text::printable(message),
            "source": { "component": MANAGER },
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        let events = Api::<v1::Event>::namespaced(self.client.clone(), namespace);
        let create = async {
            in_time(events.create(&PostParams::default(), &serde_json::from_value(event)?)).await
        };
        self.write_fault.check(create.await);
    }
}

fn notice_of(node: &str, facts: &NodeFacts, new: Condition) -> Option<Notice> {
    facts.condition.as_ref().is_none_or(|old| old.reason != new.reason).then(|| Notice {
        kind: "Node",
        about: Identity { namespace: String::new(), name: node.to_owned(), uid: facts.uid.clone() },
        is_warning: new.reason.parse().is_ok_and(|reason: Reason| !reason.is_routine()),
        reason: format!("Giveway{}", new.reason),
        message: new.message,
    })
}
