//! The fields that are cached for each Node and batch pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1;
use kube::api::PatchParams;
use kube::core::{ApiResource, Object};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};

use super::kueue::{GangId, POD_SET_LABEL};
use crate::kubernetes::antagonists::JobKind;
use crate::kubernetes::pod::{Pod, mirror_uid};
use crate::kubernetes::quantity::{Quantities, batch_amount};
use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY};
use crate::scheduler::Amount;

pub const CONDITION: &str = "GivewayLending";
/// giveway's name in a Node's `managedFields`.
pub const FIELD_MANAGER: &str = "giveway";

pub fn as_field_manager() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

pub type Node = Object<NodeSpec, NodeStatus>;

#[derive(Clone, Debug, Deserialize)]
pub struct NodeSpec {
    #[serde(default)]
    unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    capacity: Quantities,
    allocatable: Quantities,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

pub fn all_nodes(client: Client) -> Api<Node> {
    Api::all_with(client, &ApiResource::erase::<v1::Node>(&()))
}

#[derive(Clone, Debug, Default)]
pub struct NodeInfo {
    pub uid: String,
    pub resource_version: String,
    pub labels: Arc<BTreeMap<String, String>>,
    pub is_cordoned: bool,
    /// This is `None` if the Node has neither batch resource.
    pub advertised: Option<Amount>,
    pub condition: Option<Condition>,
    /// The field managers other than giveway that own the batch resources.
    pub other_managers: Vec<String>,
}

impl From<Node> for NodeInfo {
    fn from(Node { metadata, spec, status, .. }: Node) -> NodeInfo {
        let mut status = status.unwrap_or_default();
        // The scheduler goes by allocatable, where the kubelet leaves a resource that capacity has lost.
        status.allocatable.append(&mut status.capacity);
        // Only capacity is checked. The kubelet copies it to allocatable, which is not a conflict.
        let other_managers = metadata.managed_fields.into_iter().flatten().filter_map(|entry| {
            let owned = &entry.fields_v1.as_ref()?.0["f:status"]["f:capacity"];
            let is_writer = [BATCH_CPU, BATCH_MEMORY]
                .iter()
                .any(|name| owned.get(format!("f:{name}")).is_some());
            entry.manager.filter(|manager| is_writer && manager != FIELD_MANAGER)
        });
        NodeInfo {
            other_managers: other_managers.collect(),
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default().into(),
            is_cordoned: spec.unschedulable,
            advertised: batch_amount(&status.allocatable),
            condition: status.conditions.into_iter().find(|condition| condition.kind == CONDITION),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObjectRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, Default)]
pub struct PodInfo {
    pub id: ObjectRef,
    pub priority: i32,
    pub requests: Amount,
    /// Whether the kubelet has admitted the pod.
    pub is_admitted: bool,
    pub is_terminating: bool,
    /// A static pod cannot be evicted: deleting its mirror pod does nothing.
    pub is_static: bool,
    /// A drain skips a DaemonSet's pods, because they would be recreated at once.
    pub is_daemon: bool,
    /// Whether Kueue has admitted it.
    pub is_queued: bool,
    pub gang: Option<GangId>,
    pub kind: Option<JobKind>,
}

impl From<&Pod> for ObjectRef {
    fn from(pod: &Pod) -> ObjectRef {
        ObjectRef {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
        }
    }
}

impl From<&Pod> for PodInfo {
    fn from(pod: &Pod) -> PodInfo {
        PodInfo {
            id: pod.into(),
            priority: pod.spec.priority,
            requests: pod.spec.requests(),
            is_admitted: pod.status.as_ref().is_some_and(|status| status.start_time.is_some()),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            is_static: mirror_uid(pod).is_some(),
            is_daemon: pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet"),
            is_queued: pod.labels().contains_key(POD_SET_LABEL),
            gang: GangId::of_pod(pod),
            kind: JobKind::of(pod),
        }
    }
}
