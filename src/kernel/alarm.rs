//! Wakes the agent's loop from another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

/// An eventfd, which is readable from when it is raised until it is taken.
#[derive(Clone)]
pub struct Alarm(Arc<OwnedFd>);

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        Ok(Alarm(eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?.into()))
    }

    pub fn raise(&self) {
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Returns whether it had been raised.
    pub fn take(&self) -> bool {
        rustix::io::read(self, &mut [0; size_of::<u64>()]).is_ok()
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
