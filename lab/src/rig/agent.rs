//! A running `giveway run`.

use std::fs;

use anyhow::{Result, bail};
use giveway_api::{Client, ClientError, Explanation, Status};
use tempfile::NamedTempFile;

use super::{Process, wait_until};
use crate::command::command;

/// Stopped with SIGTERM when dropped.
pub struct Agent {
    /// The process.
    pub process: Process,
    log: NamedTempFile,
}

impl Agent {
    /// Runs `giveway run ARGUMENTS`, and waits until it answers.
    pub fn start(arguments: &str) -> Result<Agent> {
        Agent::start_with(command(&format!("giveway run {arguments}")))
    }

    /// As `start`, for a command that ends up as the agent.
    pub fn start_with(mut command: std::process::Command) -> Result<Agent> {
        // Its decisions are then all its own.
        let _ = fs::remove_file("/var/lib/giveway/decisions.json");
        let log = NamedTempFile::new()?;
        let mut agent = Agent { process: Process::start(command.stderr(log.reopen()?))?, log };
        wait_until("the agent to answer", || match (agent.process.ended()?, client().status()) {
            (Some(exit), _) => bail!("the agent ended ({exit}): {}", agent.log()),
            (None, Ok(status)) => Ok(status.agent.pid == agent.process.pid()),
            (None, Err(ClientError::NotRunning)) => Ok(false),
            (None, Err(error)) => bail!("{error}: {}", agent.log()),
        })?;
        Ok(agent)
    }

    /// Its status, with histograms.
    pub fn status(&self) -> Result<Status> {
        Ok(client().status_with_histograms()?)
    }

    /// Its controller's reasons.
    pub fn explain(&self) -> Result<Explanation> {
        Ok(client().explain()?)
    }

    /// Makes it read its config again.
    pub fn reload(&self) -> Result<()> {
        Ok(client().reload()?)
    }

    /// Returns once every label is in force.
    pub fn sync(&self) -> Result<()> {
        Ok(client().sync()?)
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap_or_default()
    }
}

fn client() -> Client {
    Client::default().with_timeout(super::TIMEOUT)
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.stop();
    }
}
