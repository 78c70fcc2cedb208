//! Batch's memory: caps that leave the reserve free, protection for services, and evictions.

use std::collections::{BTreeMap, BTreeSet};

use giveway_api::{Action, Evidence, Signal};

use crate::engine::eviction::{self, Cause};
use crate::engine::{Scene, rank};
use crate::model::snapshot::{Footprint, Job, Memory};
use crate::model::{Id, IdMap, Snapshot};
use crate::text::bytes;
use crate::wire;

const MIB: u64 = 1 << 20;
/// What a pool may always have beyond what it holds, or it could not even keep its own code.
const ROOM_MIN: u64 = 16 * MIB;
/// Services' cache counts as their demand up to one part in this of the host. Stale cache can look
/// active for ever, and protecting all of it would squeeze the rest of the host.
const CACHE_PARTS: u64 = 4;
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

/// One kind of services' cache: all that there is, and the part that counts.
fn service_cache(snapshot: &Snapshot, memory: &Memory, kind: fn(&Footprint) -> u64) -> (u64, u64) {
    let footprints = snapshot.services.iter().filter_map(|service| service.usage.memory.as_ref());
    let all = footprints.map(kind).fold(0, u64::saturating_add);
    (all, all.min(memory.total / CACHE_PARTS))
}

fn active_cache(snapshot: &Snapshot, memory: &Memory) -> u64 {
    service_cache(snapshot, memory, |footprint| footprint.active_cache).1
}

/// What everything but batch needs.
pub fn online_demand(snapshot: &Snapshot) -> u64 {
    let Some(memory) = &snapshot.memory else { return 0 };
    let in_use = memory.total.saturating_sub(memory.available);
    in_use.saturating_sub(snapshot.held_by_batch()).saturating_add(active_cache(snapshot, memory))
}

impl MemoryGuard {
    /// Returns the evidence, if there is no memory for more batch.
    pub fn guard(&mut self, reserve: u64, scene: &mut Scene) -> Option<Evidence> {
        // Without a reading, what is in force stays.
        let shortage = scene.snapshot.memory.as_ref().and_then(|memory| {
            let snapshot = scene.snapshot;
            // Cache can be stale, so it never takes more than half of what batch could have.
            let lendable =
                memory.available.saturating_add(snapshot.held_by_batch()).saturating_sub(reserve);
            let kept_back =
                reserve.saturating_add(active_cache(snapshot, memory).min(lendable / 2));
            self.cap(memory, kept_back, scene);
            self.protect(memory, snapshot);
            if memory.available >= reserve.saturating_add(reserve / 4) {
                scene.evictions.withdraw(Cause::Memory);
            }
            if memory.available < reserve {
                return Some(self.relieve(memory, reserve, scene));
            }
            self.short_since = None;
            (memory.available < kept_back).then(|| evidence(memory, kept_back))
        });
        let snapshot = scene.snapshot;
        if snapshot.memory.is_none() {
            self.high.retain(|&id, _| snapshot.pools.iter().any(|pool| pool.id == id));
            self.low.retain(|&id, _| snapshot.services.iter().any(|service| service.id == id));
        }
        (scene.plan.limits.memory_high, scene.plan.limits.memory_low) =
            (self.high.clone(), self.low.clone());
        shortage
    }

    /// Half of the room is shared out evenly, and half by size, so a growing job gets more and more.
    fn cap(&mut self, memory: &Memory, kept_back: u64, scene: &mut Scene) {
        let room = memory.available.saturating_sub(kept_back);
        let pools =
            || scene.snapshot.pools.iter().filter_map(|pool| Some((pool, pool.memory.as_ref()?)));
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
                scene.plan.reclaim.insert(pool.id, footprint.current - cap);
            }
            let slack = if were_full.contains(&pool.id) { 4 * ROOM_MIN } else { 2 * ROOM_MIN };
            if room < slack && footprint.held() > ROOM_MIN {
                self.full.insert(pool.id);
                let detail = format!("memory held to {}", bytes(high));
                if !were_full.contains(&pool.id) {
                    let evidence = evidence(memory, kept_back.saturating_add(slack));
                    scene.plan.note(Action::CapMemory, Some(&pool.path), &detail, Some(&evidence));
                }
                scene.plan.show(Action::CapMemory, &pool.path, detail);
            }
        }
    }

    /// With these the kernel reclaims from batch first, however suddenly memory runs out. They
    /// cover inactive cache too, because the multi-generation LRU calls little of it active.
    fn protect(&mut self, memory: &Memory, snapshot: &Snapshot) {
        let (before, (all, protected)) = (
            std::mem::take(&mut self.low),
            service_cache(snapshot, memory, |footprint| footprint.cache),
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
    fn relieve(&mut self, memory: &Memory, reserve: u64, scene: &mut Scene) -> Evidence {
        let (now, snapshot, frees) = (scene.now, scene.snapshot, frees(scene.snapshot));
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
            false => (reserve.saturating_add(reserve / 4), now + scene.config.grace.ms()),
        };
        let is_going =
            |(job, _): &(&Job, u64)| scene.evictions.gone_by(job).is_some_and(|d| d <= deadline);
        let (going, staying): (Vec<_>, Vec<_>) =
            snapshot.jobs.iter().map(|job| (job, frees[&job.id])).partition(is_going);
        let expected =
            going.iter().fold(memory.available, |sum, (_, frees)| sum.saturating_add(*frees));
        for job in eviction::choose(&staying, goal.saturating_sub(expected)) {
            scene.evictions.request(job, Cause::Memory, deadline, &evidence);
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
