//! Tells an upgrade of the agent's pod from its removal. The kubelet sends the same signal for both.

use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::UnixStream;

use super::{status_code, with_timeout};

/// Has the agent leave its settings in force, unless its DaemonSet is going too.
pub async fn hand_over(client: Client, daemon_set: &str, socket: &Path) -> Result<()> {
    let has_successor =
        match with_timeout(Api::<DaemonSet>::default_namespaced(client).get_metadata(daemon_set))
            .await
        {
            Ok(found) => found.metadata.deletion_timestamp.is_none(),
            // An uninstall also removes the account and its role.
            Err(error) => !matches!(status_code(&error), Some(401 | 403 | 404)),
        };
    if has_successor {
        let stream = UnixStream::connect(socket).await.context("the agent is not running")?;
        let agent = stream.peer_cred()?.pid().filter(|&pid| pid > 0);
        kill(Pid::from_raw(agent.context("the agent's process cannot be seen")?), Signal::SIGUSR2)?;
    }
    Ok(())
}
