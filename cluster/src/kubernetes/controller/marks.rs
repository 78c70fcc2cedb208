//! Writes and removes the Nodes' labels of antagonists.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::KubernetesController;
use super::eviction::ignore_if_outdated;
use super::info::{NodeInfo, all_nodes};
use crate::kubernetes::antagonists::{JobKind, marks};
use crate::kubernetes::with_timeout;
use crate::lock;

const EXPIRY_PERIOD: Duration = Duration::from_secs(60);

/// The status subresource takes labels too, so the reporter needs no right to change a Node's spec.
async fn set_labels(client: &Client, node: &str, labels: Value) -> Result<()> {
    let (api, patch) =
        (all_nodes(client.clone()), Patch::Merge(json!({ "metadata": { "labels": labels } })));
    ignore_if_outdated(with_timeout(api.patch_status(node, &PatchParams::default(), &patch)).await)
}

/// The keys of the marks that have expired by then.
pub fn expired(node: &NodeInfo, by: i64) -> Vec<String> {
    marks(&node.labels).filter(|&(_, expiry)| expiry <= by).map(|(key, _)| key.clone()).collect()
}

pub async fn remove(client: &Client, node: &str, keys: Vec<String>) -> Result<()> {
    match keys.is_empty() {
        true => Ok(()),
        false => {
            set_labels(client, node, keys.into_iter().map(|key| (key, Value::Null)).collect()).await
        }
    }
}

impl KubernetesController {
    pub(super) async fn mark(&self, node: &str, kind: JobKind) {
        let labels = json!({ kind.label(): Timestamp::now().as_second().to_string() });
        self.write_fault.check(set_labels(&self.client, node, labels).await);
    }

    pub(super) async fn expire_marks(&self) {
        loop {
            tokio::time::sleep(EXPIRY_PERIOD).await;
            let now = Timestamp::now().as_second();
            let due = Vec::from_iter(lock(&self.cache).states().filter_map(|(name, state)| {
                let keys = expired(state.node.as_ref()?, now);
                (!keys.is_empty()).then(|| (name.clone(), keys))
            }));
            for (node, keys) in due.into_iter().take_while(|_| !self.env.is_lease_in_doubt()) {
                self.write_fault.check(remove(&self.client, &node, keys).await);
            }
        }
    }
}
