//! Services that stall in direct reclaim because batch takes the free memory.

use giveway_api::{Evidence, Signal, Vitals};
use serde::{Deserialize, Serialize};

use crate::engine::BAD_SECONDS;
use crate::engine::baseline::Baseline;
use crate::engine::{Context, Harm, Proposal, Reason, rank};
use crate::model::snapshot::Usage;
use crate::model::{Id, IdMap, IdSet, Snapshot};
use crate::wire;

/// In seconds a second.
const HARMLESS: f64 = 0.01;
const DEMAND_BYTES_MIN: f64 = 1e6;
/// Harm that taking batch's cache has not ended in this many seconds is left to the engine.
const RECLAIM_SECONDS: u32 = 6;

#[derive(Default, Serialize, Deserialize)]
pub struct Stalls {
    /// Each service's baseline, and its bad seconds in a row.
    services: IdMap<(Baseline, u32)>,
    /// Each job's and service's memory at the snapshot before.
    #[serde(skip)]
    sizes: Vec<(Id, u64)>,
}

impl Stalls {
    pub fn detect(&mut self, snapshot: &Snapshot, vitals: &mut [Vitals]) -> Vec<Harm> {
        let (demands, mut harms) = (self.demands(snapshot), Vec::new());
        if self.services.len() > snapshot.services.len() {
            let present = IdSet::from_iter(snapshot.services.iter().map(|service| service.id));
            self.services.retain(|id, _| present.contains(id));
        }
        for (service, vitals) in snapshot.services.iter().zip(vitals) {
            let (baseline, bad_seconds) = self.services.entry(service.id).or_default();
            let Some(stall_ns) = service.usage.reclaim_stall_ns else {
                *bad_seconds = 0;
                continue;
            };
            let measured = stall_ns as f64 / 1e9 / snapshot.seconds();
            let threshold = baseline.threshold(2.0).unwrap_or(0.0).max(HARMLESS);
            let is_bad = measured > threshold && !demands.is_empty();
            *bad_seconds = if is_bad { bad_seconds.saturating_add(1) } else { 0 };
            if demands.is_empty() {
                baseline.learn(measured)
            } else {
                baseline.learn_bound(measured)
            }
            let evidence = || {
                wire!(Evidence {
                    signal: Signal::ReclaimStall,
                    measured: measured,
                    threshold: Some(threshold)
                })
            };
            vitals.signals.push(evidence());
            if *bad_seconds >= BAD_SECONDS {
                let mut evidence = evidence();
                let culprits;
                (culprits, evidence.culprits) =
                    rank(snapshot, |job| *demands.get(&job.id).unwrap_or(&0.0));
                evidence.service = Some(service.path.to_string());
                harms.push(Harm { service: service.id, evidence, culprits });
            }
        }
        harms
    }

    /// Takes half of the culprits' cache, so that services find free memory.
    pub fn reclaim_cache(&self, context: &Context, harms: &[Harm], out: &mut Proposal) {
        for harm in harms.iter().filter(|harm| harm.evidence.signal == Signal::ReclaimStall) {
            let pools = Vec::from_iter(
                harm.culprits.iter().filter_map(|&(id, _)| Some(context.job(id)?.pool)),
            );
            for pool in context.snapshot.pools.iter().filter(|pool| pools.contains(&pool.id)) {
                let half = pool.memory.as_ref().map_or(0, |memory_usage| memory_usage.cache / 2);
                if half as f64 >= DEMAND_BYTES_MIN {
                    out.reclaim
                        .entry(pool.id)
                        .and_modify(|bytes| *bytes = half.max(*bytes))
                        .or_insert(half);
                }
            }
            if self.services.get(&harm.service).is_some_and(|&(_, bad)| bad <= RECLAIM_SECONDS) {
                out.handled.push(harm.evidence.clone());
                out.is_suffering = true;
                out.refuse.push((Reason::Memory, Some(harm.evidence.clone())));
            }
        }
    }

    /// What each job has taken from the free memory: its growth, and the cache that its IO fills.
    /// It is empty unless a service has stalled, and batch took a third of all that was taken.
    fn demands(&mut self, snapshot: &Snapshot) -> IdMap<f64> {
        let mut demands = IdMap::default();
        if snapshot.services.iter().any(|service| service.usage.reclaim_stall_ns > Some(0)) {
            let before = IdMap::from_iter(self.sizes.iter().copied());
            let growth = |id: Id, usage: &Usage| {
                let sizes = usage.memory.as_ref().zip(before.get(&id));
                sizes.map_or(0.0, |(now, before)| now.current.saturating_sub(*before) as f64)
            };
            demands.extend(snapshot.jobs.iter().map(|job| (job.id, growth(job.id, &job.usage))));
            for io in snapshot.disks.iter().flat_map(|disk| &disk.batch) {
                let sum = io.job.and_then(|job| demands.get_mut(&job));
                sum.into_iter().for_each(|sum| *sum += io.bytes as f64);
            }
            demands.retain(|_, bytes| *bytes >= DEMAND_BYTES_MIN);
            let grown = snapshot.services.iter().map(|service| growth(service.id, &service.usage));
            let online: f64 =
                grown.chain(snapshot.disks.iter().map(|disk| disk.online_bytes as f64)).sum();
            if demands.values().sum::<f64>() < online / 2.0 {
                demands.clear();
            }
        }
        let jobs = snapshot.jobs.iter().map(|job| (job.id, &job.usage));
        let usages =
            jobs.chain(snapshot.services.iter().map(|service| (service.id, &service.usage)));
        self.sizes.clear();
        self.sizes
            .extend(usages.filter_map(|(id, usage)| Some((id, usage.memory.as_ref()?.current))));
        demands
    }
}
