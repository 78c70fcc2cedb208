//! The submitted jobs on disk. The agent alone writes a job's record, and its shepherd alone writes how
//! an attempt ended, so either can restart without the other. Only root can read them, because they
//! hold users' environments.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use giveway_api::{Job, JobUsage, OsText, Submission};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::nbd_export::NbdExport;
use crate::kernel::files;
use crate::kernel::identity::Identity;

const FORMAT_VERSION: u32 = 1;
/// An outcome goes here if the state's own disk is full.
const SPARE_DIR: &str = "/run/giveway/outcomes";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// `used` counts only the attempts that have ended.
    pub job: Job,
    /// Until the job has ended.
    pub spec: Option<Spec>,
    /// Where its checkpoint goes, if it has opted in.
    pub checkpoint_path: Option<PathBuf>,
    /// While it has a shepherd.
    pub attempt: Option<Attempt>,
    /// What the work that it still has took. An attempt that starts afresh resets it.
    pub kept: JobUsage,
    pub oom_kills: u32,
}

/// All that is needed to start a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub submission: Submission,
    pub identity: Identity,
    /// The file for its output, and whether to use that even while its submitter is there.
    pub output: OsText,
    pub has_file: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub grace_ms: u64,
    /// In bytes a second.
    pub checkpoint_rate: u64,
    /// Where its scratch volume comes from.
    pub scratch: Option<NbdExport>,
    /// As the agent has measured it.
    pub used: JobUsage,
    pub suspended_ms: u64,
    /// Why the agent has asked it to leave or has killed it.
    pub eviction: Option<String>,
    /// Who has cancelled it.
    pub cancellation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub attempt: u32,
    pub ending: Ending,
    pub stop: Option<Stop>,
    pub was_restored: bool,
    /// `run_ms` includes any time for which it was suspended.
    pub used: JobUsage,
    /// What its owner should know, such as why a dump failed.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
    OutOfMemory,
    Checkpointed,
    /// With an exit status as a shell's, and the cause.
    NotStarted(i32, String),
    CheckpointGone,
    /// Its shepherd has gone, and has left no outcome.
    Lost,
}

/// Why the shepherd asked the job to leave.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Eviction,
    Shutdown,
    UnitStopped,
}

impl Outcome {
    pub fn of(ending: Ending) -> Outcome {
        let (attempt, stop, was_restored, used, notes) = Default::default();
        Outcome { attempt, ending, stop, was_restored, used, notes }
    }
}

#[derive(Clone)]
pub struct Spool(pub PathBuf);

pub fn create_private_dir(dir: &Path) -> Result<()> {
    let create = || {
        dir.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().mode(0o700).recursive(true).create(dir)
    };
    create().with_context(|| format!("cannot create {}", crate::text::printable(dir)))
}

impl Spool {
    fn record_path(&self, id: u64) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    fn outcome_paths(&self, id: u64) -> [PathBuf; 2] {
        [&self.0, Path::new(SPARE_DIR)].map(|dir| dir.join(format!("{id}.outcome")))
    }

    /// The ids of all records, whether or not they can be read.
    pub fn ids(&self) -> Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(Vec::new());
            }
            other => other?.collect::<Result<Vec<_>, _>>()?,
        };
        let id =
            |entry: &fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok();
        Ok(entries.iter().filter_map(id).collect())
    }

    pub fn load(&self, id: u64) -> Result<Record> {
        files::load(&self.record_path(id), FORMAT_VERSION)?
            .with_context(|| format!("job {id} has no record"))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        create_private_dir(&self.0)?;
        files::store(&self.record_path(record.job.id), FORMAT_VERSION, record)
    }

    pub fn remove(&self, id: u64) {
        self.remove_outcome(id);
        let _ = fs::remove_file(self.record_path(id));
    }

    pub fn save_outcome(&self, id: u64, outcome: &Outcome) -> Result<()> {
        let [lasting, spare] = self.outcome_paths(id);
        files::store(&lasting, FORMAT_VERSION, outcome).or_else(|_| {
            create_private_dir(Path::new(SPARE_DIR))?;
            files::store(&spare, FORMAT_VERSION, outcome)
        })
    }

    pub fn outcome(&self, job: &Job) -> Option<Outcome> {
        let load = |path: PathBuf| {
            files::load(&path, FORMAT_VERSION).inspect_err(|error| warn!("{error:#}")).ok()?
        };
        let mut outcomes = self.outcome_paths(job.id).into_iter().filter_map(load);
        outcomes.find(|outcome: &Outcome| outcome.attempt == job.attempts)
    }

    pub fn remove_outcome(&self, id: u64) {
        self.outcome_paths(id).iter().for_each(|path| _ = fs::remove_file(path));
    }
}
