//! What becomes of a pod.

use serde_json::{Value, json};

use super::RemoteScratch;
use super::mutate::{Scope, mutate};
use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY};

/// Also checks that a second pass changes nothing.
fn mutated(mut pod: Value, scope: Scope, limits: Value) -> Value {
    let limits = serde_json::from_value(limits).unwrap();
    let scratch = RemoteScratch { storage_class: None, size: String::new() };
    mutate(&mut pod, scope, &limits, "low", &scratch, &Default::default()).unwrap();
    for scope in [scope, Scope::Pod] {
        let mut again = pod.clone();
        mutate(&mut again, scope, &limits, "low", &scratch, &Default::default()).unwrap();
        assert_eq!(again, pod);
    }
    pod
}

fn pod(labels: Value, resources: Value) -> Value {
    json!({ "metadata": { "labels": labels }, "spec": { "containers": [{ "resources": resources }], "priority": 0 } })
}

fn ordinary() -> Value {
    json!({ "requests": { "cpu": "1.5", "memory": "1Gi", "example.org/gpu": "1" }, "limits": { "cpu": "2", "memory": "1G" } })
}

fn resources_under(limits: Value, resources: Value, scope: Scope) -> Value {
    mutated(pod(json!({}), resources), scope, limits)["spec"]["containers"][0]["resources"].take()
}

#[test]
fn every_kind_of_container_is_converted_and_gets_probes_that_outlast_a_freeze() {
    let probe = json!({ "periodSeconds": 60, "failureThreshold": 3 });
    let container =
        json!({ "resources": ordinary(), "livenessProbe": probe, "readinessProbe": probe });
    let spec = json!({ "initContainers": [container], "containers": [container, {}], "priority": 1000, "priorityClassName": "usual" });
    let converted = json!({
        "resources": {
            "requests": { BATCH_CPU: "1500", BATCH_MEMORY: "1024Mi", "example.org/gpu": "1" },
            "limits": { BATCH_CPU: "2000", BATCH_MEMORY: "1000000000" },
        },
        "livenessProbe": { "periodSeconds": 60, "failureThreshold": 1440 },
        "readinessProbe": probe,
    });
    assert_eq!(
        mutated(json!({ "metadata": {}, "spec": spec }), Scope::Namespace, json!({})),
        json!({
            "metadata": { "labels": { "giveway/class": "batch" } },
            "spec": { "initContainers": [converted], "containers": [converted, {}], "priorityClassName": "low" },
        })
    );
}

#[test]
fn a_service_a_driver_and_a_pod_that_opts_out_are_left_alone() {
    for labels in [
        json!({ "giveway/class": "Latency" }),
        json!({ "giveway/class": "latnecy" }),
        json!({ "koordinator.sh/qosClass": "LS" }),
        json!({ "spark-role": "driver", "giveway/profile": "batch" }),
        json!({ "giveway/profile": "none" }),
    ] {
        let pod = pod(labels, ordinary());
        assert_eq!(mutated(pod.clone(), Scope::Namespace, json!({})), pod);
    }
}

#[test]
fn a_pod_that_is_only_marked_keeps_its_resources_and_any_priority_class_of_its_own() {
    let mut marked = pod(json!({ "giveway/class": "batch" }), ordinary());
    let spec = mutated(
        marked.clone(),
        Scope::Pod,
        json!({ "quotas": [{ "hard": { "cpu": "1" } }] }),
    )["spec"]
        .take();
    assert_eq!(
        spec,
        json!({ "containers": [{ "resources": ordinary() }], "priorityClassName": "low" })
    );
    marked["spec"]["priorityClassName"] = "own".into();
    assert_eq!(mutated(marked.clone(), Scope::Pod, json!({})), marked);
}

#[test]
fn under_a_limit_range_the_ordinary_request_is_the_least_that_passes_and_never_more_than_was_asked()
{
    for (range, request) in [
        (json!({ "type": "Container", "max": { "cpu": "4" } }), "0m"),
        (json!({ "type": "Pod", "min": { "cpu": "100m" } }), "100m"),
        (json!({ "type": "Container", "maxLimitRequestRatio": { "cpu": "3" } }), "667m"),
        (json!({ "type": "Container", "min": { "cpu": "1800m" } }), "1.5"),
    ] {
        let resources = resources_under(json!({ "ranges": [range] }), ordinary(), Scope::Namespace);
        assert_eq!([&resources["requests"]["cpu"], &resources["limits"]["cpu"]], [request, "2"]);
        assert_eq!(resources["requests"][BATCH_CPU], "1500");
    }
}

#[test]
fn a_default_does_not_override_a_batch_resource_but_the_authors_own_figure_does() {
    let range = json!({ "type": "Container", "default": { "cpu": "200m" }, "defaultRequest": { "cpu": "100m" } });
    for (before, after) in [(["100m", "200m"], ["0m", "2000m"]), (["150m", "1"], ["150m", "1"])] {
        let resources = |[request, limit]: [&str; 2]| json!({ "requests": { BATCH_CPU: "500", "cpu": request }, "limits": { BATCH_CPU: "2k", "cpu": limit } });
        assert_eq!(
            resources_under(json!({ "ranges": [range] }), resources(before), Scope::Pod),
            resources(after)
        );
    }
}

#[test]
fn only_a_quota_on_requests_needs_the_gate() {
    for (key, gates) in [
        ("requests.memory", json!([{ "name": "other" }, { "name": "giveway/quota" }])),
        ("cpu", json!([{ "name": "other" }, { "name": "giveway/quota" }])),
        ("limits.cpu", json!([{ "name": "other" }])),
    ] {
        let mut pod = pod(json!({ "giveway/profile": "Batch" }), ordinary());
        pod["spec"]["schedulingGates"] = json!([{ "name": "other" }]);
        let spec =
            &mutated(pod, Scope::Pod, json!({ "quotas": [{ "hard": { key: "1" } }] }))["spec"];
        assert_eq!(
            (&spec["schedulingGates"], &spec["containers"][0]["resources"]["limits"]["cpu"]),
            (&gates, &json!("2"))
        );
    }
}

#[test]
fn a_container_that_reads_its_own_limit_keeps_it() {
    let mut pod = pod(json!({}), ordinary());
    pod["spec"]["containers"][0]["env"] =
        json!([{ "valueFrom": { "resourceFieldRef": { "resource": "limits.memory" } } }]);
    let resources =
        &mutated(pod, Scope::Namespace, json!({}))["spec"]["containers"][0]["resources"];
    assert_eq!([&resources["requests"]["memory"], &resources["limits"]["memory"]], ["0", "1G"]);
}

#[test]
fn a_request_of_zero_stays_zero_beside_a_limit() {
    let resources = json!({ "requests": { "cpu": "0" }, "limits": { "cpu": "8" } });
    assert_eq!(
        resources_under(json!({}), resources, Scope::Namespace),
        json!({ "requests": { BATCH_CPU: "0" }, "limits": { BATCH_CPU: "8000" } })
    );
}

#[test]
fn a_pod_keeps_the_priority_class_that_its_quota_is_tied_to() {
    let scope = json!({ "scopeName": "PriorityClass", "operator": "In", "values": ["usual"] });
    let quota = json!({ "hard": { "cpu": "1" }, "scopeSelector": { "matchExpressions": [scope] } });
    let mut pod = pod(json!({}), ordinary());
    pod["spec"]["priorityClassName"] = "usual".into();
    assert_eq!(
        mutated(pod, Scope::Namespace, json!({ "quotas": [quota] }))["spec"]["priorityClassName"],
        "usual"
    );
}
