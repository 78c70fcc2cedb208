//! The fields of a pod that giveway reads, and the sums over its containers.

use k8s_openapi::api::core::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::core::ApiResource;
use kube::{Api, Client};
use serde::Deserialize;

use super::QUOTA_GATE;
use super::quantity::{Quantities, batch_amount, ordinary_amount};
use super::slim::Slim;
use crate::scheduler::Amount;

pub type Pod = Slim<PodSpec, PodStatus>;

/// The annotation on a mirror pod that holds the UID by which the kubelet knows the static pod.
const MIRROR: &str = "kubernetes.io/config.mirror";
/// As a limit, this means that there is none.
pub const UNLIMITED: u64 = u64::MAX;
/// The scheduler and the kubelet drop a pod in any other phase from their sums.
pub const NON_TERMINATED: &str = "status.phase!=Succeeded,status.phase!=Failed";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub priority: i32,
    pub priority_class_name: String,
    pub active_deadline_seconds: Option<i64>,
    scheduling_gates: Vec<SchedulingGate>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    overhead: Quantities,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    resources: ResourceRequirements,
    restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceRequirements {
    pub requests: Quantities,
    pub limits: Quantities,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct SchedulingGate {
    name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub qos_class: String,
    /// Set once the kubelet has admitted the pod.
    pub start_time: Option<String>,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
    conditions: Vec<PodCondition>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodCondition {
    #[serde(rename = "type")]
    kind: ConditionKind,
    last_transition_time: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
enum ConditionKind {
    PodResizeInProgress,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    container_id: String,
}

pub fn all(client: Client) -> Api<Pod> {
    Api::all_with(client, &ApiResource::erase::<v1::Pod>(&()))
}

pub fn mirror_uid(pod: &Pod) -> Option<&str> {
    pod.metadata.annotations.as_ref()?.get(MIRROR).map(String::as_str)
}

impl Container {
    pub fn requests(&self) -> Amount {
        batch_amount(&self.resources.requests).unwrap_or_default()
    }

    /// The lower of its batch limit and its ordinary one. A limit of 0 is none.
    pub fn limits(&self) -> Amount {
        let lower = |batch: u64, native: u64| {
            [batch, native].into_iter().filter(|&limit| limit > 0).min().unwrap_or(UNLIMITED)
        };
        self.batch_limits().zip(ordinary_amount(&self.resources.limits), lower)
    }

    pub fn batch_limits(&self) -> Amount {
        batch_amount(&self.resources.limits).unwrap_or_default()
    }
}

impl PodSpec {
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }

    pub fn uses_batch_resources(&self) -> bool {
        let none = Amount::default();
        self.all_containers().any(|c| c.requests() != none || c.batch_limits() != none)
    }

    /// The pod's batch requests, as kube-scheduler counts them.
    pub fn requests(&self) -> Amount {
        [self.peak(Container::requests), batch_amount(&self.overhead).unwrap_or_default()]
            .into_iter()
            .sum()
    }

    /// The larger of each container's two kinds of request.
    pub fn quota_charge(&self) -> Amount {
        self.peak(|it| it.requests().max(ordinary_amount(&it.resources.requests)))
    }

    pub fn ordinary_requests(&self) -> Amount {
        self.peak(|it| ordinary_amount(&it.resources.requests))
    }

    pub fn is_gated(&self) -> bool {
        !self.scheduling_gates.is_empty()
    }

    pub fn waits_for_quota(&self) -> bool {
        self.scheduling_gates.iter().any(|gate| gate.name == QUOTA_GATE)
    }

    /// If any container has no limit, the pod has none.
    pub fn limits(&self) -> Amount {
        [self.peak(Container::limits), ordinary_amount(&self.overhead)].into_iter().sum()
    }

    /// The peak over the pod's life. Each init container runs beside the sidecars declared before
    /// it, and the main containers run beside all sidecars.
    fn peak(&self, amount: impl Fn(&Container) -> Amount) -> Amount {
        let (mut sidecars, mut peak) = (Amount::default(), Amount::default());
        for container in &self.init_containers {
            let together = sidecars.zip(amount(container), u64::saturating_add);
            peak = peak.max(together);
            if container.restart_policy == "Always" {
                sidecars = together;
            }
        }
        peak.max(self.containers.iter().map(amount).chain([sidecars]).sum())
    }
}

impl PodStatus {
    /// When the kubelet accepted new resources for the pod, if it has yet to set them.
    pub fn resizing_since(&self) -> Option<Timestamp> {
        let condition =
            self.conditions.iter().find(|it| it.kind == ConditionKind::PodResizeInProgress)?;
        Some(condition.last_transition_time.as_ref()?.0)
    }

    /// Each started container's name, and its id without the runtime's prefix.
    pub fn container_ids(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.init_container_statuses.iter().chain(&self.container_statuses);
        all.filter_map(|status| {
            Some((status.name.as_str(), status.container_id.split_once("://")?.1))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY};

    fn container(millis: u64, is_sidecar: bool) -> Value {
        let amounts = json!({ BATCH_CPU: millis.to_string() });
        let policy = if is_sidecar { "Always" } else { "" };
        json!({ "restartPolicy": policy, "resources": { "requests": amounts, "limits": amounts } })
    }

    #[test]
    fn an_init_container_runs_beside_only_the_sidecars_before_it() {
        let cpu = |init: &[(u64, bool)]| {
            let init: Vec<_> =
                init.iter().map(|&(millis, sidecar)| container(millis, sidecar)).collect();
            let spec = json!({ "initContainers": init, "containers": [container(100, false), container(20, false)] });
            serde_json::from_value::<PodSpec>(spec).unwrap().requests().cpu_millis
        };
        let sums = [
            cpu(&[(50, false)]),
            cpu(&[(5, true)]),
            cpu(&[(5, true), (900, false)]),
            cpu(&[(900, false), (5, true)]),
        ];
        assert_eq!(sums, [120, 125, 905, 900]);
    }

    #[test]
    fn the_lower_limit_holds_and_a_missing_one_frees_the_pod() {
        let both = json!({ "resources": { "limits": { "cpu": "70m", BATCH_CPU: "1k", BATCH_MEMORY: "1Gi" } } });
        let spec =
            json!({ "containers": [both, container(30, false)], "overhead": { "cpu": "0.1" } });
        let limits = serde_json::from_value::<PodSpec>(spec).unwrap().limits();
        assert_eq!(limits, Amount { cpu_millis: 200, memory_bytes: UNLIMITED });
    }
}
