//! The start and the end of one attempt at a job, and what follows from how it ended.

use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::{JobState, JobUsage};

use super::{Entry, PROFILES_VERSION, State, now_unix_ms};
use crate::engine::profile::{most, total};
use crate::jobs::shepherd::checkpoint::Checkpoint;
use crate::jobs::spool::{Attempt, Ending, Outcome, Stop};
use crate::jobs::{scope, shepherd, signal};
use crate::kernel::files;
use crate::kernel::systemd::Systemd;

const ATTEMPTS_MAX: u32 = 1000;
const OOM_KILLS_MAX: u32 = 5;
/// What a shepherd may need beyond the job's grace period and its death.
const STOP_SLACK: Duration = Duration::from_secs(15);
/// The page cache of a dump is charged to the shepherd, on a host that may be short of memory.
const SHEPHERD_MEMORY_HIGH: u64 = 256 << 20;
const IOPRIO_CLASS_IDLE: i32 = 3;

impl State {
    /// The record is saved first, so that after any crash a job that may be running is known to be.
    pub(super) fn start(&mut self, id: u64) -> Result<()> {
        let config = self.config();
        let mut record = self.jobs.get(&id).context("the job has gone")?.record.clone();
        let (grace, checkpoint_rate) = (config.controller.grace, config.jobs.checkpoint_rate());
        // A restored job needs its files, and a volume lasts for one attempt.
        let scratch = config.jobs.scratch.clone().filter(|_| record.checkpoint_path.is_none());
        record.attempt =
            Some(Attempt { grace_ms: grace.ms(), checkpoint_rate, scratch, ..Attempt::default() });
        (record.job.state, record.job.reason) = (JobState::Running, None);
        (record.job.exit_code, record.job.exit_signal) = (None, None);
        record.job.attempts += 1;

        let (systemd, unit) = (Systemd::connect()?, scope::service_of(id));
        // The shepherd of the last attempt may still be on its way out.
        if systemd.units(Some(&[&unit]))?.iter().any(|unit| !unit.has_ended()) {
            return Ok(());
        }
        let text = |path: &std::path::Path| {
            path.to_str().map(str::to_owned).context("giveway's paths must be UTF-8")
        };
        let argv =
            vec!["giveway".to_owned(), "shepherd".into(), text(&self.spool.0)?, id.to_string()];
        let properties = vec![
            ("Description", format!("Shepherd of batch job {id}").into()),
            ("ExecStartEx", vec![(text(&self.program)?, argv, vec!["no-env-expand"])].into()),
            // At a shutdown it must still be able to ask systemd why it is being stopped.
            ("After", vec!["dbus.service"].into()),
            ("KillMode", "mixed".into()),
            (
                "TimeoutStopUSec",
                ((grace.duration() + shepherd::DYING + STOP_SLACK).as_micros() as u64).into(),
            ),
            ("OOMScoreAdjust", (-900).into()),
            ("IOSchedulingClass", IOPRIO_CLASS_IDLE.into()),
            ("MemoryHigh", SHEPHERD_MEMORY_HIGH.into()),
        ];
        self.spool.save(&record)?;
        let entry = self.jobs.get_mut(&id).context("the job has gone")?;
        entry.is_saved = false;
        let outcome = systemd.start_transient(&unit, properties);
        // With no answer it may have started all the same. If not, it is soon found to be lost.
        if outcome
            .as_ref()
            .map_or_else(crate::kernel::systemd::may_have_worked, |&is_started| is_started)
        {
            (entry.record, entry.since_unix_ms) = (record, now_unix_ms());
            entry.log(format!("started, as attempt {}", entry.record.job.attempts));
        }
        outcome.map(drop)
    }

    /// Returns whether the job's attempt has ended, in a way that is wanted.
    pub(super) fn take_outcome(&mut self, id: u64, is_wanted: fn(&Ending) -> bool) -> bool {
        let running = self.jobs.get(&id).filter(|entry| entry.record.attempt.is_some());
        running
            .and_then(|entry| self.spool.outcome(&entry.record.job))
            .filter(|it| is_wanted(&it.ending))
            .map(|it| self.finish(id, it))
            .is_some()
    }

