//! Threads for whatever can block, such as a file system or another process's memory. The agent's
//! loop hands them tasks and never waits. One that is stuck is reported and replaced.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use giveway_common::lock;
use nix::sys::signal::SigSet;

type Task = Box<dyn FnOnce() + Send>;

/// For a task that waits on a disk, which batch may have flooded.
pub const DISK_TIMEOUT: Duration = Duration::from_secs(30);
/// A stuck thread cannot be ended, so each worker leaves only this many behind.
const STUCK_MAX: usize = 64;

static WORKERS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// Its thread ends when it is dropped, after the tasks that wait.
pub struct Worker {
    shared: Arc<Shared>,
    backlog: usize,
}

struct Shared {
    name: &'static str,
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Task>,
    busy_since: Option<Instant>,
    /// Counts the threads so far. Only the newest takes tasks.
    generation: u64,
    stuck: usize,
    has_panicked: bool,
    is_closed: bool,
}

impl Worker {
    /// Up to `backlog` tasks may wait. One that runs for longer than `timeout` counts as stuck.
    pub fn start(name: &'static str, backlog: usize, timeout: Duration) -> io::Result<Worker> {
        let shared =
            Arc::new(Shared { name, timeout, state: Mutex::default(), changed: Condvar::new() });
        shared.spawn(0)?;
        lock(&WORKERS).push(Arc::downgrade(&shared));
        Ok(Worker { shared, backlog })
    }

    /// Returns false, and drops the task, if too many are waiting.
    pub fn try_submit(&self, task: impl FnOnce() + Send + 'static) -> bool {
        let mut state = lock(&self.shared.state);
        let has_room = state.queue.len() < self.backlog + usize::from(state.busy_since.is_none());
        if has_room {
            state.queue.push_back(Box::new(task));
            drop(state);
            self.shared.changed.notify_all();
        }
        has_room
    }

    /// Returns whether all tasks so far were done in time.
    pub fn wait_idle(&self, timeout: Duration) -> bool {
        let has_work = |state: &mut State| state.busy_since.is_some() || !state.queue.is_empty();
        let waited =
            self.shared.changed.wait_timeout_while(lock(&self.shared.state), timeout, has_work);
        !has_work(&mut waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closed = true;
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn spawn(self: &Arc<Self>, generation: u64) -> io::Result<()> {
        let shared = Arc::clone(self);
        thread::Builder::new()
            .name(self.name.into())
            .spawn(move || shared.work(generation))
            .map(drop)
    }

    fn work(&self, generation: u64) {
        // Signals are the loop's.
        let _ = SigSet::all().thread_block();
        let is_idle = |state: &mut State| state.queue.is_empty() && !state.is_closed;
        loop {
            let waited = self.changed.wait_while(lock(&self.state), is_idle);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(task) = state.queue.pop_front() else { return };
            state.busy_since = Some(Instant::now());
            drop(state);
            let has_panicked = catch_unwind(AssertUnwindSafe(task)).is_err();
            let mut state = lock(&self.state);
            if state.generation != generation {
                state.stuck -= 1;
                return;
            }
            (state.busy_since, state.has_panicked) = (None, has_panicked);
            self.changed.notify_all();
        }
    }

    fn supervise(self: &Arc<Self>) -> Option<String> {
        let (mut state, name) = (lock(&self.state), self.name);
        let is_overdue = state.busy_since.is_some_and(|since| since.elapsed() > self.timeout);
        if is_overdue && (state.stuck == STUCK_MAX || self.spawn(state.generation + 1).is_err()) {
            return Some(format!("the thread {name} is stuck, and cannot be replaced again"));
        } else if is_overdue {
            (state.generation, state.stuck, state.busy_since) =
                (state.generation + 1, state.stuck + 1, None);
        }
        match (state.stuck, state.has_panicked) {
            (0, false) => None,
            (0, true) => Some(format!("the thread {name} has met a bug, and has started again")),
            _ => Some(format!("the thread {name} is stuck, and another has taken its place")),
        }
    }
}

/// Replaces each thread that is stuck. Returns what is wrong with any worker.
pub fn supervise() -> Vec<String> {
    let mut workers = lock(&WORKERS);
    workers.retain(|worker| worker.strong_count() > 0);
    workers.iter().filter_map(|worker| worker.upgrade()?.supervise()).collect()
}

/// A worker that is given the same kind of task again and again, and its latest result.
pub struct Latest<T> {
    worker: Worker,
    result: Arc<Mutex<Option<T>>>,
}

impl<T: Clone + Send + 'static> Latest<T> {
    pub fn start(name: &'static str) -> io::Result<Latest<T>> {
        Ok(Latest { worker: Worker::start(name, 0, DISK_TIMEOUT)?, result: Arc::default() })
    }

    /// Starts the task, unless an earlier one still runs. Returns the latest result, however late
    /// that came.
    pub fn refresh(&self, task: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let slot = Arc::clone(&self.result);
        self.worker.try_submit(move || {
            let result = task();
            *lock(&slot) = Some(result);
        });
        lock(&self.result).clone()
    }
}

/// A fact about the host that seldom changes and can be slow to find out. A worker keeps it fresh.
pub struct Periodic<T> {
    worker: Worker,
    value: Arc<Mutex<T>>,
    due_at: Instant,
}

impl<T: Clone + Send + 'static> Periodic<T> {
    const PERIOD: Duration = Duration::from_secs(5);

