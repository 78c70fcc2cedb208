//! The link runs on each node. It sends the agent's reports to the reporter, and gives the agent
//! the policy that comes back.

mod agent;
mod forward;

use std::sync::Arc;

use anyhow::Result;
use giveway_api::Client;
use tracing::info;

use crate::client::ReporterClient;
use crate::config::LiveConfig;
use crate::plugin::NodePlugin;

pub async fn run(
    node: String,
    agent: Client,
    reporter: ReporterClient,
    config: LiveConfig,
    plugins: Vec<Arc<dyn NodePlugin>>,
) -> Result<()> {
    info!(node, "the link is running");
    let watcher = agent::AgentWatcher::start(agent, plugins.clone(), config.clone())?;
    forward::Forwarder { node, reporter, watcher, config, plugins }.run().await
}
