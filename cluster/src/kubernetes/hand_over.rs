//! Tells an upgrade of the agent's pod from its removal. The kubelet sends the same signal for both.

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::UnixStream;

use super::{status_code, with_timeout};

/// Has the agent leave its settings in force, unless no other is to follow on this node.
pub async fn hand_over(client: Client, daemon_set: &str, node: &str, socket: &Path) -> Result<()> {
    // An uninstall also removes the account and its role.
    let has_successor = stays_on(client, daemon_set, node)
        .await
        .unwrap_or_else(|error| !matches!(status_code(&error), Some(401 | 403 | 404)));
    if has_successor {
        let stream = UnixStream::connect(socket).await.context("the agent is not running")?;
        let agent = stream.peer_cred()?.pid().filter(|&pid| pid > 0);
        kill(Pid::from_raw(agent.context("the agent's process cannot be seen")?), Signal::SIGUSR2)?;
    }
    Ok(())
}

async fn stays_on(client: Client, daemon_set: &str, node: &str) -> Result<bool> {
    let set =
        with_timeout(Api::<DaemonSet>::default_namespaced(client.clone()).get(daemon_set)).await?;
    let node = with_timeout(Api::<Node>::all(client).get_metadata(node)).await?;
    let selector = set.spec.and_then(|spec| spec.template.spec?.node_selector).unwrap_or_default();
    Ok(set.metadata.deletion_timestamp.is_none()
        && selector.iter().all(|(key, value)| node.labels().get(key) == Some(value)))
}
