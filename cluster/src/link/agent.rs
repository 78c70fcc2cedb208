//! Listens to the agent, and hands it the cluster's policy. Only the latest of each is kept.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use giveway_api::{Client, ClientError, NodeReport, Policy, VERSION, wire};
use tokio::sync::watch;

use crate::config::Live;
use crate::lock;
use crate::plugin::NodePlugin;
use giveway_common::fault::FaultLatch;

const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct Heard {
    pub report: NodeReport,
    pub policy_error: Option<String>,
    /// The agent has answered at least once.
    pub has_spoken: bool,
}

pub struct Line {
    pub heard: watch::Receiver<Heard>,
    /// Unknown until the reporter has answered.
    pub policy: Arc<Mutex<Option<Policy>>>,
}

impl Line {
    /// Starts a thread that polls the agent, and tells `plugins` whether new batch work may start.
    pub fn open(agent: Client, plugins: Vec<Arc<dyn NodePlugin>>, config: Live) -> Result<Line> {
        let (sender, heard) = watch::channel(Heard::default());
        let line = Line { heard, policy: Arc::default() };
        let (policy, trouble) = (Arc::clone(&line.policy), FaultLatch::new("hear the agent"));
        thread::Builder::new().name("agent".into()).spawn(move || {
            while !sender.is_closed() {
                let mut heard = trouble.check(listen(&agent, &policy)).unwrap_or_else(|| {
                    let last = sender.borrow();
                    let report = wire!(NodeReport {
                        version: VERSION,
                        dry_run: last.report.dry_run,
                        not_admitting_because: trouble.text().map(|why| format!("the link {why}")),
                    });
                    Heard { report, policy_error: None, has_spoken: last.has_spoken }
                });
                if config.get().is_stand_in {
                    heard.report.not_admitting_because = Some("the link has no good config".into());
                }
                let may_act = heard.has_spoken && !heard.report.dry_run;
                let reason = heard.report.not_admitting_because.as_deref().filter(|_| may_act);
                plugins.iter().for_each(|plugin| plugin.block_admission(reason));
                sender.send_replace(heard);
                trouble.text().inspect(|_| thread::sleep(RETRY));
            }
        })?;
        Ok(line)
    }
}

fn listen(agent: &Client, policy: &Mutex<Option<Policy>>) -> Result<Heard, ClientError> {
    let report = agent.next_report()?;
    let policy = lock(policy).clone().filter(|policy| policy.id != report.policy_id);
    let (report, policy_error) = match policy.map(|policy| agent.set_policy(policy)) {
        None => (report, None),
        Some(Ok(())) => (agent.next_report()?, None),
        Some(Err(ClientError::Refused(why))) => (report, Some(why)),
        Some(Err(error)) => return Err(error),
    };
    Ok(Heard { report, policy_error, has_spoken: true })
}
