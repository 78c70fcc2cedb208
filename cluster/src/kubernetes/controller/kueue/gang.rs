//! A gang is a Workload that holds quota of giveway's flavor.
//!
//! To requeue one, giveway deactivates it, which makes Kueue stop all its pods, and activates it again
//! when Kueue has released its quota. A label marks it meanwhile, so that a new leader can finish.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tenant::quantity_text;
use super::{FLAVOR, kind};
use crate::kubernetes::controller::info::ObjectRef;
use crate::kubernetes::pod::Pod;
use crate::kubernetes::quantity::{CPU, MEMORY};
use crate::kubernetes::slim::Slim;
use crate::kubernetes::with_timeout;
use crate::scheduler::Amount;

/// Kueue gives this to each pod that it admits.
pub const POD_SET_LABEL: &str = "kueue.x-k8s.io/podset";
const WORKLOAD_ANNOTATION: &str = "kueue.x-k8s.io/workload";
pub const REQUEUE_LABEL: &str = "giveway/requeue";

pub type Workload = Slim<WorkloadSpec, WorkloadStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadSpec {
    pod_sets: Vec<PodSet>,
    active: Option<bool>,
    priority: i32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadStatus {
    admission: Option<Admission>,
    conditions: Vec<Condition>,
    reclaimable_pods: Vec<PodSet>,
    cluster_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Admission {
    cluster_queue: String,
    pod_set_assignments: Vec<PodSet>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSet {
    name: String,
    count: u32,
    flavors: BTreeMap<String, String>,
    resource_usage: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    last_transition_time: Time,
}

/// `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GangId(Box<str>);

impl GangId {
    pub(super) fn new(namespace: Option<&str>, name: &str) -> GangId {
        GangId(format!("{}/{name}", namespace.unwrap_or_default()).into())
    }

    pub fn of_pod(pod: &Pod) -> Option<GangId> {
        let name = pod.annotations().get(WORKLOAD_ANNOTATION)?;
        Some(GangId::new(pod.metadata.namespace.as_deref(), name))
    }

    pub fn of_workload(workload: &Workload) -> GangId {
        GangId::new(workload.metadata.namespace.as_deref(), &workload.name_any())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Holding,
    /// It has been evicted, by anyone, and Kueue has yet to release its quota.
    Stopping,
    /// giveway has deactivated it, and it holds nothing.
    Stopped,
}

#[derive(Clone, Debug)]
pub struct Gang {
    pub object: ObjectRef,
    resource_version: String,
    pub phase: Phase,
    pub tenant: String,
    pub priority: i32,
    pub usage: Amount,
    pub admitted_at: Option<Timestamp>,
    /// MultiKueue runs it on a worker.
    pub is_remote: bool,
    /// It is one pod, such as a Deployment's, whose eviction can respect a disruption budget.
    pub is_lone_pod: bool,
    /// It has several pods, and Kueue does not check that all of them start.
    pub may_run_in_part: bool,
}

pub fn all(client: &Client) -> Api<Workload> {
    Api::all_with(client.clone(), &kind("Workload"))
}

impl WorkloadStatus {
    fn since(&self, kind: &str) -> Option<Timestamp> {
        let found = self.conditions.iter().find(|it| it.kind == kind && it.status == "True");
        found.map(|condition| condition.last_transition_time.0)
    }

    /// As Kueue counts it, which is without the pods that have finished since its admission.
    fn usage(&self, set: &PodSet, spec: &WorkloadSpec) -> Amount {
        let is_lent = |name: &String| set.flavors.get(name).is_some_and(|flavor| flavor == FLAVOR);
        let lent = set.resource_usage.iter().filter(|(name, _)| is_lent(name));
        let lent = lent.map(|(name, amount)| (name.clone(), quantity_text(amount))).collect();
        let [cpu_millis, memory_bytes] = [CPU, MEMORY].map(|it| it.either(&lent).unwrap_or(0));
        let count_in =
            |sets: &[PodSet]| sets.iter().find(|it| it.name == set.name).map(|it| it.count);
        let wanted = count_in(&spec.pod_sets).unwrap_or(set.count);
        let left =
            wanted.saturating_sub(count_in(&self.reclaimable_pods).unwrap_or(0)).min(set.count);
        Amount { cpu_millis, memory_bytes }.times(f64::from(left) / f64::from(set.count.max(1)))
    }
}

impl Gang {
    /// Returns `None` for a Workload that giveway has nothing to do with.
    pub fn of(mut workload: Workload) -> Option<Gang> {
        let status = workload.status.take().unwrap_or_default();
        let admission = status.admission.as_ref().filter(|_| status.since("Finished").is_none());
        let sets = || admission.iter().flat_map(|it| &it.pod_set_assignments);
        let usage: Amount = sets().map(|set| status.usage(set, &workload.spec)).sum();
        let (is_marked, is_active) =
            (workload.labels().contains_key(REQUEUE_LABEL), workload.spec.active != Some(false));
        let phase = match admission {
            // A user may have activated it again.
            _ if is_marked && (admission.is_none() || is_active) => Phase::Stopped,
            _ if usage.is_zero() => return None,
            _ if !is_active || status.since("Evicted").is_some() => Phase::Stopping,
            _ => Phase::Holding,
        };
        let is_checked = status.conditions.iter().any(|it| it.kind == "PodsReady");
        Some(Gang {
            object: ObjectRef {
                namespace: workload.namespace().unwrap_or_default(),
                name: workload.name_any(),
                uid: workload.uid().unwrap_or_default(),
            },
            resource_version: workload.resource_version().unwrap_or_default(),
            phase,
            tenant: admission.map(|it| it.cluster_queue.clone()).unwrap_or_default(),
            priority: workload.spec.priority,
            usage,
            admitted_at: status.since("Admitted"),
            is_remote: status.cluster_name.is_some(),
            is_lone_pod: matches!(workload.owner_references(), [owner] if owner.kind == "Pod"),
            may_run_in_part: !is_checked && sets().map(|set| u64::from(set.count)).sum::<u64>() > 1,
        })
    }

    /// Fails if the Workload has changed, so that one which a user has just stopped is never marked.
    pub async fn set_active(&self, client: &Client, is_active: bool) -> Result<()> {
        let labels = json!({ REQUEUE_LABEL: (!is_active).then_some("true") });
        let metadata = json!({ "resourceVersion": self.resource_version, "labels": labels });
        let patch = Patch::Merge(json!({ "metadata": metadata, "spec": { "active": is_active } }));
        let api = Api::<Workload>::namespaced_with(
            client.clone(),
            &self.object.namespace,
            &kind("Workload"),
        );
        with_timeout(api.patch(&self.object.name, &PatchParams::default(), &patch)).await.map(drop)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn gang(
        active: bool,
        is_marked: bool,
        flavor: Option<&str>,
        condition: &str,
    ) -> Option<Gang> {
        // Of 10 pods, 6 had finished before this admission, and one more has since.
        let set = json!({ "name": "main", "count": 4, "flavors": { "cpu": flavor }, "resourceUsage": { "cpu": "8" } });
        let status = json!({
            "admission": flavor.map(|_| json!({ "podSetAssignments": [set] })),
            "conditions": [{ "type": condition, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z" }],
            "reclaimablePods": [{ "name": "main", "count": 7 }],
        });
        let labels = if is_marked { json!({ REQUEUE_LABEL: "" }) } else { Value::Null };
        let workload = json!({ "metadata": { "labels": labels }, "spec": { "active": active, "podSets": [{ "name": "main", "count": 10 }] }, "status": status });
        Gang::of(serde_json::from_value(workload).unwrap())
    }

    #[test]
    fn only_a_gang_that_giveway_has_stopped_is_activated_again() {
        let (ours, phase) = (Some(FLAVOR), |gang: Option<Gang>| gang.map(|it| it.phase));
        assert_eq!(gang(true, false, ours, "Admitted").unwrap().usage.cpu_millis, 6000);
        assert_eq!(phase(gang(true, false, Some("spot"), "Admitted")), None);
        assert_eq!(phase(gang(true, false, ours, "Finished")), None);
        assert_eq!(phase(gang(true, false, ours, "Evicted")), Some(Phase::Stopping));
        assert_eq!(phase(gang(false, true, ours, "Admitted")), Some(Phase::Stopping));
        assert_eq!(phase(gang(false, true, None, "Evicted")), Some(Phase::Stopped));
        assert_eq!(phase(gang(false, false, None, "Evicted")), None);
    }
}
