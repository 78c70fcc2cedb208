//! One disk: which services are past a threshold on it, and whether batch could be why.

use giveway_api::{Evidence, Signal, Vitals};
use serde::{Deserialize, Serialize};

use crate::engine::BAD_SECONDS;
use crate::engine::baseline::Baseline;
use crate::engine::{Context, Harm, rank};
use crate::model::snapshot::{BatchIo, Disk, Job, ServiceIo};
use crate::model::{Id, IdMap};
use crate::wire;

/// Batch matters if it has this many IOs in flight on average, and this part of all that are.
const IN_FLIGHT_MIN: f64 = 0.5;
const SHARE_MIN: f64 = 1.0 / 3.0;
/// Without a target, no lower latency counts as harm.
const HARMLESS_SECONDS: f64 = 0.0005;
/// Even with strict priority, a request waits for the one that is being served.
const THRESHOLD_FACTOR: f64 = 3.0;
/// Fewer IOs in a second may all have been lucky.
const SIGNIFICANT_COUNT: u64 = 20;
/// With this many in the device, batch may be hiding a queue there.
const IN_DEVICE_SUSPECT: f64 = 8.0;
const QUEUED_SHARE_SUSPECT: f64 = 0.75;
/// A longer pause in a service's IO ends a run of bad seconds.
const PAUSE_MS: u64 = 5_000;

/// A service on the disk.
#[derive(Default, Serialize, Deserialize)]
struct ServiceState {
    baseline: Baseline,
    used_at: u64,
    bad_seconds: u32,
    /// Its IOs a second, while it was well.
    usual_count: Baseline,
    /// What it was last held to.
    last_threshold: Option<f64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DiskDetector {
    states: IdMap<ServiceState>,
    /// A service that has neither a target nor a baseline, and looks to be waiting behind batch.
    pub suspected: Option<Harm>,
}

/// How many of batch's IOs there are on average, by one of their times.
pub fn batch_ios(disk: &Disk, seconds: f64, time: fn(&BatchIo) -> u64) -> f64 {
    disk.batch.iter().map(|io| time(io) as f64).sum::<f64>() / 1e9 / seconds
}

/// The part of its latency that a service spends in the kernel, before the device has its IO.
pub fn queued_share(io: &ServiceIo) -> f64 {
    io.busy_ns.saturating_sub(io.device_ns) as f64 / io.busy_ns.max(1) as f64
}

impl DiskDetector {
    /// `services` says where each is in the snapshot.
    pub fn detect(
        &mut self,
        context: &Context,
        disk: &Disk,
        services: &IdMap<usize>,
        vitals: &mut [Vitals],
    ) -> Vec<Harm> {
        let (now, seconds, mut harms) = (context.now, context.snapshot.seconds(), Vec::new());
        let is_batch_busy = batch_ios(disk, seconds, |io| io.busy_ns) >= IN_FLIGHT_MIN;
        let matters = is_batch_busy && self.is_batch_large(disk, seconds);
        let is_deep = batch_ios(disk, seconds, |io| io.device_ns) >= IN_DEVICE_SUSPECT;
        self.suspected = None;
        for io in &disk.services {
            let Some(&index) = services.get(&io.service) else { continue };
            let (path, state) = (
                &context.snapshot.services[index].path,
                self.states.entry(io.service).or_default(),
            );
            let target = context.config.service(&**path).and_then(|service| service.io_p99);
            let evidence = state.evidence(disk, io, target.map(|target| target.seconds()));
            let is_over = evidence.threshold.map(|threshold| evidence.measured > threshold);
            let looks_queued = evidence.measured > HARMLESS_SECONDS
                && (is_deep || queued_share(io) > QUEUED_SHARE_SUSPECT);
            if now > std::mem::replace(&mut state.used_at, now) + PAUSE_MS {
                state.bad_seconds = 0;
            }
            let is_bad = matters && is_over.unwrap_or(looks_queued);
            state.bad_seconds = if is_bad { state.bad_seconds.saturating_add(1) } else { 0 };
            if state.bad_seconds >= BAD_SECONDS {
                let harm = blame(context, disk, io.service, path, evidence.clone());
                if is_over.is_some() { harms.push(harm) } else { self.suspected = Some(harm) }
            }
            state.last_threshold = evidence.threshold;
            state.learn(io, evidence.measured, is_batch_busy);
            if is_over == Some(false) {
                state.usual_count.learn(io.count as f64 / seconds);
            }
            vitals[index].signals.push(evidence);
        }
        self.states.retain(|id, _| services.contains_key(id));
        harms
    }

