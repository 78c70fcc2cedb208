//! Batch's memory: caps that leave the reserve free, protection for services, and evictions.

use std::collections::{BTreeMap, BTreeSet};

use giveway_api::{Action, Evidence, Signal};

use crate::engine::{Cause, Context, Harm, Policy, Proposal, Reason, Request, eviction, rank};
use crate::model::snapshot::{Footprint, Job, Memory};
use crate::model::{Id, IdMap, Snapshot};
use crate::text::bytes;
use crate::wire;

const MIB: u64 = 1 << 20;
/// What a pool may always have beyond what it holds, or it could not even keep its own code.
const ROOM_MIN: u64 = 16 * MIB;
/// Batch that holds less than one part in this of the host is not why memory is short.
const BLAMELESS_PARTS: u64 = 100;
/// Reclaim gets this long to end a shortage.
const PATIENCE_MS: u64 = 3_000;
/// A service that loses this much of its time to memory makes a shortage an emergency.
const EMERGENCY_PRESSURE: f32 = 0.2;

#[derive(Default)]
pub struct MemoryGuard {
    high: BTreeMap<Id, u64>,
    low: BTreeMap<Id, u64>,
    /// The pools that have come up against their caps.
    full: BTreeSet<Id>,
    short_since: Option<u64>,
}

impl Policy for MemoryGuard {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let mut proposal = Proposal::default();
        let total = context.snapshot.memory.as_ref().map_or(0, |memory| memory.total);
        let shortage =
            self.guard(context.config.lending.memory_reserve(total), context, &mut proposal);
        proposal.refuse.extend(shortage.map(|evidence| (Reason::Memory, Some(evidence))));
        proposal
    }
}

impl MemoryGuard {
    /// Returns the evidence, if there is no memory for more batch.
    pub fn guard(
        &mut self,
        reserve: u64,
        context: &Context,
        proposal: &mut Proposal,
    ) -> Option<Evidence> {
        // Without a reading, what is in force stays.
        let shortage = context.snapshot.memory.as_ref().and_then(|memory| {
            let snapshot = context.snapshot;
            // Cache can be stale, so it never takes more than half of what batch could have.
            let lendable =
                memory.available.saturating_add(snapshot.held_by_batch()).saturating_sub(reserve);
            let kept_back = reserve.saturating_add(snapshot.active_cache(memory).min(lendable / 2));
            self.cap(memory, kept_back, context, proposal);
            self.protect(memory, snapshot);
            if memory.available >= reserve.saturating_add(reserve / 4) {
                proposal.withdraw.push((Cause::Memory, None));
            }
            if memory.available < reserve {
                return Some(self.relieve(memory, reserve, context, proposal));
            }
            self.short_since = None;
            (memory.available < kept_back).then(|| evidence(memory, kept_back))
        });
        let snapshot = context.snapshot;
        if snapshot.memory.is_none() {
            self.high.retain(|&id, _| snapshot.pools.iter().any(|pool| pool.id == id));
            self.low.retain(|&id, _| snapshot.services.iter().any(|service| service.id == id));
        }
        (proposal.limits.memory_high, proposal.limits.memory_low) =
            (self.high.clone(), self.low.clone());
        shortage
    }

