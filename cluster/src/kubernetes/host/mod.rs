//! On the node: gives each pod's cgroup its class, its name and its batch limits.
//!
//! The runtime asks before it creates each container (NRI), which is what puts those in force
//! before the program starts. A watch on the API supplies the pods' specs, and is followed on its
//! own too, for runtimes without NRI and for labels that change.

mod labeller;
mod layout;
mod nri;
mod treatment;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;

pub use labeller::Labeller;
pub use layout::pod_uid_in;

use super::{pod, watch};

use giveway_common::fault::FaultLatch;

/// Why no new batch pod may start, if none may.
pub type Gate = Arc<Mutex<Option<String>>>;

/// Returns the faults that the reporter should hear of.
pub fn start(
    client: kube::Client,
    node: &str,
    nri_socket: PathBuf,
    labeller: &Arc<Labeller>,
) -> Result<[FaultLatch; 3]> {
    let troubles =
        ["watch the pods", "label a pod", "act before containers start (NRI)"].map(FaultLatch::new);
    let [watching, labelling, hooking] = troubles.clone();
    let labeller = Arc::clone(labeller);

    let (fields, watcher) =
        (format!("spec.nodeName={node},{}", pod::LIVING), Arc::clone(&labeller));
    tokio::spawn(async move {
        watch(pod::all(client), &fields, &watching, |event| watcher.learn(event)).await
    });
    let hook = Arc::clone(&labeller);
    thread::Builder::new()
        .name("nri".into())
        .spawn(move || nri::serve(&nri_socket, &*hook, &hooking))?;
    thread::Builder::new().name("labeller".into()).spawn(move || labeller.patrol(&labelling))?;
    Ok(troubles)
}