    /// Harm raises what services have in flight. So bytes count too, unless their own load is up.
    fn is_batch_large(&self, disk: &Disk, seconds: f64) -> bool {
        let is_large = |of: fn(&BatchIo) -> u64, online: u64| {
            let batch: f64 = disk.batch.iter().map(|io| of(io) as f64).sum();
            batch >= SHARE_MIN * (batch + online as f64)
        };
        let is_as_usual = |io: &ServiceIo| {
            let most =
                self.states.get(&io.service).and_then(|state| state.usual_count.threshold(2.0));
            most.is_none_or(|most| io.count as f64 / seconds <= most)
        };
        is_large(|io| io.busy_ns, disk.online_busy_ns)
            || is_large(|io| io.bytes, disk.online_bytes) && disk.services.iter().all(is_as_usual)
    }

    /// Batch's queue is known to be short, so this latency serves those that have no baseline.
    /// Returns the threshold that one service then has.
    pub fn start_baselines(&mut self, disk: &Disk, of: Id) -> Option<f64> {
        for io in &disk.services {
            let state = self.states.entry(io.service).or_default();
            if state.baseline.samples() == 0 {
                state.baseline = Baseline::of(io.tail_ns as f64 / 1e9);
            }
        }
        self.states.get(&of)?.threshold()
    }

    /// Whether the disk has since been seen to be about as slow without batch.
    pub fn is_usual_now(&self, harm: &Harm) -> bool {
        let threshold = self.states.get(&harm.service).and_then(|state| state.last_threshold);
        threshold >= Some(harm.evidence.measured)
    }

    pub fn is_unused(&self) -> bool {
        self.states.is_empty()
    }
}

impl ServiceState {
    fn threshold(&self) -> Option<f64> {
        self.baseline.threshold(THRESHOLD_FACTOR).map(|learned| learned.max(HARMLESS_SECONDS))
    }

    /// A target is raised to leave some room above what the disk does without batch.
    fn evidence(&self, disk: &Disk, io: &ServiceIo, target: Option<f64>) -> Evidence {
        let least = 1.25 * self.baseline.mean().unwrap_or(0.0);
        wire!(Evidence {
            signal: Signal::IoP99,
            device: Some(disk.name.clone()),
            measured: if target.is_some() { io.p99_ns } else { io.tail_ns } as f64 / 1e9,
            threshold: target.map(|target| target.max(least)).or(self.threshold()),
        })
    }

    fn learn(&mut self, io: &ServiceIo, measured: f64, is_batch_busy: bool) {
        let is_significant = io.count >= SIGNIFICANT_COUNT;
        // It was learned while the service overloaded itself.
        if is_significant && self.baseline.mean().is_some_and(|mean| measured < mean / 8.0) {
            self.baseline = Baseline::of(measured * 2.0);
        } else if !is_batch_busy {
            self.baseline.learn(measured);
        } else if is_significant {
            self.baseline.learn_bound(measured);
        }
    }
}

fn blame(context: &Context, disk: &Disk, service: Id, path: &str, mut evidence: Evidence) -> Harm {
    let mut by_job: IdMap<f64> = IdMap::default();
    for (job, io) in disk.batch.iter().filter_map(|io| Some((io.job?, io))) {
        *by_job.entry(job).or_default() += io.busy_ns as f64;
    }
    // Freezing jobs would not end a daemon's flood, and batch would then be acquitted of it.
    let all: f64 = disk.batch.iter().map(|io| io.busy_ns as f64).sum();
    if by_job.values().sum::<f64>() < SHARE_MIN * all {
        by_job.clear();
    }
    let culprits;
    (culprits, evidence.culprits) =
        rank(context.snapshot, |job: &Job| by_job.get(&job.id).copied().unwrap_or(0.0));
    evidence.service = Some(path.to_owned());
    Harm { service, evidence, culprits }
}
