//! Sends the latest report every few seconds, and at once if the node's state has worsened.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use giveway_common::backoff::Backoff;
use giveway_common::fault::FaultLatch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::agent::{AgentState, AgentWatcher};
use crate::client::ReporterClient;
use crate::config::LiveConfig;
use crate::lock;
use crate::plugin::NodePlugin;
use crate::protocol::{Confinement, PERIOD, RETRY_MIN, ReportRequest, VERSION};

const START_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Forwarder {
    pub node: String,
    pub reporter: ReporterClient,
    pub watcher: AgentWatcher,
    pub config: LiveConfig,
    pub plugins: Vec<Arc<dyn NodePlugin>>,
}

impl Forwarder {
    fn confinement(&self) -> Option<Confinement> {
        self.plugins.iter().find_map(|plugin| plugin.confinement())
    }

    fn problems(&self) -> Vec<String> {
        let of_plugins = self.plugins.iter().flat_map(|plugin| plugin.problems());
        self.config.fault.text().into_iter().chain(of_plugins).collect()
    }

    pub async fn run(mut self) -> Result<()> {
        let (fault, mut backoff) = (FaultLatch::new("report"), Backoff::new(RETRY_MIN, PERIOD));
        // An agent that is still starting may turn out to be in a dry run.
        let _ =
            timeout(START_TIMEOUT, self.watcher.state.wait_for(|state| state.has_responded)).await;
        self.watcher.state.wait_for(|state| state.report.version != 0).await?;
        loop {
            let (state, due) =
                (self.watcher.state.borrow_and_update().clone(), Instant::now() + PERIOD);
            let yarn = self.confinement();
            let request = ReportRequest {
                version: VERSION,
                node: self.node.clone(),
                ticket: String::new(),
                report: state.report.clone(),
                policy_id: lock(&self.watcher.policy)
                    .as_ref()
                    .map(|policy| policy.id.clone())
                    .unwrap_or_default(),
                policy_error: state.policy_error.clone(),
                problems: self.problems(),
                is_agent_unheard: !state.has_responded,
                yarn: yarn.clone(),
            };
            let Some(reply) = fault.check(self.reporter.send(request).await) else {
                // Jitter keeps the whole fleet from retrying at the same moment.
                sleep(backoff.next_delay().mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                continue;
            };
            backoff.reset();
            self.plugins.iter().for_each(|plugin| plugin.set_leaving(&reply.leaving));
            if reply.policy.is_some() {
                *lock(&self.watcher.policy) = reply.policy;
            }
            while let Ok(changed) = timeout_at(due, self.watcher.state.changed()).await {
                changed?;
                if should_send_now(&state, &self.watcher.state.borrow())
                    || yarn != self.confinement()
                {
                    break;
                }
            }
        }
    }
}

/// A fall of under 2% waits for the next period.
fn should_send_now(sent: &AgentState, now: &AgentState) -> bool {
    let (old, new) = (&sent.report, &now.report);
    let has_fallen = |old: u64, new: u64| new < old - old / 50;
    has_fallen(old.reclaimable.cpu_millis, new.reclaimable.cpu_millis)
        || has_fallen(old.reclaimable.memory_bytes, new.reclaimable.memory_bytes)
        || old.removals != new.removals
        || (old.dry_run, old.suffering) != (new.dry_run, new.suffering)
        || old.not_admitting_because != new.not_admitting_because
        || (&old.policy_id, &sent.policy_error) != (&new.policy_id, &now.policy_error)
}