    pub fn start(name: &'static str, value: T) -> io::Result<Periodic<T>> {
        let worker = Worker::start(name, 1, DISK_TIMEOUT)?;
        Ok(Periodic { worker, value: Arc::new(value.into()), due_at: Instant::now() })
    }

    pub fn get(&self) -> T {
        lock(&self.value).clone()
    }

    /// Makes the next `refresh` due at once.
    pub fn expire(&mut self) {
        self.due_at = Instant::now();
    }

    /// Has the worker find the value out again from a copy of `input`, if that is due.
    pub fn refresh<I: Clone + Send + 'static>(&mut self, input: &I, find: fn(&I) -> T) {
        if Instant::now() >= self.due_at {
            self.due_at = Instant::now() + Self::PERIOD;
            let (slot, input) = (Arc::clone(&self.value), input.clone());
            self.worker.try_submit(move || {
                let value = find(&input);
                *lock(&slot) = value;
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn a_stuck_thread_is_reported_and_replaced_until_it_comes_back() {
        let worker = Worker::start("test", 1, Duration::ZERO).unwrap();
        let ((release, blocked), (begin, begun)) = (mpsc::channel::<()>(), mpsc::channel());
        worker.try_submit(move || _ = (begin.send(()), blocked.recv()));
        begun.recv().unwrap();
        assert!(
            worker.try_submit(|| ())
                && !worker.try_submit(|| ())
                && !worker.wait_idle(Duration::ZERO)
        );
        assert!(worker.shared.supervise().unwrap().contains("another has taken its place"));
        assert!(worker.wait_idle(LONG), "the task that waited is done");
        drop(release);
        while worker.shared.supervise().is_some() {
            thread::yield_now();
        }
    }

    #[test]
    fn a_panic_is_reported_and_the_next_task_runs() {
        let worker = Worker::start("test", 1, LONG).unwrap();
        assert!(worker.try_submit(|| panic!("on purpose")) && worker.wait_idle(LONG));
        assert!(worker.shared.supervise().unwrap().contains("has met a bug"));
        assert!(worker.try_submit(|| ()) && worker.wait_idle(LONG));
        assert_eq!(worker.shared.supervise(), None);
    }

    #[test]
    fn a_result_that_comes_late_is_not_lost() {
        let (latest, (release, blocked)) = (Latest::start("test").unwrap(), mpsc::channel());
        assert_eq!(latest.refresh(move || blocked.recv().unwrap()), None);
        assert_eq!(latest.refresh(|| "dropped"), None);
        release.send("slow failure").unwrap();
        assert!(latest.worker.wait_idle(LONG));
        let (_release, blocked) = mpsc::channel();
        let next = move || blocked.recv().unwrap_or("");
        assert_eq!(latest.refresh(next), Some("slow failure"));
    }
}
