//! Whether a service suffers, and whether that is its own doing. `disk` does the same for disks.

use giveway_api::{Evidence, Signal, Vitals};

use super::baseline::Baseline;
use super::{Context, Harm, Policy, Proposal, rank};
use crate::model::snapshot::{Counters, Job, Service, Usage};
use crate::model::{Id, IdMap, Snapshot};
use crate::{config, wire};

const SIGNALS: [Signal; 4] = [Signal::RunqP99, Signal::ReclaimStall, Signal::Cpi, Signal::App];
/// One bad second is noise.
pub const BAD_SECONDS: u32 = 2;
/// Batch's floor and lock turns can cause waits of half this.
const RUNQ_HARMLESS_SECONDS: f64 = 0.001;
const STALL_HARMLESS: f64 = 0.01;
/// With fewer a second, cycles for each instruction say little.
const INSTRUCTIONS_MIN: f64 = 1e7;
const CPI_SAMPLES_MIN: u32 = 30;
/// A job that uses less, in thousandths of a CPU, is not suspected.
const SUSPECT_MILLIS: u64 = 50;
const APPETITE_BYTES_MIN: f64 = 1e6;
/// After holding batch back has not helped, a signal is ignored for this long.
pub const EXCUSED_MS: u64 = 600_000;

#[derive(Clone, Copy, Default)]
struct Track {
    baseline: Baseline,
    bad_seconds: u32,
    excused_until: u64,
}

#[derive(Default)]
struct Patient {
    tracks: [Track; SIGNALS.len()],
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

#[derive(Default)]
pub struct Detector {
    patients: IdMap<Patient>,
    /// Each job's and service's memory at the snapshot before.
    sizes: IdMap<u64>,
}

impl Policy for Detector {
    fn plan(&mut self, _: &Context, _: &[Harm]) -> Proposal {
        Proposal::default()
    }

    /// Batch was not the cause, so the present level is the usual one.
    fn excuse(&mut self, now: u64, harm: &Harm) {
        let (service, signal) = (harm.service, harm.evidence.signal);
        let index = SIGNALS.iter().position(|&known| known == signal);
        if let Some((patient, index)) = self.patients.get_mut(&service).zip(index) {
            patient.tracks[index] = Track { excused_until: now + EXCUSED_MS, ..Track::default() };
        }
    }

