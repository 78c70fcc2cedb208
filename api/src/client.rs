//! A blocking client for the agent's socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use crate::{
    Command, Explanation, Job, Jobs, NodeReport, Policy, Request, Response, SOCKET_PATH, Status,
    Submission,
};

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// Nothing listens on the socket.
    #[error("the agent is not running: start it with `giveway run`")]
    NotRunning,
    /// The agent is there, but stalled or stopped.
    #[error("the agent did not answer within {0:?}")]
    TimedOut(Duration),
    /// The agent said no.
    #[error("{0}")]
    Refused(String),
    /// The connection failed.
    #[error("cannot talk to the agent: {0}")]
    Io(io::Error),
    /// The answer was not what this version expects.
    #[error("cannot understand the agent's answer: {0}")]
    Garbled(String),
}

/// Talks to `giveway run`.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    timeout: Duration,
}

impl Default for Client {
    fn default() -> Self {
        Client::new(SOCKET_PATH)
    }
}

impl Client {
    /// A client for the socket at this path, which waits 10 s for an answer.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Client { socket: socket.into(), timeout: Duration::from_secs(10) }
    }

    /// Sets how long to wait for an answer.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Client { timeout, ..self }
    }

    /// The node's state.
    pub fn status(&self) -> Result<Status, ClientError> {
        self.ask_status(Command::Status)
    }

    /// The node's state, with each delay's histogram.
    pub fn status_with_histograms(&self) -> Result<Status, ClientError> {
        self.ask_status(Command::Histograms)
    }

    /// The controller's recent decisions and its reasons.
    pub fn explain(&self) -> Result<Explanation, ClientError> {
        match self.ask(Command::Explain)? {
            Response::Explanation(explanation) => Ok(*explanation),
            other => Err(ClientError::Garbled(format!("{other:?} is not an explanation"))),
        }
    }

    /// Returns once every label written so far is in force.
    pub fn sync(&self) -> Result<(), ClientError> {
        self.ask(Command::Sync).map(drop)
    }

    /// Makes the agent read its config file again. If the file is bad, the old config stays.
    pub fn reload(&self) -> Result<(), ClientError> {
        self.ask(Command::Reload).map(drop)
    }

    /// Waits for the controller's next round, a second at most.
    pub fn next_report(&self) -> Result<NodeReport, ClientError> {
        match self.ask(Command::Report)? {
            Response::Report(report) => Ok(*report),
            other => Err(ClientError::Garbled(format!("{other:?} is not a report"))),
        }
    }

    /// Puts a policy in force until the agent stops. If it is bad, the old one stays.
    pub fn set_policy(&self, policy: Policy) -> Result<(), ClientError> {
        self.ask(Command::Policy(policy)).map(drop)
    }

    /// Queues a job for this process's user. It is on the disk when this returns.
    pub fn submit(&self, submission: Submission) -> Result<Job, ClientError> {
        self.ask_job(Command::Submit(Box::new(submission)))
    }

    /// This user's jobs, or everyone's for root.
    pub fn jobs(&self) -> Result<Jobs, ClientError> {
        self.ask_jobs(Command::Jobs { id: None })
    }

    /// One of those.
    pub fn job(&self, id: u64) -> Result<Job, ClientError> {
        self.ask_job(Command::Jobs { id: Some(id) })
    }

    /// Cancels one of those. If it runs, it still has its grace period after this returns.
    pub fn cancel(&self, id: u64) -> Result<Job, ClientError> {
        self.ask_job(Command::Cancel { id })
    }

    /// Pauses all batch for 10 s, or ends that pause. The status has only the service, by its
    /// cgroup's id, and the tops of batch.
    pub fn trial(&self, service: u64, is_paused: bool) -> Result<Status, ClientError> {
        self.ask_status(Command::Trial { service, is_paused })
    }

    fn ask_job(&self, command: Command) -> Result<Job, ClientError> {
        self.ask_jobs(command)?.jobs.pop().ok_or(ClientError::Garbled("it has no job".into()))
    }

    fn ask_jobs(&self, command: Command) -> Result<Jobs, ClientError> {
        match self.ask(command)? {
            Response::Jobs(jobs) => Ok(jobs),
            other => Err(ClientError::Garbled(format!("{other:?} is not a list of jobs"))),
        }
    }

    fn ask_status(&self, command: Command) -> Result<Status, ClientError> {
        match self.ask(command)? {
            Response::Status(status) => Ok(*status),
            other => Err(ClientError::Garbled(format!("{other:?} is not a status"))),
        }
    }

    fn ask(&self, command: Command) -> Result<Response, ClientError> {
        let answer = self.exchange(command.into()).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NotRunning,
            ErrorKind::WouldBlock | ErrorKind::TimedOut => ClientError::TimedOut(self.timeout),
            _ => ClientError::Io(error),
        })?;
        match serde_json::from_slice(&answer) {
            Ok(Response::Error(why)) => Err(ClientError::Refused(why)),
            Ok(response) => Ok(response),
            Err(error) => Err(ClientError::Garbled(error.to_string())),
        }
    }

    fn exchange(&self, request: Request) -> io::Result<Vec<u8>> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(self.timeout))?;
        stream.set_write_timeout(Some(self.timeout))?;
        let mut line = serde_json::to_vec(&request)?;
        line.push(b'\n');
        // An agent that turns a client away says why, and closes without reading.
        let sent = stream.write_all(&line);
        let mut answer = Vec::new();
        let received = stream.read_to_end(&mut answer);
        if !answer.ends_with(b"\n") {
            sent.and(received)?;
        }
        if answer.is_empty() {
            let cause = "it closed the connection without an answer, and may have stopped";
            return Err(io::Error::new(ErrorKind::UnexpectedEof, cause));
        }
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn an_agent_that_ends_before_it_answers_is_not_taken_for_another_version() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        std::thread::spawn(move || {
            BufReader::new(listener.accept()?.0).read_line(&mut String::new())
        });
        let error = Client::new(socket).status().unwrap_err().to_string();
        assert!(error.contains("closed the connection without an answer"), "{error}");
    }
}
