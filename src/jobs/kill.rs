//! Signals a job, or kills it and learns whether that worked.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroI32;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::kernel::{Dir, View};
use crate::model::{Failure, Id, Step};

/// Freeing much memory takes a while.
const DYING: Duration = Duration::from_secs(5);
/// How many descriptors are open at once.
const CHUNK: usize = 256;

#[derive(Default)]
pub struct Kills {
    /// When each job was first killed, and the threads that it had at the last kill.
    dying: BTreeMap<Id, (Instant, Vec<i32>)>,
}

impl Kills {
    /// Kills these. Returns each kill that failed now, or that its job has outlived.
    pub fn reconcile<'a>(
        &mut self,
        view: View,
        jobs: impl Iterator<Item = &'a Id>,
    ) -> Vec<Failure> {
        let mut failures = Vec::new();
        for &id in jobs.filter(|&&id| view.may_restrain(id)) {
            let Some(top) = view.live_dir(id) else { continue };
            let dirs = view.subtree_dirs(id);
            let outcome = top
                .write("cgroup.kill", "1")
                .and(dirs.iter().try_for_each(|dir| send(dir, Target::Threads, libc::SIGKILL)));
            self.dying.entry(id).or_insert((Instant::now(), Vec::new())).1 = threads_of(&dirs);
            let error = outcome.err().filter(|_| view.live_dir(id).is_some());
            failures.extend(error.map(|error| Failure::new(Step::Kill, &error).in_cgroup(id)));
        }
        self.dying.retain(|&id, (since, killed)| {
            if since.elapsed() < DYING {
                return true;
            }
            let Some(dir) = view.live_dir(id) else { return false };
            let left = threads_of(&view.subtree_dirs(id));
            killed.retain(|thread| left.binary_search(thread).is_ok());
            let cause = anyhow!("{dir} has outlived its kill: a thread is stuck in the kernel");
            failures.extend(killed.first().map(|_| Failure::new(Step::Kill, &cause).in_cgroup(id)));
            !killed.is_empty()
        });
        failures
    }
}

fn threads_of(dirs: &[Dir]) -> Vec<i32> {
    let mut threads = Vec::from_iter(dirs.iter().flat_map(Dir::threads));
    threads.sort_unstable();
    threads
}

/// Sends a signal to each process. A stopped one is continued, so that it can act on it.
pub fn signal(dirs: &[Dir], signal: i32) -> Result<()> {
    let both =
        |dir| send(dir, Target::Processes, signal).and(send(dir, Target::Processes, libc::SIGCONT));
    dirs.iter().map(both).fold(Ok(()), Result::and)
}

#[derive(Clone, Copy)]
enum Target {
    Processes,
    /// `cgroup.kill` passes over a process whose main thread has exited.
    Threads,
}

/// A task is signalled only if it is still in the cgroup once its pidfd is open, so that a reused id
/// cannot hit a stranger.
fn send(dir: &Dir, target: Target, signal: i32) -> Result<()> {
    let (list, flags): (fn(&Dir) -> Vec<i32>, _) = match target {
        Target::Processes => (Dir::processes, PidfdFlags::empty()),
        Target::Threads => (Dir::threads, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD)),
    };
    let signal = NonZeroI32::new(signal).context("0 is not a signal")?;
    // SAFETY: it goes to other programs, so it cannot upset this one's C library.
    let signal = unsafe { Signal::from_raw_nonzero_unchecked(signal) };
    let open = |&id: &i32| Some((id, pidfd_open(Pid::from_raw(id)?, flags).ok()?));
    for chunk in list(dir).chunks(CHUNK) {
        let pidfds = Vec::from_iter(chunk.iter().filter_map(open));
        let members = BTreeSet::from_iter(list(dir));
        for (id, pidfd) in pidfds.iter().filter(|(id, _)| members.contains(id)) {
            match pidfd_send_signal(pidfd, signal) {
                Ok(()) | Err(Errno::SRCH) => {}
                Err(error) => return Err(anyhow!("cannot signal task {id} of {dir}: {error}")),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::fake::FakeKernel;
    use crate::workloads::classify;

    #[test]
    fn a_kill_that_the_kernel_refuses_is_reported() {
        let mut kernel = FakeKernel::with(&["/job batch"]);
        kernel.classes = classify(&kernel.tree, &[]);
        let (job, mut kills) = (kernel.id("/job"), Kills::default());
        assert_eq!(kills.reconcile(kernel.view(), [job].iter()), []);
        kernel.break_file("/job", "cgroup.kill");
        let failure = kills.reconcile(kernel.view(), [job].iter()).remove(0);
        assert_eq!((failure.step, failure.cgroup), (Step::Kill, Some(job)));
    }
}
