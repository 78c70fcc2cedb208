//! Steps against the jobs that harm a service: throttle, freeze, evict; and back again.
//!
//! Each step is also an experiment. If the harm outlasts them all, batch was not the cause and is
//! let go. A job is evicted only if freezing it has twice ended the harm, and the harm came back.

use std::collections::{BTreeMap, BTreeSet};

use giveway_api::{Action, Evidence, Signal, Vitals};

use super::{Context, Harm, Proposal, Reason, Request};
use crate::engine::Cause;
use crate::model::Id;
use crate::model::snapshot::Job;
use crate::text::cpus;

/// Each halves the job's CPU.
const CUTS: u32 = 3;
const MILLIS_MIN: u64 = 10;
/// Once may be chance.
const CURES_TO_EVICT: u32 = 2;
/// Each relapse doubles the wait before a throttle is eased, up to this many times.
const DOUBLINGS_MAX: u32 = 5;
/// How long a job's past counts, once it has been released.
const MEMORY_MS: u64 = 60_000;

/// A service, and the signal by which it suffers.
type Complaint = (Id, Signal);

/// Where a job stands. With no cuts, it is free.
#[derive(Default)]
struct Rung {
    cuts: u32,
    millis: u64,
    is_frozen: bool,
    complaints: BTreeSet<Complaint>,
    changed_at: u64,
    was_eased: bool,
    relapses: u32,
    /// Freezes that have ended the harm.
    cures: u32,
}

/// A spell of harm.
struct Episode {
    evidence: Evidence,
    hurt_at: u64,
    next_step_at: u64,
    last_frozen: Vec<Id>,
}

#[derive(Default)]
pub struct Ladder {
    rungs: BTreeMap<Id, Rung>,
    episodes: BTreeMap<Complaint, Episode>,
}

impl Ladder {
    /// Returns false if batch has turned out not to be the cause.
    pub fn climb(&mut self, harm: &Harm, context: &Context, proposal: &mut Proposal) -> bool {
        let (now, step_ms, complaint) = (
            context.now,
            context.config.controller.step.ms(),
            (harm.service, harm.evidence.signal),
        );
        let restrained = self.rungs.iter().filter(|(_, rung)| rung.complaints.contains(&complaint));
        let restrained: Vec<Id> = restrained.map(|(&id, _)| id).collect();
        if harm.culprits.is_empty() && restrained.is_empty() {
            return true;
        }
        // The first step is to stop admitting.
        let episode = self.episodes.entry(complaint).or_insert_with(|| Episode {
            evidence: harm.evidence.clone(),
            hurt_at: now,
            next_step_at: now + step_ms,
            last_frozen: Vec::new(),
        });
        episode.hurt_at = now;
        // While one job is on its way out, the harm that it still does is no evidence against others.
        if now < episode.next_step_at
            || restrained.iter().any(|&id| context.evictions.deadline(id).is_some())
        {
            return true;
        }
        episode.next_step_at = now + step_ms;

        // A throttled job may use too little to be ranked, and still be the cause.
        let suspects =
            harm.culprits.iter().copied().chain(restrained.into_iter().map(|id| (id, 1.0)));
        let (mut covered, mut tried, mut frozen) = (0.0, BTreeSet::new(), Vec::new());
        for (id, share) in suspects {
            if let Some(job) = context.job(id).filter(|_| covered < 0.5 && tried.insert(id))
                && self.step_against(job, harm, context, proposal)
            {
                covered += share;
                frozen.extend(self.rungs.get(&id).filter(|rung| rung.is_frozen).map(|_| id));
            }
        }
        if covered == 0.0 {
            self.acquit(complaint, &harm.evidence, proposal);
            return false;
        }
        self.episodes.entry(complaint).and_modify(|episode| episode.last_frozen = frozen);
        true
    }

    /// Returns false if there is no step left.
    fn step_against(
        &mut self,
        job: &Job,
        harm: &Harm,
        context: &Context,
        proposal: &mut Proposal,
    ) -> bool {
        let is_proven = self.rungs.get(&job.id).is_some_and(|rung| rung.cures >= CURES_TO_EVICT);
        let must_go = is_proven && self.first_to_go(job, harm, context) == job.id;
        let (rung, signal) = (self.rungs.entry(job.id).or_default(), harm.evidence.signal);
        rung.complaints.insert((harm.service, signal));
        // Another service that suffers from the same job must not hurry it up the ladder.
        let is_too_soon = rung.cuts > 0
            && !rung.was_eased
            && context.now < rung.changed_at + context.config.controller.step.ms();
        if context.evictions.has(job.id) {
            // One that is held is frozen already.
            return context.evictions.deadline(job.id).is_some();
        } else if is_too_soon {
            return true;
        }
        let (path, evidence) = (Some(job.path.as_str()), Some(&harm.evidence));
        if rung.cuts < CUTS {
            let before =
                if rung.cuts == 0 { job.usage.cpu_millis.unwrap_or(0) } else { rung.millis };
            (rung.cuts, rung.millis) = (rung.cuts + 1, (before / 2).max(MILLIS_MIN));
            rung.relapses += u32::from(rung.was_eased);
            proposal.reasons.note(
                Action::Throttle,
                path,
                format!("throttled to {}", cpus(rung.millis)),
                evidence,
            );
        // Cycles for each instruction are too indirect a sign to take a job's work for.
        } else if rung.is_frozen || signal == Signal::Cpi {
            return false;
        } else if must_go {
            proposal.evict.push(Request::new(
                job,
                Cause::Harm,
                context.after_grace(),
                &harm.evidence,
            ));
        } else {
            rung.is_frozen = true;
            proposal.reasons.note(Action::Freeze, path, "frozen", evidence);
        }
        (rung.changed_at, rung.was_eased) = (context.now, false);
        true
    }

