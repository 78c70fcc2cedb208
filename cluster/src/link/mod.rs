//! The link runs on each node. It sends the agent's reports to the reporter, and gives the agent
//! the policy that comes back.

mod agent;
mod forward;

use std::sync::Arc;

use anyhow::Result;
use giveway_api::Client;
use tracing::info;

use crate::config::Live;
use crate::plugin::NodePlugin;
use crate::remote::Remote;

pub async fn run(
    node: String,
    agent: Client,
    remote: Remote,
    config: Live,
    plugins: Vec<Arc<dyn NodePlugin>>,
) -> Result<()> {
    info!(node, "the link is running");
    let line = agent::Line::open(agent, plugins.clone(), config.clone())?;
    forward::Forwarder { node, remote, line, config, plugins }.run().await
}
