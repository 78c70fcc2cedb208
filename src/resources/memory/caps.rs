//! Hard caps on batch's memory. A job that outgrows what can be lent is killed at once, and alone.
//!
//! A soft cap would leave it crawling, and one cap for a whole pool would squeeze its siblings. So each
//! job may take all the room there is, less what its siblings need to go on.

use std::collections::BTreeSet;

use giveway_api::Action;
use serde::{Deserialize, Serialize};

use super::policy::evidence;
use crate::engine::{Context, Proposal};
use crate::model::snapshot::{Memory, MemoryUsage};
use crate::model::{Id, IdMap, IdSet};
use crate::text::bytes;

pub const MIB: u64 = 1 << 20;
/// What each job may add, whatever the others do: this much, or one part in so many of what it holds.
const HEADROOM: u64 = 16 * MIB;
const HEADROOM_PARTS: u64 = 16;
/// It also claims its active cache, up to this many times that. No job is killed for more of another's.
const CACHE_HEADROOMS: u64 = 2;
/// All jobs together may claim at most one part in this of what can be lent.
const CLAIMS_PARTS: u64 = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct Caps {
    pub max: IdMap<u64>,
    /// The pools that have come up against their caps.
    full: BTreeSet<Id>,
}

impl Caps {
    /// `kept_back` is what batch must leave available.
    pub fn plan(
        &mut self,
        memory: &Memory,
        reserve: u64,
        kept_back: u64,
        context: &Context,
        out: &mut Proposal,
    ) {
        let (snapshot, before) = (context.snapshot, std::mem::take(&mut self.max));
        self.max.reserve(before.len());
        let room = memory.available.saturating_sub(kept_back);
        let lendable = room.saturating_add(snapshot.held_by_batch());
        let wanted = |memory_usage: &MemoryUsage| {
            let headroom = HEADROOM.max(memory_usage.held() / HEADROOM_PARTS);
            headroom + memory_usage.active_cache.min(CACHE_HEADROOMS * headroom)
        };
        let none = &MemoryUsage::default();
        let footprints =
            || snapshot.jobs.iter().map(|job| job.usage.memory.as_ref().unwrap_or(none));
        let all_wanted = footprints().map(|f| wanted(f) as f64).sum::<f64>();
        let scale = ((lendable / CLAIMS_PARTS) as f64 / all_wanted.max(1.0)).min(1.0);
        let claim = |f: &MemoryUsage| (wanted(f) as f64 * scale) as u64;
        // It is not lowered below the cgroup's own claim, and not raised for that, or a leak could go on for ever.
        let cap = |id: Id, memory_usage: &MemoryUsage, more: u64| {
            let (old, held) = (before.get(&id).copied().unwrap_or(u64::MAX), memory_usage.held());
            let least =
                memory_usage.current.max(held.saturating_add(claim(memory_usage).max(HEADROOM)));
            let target = if more == 0 { 0 } else { held.saturating_add(more) };
            let new = target.max(old.min(least.saturating_add(MIB))) / MIB * MIB;
            if old.abs_diff(new) <= (more / 8).max(2 * MIB) { old } else { new }
        };

        let all_claims = (all_wanted * scale) as u64;
        let unmeasured =
            IdSet::from_iter(snapshot.pools.iter().filter(|p| p.memory.is_none()).map(|p| p.id));
        for (job, memory_usage) in snapshot.jobs.iter().zip(footprints()) {
            // A job gets the memory controller only once that is worth it. Until then its pool's cap
            // would kill the largest process, which is the one that has taken the room.
            let is_due = job.usage.memory.is_some() || room < lendable / 2;
            if is_due && !unmeasured.contains(&job.pool) {
                // A newcomer gets at least half of the room. Its own growth leaves this as it is.
                let half = room.saturating_add(memory_usage.held()) / 2;
                let more =
                    room.saturating_sub(all_claims.saturating_sub(claim(memory_usage)).min(half));
                self.max.insert(job.id, cap(job.id, memory_usage, more));
                out.limits.oom_groups.push(job.id);
            }
        }
        for (id, memory_usage) in
            snapshot.pools.iter().filter_map(|p| Some((p.id, p.memory.as_ref()?)))
        {
            // It leaves its jobs to meet their own caps first.
            let more = memory.available.saturating_sub(kept_back - reserve / 2);
            self.max.entry(id).or_insert_with(|| cap(id, memory_usage, more));
        }
        self.trim_cache(memory, kept_back, context, out);
    }

    /// Every pool may take all of the room, so their caches are held to shares of it: half of it
    /// evenly, and half by size.
    fn trim_cache(
        &mut self,
        memory: &Memory,
        kept_back: u64,
        context: &Context,
        out: &mut Proposal,
    ) {
        let room = memory.available.saturating_sub(kept_back);
        let pools =
            || context.snapshot.pools.iter().filter_map(|pool| Some((pool, pool.memory.as_ref()?)));
        let (count, size) =
            (pools().count() as f64, pools().map(|(_, f)| f.current as f64 + 1.0).sum::<f64>());
        let were_full = std::mem::take(&mut self.full);
        for (pool, memory_usage) in pools().filter(|(_, usage)| usage.current > HEADROOM) {
            let part = 0.5 / count + 0.5 * (memory_usage.current as f64 + 1.0) / size;
            let share = ((room as f64 * part) as u64).max(HEADROOM);
            if memory_usage.cache > share.saturating_add(share / 8) {
                out.reclaim.insert(pool.id, memory_usage.cache - share);
            }
            let slack = if were_full.contains(&pool.id) { 4 * HEADROOM } else { 2 * HEADROOM };
            if room < slack && memory_usage.held() > HEADROOM {
                self.full.insert(pool.id);
                let detail = format!("memory held to {}", bytes(self.max[&pool.id]));
                if !were_full.contains(&pool.id) {
                    let evidence = evidence(memory, kept_back.saturating_add(slack));
                    out.reasons.add_decision(
                        Action::CapMemory,
                        Some(&pool.path),
                        &detail,
                        Some(&evidence),
                    );
                }
                out.reasons.add_restraint(Action::CapMemory, &pool.path, detail);
            }
        }
    }
}
