//! Carries commands from the servers' threads to the agent's loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use giveway_api::{Policy, Response};
use giveway_common::lock;

use super::Detail;
use crate::kernel::Alarm;
use crate::model::Id;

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
    Trial {
        service: Id,
        is_paused: bool,
    },
}

type Envelope = (Command, mpsc::Sender<Response>);

/// The servers' end.
pub struct CommandSender {
    commands: mpsc::Sender<Envelope>,
    wakeup: Alarm,
    shared: Mutex<Vec<(Command, Instant, Arc<Response>)>>,
}

/// The loop's end. It is readable when commands are waiting.
pub struct CommandReceiver {
    commands: mpsc::Receiver<Envelope>,
    wakeup: Alarm,
}

impl CommandSender {
    pub fn open() -> Result<(Arc<CommandSender>, CommandReceiver)> {
        let (sender, receiver) = mpsc::channel();
        let wakeup = Alarm::new()?;
        let commands =
            CommandSender { commands: sender, wakeup: wakeup.clone(), shared: Mutex::default() };
        Ok((Arc::new(commands), CommandReceiver { commands: receiver, wakeup }))
    }

    pub fn ask(&self, command: Command) -> Response {
        let (reply, answer) = mpsc::channel();
        if self.commands.send((command, reply)).is_ok() {
            self.wakeup.raise();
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
        self.wakeup.take();
        self.commands.try_iter().collect()
    }
}

impl AsFd for CommandReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}
