//! Carries commands from the servers' threads to the agent's loop.

use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use giveway_api::{Policy, Response};
use giveway_common::lock;

use super::Detail;

/// However many ask, those who are not root cost the loop one status in this time.
const SHARED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub enum Errand {
    Status(Detail),
    Explain,
    Sync,
    Reload,
    /// The config file has been read.
    Configure,
    Report,
    Policy(Policy),
}

type Letter = (Errand, mpsc::Sender<Response>);

/// The servers' end.
pub struct Desk {
    letters: mpsc::Sender<Letter>,
    bell: UnixStream,
    shared: Mutex<Vec<(Errand, Instant, Arc<Response>)>>,
}

/// The loop's end. It is readable when commands are waiting.
pub struct Inbox {
    letters: mpsc::Receiver<Letter>,
    bell: UnixStream,
}

impl Desk {
    pub fn open() -> Result<(Arc<Desk>, Inbox)> {
        let (sender, receiver) = mpsc::channel();
        let (ringer, listener) = UnixStream::pair()?;
        listener.set_nonblocking(true)?;
        let desk = Desk { letters: sender, bell: ringer, shared: Mutex::default() };
        Ok((Arc::new(desk), Inbox { letters: receiver, bell: listener }))
    }

    pub fn ask(&self, errand: Errand) -> Response {
        let (reply, answer) = mpsc::channel();
        if self.letters.send((errand, reply)).is_ok() {
            let _ = (&self.bell).write(&[0]);
        }
        answer.recv().unwrap_or_else(|_| Response::Error("giveway is stopping".into()))
    }

    /// An answer that may be up to a second old.
    pub fn ask_shared(&self, errand: Errand) -> Arc<Response> {
        let mut shared = lock(&self.shared);
        shared.retain(|(_, made, _)| made.elapsed() < SHARED_FOR);
        if let Some((.., response)) = shared.iter().find(|(asked, ..)| *asked == errand) {
            return Arc::clone(response);
        }
        let response = Arc::new(self.ask(errand.clone()));
        shared.push((errand, Instant::now(), Arc::clone(&response)));
        response
    }
}

impl Inbox {
    pub fn take(&self) -> Vec<Letter> {
        let _ = (&self.bell).read(&mut [0; 256]);
        self.letters.try_iter().collect()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
