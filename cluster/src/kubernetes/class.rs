//! A pod's class, from its own marker, from another system's, or from its QoS.

use std::collections::BTreeMap;

use giveway_api::Class::{self, Batch, Latency, Normal};

use super::BATCH_CPU;
use super::pod::{Pod, mirror_uid};
use crate::config::KubernetesConfig;

pub const OWN_MARKER: &str = "giveway/class";
/// The class markers of Koordinator, Katalyst, Volcano and Caelus. The first that is set decides.
const MARKERS: [(&str, &[(&str, Class)]); 4] = [
    (
        "koordinator.sh/qosClass",
        &[("BE", Batch), ("LS", Latency), ("LSR", Latency), ("LSE", Latency), ("SYSTEM", Normal)],
    ),
    (
        "katalyst.kubewharf.io/qos_level",
        &[
            ("reclaimed_cores", Batch),
            ("shared_cores", Latency),
            ("dedicated_cores", Latency),
            ("system_cores", Normal),
        ],
    ),
    (
        "volcano.sh/qos-level",
        &[
            ("BE", Batch),
            ("-1", Batch),
            ("LS", Latency),
            ("1", Latency),
            ("LC", Latency),
            ("HLS", Latency),
            ("2", Latency),
        ],
    ),
    ("mixer.kubernetes.io/app-class", &[("greedy", Batch)]),
];
/// The priority of `system-cluster-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
/// The kernel's smallest quota.
const MILLIS_MIN: u64 = 10;

type Map = BTreeMap<String, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Classification {
    /// If this is `None`, the agent's own rules apply.
    pub class: Option<Class>,
    /// Explains why the pod does not get what its author intended.
    pub warning: Option<String>,
}

impl Classification {
    pub fn of(pod: &Pod, config: &KubernetesConfig) -> Classification {
        let meta = &pod.metadata;
        let maps: Vec<&Map> = meta.labels.iter().chain(&meta.annotations).collect();
        let mut classification = Classification::from_markers(&maps);
        // A pod that requests batch resources must be batch, or it would never give them back.
        if pod.spec.uses_batch_resources() {
            if let Some(other) = classification.class.replace(Batch).filter(|&class| class != Batch)
            {
                classification.warning =
                    Some(format!("it is batch, not {other}, because it asks for batch resources"));
            }
            if pod
                .spec
                .all_containers()
                .any(|c| (1..MILLIS_MIN).contains(&c.batch_limits().cpu_millis))
            {
                classification.warning = Some(format!(
                    "{BATCH_CPU} counts thousandths of a CPU: for 2 CPUs, write 2000"
                ));
            }
        } else if classification == Classification::default() {
            let by_qos = match pod.status.as_ref().map_or("", |status| &status.qos_class) {
                "Guaranteed" => config.qos.guaranteed,
                "Burstable" => config.qos.burstable,
                "BestEffort" => config.qos.best_effort,
                _ => None,
            };
            // kube-proxy and its like are often BestEffort.
            let is_critical = pod.spec.priority >= CRITICAL_PRIORITY || mirror_uid(pod).is_some();
            classification.class = by_qos.filter(|&class| !(class == Batch && is_critical));
        }
        classification.restricted_to(meta.namespace.as_deref().unwrap_or_default(), config)
    }

    /// Classifies by markers alone. Each marker may be either a label or an annotation.
    pub fn from_markers(maps: &[&Map]) -> Classification {
        let marker = |key: &str| {
            let mut entries = maps.iter().copied().flatten();
            entries.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
        };
        if let Some(text) = marker(OWN_MARKER) {
            let warning = text.parse::<Class>().err().map(|error| format!("{OWN_MARKER}: {error}"));
            return Classification { class: text.parse().ok(), warning };
        }
        let class = MARKERS.iter().find_map(|(key, values)| {
            let text = marker(key)?.trim();
            values
                .iter()
                .find(|(value, _)| value.eq_ignore_ascii_case(text))
                .map(|&(_, class)| class)
        });
        Classification { class, warning: None }
    }

