//! The queue's part of each round: it follows the jobs that run, and starts those that have room.

use std::collections::BTreeMap;

use giveway_api::{Action, Decision, JobState, JobUsage};
use giveway_common::lock;

use super::{Entry, Prospect, State, now_unix_ms};
use crate::agent::format;
use crate::engine::profile::{most, total, with_attempts};
use crate::engine::queue::{self, Room};
use crate::jobs::scope;
use crate::model::{Plan, Snapshot};
use crate::wire;

/// More would keep users' requests waiting.
const STARTS_PER_ROUND: usize = 32;

/// What a round has shown of one job.
#[derive(Default)]
struct Sample {
    work_ms: u64,
    cpu_millis: u64,
    held_bytes: u64,
    is_stopping: bool,
    /// Why it is frozen, or else throttled.
    restraint: Option<(Action, String)>,
    decisions: Vec<Decision>,
}

pub struct Round {
    room: Room,
    interval_ms: u64,
    samples: BTreeMap<u64, Sample>,
}

impl Round {
    /// A dry run has no plan that counts.
    pub fn new(room: Room, snapshot: &Snapshot, plan: Option<&Plan>) -> Round {
        let mut samples = BTreeMap::new();
        for (id, job) in
            snapshot.jobs.iter().filter_map(|job| Some((scope::job_at(&*job.path)?, job)))
        {
            let sample = Sample {
                work_ms: job.work_ms,
                cpu_millis: job.usage.cpu_millis.unwrap_or(0),
                held_bytes: job.usage.memory.as_ref().map_or(0, |memory| memory.held()),
                is_stopping: job.is_stopping,
                ..Sample::default()
            };
            samples.insert(id, sample);
        }
        for restraint in plan.iter().flat_map(|plan| &plan.reasons.restraints) {
            let sample = scope::job_at(&restraint.cgroup).and_then(|id| samples.get_mut(&id));
            if let Some(sample) =
                sample.filter(|it| it.restraint.is_none() || restraint.action == Action::Freeze)
            {
                sample.restraint = Some((restraint.action, restraint.detail.clone()));
            }
        }
        for decision in plan.iter().flat_map(|plan| &plan.reasons.decisions) {
            let sample = decision
                .cgroup
                .as_ref()
                .and_then(scope::job_at)
                .and_then(|id| samples.get_mut(&id));
            sample.into_iter().for_each(|sample| sample.decisions.push(decision.clone()));
        }
        Round { room, interval_ms: snapshot.interval_ms, samples }
    }
}

impl State {
    pub(super) fn follow(&mut self, round: &Round) {
        let mut unseen = Vec::new();
        for (id, entry) in self.jobs.iter_mut().filter(|(_, it)| it.record.attempt.is_some()) {
            match round.samples.get(id) {
                Some(sample) => entry.follow(sample, round.interval_ms),
                None => unseen.push(*id),
            }
        }
        unseen.retain(|&id| !self.take_outcome(id, |_| true));
        self.find_lost(&unseen);

        let (mut waiting, mut running) = (Vec::new(), Vec::new());
        for (id, entry) in self.jobs.iter().filter(|(_, it)| !it.record.job.state.is_final()) {
            let list = if entry.record.attempt.is_some() { &mut running } else { &mut waiting };
            list.push(self.for_engine(entry, round.samples.get(id)));
        }
        let refusal = self.only_observes.then(|| "the agent only observes".to_owned());
        let room = Room {
            refusal: refusal.or(round.room.refusal.clone()),
            checkpoint_bytes: self.config().checkpoint_bytes(),
            ..round.room.clone()
        };
        let prospect = |job: &queue::Entry| Prospect {
            can_checkpoint: room.can_checkpoint(job),
            cannot_finish: room.cannot_finish(job),
            earlier_work_ms: self.jobs[&job.id].record.kept.cpu_ms,
        };
        lock(&self.summary).prospects = running.iter().map(|job| (job.id, prospect(job))).collect();

        let mut starts = 0..STARTS_PER_ROUND;
        for (id, reason) in room.schedule(&waiting, &running) {
            let failure = || {
                starts.next().and_then(|_| self.start(id).err()).map(|error| format!("{error:#}"))
            };
            if let Some((reason, entry)) = reason.or_else(failure).zip(self.jobs.get_mut(&id)) {
                entry.record.job.reason = Some(reason);
            }
        }
    }

    fn for_engine(&self, entry: &Entry, sample: Option<&Sample>) -> queue::Entry {
        let (record, job) = (&entry.record, &entry.record.job);
        let profile = self.profiles.expect(job.user, &job.name);
        queue::Entry {
            id: job.id,
            user: job.user,
            priority: job.priority,
            expected: with_attempts(profile, job.used.peak_memory_bytes, record.oom_kills > 0),
            done: total(record.kept, record.attempt.as_ref().map(|it| it.used).unwrap_or_default()),
            wants_checkpoint: record.checkpoint_path.is_some(),
            // A shepherd may take long to attach a scratch volume, and the job uses nothing until then.
            age_ms: match &record.attempt {
                Some(attempt) => attempt.used.run_ms + attempt.suspended_ms,
                None => (now_unix_ms() - entry.since_unix_ms).max(0) as u64,
            },
            cpu_millis: sample.map_or(0, |it| it.cpu_millis),
            held_bytes: sample.map_or(0, |it| it.held_bytes),
        }
    }
}

impl Entry {
    fn follow(&mut self, sample: &Sample, interval_ms: u64) {
        let Some(mut attempt) = self.record.attempt.take() else { return };
        for decision in &sample.decisions {
            if matches!(decision.action, Action::RequestEviction | Action::Kill) {
                let cause =
                    decision.evidence.as_ref().map(|it| format::cause(it, it.service.as_deref()));
                attempt.eviction = Some(cause.unwrap_or(decision.detail.clone()));
            }
            self.add_event(format::without_cgroup(decision));
        }
        let (state, reason) = match (
            attempt.cancellation.as_ref().or(attempt.eviction.as_ref()),
            &sample.restraint,
        ) {
            (Some(reason), _) => (JobState::Stopping, Some(reason)),
            _ if sample.is_stopping => (JobState::Stopping, None),
            (_, Some((Action::Freeze, detail))) => (JobState::Suspended, Some(detail)),
            (_, restraint) => (JobState::Running, restraint.as_ref().map(|(_, detail)| detail)),
        };
        let was_suspended = self.record.job.state == JobState::Suspended;
        if was_suspended != (state == JobState::Suspended) && sample.decisions.is_empty() {
            self.add_event(
                reason.filter(|_| !was_suspended).map_or("no longer frozen", String::as_str).into(),
            );
        }
        (self.record.job.state, self.record.job.reason) = (state, reason.cloned());
        *(if was_suspended { &mut attempt.suspended_ms } else { &mut attempt.used.run_ms }) +=
            interval_ms;
        let seen = wire!(JobUsage { cpu_ms: sample.work_ms, peak_memory_bytes: sample.held_bytes });
        attempt.used = most(attempt.used, seen);
        self.record.attempt = Some(attempt);
    }
}
