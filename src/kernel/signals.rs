//! The signals that would end this process. Take them before any thread starts, so that all inherit the mask.

use std::sync::mpsc::{self, Receiver};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// Asks the agent to end, and to leave everything in force for the next.
pub const HAND_OVER: Signal = Signal::SIGUSR2;

fn block(more: Option<Signal>) -> Result<SigSet> {
    let usual = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP];
    let signals = SigSet::from_iter(usual.into_iter().chain(more));
    Ok(signals.thread_block().map(|()| signals)?)
}

pub fn take_over() -> Result<SignalFd> {
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    Ok(SignalFd::with_flags(&block(Some(HAND_OVER))?, flags)?)
}

/// Tells of the first. A second ends the process, which may be stuck behind a reader.
pub fn listen() -> Result<Receiver<()>> {
    let (signals, (sender, first)) = (block(None)?, mpsc::channel());
    std::thread::spawn(move || {
        let _ = signals.wait().map(|_| sender.send(()));
        signals.wait().map(|second| std::process::exit(128 + second as i32))
    });
    Ok(first)
}
