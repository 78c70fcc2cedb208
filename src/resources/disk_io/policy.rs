//! What each disk needs: nothing, a scheduler that heeds priority, or `io.cost` as well.
//!
//! A limit is a part of the rate at which the disk was saturated. It is never raised to find out
//! whether the harm would come back. Harm that neither step ends is left to the engine.

use std::collections::BTreeMap;
use std::path::Path;

use giveway_api::{ALL_BATCH, Action, Evidence, Signal, Vitals};
use serde::{Deserialize, Serialize};

use super::detect::{DiskDetector, batch_ios, queued_share};
use crate::engine::{Context, Harm, Policy, Proposal, Reason};
use crate::model::snapshot::{Disk, Pool};
use crate::model::{DiskSetup, Failure, Step};

/// With this many IOs waiting in the kernel on average, there is a queue for priority to act on.
const QUEUED_MIN: f64 = 0.5;
/// mq-deadline has one lock for the disk. It is added below the first rate, and goes above the second.
const ADD_SCHEDULER_IOPS: f64 = 50_000.0;
const REMOVE_SCHEDULER_IOPS: f64 = 100_000.0;
/// Each limit is this part of the rate before it.
const CUT: f64 = 0.7;
/// Under a limit, others are sure of this many times what they have used, and of at least half.
const ONLINE_HEADROOM: f64 = 2.5;
const DEFAULT_WEIGHT: f64 = 100.0;
const PART_MIN: f64 = 1.0 / 3.0;
/// IO that was queued before a step is still draining.
const SETTLING_MS: u64 = 2_500;
/// Each change stalls the disk for a moment, so a limit outlasts its use by this long.
const UNUSED_MS: u64 = 30_000;
/// A disk's scheduler goes back when batch has left it for this long. It is also the wait before a
/// limit that was of no use is tried again.
const FORGET_MS: u64 = 600_000;

#[derive(Serialize, Deserialize)]
struct CostLimit {
    /// In units a second.
    saturated: f64,
    part: f64,
    used_at: u64,
    /// The part of it that everything but batch has lately used.
    online: f64,
    /// What it is for.
    harm: Harm,
    /// While it is on trial, how many IOs batch had on the device before it.
    in_device: Option<f64>,
}

impl CostLimit {
    fn units(&self) -> f64 {
        (self.saturated * self.part).max(1.0)
    }