    /// Of the proven culprits, the one of lowest priority that has done the least work.
    fn first_to_go(&self, job: &Job, harm: &Harm, context: &Context) -> Id {
        let is_proven =
            |id: &Id| self.rungs.get(id).is_some_and(|rung| rung.cures >= CURES_TO_EVICT);
        let others = harm
            .culprits
            .iter()
            .map(|&(id, _)| id)
            .filter(is_proven)
            .filter_map(|id| context.job(id));
        others
            .chain([job])
            .min_by_key(|job| (job.priority, job.work_ms))
            .map_or(job.id, |first| first.id)
    }

    fn acquit(&mut self, complaint: Complaint, evidence: &Evidence, proposal: &mut Proposal) {
        self.episodes.remove(&complaint);
        self.rungs
            .retain(|_, rung| !(rung.complaints.remove(&complaint) && rung.complaints.is_empty()));
        let detail = "holding batch back did not help, so it is let go";
        proposal.reasons.note(Action::Acquit, None, detail, Some(evidence));
    }

    /// Takes a step back for each job whose services have been well for long enough.
    pub fn descend(&mut self, context: &Context, vitals: &[Vitals], proposal: &mut Proposal) {
        let (now, calm_ms) = (context.now, context.config.controller.calm.ms().max(1));
        let Ladder { rungs, episodes } = self;
        rungs.retain(|&id, rung| {
            let Some(job) = context.job(id) else { return false };
            let spells = || rung.complaints.iter().filter_map(|complaint| episodes.get(complaint));
            let quiet_ms =
                now - spells().map(|episode| episode.hurt_at).fold(rung.changed_at, u64::max);
            let was_cure = rung.is_frozen
                && spells().any(|episode| {
                    episode.last_frozen.contains(&id)
                        && is_seen_to_be_well(&episode.evidence, vitals)
                });
            if rung.cuts == 0 {
                return quiet_ms < MEMORY_MS;
            } else if context.evictions.has(id) {
                if quiet_ms >= calm_ms {
                    proposal.withdraw.push((Cause::Harm, Some(id)));
                    rung.cures = 0;
                }
            } else if quiet_ms
                >= calm_ms << if rung.is_frozen { 0 } else { rung.relapses.min(DOUBLINGS_MAX) }
            {
                (rung.cures, rung.changed_at, rung.was_eased) =
                    (rung.cures + u32::from(was_cure), now, true);
                let (action, what) = rung.ease();
                proposal.reasons.note(
                    action,
                    Some(&job.path),
                    format!("{what}, after {} s without harm", quiet_ms / 1000),
                    None,
                );
            }
            true
        });
        let standing: BTreeSet<_> = rungs.values().flat_map(|rung| &rung.complaints).collect();
        episodes.retain(|complaint, episode| {
            now < episode.hurt_at + calm_ms || standing.contains(complaint)
        });
    }

    /// A job that is asked to leave is thawed, or it could not.
    pub fn impose(&self, context: &Context, proposal: &mut Proposal) {
        let first = self.episodes.values().next();
        proposal.refuse.extend(first.map(|episode| (Reason::Harm, Some(episode.evidence.clone()))));
        let since = context.now.saturating_sub(context.config.controller.calm.ms());
        proposal.is_suffering = self.episodes.values().any(|episode| episode.hurt_at >= since);
        for (&id, rung) in self.rungs.iter().filter(|(_, rung)| rung.cuts > 0) {
            let Some(job) = context.job(id) else { continue };
            proposal.cpu_max.insert(id, rung.millis);
            if rung.is_frozen && !context.evictions.has(id) {
                proposal.freeze.push(id);
                proposal.reasons.show(Action::Freeze, &job.path, "frozen");
            } else {
                proposal.reasons.show(
                    Action::Throttle,
                    &job.path,
                    format!("throttled to {}", cpus(rung.millis)),
                );
            }
        }
    }
}

impl Rung {
    fn ease(&mut self) -> (Action, String) {
        if std::mem::take(&mut self.is_frozen) {
            return (Action::Ease, format!("thawed, at {}", cpus(self.millis)));
        }
        (self.cuts, self.millis) = (self.cuts - 1, self.millis.saturating_mul(2));
        if self.cuts > 0 {
            return (Action::Ease, format!("eased to {}", cpus(self.millis)));
        }
        self.complaints.clear();
        (Action::Release, "no longer throttled".to_owned())
    }
}

/// Harm also ends when a service's own signal can no longer be fetched, which is no cure.
fn is_seen_to_be_well(harm: &Evidence, vitals: &[Vitals]) -> bool {
    let is_on_target =
        |now: &Evidence| now.signal == Signal::App && Some(now.measured) <= now.threshold;
    let mut services =
        vitals.iter().filter(|service| harm.service.as_ref() == Some(&service.cgroup));
    harm.signal != Signal::App || services.any(|service| service.signals.iter().any(is_on_target))
}
