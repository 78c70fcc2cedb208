//! One connection carries one request and one response, each a line of JSON.

use serde::{Deserialize, Serialize};

use crate::{Explanation, Jobs, NodeReport, Policy, Status, Submission};

/// The version of the protocol and of [`Status`].
pub const VERSION: u32 = 1;

/// Where the agent listens.
pub const SOCKET_PATH: &str = "/run/giveway/giveway.sock";

/// The agent refuses a longer request.
pub const REQUEST_BYTES_MAX: u64 = 64 * 1024;

/// What a client sends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    /// The protocol version that the client speaks.
    pub version: u32,
    /// What it wants.
    #[serde(flatten)]
    pub command: Command,
}

impl From<Command> for Request {
    fn from(command: Command) -> Self {
        Request { version: VERSION, command }
    }
}

/// What the agent can be asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Command {
    /// Report the node's state. Anyone may ask.
    Status,
    /// As `Status`, with each delay's histogram.
    Histograms,
    /// Report the controller's recent decisions and its reasons. Anyone may ask.
    Explain,
    /// Answer once every label written so far is in force. Root only.
    Sync,
    /// Read the config file again. Root only.
    Reload,
    /// Answer with a report, after the controller's next round. Root only.
    Report,
    /// Lay this over the config file, in place of any earlier policy. Root only.
    Policy(Policy),
    /// Queue a job, and answer with it. Anyone may.
    Submit(Box<Submission>),
    /// List the sender's own jobs. Root gets everyone's.
    Jobs {
        /// Only this one.
        id: Option<u64>,
    },
    /// Cancel a job, and answer with it. Its owner and root may.
    Cancel {
        /// The job's number.
        id: u64,
    },
    /// Pause all batch for 10 s, or end that pause, even in a dry run. The answer is a status with only
    /// the service and the tops of batch, and their histograms. Root only.
    Trial {
        /// The id of the service's cgroup.
        service: u64,
        /// Whether batch is to be paused.
        is_paused: bool,
    },
}

/// What the agent answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Response {
    /// The node's state.
    Status(Box<Status>),
    /// The controller's reasons.
    Explanation(Box<Explanation>),
    /// What a cluster needs to know.
    Report(Box<NodeReport>),
    /// Submitted jobs.
    Jobs(Jobs),
    /// The command was carried out.
    Done,
    /// Why it was not.
    Error(String),
}
