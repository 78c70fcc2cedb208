//! The signals that would end this process. Take them before any thread starts, so that all inherit the mask.

use std::sync::mpsc::{self, Receiver};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

fn block() -> Result<SigSet> {
    let signals =
        SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP]);
    Ok(signals.thread_block().map(|()| signals)?)
}

pub fn take_over() -> Result<SignalFd> {
    Ok(SignalFd::with_flags(&block()?, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// Tells of the first. A second ends the process, which may be stuck behind a reader.
pub fn listen() -> Result<Receiver<()>> {
    let (signals, (sender, first)) = (block()?, mpsc::channel());
    std::thread::spawn(move || {
        let _ = signals.wait().map(|_| sender.send(()));
        signals.wait().map(|second| std::process::exit(128 + second as i32))
    });
    Ok(first)
}