    /// Among jobs that should be running and have no process.
    pub(super) fn find_lost(&mut self, ids: &[u64]) {
        let names =
            Vec::from_iter(ids.iter().flat_map(|&id| [scope::service_of(id), scope::scope_of(id)]));
        let list =
            || Systemd::connect()?.units(Some(&Vec::from_iter(names.iter().map(String::as_str))));
        let Some(Ok(units)) = (!ids.is_empty()).then(list) else { return };
        for (&id, own) in ids.iter().zip(names.chunks(2)) {
            // A shepherd writes the outcome just before it ends.
            if units.iter().all(|unit| !own.contains(&unit.name) || unit.has_ended())
                && !self.take_outcome(id, |_| true)
            {
                self.finish(id, Outcome::of(Ending::Lost));
            }
        }
    }

    fn finish(&mut self, id: u64, outcome: Outcome) {
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        let whole_run = entry.finish(outcome);
        let job = &entry.record.job;
        if job.state == JobState::Completed {
            self.profiles.learn(job.user, &job.name, whole_run, now_unix_ms());
            self.saving.check(files::store(&self.profiles_path, PROFILES_VERSION, &self.profiles));
        }
    }
}

impl Entry {
    /// Returns what the job has used since it last started from its beginning.
    fn finish(&mut self, outcome: Outcome) -> JobUsage {
        let attempt = self.record.attempt.take().unwrap_or_default();
        outcome.notes.iter().for_each(|note| self.log(note.clone()));
        let (record, mut used) = (&mut self.record, outcome.used);
        used.run_ms = used.run_ms.saturating_sub(attempt.suspended_ms);
        let used = most(used, attempt.used);
        record.job.used = total(record.job.used, used);
        let whole_run = if outcome.was_restored { total(record.kept, used) } else { used };
        let is_checkpointed = outcome.ending == Ending::Checkpointed;
        if outcome.was_restored || !is_checkpointed || record.job.checkpoint.is_none() {
            record.kept = if is_checkpointed { whole_run } else { JobUsage::default() };
        }
        let name = record.checkpoint_path.as_ref().and_then(|path| path.file_name());
        record.job.checkpoint = name.filter(|_| is_checkpointed).map(crate::text::unicode);
        match outcome.ending {
            Ending::Exited(code) | Ending::NotStarted(code, _) => record.job.exit_code = Some(code),
            Ending::Signalled(signal) => record.job.exit_signal = Some(signal),
            Ending::OutOfMemory => {
                (record.job.exit_signal, record.oom_kills) =
                    (Some(libc::SIGKILL), record.oom_kills + 1);
            }
            // It was killed as it was restored.
            Ending::Checkpointed if outcome.stop.is_none() => record.oom_kills += 1,
            _ => {}
        }
        let may_requeue = record.spec.as_ref().is_some_and(|spec| spec.submission.requeue)
            && (is_checkpointed || record.job.attempts < ATTEMPTS_MAX)
            && record.oom_kills < OOM_KILLS_MAX;
        match verdict(&attempt, &outcome) {
            (JobState::Evicted, reason) if may_requeue => {
                self.log(format!("requeued: {reason}"));
                (self.record.job.state, self.record.job.reason) = (JobState::Queued, Some(reason));
                self.since_unix_ms = now_unix_ms();
            }
            (state, reason) => self.end(state, reason),
        }
        whole_run
    }

    /// Its environment and its checkpoint go.
    pub(super) fn end(&mut self, state: JobState, reason: String) {
        self.log(format!("{}: {reason}", state.name()));
        let record = &mut self.record;
        if let Some(checkpoint) = record.checkpoint_path.take().map(Checkpoint) {
            // Another host may be taking it over.
            let _ = checkpoint.rename(&checkpoint.in_use());
            checkpoint.in_use().remove();
        }
        (record.job.state, record.job.reason, record.job.checkpoint) = (state, Some(reason), None);
        record.spec = None;
    }
}

