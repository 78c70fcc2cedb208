//! Jobs that users submit to the agent's queue.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};

/// An argument, a variable or a path. In JSON it is a string, or a list of bytes if it is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Spelling", into = "Spelling")]
pub struct OsText(pub OsString);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Spelling {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Spelling> for OsText {
    fn from(spelling: Spelling) -> Self {
        OsText(match spelling {
            Spelling::Text(text) => text.into(),
            Spelling::Bytes(bytes) => OsString::from_vec(bytes),
        })
    }
}

impl From<OsText> for Spelling {
    fn from(text: OsText) -> Self {
        text.0
            .into_string()
            .map_or_else(|raw| Spelling::Bytes(raw.as_bytes().into()), Spelling::Text)
    }
}

impl AsRef<OsStr> for OsText {
    fn as_ref(&self) -> &OsStr {
        &self.0
    }
}

record! {
    /// A job to be queued. Its user, groups and limits are those of the process that sends this.
    pub struct Submission {
        /// Jobs of one user with the same name share a profile. The default is the command.
        pub name: Option<String>,
        /// Jobs with a higher one start first and are evicted last.
        pub priority: i32,
        /// The program and its arguments. No shell reads them.
        pub argv: Vec<OsText>,
        /// The names and values of all its variables.
        pub environment: Vec<(OsText, OsText)>,
        /// Its working directory, as an absolute path.
        pub directory: OsText,
        /// Its file mode mask.
        pub umask: u32,
        /// The file to which its output is added, unless `streams` answers. The default is
        /// `giveway-ID.out`.
        pub output: Option<OsText>,
        /// The name of an abstract Unix socket. At each start, root connects to it and is to be sent
        /// the job's stdin, stdout and stderr. The connection closes when that attempt has ended.
        pub streams: Option<String>,
        /// The number of the signal that asks it to leave. The default is SIGTERM.
        pub signal: Option<i32>,
        /// After an eviction, it waits for room and starts again.
        pub requeue: bool,
        /// At an eviction it is dumped with CRIU, and later restored. This implies `requeue`.
        pub checkpoint: bool,
        /// Take over the job that has this checkpoint. Only `priority` and `streams` count beside it.
        pub resume: Option<String>,
    }

    /// What `giveway jobs --json` prints.
    pub struct Jobs {
        /// The version of this format.
        pub version: u32,
        /// Oldest first.
        pub jobs: Vec<Job>,
    }

    /// A submitted job.
    pub struct Job {
        /// Its number on this host.
        pub id: u64,
        /// The name that it was given, or else its command.
        pub name: String,
        /// Its owner's user id.
        pub user: u32,
        /// Jobs with a higher one start first and are evicted last.
        pub priority: i32,
        /// Where it is in its life.
        pub state: JobState,
        /// Why it waits, is held back, or has ended.
        pub reason: Option<String>,
        /// The systemd unit whose journal has its decisions.
        pub unit: String,
        /// When it was submitted, in milliseconds since 1970.
        pub submitted_unix_ms: i64,
        /// How often it has been started or restored.
        pub attempts: u32,
        /// The status with which its last attempt exited.
        pub exit_code: Option<i32>,
        /// The signal that ended its last attempt.
        pub exit_signal: Option<i32>,
        /// What all its attempts have used so far.
        pub used: JobUsage,
        /// What it is expected to use, if a job of its name has completed before.
        pub profile: Option<JobUsage>,
        /// The file that gets its output when `giveway submit` does not.
        pub output: String,
        /// The name of its checkpoint, while it has one.
        pub checkpoint: Option<String>,
        /// The last 32 things that happened to it, oldest first.
        pub events: Vec<JobEvent>,
    }

    /// What a job uses.
    #[derive(Copy)]
    pub struct JobUsage {
        /// CPU time.
        pub cpu_ms: u64,
        /// The time for which it ran, less that for which it was suspended.
        pub run_ms: u64,
        /// The most memory that it held, without its page cache.
        pub peak_memory_bytes: u64,
    }

    /// One thing that happened to a job.
    pub struct JobEvent {
        /// When, in milliseconds since 1970.
        pub at_unix_ms: i64,
        /// What, in words.
        pub detail: String,
    }
}

named! {
    /// Where a submitted job is in its life.
    JobState {
        /// It waits for room.
        #[default]
        Queued = "queued",
        /// It runs.
        Running = "running",
        /// The agent has frozen it for now.
        Suspended = "suspended",
        /// It has been asked to leave.
        Stopping = "stopping",
        /// It exited with status 0, unasked.
        Completed = "completed",
        /// It could not start, or it ended unasked in any other way.
        Failed = "failed",
        /// Its owner or root cancelled it.
        Cancelled = "cancelled",
        /// It had to leave, and is not to be requeued.
        Evicted = "evicted",
        /// Another job has taken over its checkpoint.
        Moved = "moved",
    }
}

impl JobState {
    /// Whether the job will never run again.
    pub fn is_final(self) -> bool {
        use JobState::{Cancelled, Completed, Evicted, Failed, Moved};
        matches!(self, Completed | Failed | Cancelled | Evicted | Moved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_that_is_not_utf8_keeps_its_bytes() {
        let argv = [&b"a b"[..], b"\xff"].map(|bytes| OsText(OsStr::from_bytes(bytes).into()));
        let json = serde_json::to_string(&argv).unwrap();
        assert_eq!(json, r#"["a b",[255]]"#);
        assert_eq!(serde_json::from_str::<[OsText; 2]>(&json).unwrap(), argv);
    }
}
