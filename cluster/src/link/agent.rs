//! Polls the agent for reports, and gives it the cluster's policy. Only the latest of each is kept.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use giveway_api::{Client, ClientError, NodeReport, Policy, VERSION, wire};
use giveway_common::fault::FaultLatch;
use tokio::sync::watch;

use crate::config::LiveConfig;
use crate::lock;
use crate::plugin::NodePlugin;

const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct AgentState {
    pub report: NodeReport,
    pub policy_error: Option<String>,
    /// The agent has answered at least once.
    pub has_responded: bool,
}

pub struct AgentWatcher {
    pub state: watch::Receiver<AgentState>,
    /// This is `None` until the reporter has sent a policy.
    pub policy: Arc<Mutex<Option<Policy>>>,
}

impl AgentWatcher {
    /// Starts a thread that polls the agent, and tells `plugins` whether new batch work may start.
    pub fn start(
        agent: Client,
        plugins: Vec<Arc<dyn NodePlugin>>,
        config: LiveConfig,
    ) -> Result<AgentWatcher> {
        let (sender, state) = watch::channel(AgentState::default());
        let watcher = AgentWatcher { state, policy: Arc::default() };
        let (policy, fault) =
            (Arc::clone(&watcher.policy), FaultLatch::new("read the agent's report"));
        thread::Builder::new().name("agent".into()).spawn(move || {
            while !sender.is_closed() {
                let mut state = fault.check(poll(&agent, &policy)).unwrap_or_else(|| {
                    let last = sender.borrow();
                    let report = wire!(NodeReport {
                        version: VERSION,
                        dry_run: last.report.dry_run,
                        not_admitting_because: fault.text().map(|why| format!("the link {why}")),
                    });
                    AgentState { report, policy_error: None, has_responded: last.has_responded }
                });
                if config.get().is_fallback {
                    state.report.not_admitting_because = Some("the link has no good config".into());
                }
                let may_act = state.has_responded && !state.report.dry_run;
                let reason = state.report.not_admitting_because.as_deref().filter(|_| may_act);
                for plugin in &plugins {
                    plugin.block_admission(reason);
                    plugin.set_dry_run(state.report.dry_run);
                }
                sender.send_replace(state);
                fault.text().inspect(|_| thread::sleep(RETRY));
            }
        })?;
        Ok(watcher)
    }
}

fn poll(agent: &Client, policy: &Mutex<Option<Policy>>) -> Result<AgentState, ClientError> {
    let report = agent.next_report()?;
    let policy = lock(policy).clone().filter(|policy| policy.id != report.policy_id);
    let (report, policy_error) = match policy.map(|policy| agent.set_policy(policy)) {
        None => (report, None),
        Some(Ok(())) => (agent.next_report()?, None),
        Some(Err(ClientError::Refused(why))) => (report, Some(why)),
        Some(Err(error)) => return Err(error),
    };
    Ok(AgentState { report, policy_error, has_responded: true })
}
