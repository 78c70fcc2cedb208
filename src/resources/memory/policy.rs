//! Batch's memory: caps that leave the reserve free, protection for services, and evictions.

use giveway_api::{Action, Evidence, Signal, Vitals};
use serde::{Deserialize, Serialize};

use super::caps::{Caps, MIB};
use super::stalls::Stalls;
use crate::engine::{Cause, Context, Harm, Policy, Proposal, Reason, Request, rank, victims};
use crate::model::snapshot::{Job, Memory};
use crate::model::{Id, IdMap, IdSet, Snapshot};
use crate::wire;

/// Batch that holds less than one part in this of the host is not why memory is short.
const NEGLIGIBLE_PARTS: u64 = 100;
/// The smallest jobs are spared, as long as together they hold under one part in this of what is needed.
const NO_HELP_PARTS: u64 = 10;
/// Reclaim gets this long to end a shortage.
const RECLAIM_MS: u64 = 3_000;
/// A service that loses this much of its time to memory makes a shortage an emergency.
const EMERGENCY_PRESSURE: f32 = 0.2;
/// A job at its cap that loses this much of its time to memory, for this long, is asked to leave.
const THRASHING_PRESSURE: f32 = 0.5;
const THRASHING_MS: u64 = 10_000;

#[derive(Default, Serialize, Deserialize)]
pub struct MemoryPolicy {
    caps: Caps,
    stalls: Stalls,
    low: IdMap<u64>,
    short_since: Option<u64>,
    thrashing_since: IdMap<u64>,
}

impl Policy for MemoryPolicy {
    fn detect(&mut self, context: &Context, vitals: &mut [Vitals]) -> Vec<Harm> {
        self.stalls.detect(context.snapshot, vitals)
    }

    fn plan(&mut self, context: &Context, harms: &[Harm]) -> Proposal {
        let (snapshot, mut out) = (context.snapshot, Proposal::default());
        for pool in snapshot.pools.iter().filter(|pool| pool.oom_kills > 0) {
            let detail =
                "the kernel has killed a job here, which needed more memory than it could have";
            out.reasons.add_decision(Action::Kill, Some(&pool.path), detail, None);
        }
        if let Some(memory) = &snapshot.memory {
            let shortage = self.plan_limits(memory, context, &mut out);
            out.refuse.extend(shortage.map(|evidence| (Reason::Memory, Some(evidence))));
        } else {
            // Without a reading, what is in force stays.
            let is_pool = |id: &Id| snapshot.pools.iter().any(|pool| pool.id == *id);
            self.caps.max.retain(|id, _| is_pool(id) || context.jobs.contains_key(id));
            self.low.retain(|&id, _| snapshot.services.iter().any(|service| service.id == id));
        }
        self.stalls.reclaim_cache(context, harms, &mut out);
        (out.limits.memory_max, out.limits.memory_low) = (self.caps.max.clone(), self.low.clone());
        out
    }
}

impl MemoryPolicy {
    /// Returns the evidence, if there is no memory for more batch.
    fn plan_limits(
        &mut self,
        memory: &Memory,
        context: &Context,
        out: &mut Proposal,
    ) -> Option<Evidence> {
        let (snapshot, reserve) =
            (context.snapshot, context.config.lending.memory_reserve(memory.total));
        // Cache can be stale, so it never takes more than half of what batch could have.
        let lendable =
            memory.available.saturating_add(snapshot.held_by_batch()).saturating_sub(reserve);
        let kept_back = reserve.saturating_add(snapshot.active_cache(memory).min(lendable / 2));
        self.caps.plan(memory, reserve, kept_back, context, out);
        self.evict_thrashers(&evidence(memory, kept_back), context, out);
        self.protect(memory, snapshot);
        if memory.available >= reserve.saturating_add(reserve / 4) {
            out.withdraw.push((Cause::Memory, None));
        }
        if memory.available < reserve {
            return Some(self.plan_evictions(memory, reserve, context, out));
        }
        self.short_since = None;
        (memory.available < kept_back).then(|| evidence(memory, kept_back))
    }

    /// With swap, or with code that it can page out, a job can crawl at its cap and never be killed.
    fn evict_thrashers(&mut self, evidence: &Evidence, context: &Context, out: &mut Proposal) {
        let before = std::mem::take(&mut self.thrashing_since);
        for job in &context.snapshot.jobs {
            let is_at_cap = || {
                let sizes = job.usage.memory.as_ref().zip(self.caps.max.get(&job.id));
                sizes.is_some_and(|(memory_usage, cap)| memory_usage.current >= cap - cap / 16)
            };
            let since = before.get(&job.id).copied();
            if job.usage.pressure.as_ref().is_some_and(|p| p.memory >= THRASHING_PRESSURE)
                && is_at_cap()
            {
                let since =
                    *self.thrashing_since.entry(job.id).or_insert(since.unwrap_or(context.now));
                if context.now >= since + THRASHING_MS {
                    out.evict.push(Request::new(
                        job,
                        Cause::Thrashing,
                        context.after_grace(),
                        evidence,
                    ));
                }
            } else if since.is_some() {
                out.withdraw.push((Cause::Thrashing, Some(job.id)));
            }
        }
    }

