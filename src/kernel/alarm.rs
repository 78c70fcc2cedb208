//! Lets a worker bring the next round forward.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// It is readable from when it is raised until it is taken.
#[derive(Clone)]
pub struct Alarm(Arc<(UnixStream, UnixStream)>);

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let (sender, receiver) = UnixStream::pair()?;
        sender.set_nonblocking(true).and(receiver.set_nonblocking(true))?;
        Ok(Alarm(Arc::new((sender, receiver))))
    }

    pub fn raise(&self) {
        let _ = (&self.0.0).write(&[0]);
    }

    pub fn take(&self) -> bool {
        (&self.0.1).read(&mut [0; 256]).is_ok()
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
