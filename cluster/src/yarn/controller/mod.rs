//! The YARN controller, which runs in the reporter. It reconciles each NodeManager's size with its
//! desired state, and preempts containers.
//!
//! The ResourceManager's node list and the desired states go into the `cache`, and `plan` decides
//! the next resize. A write is not trusted until a later list shows it.

mod anchor;
mod cache;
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

use cache::{Listing, NodeManagerCache};
use plan::{Preemption, Resize, ResizeOutcome, Step};

use super::api::{Activity, OvercommitTimeout, SchedulerSettings, YarnClient};
use crate::config::SchedulerKind;
use crate::lock;
use crate::protocol::ReportRequest;
use crate::scheduler::{Context, DesiredState, Environment, NodeView, Scheduler, Throttle};

const WRITERS: usize = 8;
const PERIOD: Duration = Duration::from_secs(1);
/// The pause between lists is this many times as long as the last list took.
const PAUSE_FACTOR: u32 = 4;
const PAUSE_MAX: Duration = Duration::from_secs(8);
const SETTINGS_TTL: Duration = Duration::from_secs(60);

pub struct YarnController {
    api: Arc<YarnClient>,
    env: Arc<Environment>,
    cache: Mutex<NodeManagerCache>,
    throttle: Throttle,
    list_fault: FaultLatch,
    resize_fault: FaultLatch,
    preempt_fault: FaultLatch,
    ignored_preemption_fault: FaultLatch,
    largest_container_fault: FaultLatch,
}

struct CachedSettings {
    settings: SchedulerSettings,
    fetched_at: Instant,
}

impl YarnController {
    pub fn new(api: Arc<YarnClient>, env: Arc<Environment>) -> YarnController {
        YarnController {
            api,
            env,
            cache: NodeManagerCache::new(Instant::now()).into(),
            throttle: Throttle::default(),
            list_fault: FaultLatch::new("list YARN's nodes"),
            resize_fault: FaultLatch::new("resize a NodeManager"),
            preempt_fault: FaultLatch::new("preempt containers"),
            ignored_preemption_fault: FaultLatch::new("reclaim capacity by preemption"),
            largest_container_fault: FaultLatch::new("keep room for the largest container"),
        }
    }

    /// Runs until it is dropped, which stops every request.
    pub async fn run(&self) {
        let writers = futures::future::join_all((0..WRITERS).map(|_| self.write()));
        tokio::join!(self.poll(), writers);
    }

    fn with_cache<T>(&self, change: impl FnOnce(&mut NodeManagerCache, &Context) -> T) -> T {
        let (config, mut cache) = (self.env.config.get(), lock(&self.cache));
        let outcome = change(&mut cache, &self.env.context(&config));
        if cache.has_work() {
            self.throttle.wake();
        }
        outcome
    }

