//! What must happen before the chart is removed. The agents still protect services meanwhile.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::info;

use super::eviction::{evict, ignore_if_outdated};
use super::info::{CONDITION, NodeInfo, ObjectRef, PodInfo, all_nodes};
use super::{kueue, marks};
use crate::kubernetes::pod::{self, Pod};
use crate::kubernetes::{BATCH_CPU, BATCH_MEMORY, list, with_timeout};
use crate::scheduler::Reason;

const PERIOD: Duration = Duration::from_secs(2);
/// A pod that is still there this long after its grace period is on a node that is down.
const OVERDUE: SignedDuration = SignedDuration::from_secs(60);

/// Stops the reporter, requeues Kueue's gangs, takes the batch resources off every Node, and evicts the
/// pods that use them. If that fails, it starts the reporter again.
pub async fn uninstall(client: Client, reporter: &str, timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + timeout;
    let deployments = Api::<Deployment>::default_namespaced(client.clone());
    let before =
        with_timeout(deployments.get_scale(reporter)).await.context("cannot find the reporter")?;
    let scale = async |replicas| {
        let patch = Patch::Merge(json!({ "spec": { "replicas": replicas } }));
        with_timeout(deployments.patch_scale(reporter, &PatchParams::default(), &patch)).await
    };
    scale(Some(0)).await.context("cannot stop the reporter")?;
    let selector = before.status.and_then(|status| status.selector).unwrap_or_default();
    let outcome = async {
        await_reporter(&client, &selector, deadline).await?;
        kueue::withdraw(&client, deadline).await?;
        withdraw(&client, deadline).await
    };
    let outcome = outcome.await;
    if outcome.is_err() {
        scale(before.spec.and_then(|spec| spec.replicas))
            .await
            .context("cannot start the reporter again")?;
    }
    outcome.context("giveway stays installed")
}

async fn await_reporter(client: &Client, selector: &str, deadline: Instant) -> Result<()> {
    let own = ListParams::default().labels(selector).fields(pod::NON_TERMINATED);
    let is_own = |pod: &Pod| pod.namespace().as_deref() == Some(client.default_namespace());
    while !list(&pod::all(client.clone()), &own, |it| (is_own(&it) && may_run(&it)).then_some(()))
        .await?
        .is_empty()
    {
        if Instant::now() >= deadline {
            bail!("the reporter has not stopped");
        }
        sleep(PERIOD).await;
    }
    Ok(())
}

async fn withdraw(client: &Client, deadline: Instant) -> Result<()> {
    let info = |node: super::info::Node| Some((node.name_any(), NodeInfo::from(node)));
    let mut nodes = list(&all_nodes(client.clone()), &ListParams::default(), info).await?;
    nodes.retain(|(_, node)| node.condition.is_some());
    let is_others = |node: &NodeInfo| {
        !node.other_managers.is_empty()
            || node.condition.as_ref().is_some_and(|it| it.reason == Reason::OtherWriter.name())
    };
    let own =
        HashSet::from_iter(nodes.iter().filter(|(_, it)| !is_others(it)).map(|(name, _)| &**name));
    let none = json!({ BATCH_CPU: null, BATCH_MEMORY: null });
    patch_all(client, own.iter().copied(), json!({ "capacity": none, "allocatable": none }))
        .await?;
    info!(nodes = own.len(), "the batch resources are withdrawn");
    // The scheduler may be binding a pod that it has just placed.
    sleep(PERIOD).await;
    evict_all(client, &own, deadline).await?;
    evict_pending(client, own.len() == nodes.len()).await?;
    for (name, node) in &nodes {
        marks::remove(client, name, marks::expired(node, i64::MAX)).await?;
    }
    // Last, because another attempt finds its nodes by this.
    let conditions = json!({ "conditions": [{ "type": CONDITION, "$patch": "delete" }] });
    patch_all(client, nodes.iter().map(|(name, _)| &**name), conditions).await
}

async fn evict_all(client: &Client, nodes: &HashSet<&str>, deadline: Instant) -> Result<()> {
    let is_lent =
        |pod: &Pod| nodes.contains(&*pod.spec.node_name) && pod.spec.uses_batch_resources();
    let info = |pod: Pod| {
        Some(PodInfo::from(&pod)).filter(|info| is_lent(&pod) && may_run(&pod) && !info.is_static)
    };
    loop {
        let running = ListParams::default().fields(pod::NON_TERMINATED);
        let pods = list(&pod::all(client.clone()), &running, info).await?;
        let Some(first) = pods.first() else { return Ok(()) };
        let describe = |ObjectRef { namespace, name, .. }: &ObjectRef, why: &str| {
            format!("{} batch pods still run, such as {namespace}/{name}: {why}", pods.len())
        };
        let mut obstacle = describe(&first.id, "it is in its grace period");
        for pod in pods.iter().filter(|pod| !pod.is_terminating) {
            if let Err(error) = ignore_if_outdated(evict(client, &pod.id).await) {
                obstacle = describe(&pod.id, &format!("{error:#}"));
            }
        }
        if Instant::now() >= deadline {
            bail!(obstacle);
        }
        sleep(PERIOD).await;
    }
}

/// They could never start. Those with no gate can, if another system offers the batch resources.
async fn evict_pending(client: &Client, is_only_lender: bool) -> Result<()> {
    let stranded = |pod: Pod| {
        let is_stranded =
            pod.spec.waits_for_quota() || is_only_lender && pod.spec.uses_batch_resources();
        is_stranded.then(|| ObjectRef::from(&pod))
    };
    let pending = ListParams::default().fields("spec.nodeName=,status.phase=Pending");
    for pod in list(&pod::all(client.clone()), &pending, stranded).await? {
        ignore_if_outdated(evict(client, &pod).await)?;
    }
    Ok(())
}

fn may_run(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.as_ref().is_none_or(|end| Timestamp::now() < end.0 + OVERDUE)
}

async fn patch_all(
    client: &Client,
    nodes: impl Iterator<Item = &str>,
    status: Value,
) -> Result<()> {
    let (api, patch) = (all_nodes(client.clone()), Patch::Strategic(json!({ "status": status })));
    for node in nodes {
        let outcome = with_timeout(api.patch_status(node, &PatchParams::default(), &patch)).await;
        ignore_if_outdated(outcome).with_context(|| format!("cannot change {node}"))?;
    }
    Ok(())
}
