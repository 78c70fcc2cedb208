//! Settings whose writes can block, kept up to date by a worker.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use giveway_common::{lock, try_lock};

use super::worker::{DISK_TIMEOUT, Worker};

/// A task that has run for this long counts as failed, until it ends.
const OVERDUE: Duration = Duration::from_secs(5);

type Outcome = Result<(), String>;

/// It owns some state, and runs one task on it at a time. No task is queued behind one that is stuck.
pub struct Reconciler<S> {
    worker: Worker,
    state: Arc<Mutex<S>>,
    running: Option<RunningTask>,
    outcome: Outcome,
}

struct RunningTask {
    overdue_at: Instant,
    outcome: Receiver<Outcome>,
}

impl<S: Send + 'static> Reconciler<S> {
    pub fn start(name: &'static str, state: S) -> io::Result<Reconciler<S>> {
        let worker = Worker::start(name, 1, DISK_TIMEOUT)?;
        Ok(Reconciler { worker, state: Arc::new(state.into()), running: None, outcome: Ok(()) })
    }

    /// `None` while a task has it.
    pub fn state(&self) -> Option<MutexGuard<'_, S>> {
        try_lock(&self.state)
    }

    /// Starts the task, unless an earlier one still runs. With no `timeout`, it returns the latest
    /// outcome. With one, it returns this task's, or else fails.
    pub fn reconcile(
        &mut self,
        timeout: Duration,
        task: impl FnOnce(&mut S) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.wait(timeout);
        if self.running.is_none() {
            let (state, (sender, outcome)) = (Arc::clone(&self.state), mpsc::channel());
            self.worker.try_submit(move || {
                let outcome = task(&mut lock(&state));
                let _ = sender.send(outcome.map_err(|error| format!("{error:#}")));
            });
            self.running = Some(RunningTask { overdue_at: Instant::now() + OVERDUE, outcome });
            self.wait(timeout);
        }
        let is_overdue =
            |task: &RunningTask| !timeout.is_zero() || Instant::now() >= task.overdue_at;
        match self.running.as_ref().is_some_and(is_overdue) {
            true => Err(anyhow!("the kernel does not answer")),
            false => self.outcome.clone().map_err(anyhow::Error::msg),
        }
    }

    fn wait(&mut self, timeout: Duration) {
        self.outcome = match self.running.as_ref().map(|task| task.outcome.recv_timeout(timeout)) {
            None | Some(Err(RecvTimeoutError::Timeout)) => return,
            Some(Err(RecvTimeoutError::Disconnected)) => Err("the agent has a bug".into()),
            Some(Ok(outcome)) => outcome,
        };
        self.running = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn a_task_that_hangs_is_a_failure_and_its_late_outcome_is_not_lost() -> Result<()> {
        let (mut counter, (release, blocked)) = (Reconciler::start("test", 0)?, mpsc::channel());
        let count = |count: &mut u32| {
            *count += 1;
            Ok(())
        };
        counter.reconcile(Duration::ZERO, move |_| blocked.recv()?)?;
        counter.running.as_mut().unwrap().overdue_at = Instant::now();
        let error = counter.reconcile(Duration::ZERO, count).unwrap_err();
        assert_eq!(error.to_string(), "the kernel does not answer");

        release.send(Err(anyhow!("a slow failure")))?;
        counter.wait(LONG);
        let (release, blocked) = mpsc::channel();
        let error = counter.reconcile(Duration::ZERO, move |_| blocked.recv()?).unwrap_err();
        assert_eq!(error.to_string(), "a slow failure");
        assert!(counter.reconcile(Duration::from_millis(1), count).is_err(), "a stop is not clean");

        release.send(Ok(()))?;
        counter.reconcile(LONG, count)?;
        assert_eq!(counter.state().as_deref(), Some(&1));
        Ok(())
    }
}