    async fn poll(&self) {
        let (mut cached, mut pause) = (None, PERIOD);
        let mut backoff = Backoff::new(PERIOD / 2, PAUSE_MAX);
        loop {
            let Some(listing) = self.list_fault.check(self.list(&mut cached, &mut pause).await)
            else {
                cached = None;
                lock(&self.cache).invalidate();
                tokio::time::sleep(backoff.next_delay().mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                continue;
            };
            self.with_cache(|cache, ctx| {
                cache.update(listing, ctx);
                self.largest_container_fault.check(cache.check_largest(ctx));
            });
            backoff.reset();
            tokio::time::sleep(pause).await;
        }
    }

    /// Masters are listed after nodes, so that no master counted on a node can be missing.
    async fn list(
        &self,
        cached: &mut Option<CachedSettings>,
        pause: &mut Duration,
    ) -> Result<Listing> {
        let settings = match *cached {
            Some(CachedSettings { settings, fetched_at })
                if fetched_at.elapsed() < SETTINGS_TTL =>
            {
                settings
            }
            _ => {
                let settings = self.api.connect().await?;
                *cached = Some(CachedSettings { settings, fetched_at: Instant::now() });
                settings
            }
        };
        let asked_at = Instant::now();
        let managers = self.api.nodes().await?;
        *pause = (asked_at.elapsed() * PAUSE_FACTOR).clamp(PERIOD, PAUSE_MAX);
        let unknown = Activity { has_pending_work: false, has_applications: true };
        let activity = self.api.activity().await.unwrap_or(unknown);
        let masters = match self.with_cache(|cache, ctx| cache.needs_masters(ctx)) {
            true if settings.can_preempt => self.api.masters(&settings).await.map(Some),
            true => Err(anyhow!("that takes Hadoop 3.3")),
            false => Ok(None),
        };
        let masters = self.preempt_fault.check(masters).flatten();
        self.ignored_preemption_fault.check(lock(&self.cache).check_preemption());
        Ok(Listing { asked_at, settings, managers, masters, activity })
    }

    async fn write(&self) {
        let take = || {
            self.with_cache(|cache, ctx| {
                let (id, step) = cache.next_work(ctx)?;
                // Log the warning before the resize that causes it.
                if self.largest_container_fault.text().is_none() {
                    self.largest_container_fault.check(cache.check_largest(ctx));
                }
                if !matches!(step, Step::Resize(Resize { preemption: None, .. })) {
                    self.env.budget.spend(ctx.now);
                }
                Some((id, step, ctx.now))
            })
        };
        loop {
            let rate = || self.env.config.get().yarn.writes_per_second.0;
            match self.throttle.next(rate, take).await {
                (id, Step::Decommission { executor, why }, _) => {
                    self.env.counters.evictions.add("done");
                    info!(node = id, %executor, "decommissioning an executor: {}", printable(why));
                }
                (id, Step::Resize(resize), started) => {
                    let outcome = self.resize_fault.check(self.resize(&id, resize, started).await);
                    let outcome = outcome.unwrap_or(ResizeOutcome::Failed);
                    self.with_cache(|cache, ctx| cache.finish(&id, outcome, ctx));
                }
            }
        }
    }

    async fn resize(&self, id: &str, resize: Resize, started: Instant) -> Result<ResizeOutcome> {
        let Resize { size, overcommit, preemption, .. } = resize;
        let mut outcome = ResizeOutcome::Resized(overcommit);
        if let Some(preemption) = preemption {
            let is_last_write = preemption.size == size;
            outcome = ResizeOutcome::Preempted(overcommit);
            match self.preempt(id, preemption, started).await? {
                Some(ended) => return Ok(ended),
                None if is_last_write => return Ok(outcome),
                None => {}
            }
        }
        debug!(node = id, %size, "resizing");
        let written = self.api.resize(id, size, overcommit).await;
        self.env.counters.node_writes.add(if written.is_ok() { "done" } else { "failed" });
        written.map(|()| outcome)
    }

    /// Returns an outcome if there was nothing to preempt.
    async fn preempt(
        &self,
        id: &str,
        preemption: Preemption,
        started: Instant,
    ) -> Result<Option<ResizeOutcome>> {
        let (Preemption { size, victim, why }, Environment { counters, budget, .. }) =
            (preemption, &*self.env);
        // The node's request is seconds old, so check that the container is still running.
        if let Some(victim) = victim {
            let is_running = self.api.is_running_on(&victim, id).await;
            if !matches!(is_running, Ok(true)) {
                budget.refund(started);
                counters.evictions.add(if is_running.is_ok() { "gone" } else { "failed" });
                return is_running.map(|_| Some(ResizeOutcome::Ended(victim)));
            }
        }
        let outcome = self.api.resize(id, size, OvercommitTimeout::Immediate).await;
        counters.evictions.add(if outcome.is_ok() { "done" } else { "failed" });
        outcome?;
        info!(node = id, "preempted the newest container: {}", printable(why));
        Ok(None)
    }
}

impl Scheduler for YarnController {
    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Yarn
    }

    fn nodes(&self) -> Vec<String> {
        lock(&self.cache).nodes()
    }

    fn on_report(&self, request: &ReportRequest) {
        lock(&self.cache).on_report(&request.node, request.yarn.as_ref(), Instant::now());
    }

    fn view(&self, node: &str) -> Option<NodeView> {
        self.with_cache(|cache, ctx| cache.view(node, ctx))
    }

    fn set_desired(&self, node: &str, desired: DesiredState) {
        self.with_cache(|cache, ctx| cache.set_desired(node, desired, ctx));
    }

    fn leaving(&self, node: &str) -> Vec<String> {
        lock(&self.cache).leaving(node, Instant::now())
    }

    fn problems(&self) -> Vec<String> {
        [
            &self.list_fault,
            &self.resize_fault,
            &self.preempt_fault,
            &self.ignored_preemption_fault,
            &self.largest_container_fault,
        ]
        .into_iter()
        .filter_map(FaultLatch::text)
        .collect()
    }
}
