//! What users ask of the queue, and the guards on that.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use giveway_api::{Job, JobState, OsText, Submission};

use super::{Entry, State, now_unix_ms};
use crate::engine::queue::USER_PRIORITY_MAX;
use crate::jobs::scope;
use crate::jobs::shepherd::checkpoint::{self, Checkpoint};
use crate::jobs::shepherd::criu;
use crate::jobs::spool::{Ending, Record, Spec};
use crate::kernel::systemd;
use crate::text::{printable, unicode};
use crate::wire;

const UNFINISHED_PER_USER: usize = 200;
const UNFINISHED_MAX: usize = 1000;
const FINISHED_PER_USER: usize = 200;
const FINISHED_MAX: usize = 1000;
const NAME_CHARS_MAX: usize = 200;

pub enum Request {
    Submit(Box<Spec>),
    List { user: u32, id: Option<u64> },
    Cancel { user: u32, id: u64 },
}

impl State {
    pub(super) fn answer(&mut self, request: Request) -> Result<Vec<Job>> {
        let ids = match request {
            Request::Submit(spec) => vec![self.add(*spec)?],
            Request::List { user, id: None } => {
                self.jobs.keys().copied().filter(|&id| self.own(user, id).is_ok()).collect()
            }
            Request::List { user, id: Some(id) } => vec![self.own(user, id)?],
            Request::Cancel { user, id } => {
                vec![self.own(user, id).and_then(|id| self.cancel(user, id))?]
            }
        };
        ids.iter().for_each(|&id| self.catch_up(id));
        Ok(ids.iter().filter_map(|id| Some(self.jobs.get(id)?.shown(&self.profiles))).collect())
    }

    /// A kill is left to the rounds, as one of those that are still to be followed may have ordered it.
    fn catch_up(&mut self, id: u64) {
        self.take_outcome(id, |ending| *ending != Ending::Signalled(libc::SIGKILL));
    }

    /// Another user's job is no different from one that does not exist.
    fn own(&self, user: u32, id: u64) -> Result<u64> {
        let is_own = self.jobs.get(&id).is_some_and(|it| user == 0 || it.record.job.user == user);
        ensure!(is_own, "{} no job {id}", if user == 0 { "there is" } else { "you have" });
        Ok(id)
    }

    fn add(&mut self, spec: Spec) -> Result<u64> {
        let (id, user, priority) = (self.last_id + 1, spec.identity.uid, spec.submission.priority);
        ensure!(
            !self.only_observes,
            "the agent only observes or runs for a selftest, so it runs no job"
        );
        ensure!(
            systemd::is_running(),
            "jobs run as systemd units, and the agent cannot reach systemd through D-Bus"
        );
        ensure!(
            user == 0 || priority <= USER_PRIORITY_MAX,
            "only root can give a priority above {USER_PRIORITY_MAX}"
        );
        self.check_room_for(user)?;
        let (mut record, source) = match &spec.submission.resume {
            Some(name) => {
                self.resumed(name, &spec).map(|(record, source)| (record, Some(source)))?
            }
            None => (fresh(id, spec)?, None),
        };
        let job = &mut record.job;
        (job.id, job.priority, job.unit) = (id, priority, scope::service_of(id));
        (job.state, job.reason, job.submitted_unix_ms) = (JobState::Queued, None, now_unix_ms());
        if record.spec.as_ref().is_some_and(|spec| spec.submission.checkpoint) {
            criu::program()?;
            let name = format!("{:032x}", fastrand::u128(..));
            job.checkpoint = source.is_some().then(|| name.clone());
            record.checkpoint_path = Some(self.checkpoint_dir()?.join(name));
        }
        let mut entry = Entry { record, is_saved: false, since_unix_ms: now_unix_ms() };
        entry.add_event(
            if source.is_some() { "submitted, with a checkpoint" } else { "submitted" }.into(),
        );
        self.spool.save(&entry.record)?;
        if let Some((source, own)) = source.zip(entry.record.checkpoint_path.clone()) {
            let taken = source.rename(&Checkpoint(own));
            taken
                .and_then(|is_taken| {
                    is_taken.then_some(()).context("another job has just taken that checkpoint")
                })
                .inspect_err(|_| self.spool.remove(id))?;
        }
        self.last_id = id;
        self.jobs.insert(id, Entry { is_saved: true, ..entry });
        self.forget_oldest();
        Ok(id)
    }

