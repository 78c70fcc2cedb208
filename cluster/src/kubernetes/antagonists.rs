//! Keeps a kind of job away from a node where it has harmed a service.
//!
//! The leader labels the Node for a day. Every replica sees the label, and its webhook then gives that
//! kind's new pods a preferred node affinity, which kube-scheduler weighs and which blocks no pod.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::pod::Pod;
use crate::lock;

const PREFIX: &str = "antagonist.giveway/";
const LIFETIME_SECONDS: i64 = 24 * 3600;
/// The first of these labels that a pod has tells its kind. A Job gives its pods the last.
const KIND_LABELS: [&str; 4] =
    ["app.kubernetes.io/name", "app", "spark-app-name", "batch.kubernetes.io/job-name"];

/// A hash of a namespace and a name, which together are too long for a label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobKind([u8; 8]);

impl JobKind {
    pub fn of(pod: &Pod) -> Option<JobKind> {
        let name = KIND_LABELS.iter().find_map(|&key| pod.labels().get(key))?;
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let hash = digest(&SHA256, format!("{namespace}/{name}").as_bytes());
        hash.as_ref().first_chunk().copied().map(JobKind)
    }

    /// The key of a Node's label. Its value is the time of the harm, in seconds since 1970.
    pub fn label(self) -> String {
        format!("{PREFIX}{:016x}", u64::from_be_bytes(self.0))
    }
}

/// A Node's labels of antagonists, and when each expires.
pub fn marks(labels: &BTreeMap<String, String>) -> impl Iterator<Item = (&String, i64)> {
    let own = labels.iter().filter(|(key, _)| key.starts_with(PREFIX));
    own.map(|(key, time)| (key, time.parse().unwrap_or(0i64).saturating_add(LIFETIME_SECONDS)))
}

/// The labels that any Node has had, and when the last of each expires.
#[derive(Clone, Default)]
pub struct Antagonists(Arc<Mutex<HashMap<String, i64>>>);

impl Antagonists {
    pub fn note(&self, node_labels: &BTreeMap<String, String>) {
        for (key, expiry) in marks(node_labels) {
            let mut known = lock(&self.0);
            if known.get(key).is_none_or(|&last| last < expiry) {
                let now = Timestamp::now().as_second();
                known.insert(key.clone(), expiry);
                known.retain(|_, expiry| *expiry > now);
            }
        }
    }

    /// The term for a batch pod, if its kind is known. Any other pod costs the scheduler nothing.
    pub fn hint(&self, pod: &Pod) -> Option<Value> {
        let key = JobKind::of(pod)?.label();
        lock(&self.0).get(&key).filter(|&&expiry| expiry > Timestamp::now().as_second())?;
        let preference =
            json!({ "matchExpressions": [{ "key": key, "operator": "DoesNotExist" }] });
        Some(json!({ "weight": 100, "preference": preference }))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn only_the_same_kind_in_the_same_namespace_gets_the_hint_and_only_for_a_day() {
        let pod = |namespace| {
            let metadata = json!({ "namespace": namespace, "labels": { "app": "etl" } });
            Pod::deserialize(json!({ "metadata": metadata, "spec": {} })).unwrap()
        };
        let label = JobKind::of(&pod("a")).unwrap().label();
        let gets_hint = |namespace, age: i64| {
            let (antagonists, time) = (Antagonists::default(), Timestamp::now().as_second() - age);
            antagonists.note(&[(label.clone(), time.to_string())].into());
            antagonists.hint(&pod(namespace)).is_some()
        };
        assert!(gets_hint("a", 60) && !gets_hint("b", 60) && !gets_hint("a", LIFETIME_SECONDS));
    }
}
