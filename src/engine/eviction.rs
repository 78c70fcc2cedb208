//! Requests that jobs be removed, and the kills that follow a missed deadline.

use std::collections::{BTreeMap, BTreeSet};

use giveway_api::{Action, Eviction, Evidence};
use serde::{Deserialize, Serialize};

use crate::model::snapshot::Job;
use crate::model::{Freeze, Id, IdMap, Plan, Snapshot, Step};
use crate::wire;

/// What is in a killed job's cgroup after this long, with no failure reported, is a new job.
const DYING_MS: u64 = 8_000;
/// A job that is frozen for harm or for thrashing gets another chance after this long.
const FROZEN_MS: u64 = 300_000;
const FROZEN_DETAIL: &str = "frozen, as its orchestrator has not evicted it";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Harm,
    /// The host is short of it.
    Memory,
    /// The job cannot work within its own cap.
    Thrashing,
    Space,
    Window,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    New,
    Requested,
    /// Past its deadline, and frozen, since its orchestrator has spared it.
    Frozen,
    Withdrawn,
    Killed,
    /// The kill failed, or has not ended it. It is tried again each round.
    Survived,
}

/// That a job be gone by a deadline.
#[derive(Serialize, Deserialize)]
pub struct Request {
    job: Id,
    is_spared: bool,
    cause: Cause,
    deadline: u64,
    evidence: Evidence,
    stage: Stage,
    /// The calm since then was the freeze's doing.
    was_frozen: bool,
    /// Not even its orchestrator may spare it.
    is_urgent: bool,
}

impl Request {
    pub fn new(job: &Job, cause: Cause, deadline: u64, evidence: &Evidence) -> Request {
        let (evidence, &Job { id, is_spared, .. }) = (evidence.clone(), job);
        Request {
            job: id,
            is_spared,
            cause,
            deadline,
            evidence,
            stage: Stage::New,
            was_frozen: false,
            is_urgent: false,
        }
    }

    /// For a job that a freeze has not stopped.
    pub fn kill(job: &Job, cause: Cause, now: u64, evidence: &Evidence) -> Request {
        Request { is_urgent: true, ..Request::new(job, cause, now, evidence) }
    }

