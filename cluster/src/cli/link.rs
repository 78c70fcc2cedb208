//! `giveway-cluster link`: its flags, and the choice of node plugins.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use giveway_api::{Client, SOCKET_PATH};

use super::{host_name, stop_signal};
use crate::client::{ClientOptions, ReporterClient};
use crate::config::{FileSource, LiveConfig};
use crate::kubernetes::host::Labeller;
use crate::plugin::{NodePlugin, PodLocator};
use crate::{attributes, kubernetes, link, yarn};

#[derive(Args)]
pub struct LinkOptions {
    /// This node's name, as its token or certificate has it [default: the host's name]
    #[arg(long, env = "GIVEWAY_NODE")]
    node: Option<String>,
    #[command(flatten)]
    client_options: ClientOptions,
    /// The cluster's config
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The agent's socket
    #[arg(long, value_name = "PATH", default_value = SOCKET_PATH)]
    socket: PathBuf,
    /// Label the cgroups of this node's pods
    #[arg(long)]
    kubernetes: bool,
    /// Where the host's cgroup v2 hierarchy is mounted
    #[arg(long, value_name = "DIR", default_value = "/sys/fs/cgroup")]
    cgroup_root: PathBuf,
    /// The container runtime's NRI socket
    #[arg(long, value_name = "PATH", default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
    #[command(flatten)]
    yarn: yarn::host::PluginOptions,
}

pub async fn run(options: LinkOptions) -> Result<()> {
    let LinkOptions { client_options, .. } = &options;
    ensure!(
        client_options.reporter.scheme() == "https"
            && (client_options.token_file.is_some() || client_options.cert.is_some()),
        "a link needs an https:// --reporter, and either --token-file or --cert"
    );
    let node = match &options.node {
        Some(name) => name.trim().to_lowercase(),
        None => host_name().context("give --node")?,
    };
    let reporter = ReporterClient::new(options.client_options)?;
    let config = LiveConfig::watch(FileSource(options.config), options.kubernetes).await?;
    let (agent, root) = (Client::new(options.socket), options.cgroup_root);
    ensure!(
        !(options.kubernetes || options.yarn.is_given())
            || root.join("cgroup.controllers").exists(),
        "cgroup v2 is not mounted at {root:?}"
    );
    let mut plugins: Vec<Arc<dyn NodePlugin>> = Vec::new();
    let mut pods: Option<Arc<dyn PodLocator>> = None;
    if options.kubernetes {
        let labeller = Arc::new(Labeller::new(root.clone(), config.clone(), agent.clone()));
        let client = kubernetes::connect().await?;
        plugins.push(kubernetes::host::start(client, &node, options.nri_socket, &labeller)?);
        pods = Some(labeller);
    }
    if let Err(error) = attributes::clear_batch_io(&root) {
        tracing::warn!("cannot remove an old mark: {error:#}");
    }
    if options.yarn.is_given() {
        plugins.push(yarn::host::start(options.yarn, &root, pods)?);
    }
    tokio::select! {
        outcome = link::run(node, agent, reporter, config, plugins) => outcome,
        outcome = stop_signal() => outcome,
    }
}