    fn detect(&mut self, context: &Context, vitals: &mut [Vitals]) -> Vec<Harm> {
        let Context { now, snapshot, config, .. } = *context;
        let (mut harms, mut rankings) = (Vec::new(), [const { None }; SIGNALS.len()]);
        let appetites = self.appetites(snapshot);
        for (service, vitals) in snapshot.services.iter().zip(vitals) {
            let patient = self.patients.entry(service.id).or_default();
            patient.seen_at = now;
            let (targets, mut signals, mut is_well) =
                (config.service(&service.path), Vec::new(), true);
            for (index, signal) in SIGNALS.into_iter().enumerate() {
                let mut reading = patient.read(index, service, targets, snapshot.seconds());
                if let Some(stalls) = reading.as_mut().filter(|_| signal == Signal::ReclaimStall) {
                    stalls.is_suspicious = !appetites.is_empty();
                }
                let is_harm = patient.tracks[index].judge(now, reading.as_ref());
                let Some(Reading { measured, threshold, .. }) = reading else { continue };
                is_well &= threshold.is_none_or(|threshold| measured <= threshold);
                let mut evidence =
                    wire!(Evidence { signal: signal, measured: measured, threshold: threshold });
                if is_harm {
                    let ranking = || rank(snapshot, |job| blame(signal, job, &appetites));
                    let culprits;
                    (culprits, evidence.culprits) =
                        rankings[index].get_or_insert_with(ranking).clone();
                    let mut evidence = evidence.clone();
                    evidence.service = Some(service.path.clone());
                    harms.push(Harm { service: service.id, evidence, culprits });
                }
                signals.push(evidence);
            }
            if let Some(load) = load_of(service, snapshot.seconds()).filter(|_| is_well) {
                patient.healthy_load.learn(load);
            }
            vitals.signals = signals;
        }
        if self.patients.len() > snapshot.services.len() {
            self.patients.retain(|_, patient| patient.seen_at == now);
        }
        harms
    }
}

impl Detector {
    /// What each job has taken from the free memory: its growth, and the cache that its IO fills.
    /// It is empty unless a service has stalled, and batch took a third of all that was taken.
    fn appetites(&mut self, snapshot: &Snapshot) -> IdMap<f64> {
        let mut appetites = IdMap::default();
        let growth = |id: Id, usage: &Usage| {
            let sizes = usage.memory.as_ref().zip(self.sizes.get(&id));
            sizes.map_or(0.0, |(now, before)| now.current.saturating_sub(*before) as f64)
        };
        if snapshot.services.iter().any(|service| service.usage.reclaim_stall_ns > Some(0)) {
            appetites.extend(snapshot.jobs.iter().map(|job| (job.id, growth(job.id, &job.usage))));
            for io in snapshot.disks.iter().flat_map(|disk| &disk.batch) {
                io.job
                    .and_then(|job| appetites.get_mut(&job))
                    .into_iter()
                    .for_each(|sum| *sum += io.bytes as f64);
            }
            appetites.retain(|_, bytes| *bytes >= APPETITE_BYTES_MIN);
            let grown = snapshot.services.iter().map(|service| growth(service.id, &service.usage));
            let online: f64 =
                grown.chain(snapshot.disks.iter().map(|disk| disk.online_bytes as f64)).sum();
            if appetites.values().sum::<f64>() < online / 2.0 {
                appetites.clear();
            }
        }
        let usages = snapshot
            .jobs
            .iter()
            .map(|job| (job.id, &job.usage))
            .chain(snapshot.services.iter().map(|s| (s.id, &s.usage)));
        self.sizes.clear();
        self.sizes
            .extend(usages.filter_map(|(id, usage)| Some((id, usage.memory.as_ref()?.current))));
        appetites
    }
}

fn blame(signal: Signal, job: &Job, appetites: &IdMap<f64>) -> f64 {
    let cpu = job.usage.cpu_millis.filter(|&millis| millis >= SUSPECT_MILLIS).unwrap_or(0);
    match signal {
        Signal::ReclaimStall => appetites.get(&job.id).copied().unwrap_or(0.0),
        Signal::Cpi | Signal::App if cpu > 0 => {
            real(&job.usage.counters).map_or(cpu, |counters| counters.cache_misses) as f64
        }
        _ => cpu as f64,
    }
}

fn real(counters: &Option<Counters>) -> Option<&Counters> {
    counters.as_ref().filter(|counters| !counters.stand_ins)
}

impl Track {
    /// Returns whether there is harm. What is not harmful teaches the baseline.
    fn judge(&mut self, now: u64, reading: Option<&Reading>) -> bool {
        let is_bad = |r: &&Reading| {
            r.is_suspicious
                && r.threshold.is_some_and(|t| r.measured > t)
                && now >= self.excused_until
        };
        self.bad_seconds = reading.filter(is_bad).map_or(0, |_| self.bad_seconds.saturating_add(1));
        if let Some(reading) = reading.filter(|_| self.bad_seconds == 0) {
            self.baseline.learn(reading.measured);
        }
        self.bad_seconds >= BAD_SECONDS
    }
}

impl Patient {
    fn read(
        &self,
        index: usize,
        service: &Service,
        targets: Option<&config::Service>,
        seconds: f64,
    ) -> Option<Reading> {
        let baseline = self.tracks[index].baseline;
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
            Signal::ReclaimStall => Reading {
                measured: service.usage.reclaim_stall_ns? as f64 / 1e9 / seconds,
                threshold: Some(at_least(STALL_HARMLESS)),
                is_suspicious: true,
            },
            Signal::Cpi => {
                let is_busy = |c: &&Counters| c.instructions as f64 / seconds >= INSTRUCTIONS_MIN;
                let counters = real(&service.usage.counters).filter(is_busy)?;
                Reading {
                    measured: counters.cycles as f64 / counters.instructions as f64,
                    threshold: baseline
                        .threshold(1.5)
                        .filter(|_| baseline.samples() >= CPI_SAMPLES_MIN),
                    is_suspicious: !self.is_overloaded(service, seconds),
                }
            }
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
    let millions = real(&service.usage.counters).map(|c| c.instructions as f64 / 1e6 / seconds);
    millions.or(service.usage.cpu_millis.map(|millis| millis as f64))
}
