//! Keeps batch from filling a file system. No file is ever deleted, so nothing here frees any space:
//! it stops the growth, and leaves the rest to the orchestrator that removes a job.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use giveway_api::{Action, Evidence, FileSystemUse, Signal};

use crate::config::Storage;
use crate::engine::{Cause, Context, Harm, Policy, Proposal, Reason, Request, rank};
use crate::model::snapshot::FileSystem;
use crate::model::{Id, IdMap};
use crate::wire;

const SIGNALS: [Signal; 2] = [Signal::SpaceAvailable, Signal::InodesAvailable];
/// Batch is stopped this long before it would reach the reserve.
const LOOKAHEAD_SECONDS: f64 = 3.0;
/// Of bytes, and of inodes.
const MARGIN_MAX: [u64; 2] = [16 << 30, 1 << 20];
/// A job that has added less than one part in this of the file system is not why it is full.
const BLAMELESS_PARTS: u64 = 100;
/// In a shortage, a job is frozen once it has taken one part in this of the reserve.
const GROWTH_PARTS: u64 = 50;

/// Of one file system's bytes, or of its inodes.
#[derive(Default)]
struct Watch {
    added: IdMap<u64>,
    /// What was available at the last snapshot, and how fast batch was taking it.
    last: Option<(u64, f64)>,
    shortage: Option<Shortage>,
}

struct Shortage {
    /// The reserve, and what batch could write before it is stopped.
    needed: u64,
    /// What each job had added before it.
    before: IdMap<u64>,
    frozen: BTreeSet<Id>,
    /// The last job that was asked to leave, and what was available then.
    asked: Option<(Id, u64)>,
}

#[derive(Default)]
pub struct SpaceGuard {
    watches: BTreeMap<(String, usize), Watch>,
    quotas: BTreeMap<String, [u64; 2]>,
}

impl Policy for SpaceGuard {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let mut proposal = Proposal::default();
        let shortage = self.guard(&context.config.storage, context, &mut proposal);
        proposal.refuse.extend(shortage.map(|evidence| (Reason::DiskSpace, Some(evidence))));
        proposal
    }
}

impl SpaceGuard {
    /// Returns the evidence, if there is no room for more batch.
    pub fn guard(
        &mut self,
        config: &Storage,
        context: &Context,
        proposal: &mut Proposal,
    ) -> Option<Evidence> {
        let (mut watches, old_quotas) =
            (std::mem::take(&mut self.watches), std::mem::take(&mut self.quotas));
        let mut low = None;
        let is_guarded = |system: &&FileSystem| {
            config.enabled
                && !config.ignore.iter().any(|top| Path::new(&system.path).starts_with(top))
        };
        for system in context.snapshot.file_systems.iter().filter(is_guarded) {
            let reserves = config.reserves(system.total);
            // Btrfs has no count of inodes.
            for kind in (0..2).filter(|&kind| reserves[kind] > 0) {
                let key = (system.path.clone(), kind);
                let mut watch = watches.remove(&key).unwrap_or_default();
                low = low.or(watch.guard(system, kind, reserves[kind], context, proposal));
                self.watches.insert(key, watch);
            }
            for scratch in &system.scratch {
                let old = old_quotas.get(&scratch.path);
                let limit = |kind: usize| {
                    // Half, so that a job is asked to leave before its writes fail.
                    let room = system.available[kind].saturating_sub(reserves[kind] / 2)
                        / system.scratch.len() as u64;
                    let new = if reserves[kind] == 0 {
                        u64::MAX
                    } else {
                        scratch.used[kind].saturating_add(room)
                    };
                    old.map(|old| old[kind])
                        .filter(|old| old.abs_diff(new) <= (room / 16).max(reserves[kind] / 8))
                        .unwrap_or(new)
                };
                self.quotas.insert(scratch.path.clone(), [0, 1].map(limit));
            }
            proposal.resources.file_systems.push(wire!(FileSystemUse {
                path: system.path.clone(),
                available_bytes: system.available[0],
                reserve_bytes: reserves[0],
                batch_bytes: system
                    .jobs
                    .iter()
                    .map(|job| job.added[0])
                    .fold(0, u64::saturating_add),
                available_inodes: system.available[1],
            }));
        }
        if self.watches.values().all(|watch| watch.shortage.is_none()) {
            proposal.withdraw.push((Cause::Space, None));
        }
        proposal.limits.quotas.clone_from(&self.quotas);
        low
    }
}