    fn checkpoint_dir(&self) -> Result<PathBuf> {
        let dir = self
            .config()
            .jobs
            .checkpoint_dir
            .unwrap_or_else(|| self.spool.0.with_file_name("checkpoints"));
        checkpoint::prepare_dir(&dir).map(|()| dir)
    }

    /// The job goes on as it was first submitted, with the groups and limits that its images have.
    fn resumed(&self, name: &str, asked: &Spec) -> Result<(Record, Checkpoint)> {
        let name = name.trim().to_ascii_lowercase();
        let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let source = Checkpoint(self.checkpoint_dir()?.join(&name));
        let manifest = if is_name { source.manifest()? } else { None };
        let own = manifest.filter(|it| [0, it.record.job.user].contains(&asked.identity.uid));
        let mut record = own
            .with_context(|| {
                format!("you have no checkpoint {} on this host's disks", printable(&name))
            })?
            .record;
        ensure!(
            asked.identity.uid == 0
                || !record.spec.as_ref().is_some_and(|it| it.identity.exceeds(&asked.identity)),
            "that job has a group or a CPU priority that you do not have on this host"
        );
        record
            .spec
            .iter_mut()
            .for_each(|spec| spec.submission.streams.clone_from(&asked.submission.streams));
        record.attempt = None;
        Ok((record, source))
    }

    fn check_room_for(&self, user: u32) -> Result<()> {
        let unfinished =
            || self.jobs.values().map(|it| &it.record.job).filter(|job| !job.state.is_final());
        let own = unfinished().filter(|job| job.user == user).count();
        ensure!(
            own < UNFINISHED_PER_USER,
            "a user may have {UNFINISHED_PER_USER} jobs that have not ended"
        );
        ensure!(
            user == 0 || unfinished().count() < UNFINISHED_MAX,
            "the queue is full, with {UNFINISHED_MAX} jobs"
        );
        Ok(())
    }

    /// The user who has most finished jobs loses those that ended first. The newest job stays, so no id is
    /// reused.
    fn forget_oldest(&mut self) {
        let mut finished = std::collections::BTreeMap::<u32, Vec<(i64, u64)>>::new();
        for job in self.jobs.values().map(|it| &it.record.job).filter(|job| job.state.is_final()) {
            finished
                .entry(job.user)
                .or_default()
                .push((job.events.last().map_or(0, |it| it.at_unix_ms), job.id));
        }
        let all: usize = finished.values().map(Vec::len).sum();
        let Some(mut ids) = finished.into_values().max_by_key(Vec::len) else { return };
        ids.sort_unstable();
        let excess =
            ids.len().saturating_sub(FINISHED_PER_USER).max(all.saturating_sub(FINISHED_MAX));
        for (_, id) in ids.into_iter().take(excess) {
            self.jobs.remove(&id);
            self.spool.remove(id);
        }
    }

    fn cancel(&mut self, user: u32, id: u64) -> Result<u64> {
        self.catch_up(id);
        let entry = self.jobs.get_mut(&id).context("the job has gone")?;
        if entry.record.job.state.is_final() {
            bail!("job {id} has already ended, as {}", entry.record.job.state.name());
        }
        let by = if user == entry.record.job.user {
            "cancelled by its owner"
        } else {
            "cancelled by root"
        };
        match &mut entry.record.attempt {
            None => {
                entry.end(JobState::Cancelled, by.into());
                // On a full disk, the old record would run the job after a restart.
                self.spool.save(&entry.record).unwrap_or_else(|_| self.spool.remove(id));
            }
            Some(attempt) => {
                attempt.cancellation = Some(by.into());
                (entry.record.job.state, entry.record.job.reason) =
                    (JobState::Stopping, Some(by.into()));
                entry.is_saved = false;
                systemd::Systemd::connect()?.stop(&scope::service_of(id))?;
            }
        }
        Ok(id)
    }
}

