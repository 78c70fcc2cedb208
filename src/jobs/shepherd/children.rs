//! The shepherd's children, which include every orphan of its job, and the signals that it waits for.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, wait};

use super::EVICT;
use crate::jobs::spool::Ending;

pub struct Children {
    signals: SignalFd,
    /// The first request that the job leave.
    request: Option<Signal>,
    /// The child whose ending matters, and that ending.
    followed: Option<(Pid, Option<Ending>)>,
    /// The same for a helper.
    helper: Option<(Pid, Option<Ending>)>,
}

impl Children {
    /// Call it before any thread starts.
    pub fn adopt() -> Result<Children> {
        let set = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, EVICT]);
        set.thread_block()?;
        nix::sys::prctl::set_child_subreaper(true)?;
        let signals = SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Children { signals, request: None, followed: None, helper: None })
    }

    pub fn follow(&mut self, pid: Pid) {
        self.followed = Some((pid, None));
    }

    pub fn follow_helper(&mut self, pid: Pid) {
        self.helper = Some((pid, None));
    }

    /// Its id cannot have been reused, as it has not been reaped.
    pub fn signal_followed(&self, signal: Signal) {
        if let Some((pid, None)) = self.followed {
            let _ = kill(pid, signal);
        }
    }

    pub fn ending(&mut self) -> Option<Ending> {
        self.reap();
        self.followed.as_ref()?.1.clone()
    }

    /// Waits for the followed child to end, unless a request or the deadline comes first.
    pub fn wait_or_request(&mut self, deadline: Option<Instant>) -> Option<Signal> {
        while self.ending().is_none() {
            if self.request.is_some() || deadline.is_some_and(|at| Instant::now() >= at) {
                return self.request.take();
            }
            self.sleep(deadline);
        }
        None
    }

    /// Returns the helper's ending, if it has one by then.
    pub fn wait_for_helper(&mut self, deadline: Instant) -> Option<Ending> {
        loop {
            self.reap();
            let ending = self.helper.as_ref()?.1.clone();
            if ending.is_some() || Instant::now() >= deadline {
                return ending;
            }
            self.sleep(Some(deadline));
        }
    }

    /// Returns whether all had ended by then.
    pub fn wait_for_all(&mut self, deadline: Instant) -> bool {
        while self.reap() {
            if Instant::now() >= deadline {
                return false;
            }
            self.sleep(Some(deadline));
        }
        true
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => (Pid::from_raw(pid.as_raw_pid()), status),
                other => return other.is_ok(),
            };
            let ending = status
                .exit_status()
                .map(Ending::Exited)
                .or(status.terminating_signal().map(Ending::Signalled));
            for child in [&mut self.followed, &mut self.helper].into_iter().flatten() {
                if *child == (pid, None) {
                    child.1.clone_from(&ending);
                }
            }
        }
    }

    fn sleep(&mut self, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map(|left| left.as_millis().min(60_000) as u16 + 1);
        let _ = poll(
            &mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)],
            PollTimeout::from(timeout),
        );
        while let Ok(Some(info)) = self.signals.read_signal() {
            let signal = Signal::try_from(info.ssi_signo as i32).ok();
            self.request = self.request.or(signal.filter(|&signal| signal != Signal::SIGCHLD));
        }
    }
}
