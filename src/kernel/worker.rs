//! A thread for chores that can block, such as writing to a disk that batch has flooded.

use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::time::{Duration, Instant};
use std::{io, thread};

type Chore = Box<dyn FnOnce() + Send>;

const RETRY: Duration = Duration::from_millis(10);

pub struct Worker(SyncSender<Chore>);

impl Worker {
    pub fn start(name: &str, backlog: usize) -> io::Result<Worker> {
        let (sender, chores) = mpsc::sync_channel::<Chore>(backlog);
        thread::Builder::new()
            .name(name.into())
            .spawn(|| chores.into_iter().for_each(|chore| chore()))?;
        Ok(Worker(sender))
    }

    /// Returns false, and drops the chore, if too many are waiting.
    pub fn offer(&self, chore: impl FnOnce() + Send + 'static) -> bool {
        self.0.try_send(Box::new(chore)).is_ok()
    }

    /// Returns its result, if that comes in time. Otherwise it is done later, or dropped if it
    /// found no place among those that wait.
    pub fn within<T: Send + 'static>(
        &self,
        patience: Duration,
        chore: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (start, (done, result)) = (Instant::now(), mpsc::channel());
        let mut chore: Chore = Box::new(move || _ = done.send(chore()));
        while let Err(TrySendError::Full(refused)) = self.0.try_send(chore) {
            thread::sleep(patience.checked_sub(start.elapsed())?.min(RETRY));
            chore = refused;
        }
        result.recv_timeout(patience.saturating_sub(start.elapsed())).ok()
    }

    /// Returns whether all chores so far were done in time.
    pub fn finish(&self, patience: Duration) -> bool {
        self.within(patience, || ()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_covers_the_wait_for_a_place() {
        let (worker, (release, blocked)) =
            (Worker::start("test", 1).unwrap(), mpsc::channel::<()>());
        let (begin, begun) = mpsc::channel();
        worker.offer(move || _ = (begin.send(()), blocked.recv()));
        begun.recv().unwrap();
        assert!(worker.offer(|| ()) && !worker.offer(|| ()));
        assert_eq!(worker.within(RETRY, || 1), None);
        thread::spawn(move || {
            thread::sleep(5 * RETRY);
            drop(release);
        });
        assert_eq!(worker.within(Duration::from_secs(60), || 2), Some(2));
    }
}
