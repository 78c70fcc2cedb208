//! One guest in lockstep or one simulation fills one core, so as many run at once as there are cores.

use std::sync::Mutex;
use std::thread;

/// Does each job, starting them in order, and returns the results in that order.
pub fn on_every_core<J: Sync, R: Send>(jobs: &[J], work: impl Fn(&J) -> R + Sync) -> Vec<R> {
    const GUESTS_MAX: usize = 4;
    let queue = Mutex::new(jobs.iter().enumerate());
    let next = || queue.lock().ok()?.next();
    let worker =
        || std::iter::from_fn(next).map(|(index, job)| (index, work(job))).collect::<Vec<_>>();
    let cores = thread::available_parallelism().map_or(1, usize::from).min(GUESTS_MAX);
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(worker)).collect();
        let joined = workers.into_iter().map(|worker| worker.join());
        joined
            .flat_map(|done| done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
