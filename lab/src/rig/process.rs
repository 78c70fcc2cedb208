//! A child process that does not outlive its handle.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::wait_for;

/// Killed when dropped.
pub struct Process {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl Process {
    /// Starts a command whose output goes where the command says.
    pub fn start(command: &mut Command) -> Result<Process> {
        let mut child = command
            .stdin(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        Ok(Process { stdout: child.stdout.take().map(BufReader::new), child })
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    /// The next line that it prints.
    pub fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.stdout.as_mut().context("its output is not piped")?.read_line(&mut line)?;
        ensure!(!line.is_empty(), "process {} ended early: {}", self.child.id(), self.wait()?);
        Ok(line.trim_end().to_owned())
    }

    /// The next line that it prints, as JSON.
    pub fn result<T: serde::de::DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(&self.line()?)?)
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("a process to end", || self.ended())
    }

    /// Asks it to stop, and waits until it has.
    pub fn stop(&mut self) -> Result<ExitStatus> {
        if self.ended()?.is_none() {
            self.signal(Signal::SIGTERM)?;
            self.signal(Signal::SIGCONT)?;
        }
        self.wait()
    }
}

impl Drop for Process {
    /// A task needs a CPU to die, and its rivals may be dropped later, so this does not wait.
    fn drop(&mut self) {
        let _ = self.child.kill();
        if let (Ok(None), Ok(pid)) = (self.child.try_wait(), self.child.id().try_into()) {
            std::thread::spawn(move || nix::sys::wait::waitpid(Pid::from_raw(pid), None));
        }
    }
}
