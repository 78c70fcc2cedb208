//! Finds the harm that a CPU throttle can end: a service's waits for a CPU, its cycles for each
//! instruction, or its own series. It proposes nothing, because throttles are the engine's.

use giveway_api::{Culprit, Evidence, Signal, Vitals};
use serde::{Deserialize, Serialize};

use crate::engine::baseline::Baseline;
use crate::engine::settings::ServiceConfig;
use crate::engine::{BAD_SECONDS, Context, Harm, Policy, Proposal, SUSPECT_MILLIS, rank};
use crate::model::snapshot::{Counters, Job, Service};
use crate::model::{Id, IdMap, Snapshot};
use crate::wire;

const SIGNALS: [Signal; 3] = [Signal::RunqP99, Signal::Cpi, Signal::App];
/// Batch's floor and lock turns can cause waits of half this.
const RUNQ_HARMLESS_SECONDS: f64 = 0.001;
/// With fewer a second, cycles for each instruction say little.
const INSTRUCTIONS_MIN: f64 = 1e7;
const CPI_SAMPLES_MIN: u32 = 30;
/// Some snapshots have no reading, as a service's own series is fetched at a pace of its own.
const READING_LIFETIME_MS: u64 = 5_000;
/// In blame for a service's own series, one IO in flight weighs as much as this many thousandths of a CPU.
const IO_MILLIS: f64 = 100.0;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct SignalState {
    baseline: Baseline,
    bad_seconds: u32,
    read_at: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct ServiceState {
    signals: [SignalState; SIGNALS.len()],
    /// Its load, while every signal was within its threshold.
    healthy_load: Baseline,
    seen_at: u64,
}

struct Reading {
    measured: f64,
    threshold: Option<f64>,
    /// It could be batch's doing.
    is_suspicious: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct CpuPolicy {
    services: IdMap<ServiceState>,
}

impl Policy for CpuPolicy {
    fn plan(&mut self, _: &Context, _: &[Harm]) -> Proposal {
        Proposal::default()
    }

    fn detect(&mut self, context: &Context, vitals: &mut [Vitals]) -> Vec<Harm> {
        let Context { now, snapshot, config, .. } = *context;
        let (mut harms, mut rankings) = (Vec::new(), [const { None }; SIGNALS.len()]);
        let is_batch_busy = snapshot.jobs.iter().any(|job| suspect_millis(job) > 0);
        for (service, vitals) in snapshot.services.iter().zip(vitals) {
            let state = self.services.entry(service.id).or_default();
            state.seen_at = now;
            let (targets, mut is_well) = (config.service(&*service.path), true);
            for (index, signal) in SIGNALS.into_iter().enumerate() {
                let reading = state.read(index, service, targets, snapshot.seconds());
                let Some(reading) = reading else { continue };
                let is_harm = state.signals[index].judge(now, signal, &reading, is_batch_busy);
                let Reading { measured, threshold, .. } = reading;
                is_well &= threshold.is_none_or(|threshold| measured <= threshold);
                let mut evidence =
                    wire!(Evidence { signal: signal, measured: measured, threshold: threshold });
                if is_harm {
                    let culprits;
                    (culprits, evidence.culprits) =
                        rankings[index].get_or_insert_with(|| blame(signal, snapshot)).clone();
                    let mut evidence = evidence.clone();
                    evidence.service = Some(service.path.to_string());
                    harms.push(Harm { service: service.id, evidence, culprits });
                }
                vitals.signals.push(evidence);
            }
            if let Some(load) = load_of(service, snapshot.seconds()).filter(|_| is_well) {
                state.healthy_load.learn(load);
            }
        }
        if self.services.len() > snapshot.services.len() {
            self.services.retain(|_, state| state.seen_at == now);
        }
        harms
    }
}

fn suspect_millis(job: &Job) -> u64 {
    job.usage.cpu_millis.filter(|&millis| millis >= SUSPECT_MILLIS).unwrap_or(0)
}

fn blame(signal: Signal, snapshot: &Snapshot) -> (Vec<(Id, f64)>, Vec<Culprit>) {
    let mut in_flight = IdMap::<f64>::default();
    for io in snapshot.disks.iter().flat_map(|disk| &disk.batch) {
        let Some(job) = io.job else { continue };
        *in_flight.entry(job).or_default() += io.busy_ns as f64 / 1e9 / snapshot.seconds();
    }
    rank(snapshot, |job| match (signal, suspect_millis(job)) {
        (Signal::Cpi, cpu @ 1..) => {
            hardware_counters(&job.usage.counters).map_or(cpu, |c| c.cache_misses) as f64
        }
        (Signal::App, cpu) => {
            let io = in_flight.get(&job.id).map(|ios| ios * IO_MILLIS);
            cpu as f64 + io.filter(|&io| io >= SUSPECT_MILLIS as f64).unwrap_or(0.0)
        }
        (_, cpu) => cpu as f64,
    })
}

fn hardware_counters(counters: &Option<Counters>) -> Option<&Counters> {
    counters.as_ref().filter(|counters| !counters.stand_ins)
}

/// Its cycles for each instruction, if it has run enough for that to say anything.
pub(super) fn cpi_of(service: &Service, seconds: f64) -> Option<f64> {
    let is_busy = |c: &&Counters| c.instructions as f64 / seconds >= INSTRUCTIONS_MIN;
    let counters = hardware_counters(&service.usage.counters).filter(is_busy)?;
    Some(counters.cycles as f64 / counters.instructions as f64)
}

impl SignalState {
    /// Returns whether there is harm. A reading that batch may have raised never raises the baseline.
    fn judge(&mut self, now: u64, signal: Signal, reading: &Reading, is_batch_busy: bool) -> bool {
        if now > std::mem::replace(&mut self.read_at, now) + READING_LIFETIME_MS {
            self.bad_seconds = 0;
        }
        let is_bad =
            reading.is_suspicious && reading.threshold.is_some_and(|t| reading.measured > t);
        self.bad_seconds = if is_bad { self.bad_seconds.saturating_add(1) } else { 0 };
        let is_clean = match signal {
            // Batch may never rest, so the first readings have to serve, as an upper bound.
            Signal::Cpi => !is_batch_busy || self.baseline.samples() < CPI_SAMPLES_MIN,
            _ => !reading.is_suspicious,
        };
        if is_clean {
            self.baseline.learn(reading.measured);
        } else {
            self.baseline.learn_bound(reading.measured);
        }
        self.bad_seconds >= BAD_SECONDS
    }
}

impl ServiceState {
    fn read(
        &self,
        index: usize,
        service: &Service,
        targets: Option<&ServiceConfig>,
        seconds: f64,
    ) -> Option<Reading> {
        let baseline = self.signals[index].baseline;
        let at_least = |harmless: f64| baseline.threshold(2.0).unwrap_or(0.0).max(harmless);
        Some(match SIGNALS[index] {
            Signal::RunqP99 => {
                let waits = service.runq.as_ref().filter(|waits| waits.count > 0)?;
                let target = targets.and_then(|targets| targets.runq_p99);
                Reading {
                    measured: waits.p99_ns as f64 / 1e9,
                    threshold: Some(
                        target.map_or(at_least(RUNQ_HARMLESS_SECONDS), |t| t.seconds()),
                    ),
                    // Batch rightly runs while a service is out of quota.
                    is_suspicious: waits.behind_batch_ns > waits.total_ns / 2
                        && !service.hit_own_limit,
                }
            }
            Signal::Cpi => Reading {
                measured: cpi_of(service, seconds)?,
                threshold: baseline
                    .threshold(1.5)
                    .filter(|_| baseline.samples() >= CPI_SAMPLES_MIN),
                is_suspicious: !self.is_overloaded(service, seconds),
            },
            _ => {
                let (measured, target) = (service.app?, targets?.signal.as_ref()?.target);
                Reading {
                    measured,
                    threshold: Some(target),
                    is_suspicious: !self.is_overloaded(service, seconds),
                }
            }
        })
    }

    /// Whether its own load or limits are enough to make it slow.
    fn is_overloaded(&self, service: &Service, seconds: f64) -> bool {
        let usage = &service.usage;
        let queued_ns =
            service.runq.as_ref().map_or(0, |w| w.total_ns.saturating_sub(w.behind_batch_ns));
        let queued_millis = queued_ns as f64 / 1e6 / seconds;
        let at_memory_limit = usage.pressure.as_ref().is_some_and(|p| p.memory > 0.05)
            && usage.reclaim_stall_ns == Some(0);
        let loads = load_of(service, seconds).zip(self.healthy_load.threshold(1.5));
        service.hit_own_limit
            || at_memory_limit
            || queued_millis > usage.cpu_millis.unwrap_or(0).max(100) as f64 / 2.0
            || loads.is_some_and(|(load, usual)| load > usual + SUSPECT_MILLIS as f64)
    }
}

/// Instructions where they are counted, because interference itself lengthens CPU time.
fn load_of(service: &Service, seconds: f64) -> Option<f64> {
    let millions =
        hardware_counters(&service.usage.counters).map(|c| c.instructions as f64 / 1e6 / seconds);
    millions.or(service.usage.cpu_millis.map(|millis| millis as f64))
}