    pub fn restricted_to(self, namespace: &str, config: &KubernetesConfig) -> Classification {
        let allowed = config.latency_namespaces.as_ref();
        if self.class != Some(Latency)
            || allowed.is_none_or(|names| names.iter().any(|name| name.matches(namespace)))
        {
            return self;
        }
        let warning =
            format!("it is normal, because the namespace {namespace} may not claim latency");
        Classification { class: Some(Normal), warning: Some(warning) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Config;

    fn classify(config: &str, metadata: Value, spec: Value) -> (Option<Class>, bool) {
        let pod =
            json!({ "metadata": metadata, "spec": spec, "status": { "qosClass": "BestEffort" } });
        let classification = Classification::of(
            &serde_json::from_value(pod).unwrap(),
            &Config::parse(config).unwrap().kubernetes,
        );
        (classification.class, classification.warning.is_some())
    }

    #[test]
    fn each_systems_marker_is_read_as_people_type_it() {
        for (key, value, class) in [
            ("Giveway/Class", "BATCH", Some(Batch)),
            ("koordinator.sh/qosClass", "be", Some(Batch)),
            ("koordinator.sh/qosClass", "LSR", Some(Latency)),
            ("katalyst.kubewharf.io/qos_level", " reclaimed_cores\r\n", Some(Batch)),
            ("volcano.sh/qos-level", "-1", Some(Batch)),
            ("volcano.sh/qos-level", "0", None),
            ("mixer.kubernetes.io/app-class", "greedy", Some(Batch)),
        ] {
            for place in ["labels", "annotations"] {
                assert_eq!(
                    classify("", json!({ place: { key: value } }), json!({})),
                    (class, false),
                    "{key}={value}"
                );
            }
        }
    }

    #[test]
    fn giveways_marker_beats_the_others_and_batch_resources_beat_it() {
        let marked =
            json!({ "labels": { "koordinator.sh/qosClass": "BE", "giveway/class": "latency" } });
        let asks = json!({ "containers": [{ "resources": { "requests": { BATCH_CPU: "500" } } }] });
        assert_eq!(classify("", marked.clone(), json!({})), (Some(Latency), false));
        assert_eq!(classify("", marked, asks.clone()), (Some(Batch), true));
        assert_eq!(classify("", json!({}), asks), (Some(Batch), false));
    }

    #[test]
    fn qos_counts_only_by_choice_and_never_makes_a_vital_or_mistyped_pod_batch() {
        let opted = "kubernetes.qos.best_effort = 'batch'";
        assert_eq!(classify("", json!({}), json!({})).0, None);
        assert_eq!(classify(opted, json!({}), json!({})).0, Some(Batch));
        assert_eq!(classify(opted, json!({}), json!({ "priority": 2_000_001_000 })).0, None);
        assert_eq!(
            classify(
                opted,
                json!({ "annotations": { "kubernetes.io/config.mirror": "a" } }),
                json!({})
            )
            .0,
            None
        );
        assert_eq!(
            classify(opted, json!({ "labels": { "giveway/class": "latnecy" } }), json!({})),
            (None, true)
        );
    }

    #[test]
    fn only_listed_namespaces_get_latency_however_they_claim_it() {
        let config = "[kubernetes]\nlatency_namespaces = ['prod-*']\nqos.best_effort = 'latency'";
        for labels in [
            json!({ "giveway/class": "latency" }),
            json!({ "koordinator.sh/qosClass": "LS" }),
            json!({}),
        ] {
            let class_in = |namespace| {
                classify(config, json!({ "namespace": namespace, "labels": labels }), json!({}))
            };
            assert_eq!(
                [class_in("prod-eu"), class_in("dev")],
                [(Some(Latency), false), (Some(Normal), true)]
            );
        }
    }
}