fn fresh(id: u64, mut spec: Spec) -> Result<Record> {
    let submission = &mut spec.submission;
    check(submission)?;
    submission.requeue |= submission.checkpoint;
    let directory = Path::new(&submission.directory);
    let default = || PathBuf::from(format!("giveway-{id}.out"));
    let output = submission.output.as_ref().map_or_else(default, |path| path.0.clone().into());
    let job = wire!(Job {
        name: name_of(submission),
        user: spec.identity.uid,
        output: unicode(directory.join(&output))
    });
    // CRIU can reopen a file anywhere, which it cannot do for a terminal or a pipe.
    let has_file = submission.output.is_some() || submission.checkpoint;
    Ok(Record {
        job,
        spec: Some(Spec { output: OsText(output.into()), has_file, ..spec }),
        ..Record::default()
    })
}

fn check(submission: &Submission) -> Result<()> {
    ensure!(
        submission.argv.first().is_some_and(|program| !program.0.is_empty()),
        "no command was given"
    );
    ensure!(
        Path::new(&submission.directory).is_absolute(),
        "a job's directory must be an absolute path"
    );
    let variables = submission.environment.iter().flat_map(|(name, value)| [name, value]);
    let mut texts = submission
        .argv
        .iter()
        .chain(variables)
        .chain([&submission.directory])
        .chain(&submission.output);
    ensure!(
        texts.all(|text| !text.0.as_encoded_bytes().contains(&0)),
        "an argument or a variable holds a NUL"
    );
    let length = submission.name.as_ref().map_or(1, |name| name.trim().chars().count());
    ensure!(
        (1..=NAME_CHARS_MAX).contains(&length),
        "a job's name must have from 1 to {NAME_CHARS_MAX} characters"
    );
    submission.signal.map_or(Ok(()), |signal| crate::jobs::signal::check(signal).map(drop))
}

/// A long command is cut, and ends in a checksum of the whole, so that it has a profile of its own.
fn name_of(submission: &Submission) -> String {
    if let Some(name) = &submission.name {
        return name.trim().to_owned();
    }
    let words = Vec::from_iter(submission.argv.iter().map(unicode));
    let command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    let Some((cut, _)) = command.char_indices().nth(NAME_CHARS_MAX) else { return command };
    let mut checksum = flate2::Crc::new();
    checksum.update(command.as_bytes());
    format!("{}... {:08x}", &command[..cut], checksum.sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn submission(argv: &[&str]) -> Submission {
        let text = |word: &&str| OsText(word.into());
        wire!(Submission { argv: argv.iter().map(text).collect(), directory: text(&"/") })
    }

    #[test]
    fn a_bad_submission_is_told_why() {
        let with = |change: fn(&mut Submission)| {
            let mut it = submission(&["true"]);
            change(&mut it);
            check(&it).map_or_else(|error| error.to_string(), |()| "fine".into())
        };
        assert_eq!(with(|_| ()), "fine");
        assert!(with(|it| it.argv.clear()).contains("no command"));
        assert!(with(|it| it.argv.push(OsText("a\0".into()))).contains("NUL"));
        assert!(with(|it| it.directory = OsText("tmp".into())).contains("absolute"));
        assert!(with(|it| it.name = Some(" ".into())).contains("from 1 to 200"));
        assert!(with(|it| it.signal = Some(libc::SIGSTOP)).contains("cannot ask a job to leave"));
    }

    #[test]
    fn long_commands_that_differ_only_at_their_ends_have_different_names() {
        let long = "é".repeat(500);
        let [a, b] = ["a", "b"].map(|last| name_of(&submission(&["echo", &long, last])));
        assert!(a != b && a.chars().count() < 220, "{a}");
        assert_eq!(name_of(&submission(&["sh", "-c", "exit 7"])), "sh -c 'exit 7'");
    }
}