/// A job that has had its signal counts as evicted however it exits, since it may only have saved its state.
fn verdict(attempt: &Attempt, outcome: &Outcome) -> (JobState, String) {
    let evicted = |reason: &str| (JobState::Evicted, reason.to_owned());
    let eviction = attempt.eviction.as_deref().unwrap_or("the agent asked it to leave");
    match (&outcome.ending, outcome.stop, &attempt.cancellation) {
        (Ending::CheckpointGone, ..) => {
            (JobState::Moved, "its checkpoint has been resumed elsewhere, or removed".into())
        }
        (Ending::Exited(0), None, _) => (JobState::Completed, "it exited with status 0".into()),
        (.., Some(by)) => (JobState::Cancelled, by.clone()),
        (_, Some(Stop::UnitStopped), _) => (JobState::Cancelled, "its unit was stopped".into()),
        (_, Some(Stop::Shutdown), _) => evicted("the host was shut down"),
        (_, Some(Stop::Eviction), _) | (Ending::Checkpointed, ..) => evicted(eviction),
        (Ending::Signalled(libc::SIGKILL), ..) if attempt.eviction.is_some() => evicted(eviction),
        (Ending::OutOfMemory, ..) => evicted("it needed more memory than it could have"),
        (Ending::Lost, ..) => evicted("its shepherd was killed, or the host went down"),
        (Ending::NotStarted(_, cause), ..) => (JobState::Failed, cause.clone()),
        (Ending::Exited(code), ..) => (JobState::Failed, format!("it exited with status {code}")),
        (Ending::Signalled(number), ..) => {
            (JobState::Failed, format!("it was ended by {}", signal::name(*number)))
        }
    }
}

#[cfg(test)]
mod tests {
    use giveway_api::Submission;

    use super::*;
    use crate::jobs::spool::{Record, Spec};
    use crate::wire;

    fn after(requeue: bool, attempt: &Attempt, ending: Ending, stop: Option<Stop>) -> JobState {
        let spec = Spec { submission: wire!(Submission { requeue: requeue }), ..Spec::default() };
        let record =
            Record { spec: Some(spec), attempt: Some(attempt.clone()), ..Record::default() };
        let mut entry = Entry::loaded(record);
        entry.finish(Outcome { stop, ..Outcome::of(ending) });
        assert_eq!(entry.record.spec.is_none(), entry.record.job.state.is_final());
        entry.record.job.state
    }

    #[test]
    fn only_a_job_that_was_made_to_leave_is_requeued() {
        use JobState::*;
        let (plain, killed) =
            (Attempt::default(), Attempt { eviction: Some("memory".into()), ..Attempt::default() });
        let cancelled = Attempt { cancellation: Some("by root".into()), ..killed.clone() };
        for (attempt, ending, stop, states) in [
            (&plain, Ending::Exited(0), None, [Completed; 2]),
            (&killed, Ending::Exited(0), None, [Completed; 2]),
            (&plain, Ending::Exited(3), None, [Failed; 2]),
            (&plain, Ending::Signalled(9), None, [Failed; 2]),
            (&killed, Ending::Signalled(9), None, [Evicted, Queued]),
            (&killed, Ending::Exited(0), Some(Stop::Eviction), [Evicted, Queued]),
            (&plain, Ending::Signalled(15), Some(Stop::Shutdown), [Evicted, Queued]),
            (&plain, Ending::OutOfMemory, None, [Evicted, Queued]),
            (&plain, Ending::Lost, None, [Evicted, Queued]),
            (&plain, Ending::Exited(0), Some(Stop::UnitStopped), [Cancelled; 2]),
            (&cancelled, Ending::Checkpointed, Some(Stop::Eviction), [Cancelled; 2]),
            (&plain, Ending::CheckpointGone, None, [Moved; 2]),
        ] {
            let found = [false, true].map(|requeue| after(requeue, attempt, ending.clone(), stop));
            assert_eq!(found, states, "{ending:?}, {stop:?}");
        }
    }
}
