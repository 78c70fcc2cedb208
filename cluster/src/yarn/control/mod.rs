//! In the reporter: keeps each NodeManager's size at its order, and preempts.
//!
//! The ResourceManager's list and the orders go into the `ledger`, and `plan` says what a
//! NodeManager needs next. Nothing that was sent is trusted until a list shows it.

mod ledger;
mod names;
mod plan;
#[cfg(test)]
pub mod simulated;
mod units;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use giveway_common::backoff::Backoff;
use giveway_common::fault::FaultLatch;
use giveway_common::text::printable;
use tracing::{debug, info};

use ledger::{Ledger, Listing};
use plan::{Outcome, Preemption, Step};

use super::api::{Api, Excess, Rules};
use crate::config::SchedulerKind;
use crate::lock;
use crate::protocol::Letter;
use crate::scheduler::{Environment, Order, Pace, Scheduler, Setting, View};

const WRITERS: usize = 8;
const PERIOD: Duration = Duration::from_secs(1);
/// A ResourceManager that is slow to list gets a rest of this many times as long.
const REST: u32 = 4;
const PAUSE_MAX: Duration = Duration::from_secs(8);
const RULES_LAST: Duration = Duration::from_secs(60);

pub struct Yarn {
    api: Arc<Api>,
    shared: Arc<Environment>,
    ledger: Mutex<Ledger>,
    pace: Pace,
    listing: FaultLatch,
    writing: FaultLatch,
    preempting: FaultLatch,
    ending: FaultLatch,
    admitting: FaultLatch,
}

struct CachedRules {
    rules: Rules,
    fetched_at: Instant,
}

impl Yarn {
    pub fn new(api: Arc<Api>, shared: Arc<Environment>) -> Yarn {
        Yarn {
            api,
            shared,
            ledger: Ledger::new(Instant::now()).into(),
            pace: Pace::default(),
            listing: FaultLatch::new("list YARN's nodes"),
            writing: FaultLatch::new("resize a NodeManager"),
            preempting: FaultLatch::new("preempt containers"),
            ending: FaultLatch::new("have containers ended"),
            admitting: FaultLatch::new("keep room for the largest container"),
        }
    }

    /// Never ends. Dropping it stops every request.
    pub async fn run(&self) {
        let writers = futures::future::join_all((0..WRITERS).map(|_| self.write()));
        tokio::join!(self.follow(), writers);
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Ledger, &Setting) -> T) -> T {
        let (config, mut ledger) = (self.shared.config.get(), lock(&self.ledger));
        let outcome = change(&mut ledger, &self.shared.setting(&config));
        if ledger.has_work() {
            self.pace.wake();
        }
        outcome
    }

    async fn follow(&self) {
        let (mut known, mut rest) = (None, PERIOD);
        let mut backoff = Backoff::new(PERIOD / 2, PAUSE_MAX);
        loop {
            let Some(listing) = self.listing.check(self.list(&mut known, &mut rest).await) else {
                known = None;
                lock(&self.ledger).lose_touch();
                tokio::time::sleep(backoff.next_delay().mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                continue;
            };
            self.edit(|ledger, setting| {
                ledger.learn(listing, setting);
                self.admitting.check(ledger.check_largest(setting));
            });
            backoff.reset();
            tokio::time::sleep(rest).await;
        }
    }

    /// The masters are asked for after the nodes, so none that is counted there can be missing.
    async fn list(&self, known: &mut Option<CachedRules>, rest: &mut Duration) -> Result<Listing> {
        let rules = match *known {
            Some(CachedRules { rules, fetched_at }) if fetched_at.elapsed() < RULES_LAST => rules,
            _ => {
                let rules = self.api.connect().await?;
                *known = Some(CachedRules { rules, fetched_at: Instant::now() });
                rules
            }
        };
        let asked_at = Instant::now();
        let managers = self.api.nodes().await?;
        *rest = (asked_at.elapsed() * REST).clamp(PERIOD, PAUSE_MAX);
        let has_waiting_work = self.api.has_waiting_work().await.unwrap_or(false);
        let masters = match self.edit(|ledger, setting| ledger.needs_masters(setting)) {
            true if rules.can_preempt => self.api.masters(&rules).await.map(Some),
            true => Err(anyhow!("that takes Hadoop 3.3")),
            false => Ok(None),
        };
        let masters = self.preempting.check(masters).flatten();
        self.ending.check(lock(&self.ledger).check_preemption());
        Ok(Listing { asked_at, rules, managers, masters, has_waiting_work })
    }

    async fn write(&self) {
        let take = || {
            self.edit(|ledger, setting| {
                let (id, step) = ledger.take_job(setting)?;
                // So that the warning is out before the shrinking that causes it.
                if self.admitting.text().is_none() {
                    self.admitting.check(ledger.check_largest(setting));
                }
                step.preemption.iter().for_each(|_| self.shared.budget.spend(setting.now));
                Some((id, step, setting.now))
            })
        };
        loop {
            let rate = || self.shared.config.get().yarn.writes_per_second.0;
            let (id, Step { size, excess, preemption }, started) = self.pace.next(rate, take).await;
            let done =
                if preemption.is_some() { Outcome::Preempted } else { Outcome::Resized(excess) };
            let outcome = async {
                if let Some(preemption) = preemption
                    && let Some(ended) = self.preempt(&id, preemption, started).await?
                {
                    return Ok(ended);
                }
                debug!(node = id, %size, "resizing");
                let written = self.api.resize(&id, size, excess).await;
                self.shared.tally.node_writes.add(if written.is_ok() { "done" } else { "failed" });
                written.map(|()| done)
            };
            let outcome = self.writing.check(outcome.await).unwrap_or(Outcome::Failed);
            self.edit(|ledger, setting| ledger.finish(&id, outcome, setting));
        }
    }

    /// Returns an outcome if there was nothing to do. Otherwise the node has room, and must be
    /// closed again at once.
    async fn preempt(
        &self,
        id: &str,
        preemption: Preemption,
        started: Instant,
    ) -> Result<Option<Outcome>> {
        let (Preemption { size, culprit, why }, Environment { tally, budget, .. }) =
            (preemption, &*self.shared);
        // The node's word is seconds old, and counts only for a container that is there.
        if let Some(culprit) = culprit {
            let is_there = self.api.is_running_on(&culprit, id).await;
            if !matches!(is_there, Ok(true)) {
                budget.refund(started);
                tally.evictions.add(if is_there.is_ok() { "gone" } else { "failed" });
                return is_there.map(|_| Some(Outcome::Ended(culprit)));
            }
        }
        let outcome = self.api.resize(id, size, Excess::IsPreempted).await;
        tally.evictions.add(if outcome.is_ok() { "done" } else { "failed" });
        outcome?;
        info!(node = id, "preempted the newest container: {}", printable(why));
        Ok(None)
    }
}

impl Scheduler for Yarn {
    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Yarn
    }

    fn nodes(&self) -> Vec<String> {
        lock(&self.ledger).nodes()
    }

    fn hear(&self, letter: &Letter) {
        lock(&self.ledger).hear(&letter.node, letter.yarn.as_ref(), Instant::now());
    }

    fn view(&self, node: &str) -> Option<View> {
        self.edit(|ledger, setting| ledger.view(node, setting))
    }

    fn instruct(&self, node: &str, order: Order) {
        self.edit(|ledger, setting| ledger.instruct(node, order, setting));
    }

    fn problems(&self) -> Vec<String> {
        [&self.listing, &self.writing, &self.preempting, &self.ending, &self.admitting]
            .into_iter()
            .filter_map(FaultLatch::text)
            .collect()
    }
}
