//! The Kubernetes node plugin, which gives each pod's cgroup its class, name and batch limits.
//!
//! The runtime calls the plugin through NRI before it starts each container, so these are in force
//! before the program starts. A watch on the API supplies the pods' specs. It also drives a
//! reconcile loop, which covers runtimes without NRI and labels that change.

mod cgroup;
mod labeller;
mod layout;
mod nri;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use giveway_common::fault::FaultLatch;
use kube::runtime::watcher;

pub use labeller::Labeller;
pub use layout::pod_uid_in;

use super::{pod, watch};
use crate::plugin::NodePlugin;

struct KubernetesPlugin {
    labeller: Arc<Labeller>,
    faults: Vec<FaultLatch>,
}

impl NodePlugin for KubernetesPlugin {
    fn block_admission(&self, reason: Option<&str>) {
        self.labeller.block_admission(reason);
    }

    fn set_dry_run(&self, is_dry_run: bool) {
        self.labeller.set_dry_run(is_dry_run);
    }

    fn problems(&self) -> Vec<String> {
        self.faults.iter().filter_map(FaultLatch::text).collect()
    }
}

/// Starts the pod watch, the NRI plugin and the labeller's loop.
pub fn start(
    client: kube::Client,
    node: &str,
    nri_socket: PathBuf,
    labeller: &Arc<Labeller>,
) -> Result<Arc<dyn NodePlugin>> {
    let watch_fault = FaultLatch::new("watch the pods");
    let label_fault = FaultLatch::new("label a pod");
    let nri_fault = FaultLatch::new("act before containers start (NRI)");
    let faults = vec![watch_fault.clone(), label_fault.clone(), nri_fault.clone()];
    let plugin = KubernetesPlugin { labeller: Arc::clone(labeller), faults };
    let labeller = Arc::clone(labeller);

    // Before Kubernetes 1.31, any other list would have etcd read every pod of the cluster.
    let own_pods = watcher::Config::default().any_semantic();
    let own_pods = own_pods.fields(&format!("spec.nodeName={node},{}", pod::NON_TERMINATED));
    let watcher = Arc::clone(&labeller);
    tokio::spawn(async move {
        watch(pod::all(client), own_pods, &watch_fault, |event| watcher.on_pod_event(event)).await
    });
    let handler = Arc::clone(&labeller);
    thread::Builder::new()
        .name("nri".into())
        .spawn(move || nri::serve(&nri_socket, &*handler, &nri_fault))?;
    thread::Builder::new().name("labeller".into()).spawn(move || labeller.run(&label_fault))?;
    Ok(Arc::new(plugin))
}