    /// Pools that are siblings share one weight. It is no lower than it has to be: the kernel stops
    /// batch for each IO of a far heavier cgroup, and then lets it catch up in a burst.
    fn weigh_pools(&self, round: &mut DiskRound) {
        let is_here = |pool: &&Pool| round.disk.batch.iter().any(|io| io.pool == pool.id);
        let mut siblings = BTreeMap::<_, Vec<_>>::new();
        for pool in round.context.snapshot.io_pools().filter(is_here) {
            siblings.entry(Path::new(&*pool.path).parent()).or_default().push(pool.id);
        }
        let online = (ONLINE_HEADROOM * self.online).clamp(0.5, 0.99);
        for pools in siblings.values() {
            let weight =
                ((DEFAULT_WEIGHT * (1.0 - online) / online) as u64 / pools.len() as u64).max(1);
            for &pool in pools {
                let least = round.out.limits.io_weight.entry(pool).or_insert(weight);
                *least = weight.min(*least);
            }
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct DiskState {
    detector: DiskDetector,
    is_prioritized: bool,
    limit: Option<CostLimit>,
    /// What the disk could do, by the last two snapshots, in units a second.
    saturated: [f64; 2],
    batch_seen_at: Option<u64>,
    service_seen_at: u64,
    used_at: u64,
    settled_at: u64,
    may_limit_at: u64,
    /// Harm has been detected in this round, though the engine may have suppressed it.
    has_harm: bool,
    failure: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DiskPolicy {
    disks: BTreeMap<String, DiskState>,
    /// The last harm, and when it was.
    last_harm: Option<(u64, Evidence)>,
}

/// One disk in one round.
struct DiskRound<'a> {
    context: &'a Context<'a>,
    disk: &'a Disk,
    out: &'a mut Proposal,
}

fn units(requests: u64, bytes: u64) -> f64 {
    requests as f64 + bytes as f64 / DiskSetup::UNIT_BYTES as f64
}

impl Policy for DiskPolicy {
    fn feedback(&mut self, failures: &[Failure]) {
        for failure in failures.iter().filter(|failure| failure.step == Step::IoCost) {
            let state = failure.disk.as_ref().and_then(|name| self.disks.get_mut(name));
            state.into_iter().for_each(|state| state.failure = Some(failure.cause.clone()));
        }
    }

    fn detect(&mut self, context: &Context, vitals: &mut [Vitals]) -> Vec<Harm> {
        let places = context.snapshot.services.iter().enumerate();
        let (services, mut harms) = (places.map(|(index, s)| (s.id, index)).collect(), Vec::new());
        for state in self.disks.values_mut() {
            (state.has_harm, state.detector.suspected) = (false, None);
        }
        for disk in &context.snapshot.disks {
            let state = self.disks.entry(disk.name.clone()).or_default();
            let found = state.detector.detect(context, disk, &services, vitals);
            state.has_harm = !found.is_empty();
            harms.extend(found);
        }
        harms
    }

    fn plan(&mut self, context: &Context, harms: &[Harm]) -> Proposal {
        let (Context { now, snapshot, config, .. }, mut out) = (*context, Proposal::default());
        self.last_harm.take_if(|(at, _)| now >= *at + config.controller.calm.ms());
        self.disks.retain(|name, state| {
            let idle = Disk { name: name.clone(), ..Disk::default() };
            let disk = snapshot.disks.iter().find(|disk| &disk.name == name).unwrap_or(&idle);
            let is_here = |harm: &&Harm| {
                harm.evidence.signal == Signal::IoP99 && harm.evidence.device.as_ref() == Some(name)
            };
            let harms = Vec::from_iter(harms.iter().filter(is_here));
            let round = &mut DiskRound { context, disk, out: &mut out };
            if !snapshot.is_brief() && state.step(round, harms.first().copied()) {
                round.out.handled.extend(harms.iter().map(|harm| harm.evidence.clone()));
            }
            if let Some(harm) = harms.first() {
                self.last_harm = Some((now, harm.evidence.clone()));
            }
            state.propose(round);
            now < state.used_at + FORGET_MS || !state.detector.is_unused()
        });
        out.is_suffering = self.last_harm.is_some();
        out.refuse.extend(self.last_harm.clone().map(|(_, why)| (Reason::Harm, Some(why))));
        out
    }
}

impl DiskState {
    /// Returns whether it has a remedy for the harm.
    fn step(&mut self, round: &mut DiskRound, harm: Option<&Harm>) -> bool {
        let (now, disk, seconds) =
            (round.context.now, round.disk, round.context.snapshot.seconds());
        if !disk.batch.is_empty() {
            self.batch_seen_at = Some(now);
        }
        if !disk.services.is_empty() {
            self.service_seen_at = now;
        }
        if disk.online_count > 0 || !disk.batch.is_empty() {
            self.used_at = now;
        }
        let busy_seconds = |busy_ms: u64| (busy_ms as f64 / 1e3).clamp(0.1 * seconds, seconds);
        let saturated =
            disk.load.as_ref().map(|l| units(l.requests, l.bytes) / busy_seconds(l.busy_ms));
        self.saturated = [saturated.unwrap_or(0.0), self.saturated[0]];
        self.batch_seen_at.take_if(|at| now >= *at + FORGET_MS);

        self.prioritize(round);
        if let Some(cause) = self.failure.take() {
            self.release(round, &cause, FORGET_MS);
        }
        if now < self.settled_at {
            return true;
        }
        self.review(round, harm);
        let Some(harm) = harm.cloned().or(self.detector.suspected.take()) else { return true };
        now < self.settled_at || now >= self.may_limit_at && self.tighten(round, harm)
    }

    fn prioritize(&mut self, round: &mut DiskRound) {
        let (disk, seconds) = (round.disk, round.context.snapshot.seconds());
        let queued = batch_ios(disk, seconds, |io| io.busy_ns.saturating_sub(io.device_ns));
        let count =
            disk.batch.iter().map(|io| io.count as f64).sum::<f64>() + disk.online_count as f64;
        let iops = disk.load.as_ref().map_or(count, |load| load.requests as f64) / seconds;
        let is_wanted = if self.is_prioritized {
            self.batch_seen_at.is_some() && iops < REMOVE_SCHEDULER_IOPS
        } else {
            // Under a limit, batch queues in `io.cost`, which is before any scheduler.
            let has_queue = queued >= QUEUED_MIN && self.limit.is_none();
            has_queue && !disk.services.is_empty() && iops < ADD_SCHEDULER_IOPS
        };
        if std::mem::replace(&mut self.is_prioritized, is_wanted) == is_wanted {
            return;
        }
        self.settled_at = round.context.now + SETTLING_MS;
        let (action, detail) = match is_wanted {
            true => (
                Action::PrioritizeDisk,
                format!(
                    "{} serves batch last, as batch has {queued:.1} IOs queued for it",
                    disk.name
                ),
            ),
            false => (Action::ReleaseDisk, format!("{} has its own scheduler again", disk.name)),
        };
        round.out.reasons.add_decision(action, None, detail, None);
    }

    /// Ends a trial, and takes away a limit that is of no use or is itself in a service's way.
    fn review(&mut self, round: &mut DiskRound, harm: Option<&Harm>) {
        let (now, disk, seconds) =
            (round.context.now, round.disk, round.context.snapshot.seconds());
        let Some(limit) = &mut self.limit else { return };
        let allowed = limit.units() * seconds;
        if disk.load.as_ref().is_some_and(|load| units(load.requests, load.bytes) > allowed / 2.0) {
            limit.used_at = now;
        }
        let online = units(disk.online_count, disk.online_bytes) / allowed;
        limit.online = online.max(0.8 * limit.online);
        let waits_for_it = disk.services.iter().any(|io| queued_share(io) > 0.5);
        let is_read = disk.services.iter().any(|io| io.service == limit.harm.service);
        if online > 0.75 || online > 0.5 && waits_for_it && self.has_harm {
            self.release(round, "others need more of the disk than it gives out", UNUSED_MS);
        } else if now >= self.service_seen_at + UNUSED_MS {
            self.release(round, "no service has used the disk for 30 s", 0);
        } else if now >= limit.used_at + UNUSED_MS {
            self.release(round, "under half of it has been used for 30 s", 0);
        } else if self.has_harm && harm.is_none() || self.detector.is_usual_now(&limit.harm) {
            self.release(round, "the harm is not batch's doing", 0);
        } else if let Some(in_device) = limit.in_device.take_if(|_| is_read) {
            let is_shorter = batch_ios(disk, seconds, |io| io.device_ns) < 0.9 * in_device;
            let mut evidence = limit.harm.evidence.clone();
            evidence.threshold = is_shorter
                .then(|| self.detector.start_baselines(disk, limit.harm.service))
                .flatten();
            if evidence.threshold.is_some_and(|most| evidence.measured > most) {
                self.announce(round, Action::LimitDisk, &evidence);
            } else {
                self.release(
                    round,
                    "services were no faster with it",
                    if is_shorter { 0 } else { FORGET_MS },
                );
            }
        }
    }

    /// Returns false if it can do no more.
    fn tighten(&mut self, round: &mut DiskRound, harm: Harm) -> bool {
        let (now, is_trial) = (round.context.now, harm.evidence.threshold.is_none());
        match &mut self.limit {
            Some(_) if is_trial => return true,
            Some(limit) if limit.part * CUT < PART_MIN => return false,
            Some(limit) => limit.part *= CUT,
            // Format 1 of a recording has no load, and nor has a disk whose `iostats` is off.
            None if self.saturated == [0.0; 2] => return false,
            None => {
                let in_device =
                    batch_ios(round.disk, round.context.snapshot.seconds(), |io| io.device_ns);
                self.limit = Some(CostLimit {
                    saturated: self.saturated[0].max(self.saturated[1]),
                    part: CUT,
                    used_at: now,
                    online: 0.0,
                    harm: harm.clone(),
                    in_device: is_trial.then_some(in_device),
                });
            }
        }
        self.settled_at = now + SETTLING_MS;
        self.announce(
            round,
            if is_trial { Action::SoundDisk } else { Action::LimitDisk },
            &harm.evidence,
        );
        true
    }

    fn announce(&self, round: &mut DiskRound, action: Action, evidence: &Evidence) {
        let why = if action == Action::SoundDisk { ", to see whether that helps" } else { "" };
        let detail = self.describe_limit(round.disk).unwrap_or_default() + why;
        round.out.reasons.add_decision(action, None, detail, Some(evidence));
    }

    fn describe_limit(&self, disk: &Disk) -> Option<String> {
        let percent = 100.0 * self.limit.as_ref()?.part;
        Some(format!("batch gets what others leave of {percent:.0}% of the speed of {}", disk.name))
    }

    fn release(&mut self, round: &mut DiskRound, why: &str, rest_ms: u64) {
        if self.limit.take().is_some() {
            let now = round.context.now;
            (self.may_limit_at, self.settled_at) = (now + rest_ms, now + SETTLING_MS);
            let detail = format!("the limit on {} is lifted: {why}", round.disk.name);
            round.out.reasons.add_decision(Action::ReleaseDisk, None, detail, None);
        }
    }

    fn propose(&self, round: &mut DiskRound) {
        // A request that starves is never seen, so the bound on that cannot wait for batch's first.
        if round.context.snapshot.io_pools().next().is_some() || self.batch_seen_at.is_some() {
            let cost_units = self.limit.as_ref().map(|limit| limit.units() as u64);
            let setup = DiskSetup { is_prioritized: self.is_prioritized, cost_units };
            round.out.limits.disks.insert(round.disk.name.clone(), setup);
        }
        self.limit.iter().for_each(|limit| limit.weigh_pools(round));
        if self.is_prioritized {
            let detail = format!("served last on {}", round.disk.name);
            round.out.reasons.add_restraint(Action::PrioritizeDisk, ALL_BATCH, detail);
        }
        if let Some(detail) = self.describe_limit(round.disk) {
            round.out.reasons.add_restraint(Action::LimitDisk, ALL_BATCH, detail);
        }
    }
}