    /// Half of the room is shared out evenly, and half by size, so a growing job gets more and more.
    fn cap(&mut self, memory: &Memory, kept_back: u64, context: &Context, proposal: &mut Proposal) {
        let room = memory.available.saturating_sub(kept_back);
        let pools =
            || context.snapshot.pools.iter().filter_map(|pool| Some((pool, pool.memory.as_ref()?)));
        let (count, size) = pools()
            .fold((0.0, 0.0), |(count, size), (_, f)| (count + 1.0, size + f.current as f64 + 1.0));
        let (before, were_full) = (std::mem::take(&mut self.high), std::mem::take(&mut self.full));
        for (pool, footprint) in pools() {
            let share = (room as f64
                * (0.5 / count + 0.5 * (footprint.current as f64 + 1.0) / size))
                as u64;
            let cap = footprint.held().saturating_add(share.max(ROOM_MIN)) / MIB * MIB;
            // A write below what the pool has now would make the agent's own thread reclaim it.
            let lowest = footprint.current.div_ceil(MIB).saturating_mul(MIB).max(cap);
            let high = match before.get(&pool.id) {
                Some(&old) if old.abs_diff(cap) <= (share / 8).max(2 * MIB) => old,
                Some(&old) if cap < old || room == 0 => old.min(lowest),
                Some(_) => cap,
                None => lowest,
            };
            self.high.insert(pool.id, high);
            if high > cap && footprint.current > cap.saturating_add(share / 8) {
                proposal.reclaim.insert(pool.id, footprint.current - cap);
            }
            let slack = if were_full.contains(&pool.id) { 4 * ROOM_MIN } else { 2 * ROOM_MIN };
            if room < slack && footprint.held() > ROOM_MIN {
                self.full.insert(pool.id);
                let detail = format!("memory held to {}", bytes(high));
                if !were_full.contains(&pool.id) {
                    let evidence = evidence(memory, kept_back.saturating_add(slack));
                    proposal.reasons.note(
                        Action::CapMemory,
                        Some(&pool.path),
                        &detail,
                        Some(&evidence),
                    );
                }
                proposal.reasons.show(Action::CapMemory, &pool.path, detail);
            }
        }
    }

    /// With these the kernel reclaims from batch first, however suddenly memory runs out. They
    /// cover inactive cache too, because the multi-generation LRU calls little of it active.
    fn protect(&mut self, memory: &Memory, snapshot: &Snapshot) {
        let (before, (all, protected)) = (
            std::mem::take(&mut self.low),
            snapshot.service_cache(memory, |footprint| footprint.cache),
        );
        for service in snapshot.services.iter().filter(|_| !snapshot.pools.is_empty()) {
            let Some(footprint) = &service.usage.memory else { continue };
            let cache = footprint.cache as f64 * protected as f64 / all.max(1) as f64;
            let wanted = footprint.held().saturating_add(cache as u64);
            let is_near = |&&old: &&u64| {
                (wanted..=wanted.saturating_add(wanted / 4 + 4 * MIB)).contains(&old)
            };
            let fresh = wanted.saturating_add(wanted / 8 + 2 * MIB) / MIB * MIB;
            self.low.insert(
                service.id,
                before.get(&service.id).filter(is_near).copied().unwrap_or(fresh),
            );
        }
    }

    /// Memory is short. Returns the evidence of that.
    fn relieve(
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
        let has_lasted = now >= *self.short_since.get_or_insert(now) + PATIENCE_MS;
        if !(is_emergency || has_lasted)
            || frees.values().copied().fold(0, u64::saturating_add) < memory.total / BLAMELESS_PARTS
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
        let (going, staying): (Vec<_>, Vec<_>) =
            snapshot.jobs.iter().map(|job| (job, frees[&job.id])).partition(is_going);
        let expected =
            going.iter().fold(memory.available, |sum, (_, frees)| sum.saturating_add(*frees));
        for job in eviction::choose(&staying, goal.saturating_sub(expected)) {
            proposal.evict.push(Request::new(job, Cause::Memory, deadline, &evidence));
        }
        evidence
    }
}

fn evidence(memory: &Memory, threshold: u64) -> Evidence {
    wire!(Evidence {
        signal: Signal::MemoryAvailable,
        measured: memory.available as f64,
        threshold: Some(threshold as f64)
    })
}

/// What killing each job would free.
fn frees(snapshot: &Snapshot) -> IdMap<u64> {
    let held = |job: &Job| job.usage.memory.as_ref().map(Footprint::held).max(job.resident_bytes);
    snapshot.jobs.iter().map(|job| (job.id, held(job).unwrap_or(0))).collect()
}
