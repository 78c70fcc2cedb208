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
pub enum Command {
    Status(Detail),
    Explain,
    Sync,
    Reload,
    /// The config file has been read.
    Configure,
    Report,
    Policy(Policy),
}

type Envelope = (Command, mpsc::Sender<Response>);

/// The servers' end.
pub struct CommandSender {
    commands: mpsc::Sender<Envelope>,
    wakeup: UnixStream,
    shared: Mutex<Vec<(Command, Instant, Arc<Response>)>>,
}

/// The loop's end. It is readable when commands are waiting.
pub struct CommandReceiver {
    commands: mpsc::Receiver<Envelope>,
    wakeup: UnixStream,
}

impl CommandSender {
    pub fn open() -> Result<(Arc<CommandSender>, CommandReceiver)> {
        let (sender, receiver) = mpsc::channel();
        let (ringer, listener) = UnixStream::pair()?;
        listener.set_nonblocking(true)?;
        let commands = CommandSender { commands: sender, wakeup: ringer, shared: Mutex::default() };
        Ok((Arc::new(commands), CommandReceiver { commands: receiver, wakeup: listener }))
    }

    pub fn ask(&self, command: Command) -> Response {
        let (reply, answer) = mpsc::channel();
        if self.commands.send((command, reply)).is_ok() {
            let _ = (&self.wakeup).write(&[0]);
        }
        answer.recv().unwrap_or_else(|_| Response::Error("giveway is stopping".into()))
    }

    /// An answer that may be up to a second old.
    pub fn ask_shared(&self, command: Command) -> Arc<Response> {
        let mut shared = lock(&self.shared);
        shared.retain(|(_, made, _)| made.elapsed() < SHARED_FOR);
        if let Some((.., response)) = shared.iter().find(|(asked, ..)| *asked == command) {
            return Arc::clone(response);
        }
        let response = Arc::new(self.ask(command.clone()));
        shared.push((command, Instant::now(), Arc::clone(&response)));
        response
    }
}

impl CommandReceiver {
    pub fn take(&self) -> Vec<Envelope> {
        let _ = (&self.wakeup).read(&mut [0; 256]);
        self.commands.try_iter().collect()
    }
}

impl AsFd for CommandReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}