impl Watch {
    fn guard(
        &mut self,
        system: &FileSystem,
        kind: usize,
        reserve: u64,
        context: &Context,
        proposal: &mut Proposal,
    ) -> Option<Evidence> {
        let (available, added) = (
            system.available[kind],
            IdMap::from_iter(system.jobs.iter().map(|job| (job.job, job.added[kind]))),
        );
        let before = std::mem::replace(&mut self.added, added);
        let growth = self
            .added
            .iter()
            .map(|(id, now)| now.saturating_sub(*before.get(id).unwrap_or(&0)))
            .fold(0, u64::saturating_add);
        // At first sight, nobody knows when a job added what it has.
        let before = if self.last.is_some() { before } else { self.added.clone() };
        // A sparse file takes nothing, and one large allocation is not a rate.
        let growth =
            growth.min(self.last.map_or(u64::MAX, |(then, _)| then.saturating_sub(available)));
        let rate = growth as f64 / context.snapshot.seconds();
        let is_steady =
            self.last.replace((available, rate)).is_some_and(|(_, before)| before * 8.0 >= rate);
        let margin = if is_steady { (rate * LOOKAHEAD_SECONDS) as u64 } else { growth };
        let needed = reserve + margin.min(MARGIN_MAX[kind]);
        // The margin was for jobs that have gone.
        if let Some(shortage) = self.shortage.as_mut().filter(|shortage| shortage.frozen.is_empty())
        {
            shortage.needed = needed;
            if available >= needed {
                shortage.before.clone_from(&self.added);
            }
        }
        if available < needed {
            self.shortage.get_or_insert(Shortage {
                needed,
                before,
                frozen: BTreeSet::new(),
                asked: None,
            });
        } else if let Some(ended) =
            self.shortage.take_if(|shortage| available >= shortage.needed.saturating_add(reserve))
        {
            for job in ended.frozen.into_iter().filter_map(|id| context.job(id)).collect::<Vec<_>>()
            {
                proposal.reasons.note(
                    Action::Release,
                    Some(&job.path),
                    format!("thawed, as {} has room again", system.path),
                    None,
                );
            }
        }
        let threshold = self.shortage.as_ref().map_or(0, |shortage| shortage.needed);
        let threshold =
            if available < threshold { threshold } else { threshold.max(reserve) + reserve };
        if self.shortage.is_none() && available >= threshold {
            return None;
        }
        let evidence = wire!(Evidence {
            signal: SIGNALS[kind],
            device: Some(system.path.clone()),
            measured: available as f64,
            threshold: Some(threshold as f64),
            culprits: rank(context.snapshot, |job| *self.added.get(&job.id).unwrap_or(&0) as f64).1,
        });
        if let Some(shortage) = &mut self.shortage {
            shortage.freeze_growers(&self.added, reserve, &evidence, context, proposal);
            shortage.evict(
                &self.added,
                available,
                [reserve, system.total[kind]],
                &evidence,
                context,
                proposal,
            );
        }
        Some(evidence)
    }
}

impl Shortage {
    /// Even one that has been asked to leave, or it would fill the rest meanwhile.
    fn freeze_growers(
        &mut self,
        added: &IdMap<u64>,
        reserve: u64,
        evidence: &Evidence,
        context: &Context,
        proposal: &mut Proposal,
    ) {
        let detail =
            format!("frozen, as it is filling {}", evidence.device.as_deref().unwrap_or_default());
        self.frozen.retain(|&id| context.job(id).is_some());
        for job in &context.snapshot.jobs {
            let [now, before] =
                [added, &self.before].map(|amounts| *amounts.get(&job.id).unwrap_or(&0));
            if now.saturating_sub(before) > reserve / GROWTH_PARTS && self.frozen.insert(job.id) {
                proposal.reasons.note(Action::Freeze, Some(&job.path), &detail, Some(evidence));
            }
            if self.frozen.contains(&job.id) {
                proposal.freeze.push(job.id);
                proposal.reasons.show(Action::Freeze, &job.path, &detail);
            }
        }
    }

    /// One at a time. If the last one's files have stayed, only those that are frozen follow it.
    fn evict(
        &mut self,
        added: &IdMap<u64>,
        available: u64,
        [reserve, total]: [u64; 2],
        evidence: &Evidence,
        context: &Context,
        proposal: &mut Proposal,
    ) {
        if self.asked.is_some_and(|(id, _)| {
            context.job(id).is_some() && context.evictions.deadline(id).is_some()
        }) {
            return;
        }
        let is_of_use = available < self.needed
            && self
                .asked
                .is_none_or(|(_, then)| available > then.saturating_add(reserve / GROWTH_PARTS));
        let jobs = context.snapshot.jobs.iter().map(|job| (*added.get(&job.id).unwrap_or(&0), job));
        let must_go = |&(amount, job): &(u64, &crate::model::snapshot::Job)| {
            !context.evictions.has(job.id)
                && (self.frozen.contains(&job.id) || is_of_use && amount >= total / BLAMELESS_PARTS)
        };
        if let Some((_, job)) = jobs.filter(must_go).max_by_key(|(amount, _)| *amount) {
            proposal.evict.push(Request::new(job, Cause::Space, context.after_grace(), evidence));
            self.asked = Some((job.id, available));
        }
    }
}