    /// Freezing ends any harm but a shortage of memory.
    fn may_freeze(&self, is_spared: bool) -> bool {
        is_spared
            && !self.is_urgent
            && self.cause != Cause::Memory
            && !matches!(self.stage, Stage::Killed | Stage::Survived)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Evictions(BTreeMap<Id, Request>);

impl Evictions {
    pub fn has(&self, job: Id) -> bool {
        self.0.get(&job).is_some_and(|request| request.stage != Stage::Withdrawn)
    }

    /// By when it will have gone or been frozen.
    pub fn deadline(&self, job: Id) -> Option<u64> {
        let request = self.0.get(&job)?;
        (!matches!(request.stage, Stage::Withdrawn | Stage::Frozen | Stage::Survived))
            .then_some(request.deadline)
    }

    /// The jobs that are in their grace period.
    pub fn asked(&self) -> BTreeSet<Id> {
        self.0.iter().filter(|(_, it)| it.stage == Stage::Requested).map(|(&id, _)| id).collect()
    }

    /// Nothing is to be gained by choosing it again.
    pub fn has_survived(&self, job: Id) -> bool {
        self.0.get(&job).is_some_and(|request| request.stage == Stage::Survived)
    }

    /// By when its memory will be free.
    pub fn gone_by(&self, job: &Job) -> Option<u64> {
        self.deadline(job.id).filter(|_| !self.0[&job.id].may_freeze(job.is_spared))
    }

    /// The earlier of two deadlines stands, and only a shortage of memory ends or prevents a freeze.
    pub fn request(&mut self, new: Request) {
        let is_for_memory = new.cause == Cause::Memory;
        let replaces = |standing: &Request| match standing.stage {
            Stage::Withdrawn => true,
            Stage::Frozen => is_for_memory || new.is_urgent,
            Stage::Killed | Stage::Survived => false,
            _ => {
                new.deadline < standing.deadline
                    || is_for_memory && standing.may_freeze(new.is_spared)
            }
        };
        if self.0.get(&new.job).is_none_or(replaces) {
            self.0.insert(new.job, new);
        }
    }

    /// For one job or for all. One job's calm may have been the doing of a freeze, and then counts for nothing.
    pub fn withdraw(&mut self, cause: Cause, job: Option<Id>) {
        let may_end = |request: &&mut Request| match job {
            Some(job) => {
                request.job == job && request.stage == Stage::Requested && !request.was_frozen
            }
            None => matches!(request.stage, Stage::Requested | Stage::Frozen),
        };
        let standing = self.0.values_mut().filter(|request| request.cause == cause).filter(may_end);
        standing.for_each(|request| request.stage = Stage::Withdrawn);
    }

    pub fn propose(
        &mut self,
        now: u64,
        snapshot: &Snapshot,
        grace_ms: u64,
        jobs: &IdMap<&Job>,
        plan: &mut Plan,
    ) {
        self.0.retain(|&id, request| {
            let Some(job) = jobs.get(&id) else { return false };
            let (path, evidence) = (Some(&*job.path), Some(&request.evidence));
            let may_freeze = request.may_freeze(job.is_spared);
            if request.stage == Stage::Frozen && !may_freeze {
                (request.stage, request.deadline) = (Stage::New, now + grace_ms);
            } else if request.stage == Stage::Frozen && job.is_stopping {
                request.stage = Stage::Requested;
            } else if request.stage == Stage::Frozen
                && matches!(request.cause, Cause::Harm | Cause::Thrashing)
                && now >= request.deadline + FROZEN_MS
            {
                request.stage = Stage::Withdrawn;
            }
            let left_ms = request.deadline.saturating_sub(now);
            match request.stage {
                Stage::Killed | Stage::Survived if snapshot.has_failed(Step::Kill, id) => {
                    if std::mem::replace(&mut request.stage, Stage::Survived) == Stage::Killed {
                        let detail = "has outlived its kill, which is tried again";
                        plan.reasons.add_decision(Action::Kill, path, detail, evidence);
                    }
                    plan.reasons.add_restraint(Action::Kill, &job.path, "has outlived its kill");
                    plan.jobs.kill.insert(id);
                    return true;
                }
                Stage::Killed | Stage::Survived => return now < request.deadline + DYING_MS,
                Stage::Withdrawn => {
                    plan.reasons.add_decision(
                        Action::WithdrawEviction,
                        path,
                        "may stay, as the need has passed",
                        None,
                    );
                    return false;
                }
                Stage::Frozen => {}
                Stage::Requested if may_freeze && job.is_stopping => {}
                _ if left_ms == 0 && may_freeze => {
                    plan.reasons.add_decision(Action::Freeze, path, FROZEN_DETAIL, evidence);
                    (request.stage, request.was_frozen) = (Stage::Frozen, true);
                }
                _ if left_ms == 0 => {
                    let why = if request.stage == Stage::New {
                        "as there is no time to ask"
                    } else {
                        "at its deadline"
                    };
                    plan.reasons.add_decision(
                        Action::Kill,
                        path,
                        format!("killed, {why}"),
                        evidence,
                    );
                    plan.jobs.kill.insert(id);
                    (request.stage, request.deadline) = (Stage::Killed, now);
                    return true;
                }
                Stage::New => {
                    let detail = format!("asked to leave within {} s", left_ms.div_ceil(1000));
                    plan.reasons.add_decision(Action::RequestEviction, path, detail, evidence);
                    request.stage = Stage::Requested;
                }
                Stage::Requested => {}
            }
            if request.stage == Stage::Frozen {
                let freeze =
                    if request.cause == Cause::Window { Freeze::Suspend } else { Freeze::Pause };
                plan.jobs.freeze.entry(id).or_insert(freeze);
                plan.reasons.add_restraint(Action::Freeze, &job.path, FROZEN_DETAIL);
            } else {
                // An orchestrator has its own way to ask.
                plan.jobs.warn.extend((!job.is_managed).then_some(id));
                let fate = if may_freeze { "frozen" } else { "killed" };
                let detail = match may_freeze && job.is_stopping {
                    true => "being stopped by its orchestrator".to_owned(),
                    false => format!("to be {fate} in {} s", left_ms.div_ceil(1000)),
                };
                plan.reasons.add_restraint(Action::RequestEviction, &job.path, detail);
            }
            plan.evictions.push(wire!(Eviction {
                cgroup: job.path.to_string(),
                id: id,
                evidence: request.evidence.clone(),
                deadline_unix_ms: snapshot.at_unix_ms.saturating_add_unsigned(left_ms),
            }));
            true
        });
    }
}
