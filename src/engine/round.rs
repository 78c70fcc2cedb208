//! From a snapshot to a plan.

use giveway_api::{Action, Evidence, Signal};

use super::detect::Detector;
use super::escalation::Ladder;
use super::eviction::{Cause, Evictions};
use super::{History, Scene};
use crate::config::{Config, Opening, WhenClosed};
use crate::decide::{CacheGuard, Links, NumaGuard};
use crate::model::{Plan, Snapshot};
use crate::resources::disk_io::policy::Disks;
use crate::resources::disk_space::policy::SpaceGuard;
use crate::resources::memory::policy::{MemoryGuard, online_demand};
use crate::wire;

/// A longer gap between snapshots, such as a stopped agent's, counts as this. Nobody could see a
/// request to evict meanwhile, so its deadline must not run out.
const INTERVAL_MS_MAX: u64 = 10_000;

/// The same snapshots and config always give the same plans.
#[derive(Default)]
pub struct Controller {
    /// Milliseconds of snapshots so far. Deadlines go by this, which nobody can set.
    now: u64,
    history: History,
    detector: Detector,
    disks: Disks,
    ladder: Ladder,
    memory: MemoryGuard,
    links: Links,
    space: SpaceGuard,
    cache: CacheGuard,
    numa: NumaGuard,
    evictions: Evictions,
    /// Why admission is stopped, and until when at least.
    stopped: Option<(&'static str, u64)>,
    was_closed: bool,
}

impl Controller {
    pub fn new(history: History) -> Controller {
        Controller { history, ..Controller::default() }
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn decide(&mut self, snapshot: &Snapshot, config: &Config) -> Plan {
        self.now += snapshot.interval_ms.min(INTERVAL_MS_MAX);
        let (now, mut plan) = (self.now, Plan::default());
        self.history.lend(snapshot, &config.lending, online_demand(snapshot), &mut plan);
        let mut harms = self.detector.examine(now, snapshot, config, &mut plan);
        harms.extend(self.disks.steer(now, snapshot, config, &mut plan));

        let (evictions, jobs) =
            (&mut self.evictions, &snapshot.jobs.iter().map(|job| (job.id, job)).collect());
        let mut scene =
            Scene { now, snapshot, jobs, config: &config.controller, evictions, plan: &mut plan };
        for harm in &harms {
            if !self.cache.absorb(harm, &mut scene) && !self.ladder.climb(harm, &mut scene) {
                self.detector.excuse(now, harm.service, harm.evidence.signal);
                self.disks.excuse(now, harm);
            }
        }
        self.ladder.descend(&mut scene);
        let reserve =
            config.lending.memory_reserve(snapshot.memory.as_ref().map_or(0, |m| m.total));
        let memory = self.memory.guard(reserve, &mut scene).map(|why| ("memory is short", why));
        let space = self.space.guard(&config.storage, &mut scene);
        let shortage = memory.or(space.map(|why| ("a file system is nearly full", why)));
        self.links.share(&config.network, &mut scene);
        self.cache.impose(&config.cache, &mut scene);
        self.numa.guard(config, &mut scene);
        let opening = config.windows.at(snapshot.at_unix_ms);
        keep_window(opening == Opening::Closed, &mut self.was_closed, config, &mut scene);
        self.ladder.impose(&mut scene);
        self.evictions.impose(
            now,
            snapshot.at_unix_ms,
            config.controller.grace.ms(),
            jobs,
            &mut plan,
        );

        self.admit(opening, shortage, config, &mut plan);
        plan.decisions.iter_mut().for_each(|decision| decision.at_unix_ms = snapshot.at_unix_ms);
        plan
    }

    fn admit(
        &mut self,
        opening: Opening,
        shortage: Option<(&'static str, Evidence)>,
        config: &Config,
        plan: &mut Plan,
    ) {
        let crowding = self.cache.trouble(self.now, config.controller.calm.ms());
        let harm = self.ladder.trouble().or(self.disks.trouble()).or(crowding).cloned();
        plan.is_suffering =
            self.ladder.was_hurt_since(self.now.saturating_sub(config.controller.calm.ms()))
                || self.disks.trouble().is_some()
                || shortage.is_some() && !plan.evictions.is_empty();
        // Each reason, its evidence, and for how long it counts after it has ended.
        let reason = match (opening, shortage, harm) {
            (Opening::Closed, ..) => Some(("no time window is open", None, 0)),
            (Opening::Closing, ..) => Some(("the time window is about to close", None, 0)),
            (_, Some((why, evidence)), _) => {
                Some((why, Some(evidence), config.controller.calm.ms()))
            }
            (.., Some(evidence)) => Some(("batch has harmed a service", Some(evidence), 0)),
            _ => None,
        };
        if let Some((why, evidence, linger_ms)) = reason {
            if self
                .stopped
                .replace((why, self.now + linger_ms))
                .is_none_or(|(before, _)| before != why)
            {
                plan.note(
                    Action::StopAdmitting,
                    None,
                    format!("no new batch work: {why}"),
                    evidence.as_ref(),
                );
            }
        } else if self.stopped.take_if(|(_, until)| self.now >= *until).is_some() {
            plan.note(Action::Admit, None, "batch work is admitted again", None);
        }
        let unmeasured =
            (plan.cpu.is_none() || plan.memory.is_none()).then_some("the host's use is not known");
        plan.not_admitting_because =
            self.stopped.map(|(why, _)| why).or(unmeasured).map(str::to_owned);
    }
}

fn keep_window(is_closed: bool, was_closed: &mut bool, config: &Config, scene: &mut Scene) {
    let evidence = wire!(Evidence {
        signal: Signal::Window,
        measured: f64::from(!is_closed),
        threshold: Some(1.0)
    });
    let freezes = config.windows.when_closed == WhenClosed::Freeze;
    if std::mem::replace(was_closed, is_closed) != is_closed && freezes {
        let (action, detail) = match is_closed {
            true => (Action::Freeze, "all batch is frozen until a time window opens"),
            false => (Action::Release, "batch is thawed, as a time window has opened"),
        };
        scene.plan.note(action, None, detail, Some(&evidence));
    }
    if !is_closed || freezes {
        scene.evictions.withdraw(Cause::Window);
    }
    if !is_closed {
        return;
    }
    [&mut scene.plan.cpu, &mut scene.plan.memory]
        .into_iter()
        .flatten()
        .for_each(|budget| budget.reclaimable = 0);
    for job in &scene.snapshot.jobs {
        if !freezes {
            scene.evictions.request(
                job,
                Cause::Window,
                scene.now + scene.config.grace.ms(),
                &evidence,
            );
        } else if !scene.evictions.has(job.id) {
            scene.plan.limits.freeze.insert(job.id);
            scene.plan.show(Action::Freeze, &job.path, "frozen until a time window opens");
        }
    }
}