    /// With these the kernel reclaims from batch first, however suddenly memory runs out. They
    /// cover inactive cache too, because the multi-generation LRU calls little of it active.
    fn protect(&mut self, memory: &Memory, snapshot: &Snapshot) {
        let (all, protected) = snapshot.service_cache(memory, |memory_usage| memory_usage.cache);
        let measured = || {
            let services = snapshot.services.iter().filter(|_| !snapshot.pools.is_empty());
            services.filter_map(|service| Some((service.id, service.usage.memory.as_ref()?)))
        };
        for (id, memory_usage) in measured() {
            let cache = memory_usage.cache as f64 * protected as f64 / all.max(1) as f64;
            let wanted = memory_usage.held().saturating_add(cache as u64);
            let fresh = wanted.saturating_add(wanted / 8 + 2 * MIB) / MIB * MIB;
            let low = self.low.entry(id).or_insert(fresh);
            if !(wanted..=wanted.saturating_add(wanted / 4 + 4 * MIB)).contains(low) {
                *low = fresh;
            }
        }
        if self.low.len() > measured().count() {
            let present = IdSet::from_iter(measured().map(|(id, _)| id));
            self.low.retain(|id, _| present.contains(id));
        }
    }

    /// Memory is short. Returns the evidence of that.
    fn plan_evictions(
        &mut self,
        memory: &Memory,
        reserve: u64,
        context: &Context,
        proposal: &mut Proposal,
    ) -> Evidence {
        let (now, snapshot, frees) = (context.now, context.snapshot, frees(context.snapshot));
        let mut evidence = evidence(memory, reserve);
        evidence.culprits = rank(snapshot, |job| frees[&job.id] as f64).1;
        let is_stalled = |pressure: &giveway_api::Pressure| pressure.memory > EMERGENCY_PRESSURE;
        let mut usages = snapshot.services.iter().map(|service| &service.usage);
        let is_emergency = memory.available < reserve / 4
            || usages.any(|usage| {
                usage.pressure.as_ref().is_some_and(is_stalled) && usage.reclaim_stall_ns > Some(0)
            });
        let has_lasted = now >= *self.short_since.get_or_insert(now) + RECLAIM_MS;
        if !(is_emergency || has_lasted)
            || frees.values().copied().fold(0, u64::saturating_add)
                < memory.total / NEGLIGIBLE_PARTS
        {
            return evidence;
        }
        // An emergency kills only what ends it. The rest can be asked for.
        let (goal, deadline) = match is_emergency {
            true => (reserve, now),
            false => (reserve.saturating_add(reserve / 4), context.after_grace()),
        };
        let is_going =
            |(job, _): &(&Job, u64)| context.evictions.gone_by(job).is_some_and(|d| d <= deadline);
        let jobs = snapshot.jobs.iter().filter(|job| !context.evictions.has_survived(job.id));
        let (going, mut staying): (Vec<_>, Vec<_>) =
            jobs.map(|job| (job, frees[&job.id])).partition(is_going);
        let expected =
            going.iter().fold(memory.available, |sum, (_, frees)| sum.saturating_add(*frees));
        let needed = goal.saturating_sub(expected);
        let mut negligible = needed / NO_HELP_PARTS;
        staying.sort_by_key(|&(_, frees)| frees);
        staying.retain(|&(_, frees)| {
            negligible.checked_sub(frees).inspect(|&rest| negligible = rest).is_none()
        });
        for job in victims::choose(&staying, needed, !is_emergency) {
            proposal.evict.push(Request::new(job, Cause::Memory, deadline, &evidence));
        }
        evidence
    }
}

pub fn evidence(memory: &Memory, threshold: u64) -> Evidence {
    wire!(Evidence {
        signal: Signal::MemoryAvailable,
        measured: memory.available as f64,
        threshold: Some(threshold as f64)
    })
}

/// What killing each job would free.
fn frees(snapshot: &Snapshot) -> IdMap<u64> {
    let own = |job: &Job| job.usage.memory.as_ref().map(|f| f.held().saturating_sub(f.tmpfs));
    let held = |job: &Job| own(job).max(job.resident_bytes);
    snapshot.jobs.iter().map(|job| (job.id, held(job).unwrap_or(0))).collect()
}
