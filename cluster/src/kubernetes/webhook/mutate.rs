//! What the webhook changes in a new pod. A second pass changes nothing more.

use anyhow::{Context, Result, ensure};
use giveway_api::Class;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{RemoteScratch, resources};
use crate::kubernetes::QUOTA_GATE;
use crate::kubernetes::antagonists::Antagonists;
use crate::kubernetes::class::{Classification, OWN_MARKER};
use crate::kubernetes::namespaces::Limits;
use crate::kubernetes::pod::Pod;

const PROFILE: &str = "giveway/profile";
/// A probe may fail for this long. A time window can keep a pod frozen for most of a day.
const PROBE_SECONDS: u64 = 24 * 3600;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// The pod's own labels or resources have brought it here.
    Pod,
    /// Its namespace has the batch profile.
    Namespace,
}

/// Returns the warnings for the pod's author.
pub fn mutate(
    json: &mut Value,
    scope: Scope,
    limits: &Limits,
    priority_class: &str,
    scratch: &RemoteScratch,
    antagonists: &Antagonists,
) -> Result<Vec<String>> {
    let pod = Pod::deserialize(&*json).context("this is not a pod")?;
    let meta = &pod.metadata;
    let marked =
        Classification::from_markers(&Vec::from_iter(meta.labels.iter().chain(&meta.annotations)));
    let label = |key| meta.labels.as_ref().and_then(|labels| labels.get(key));
    let has_profile =
        label(PROFILE).map_or(scope == Scope::Namespace, |it| it.eq_ignore_ascii_case("batch"));
    // The loss of a driver is the loss of its whole job.
    let is_driver = label("spark-role").is_some_and(|role| role == "driver");
    let converts = has_profile
        && !is_driver
        && marked.warning.is_none()
        && marked.class.is_none_or(|class| class == Class::Batch);
    let mut warnings = Vec::from_iter(marked.warning.clone());
    if !(converts || marked.class == Some(Class::Batch) || pod.spec.uses_batch_resources()) {
        return Ok(warnings);
    }

    if marked == Classification::default() {
        json["metadata"]["labels"][OWN_MARKER] = Class::Batch.name().into();
    }
    let spec = json["spec"].as_object_mut().context("the pod has no spec")?;
    if converts && spec.get("resources").is_some_and(|own| own["requests"].is_object()) {
        warnings
            .push("giveway cannot convert spec.resources, so they take ordinary capacity".into());
    }
    let (own_class, has_deadline) =
        (&pod.spec.priority_class_name, pod.spec.active_deadline_seconds.is_some());
    let lowers = own_class.is_empty() || converts && pod.spec.priority >= 0;
    if lowers && limits.is_escaped_by(own_class, priority_class, has_deadline) {
        warnings.push("this batch pod keeps its priority, because a quota is tied to that".into());
    } else if lowers {
        spec.insert("priorityClassName".into(), priority_class.into());
        // The API server fills these in again, from the class.
        spec.remove("priority");
        spec.remove("preemptionPolicy");
    }
    let lists =
        spec.iter_mut().filter(|(key, _)| matches!(&key[..], "containers" | "initContainers"));
    for container in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
        resources::rewrite(container, converts, limits)?;
        relax_probes(container);
    }
    warnings.extend(scratch.rewrite(json)?);
    if let Some(hint) = antagonists.hint(&pod) {
        let affinity = &mut json["spec"]["affinity"]["nodeAffinity"];
        push_once(&mut affinity["preferredDuringSchedulingIgnoredDuringExecution"], hint);
    }
    if limits.counts_requests() && Pod::deserialize(&*json)?.spec.uses_batch_resources() {
        ensure!(
            pod.spec.node_name.is_empty(),
            "a batch pod must wait for room in its quota, so it cannot have a nodeName"
        );
        add_quota_gate(json);
    }
    Ok(warnings)
}

/// A pod that is frozen, or that gives way for long, cannot answer. The kubelet would restart it.
fn relax_probes(container: &mut Value) {
    for name in ["livenessProbe", "startupProbe"] {
        let Some(probe) = container.get_mut(name).filter(|probe| probe.is_object()) else {
            continue;
        };
        let period = probe["periodSeconds"].as_u64().filter(|&it| it > 0).unwrap_or(10);
        let own = probe["failureThreshold"].as_u64().unwrap_or(0);
        probe["failureThreshold"] = own.max(PROBE_SECONDS.div_ceil(period)).into();
    }
}

fn add_quota_gate(pod: &mut Value) {
    pod["metadata"]["annotations"][QUOTA_GATE] = "counted".into();
    push_once(&mut pod["spec"]["schedulingGates"], json!({ "name": QUOTA_GATE }));
}

fn push_once(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) if items.contains(&item) => {}
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}
