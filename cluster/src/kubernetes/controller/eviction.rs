//! The Eviction API, which respects disruption budgets, and marks the pod with `DisruptionTarget`.

use anyhow::Result;
use k8s_openapi::api::core::v1;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::info::ObjectRef;
use crate::kubernetes::{status_code, with_timeout};

/// Evicts by UID, so that a new pod of the same name is safe. kube's `evict` does not send the UID.
pub async fn evict(client: &Client, pod: &ObjectRef) -> Result<()> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "name": pod.name },
        "deleteOptions": { "preconditions": { "uid": pod.uid } },
    });
    let (pods, options) =
        (Api::<v1::Pod>::namespaced(client.clone(), &pod.namespace), PostParams::default());
    let call = pods.create_subresource::<_, Value>("eviction", &pod.name, &options, &eviction);
    with_timeout(call).await.map(drop)
}

/// Whether a write failed because its object has changed or gone.
pub fn is_outdated(error: &anyhow::Error) -> bool {
    matches!(status_code(error), Some(404 | 409))
}

pub fn ignore_if_outdated<T>(outcome: Result<T>) -> Result<()> {
    match outcome {
        Err(error) if !is_outdated(&error) => Err(error),
        _ => Ok(()),
    }
}

pub fn is_refused_by_budget(error: &anyhow::Error) -> bool {
    status_code(error) == Some(429)
}
