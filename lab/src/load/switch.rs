//! The cost of a context switch.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::thread;
use std::time::Instant;

use anyhow::Result;

/// A thread that sends back each byte that it gets. It ends when this is dropped.
pub struct Echo {
    requests: PipeWriter,
    answers: PipeReader,
}

impl Echo {
    /// The thread has the caller's affinity.
    pub fn start() -> io::Result<Echo> {
        let ((mut input, requests), (answers, mut output)) = (io::pipe()?, io::pipe()?);
        thread::spawn(move || {
            while input.read_exact(&mut [0]).and_then(|()| output.write_all(&[0])).is_ok() {}
        });
        Ok(Echo { requests, answers })
    }

    /// Sends a byte, and waits for it to come back.
    pub fn round_trip(&mut self) -> io::Result<()> {
        self.requests.write_all(&[0]).and_then(|()| self.answers.read_exact(&mut [0]))
    }
}

/// On one CPU, a round is two switches. The figure includes the pipe's read and write.
pub fn ping_pong(rounds: u32) -> Result<()> {
    let mut echo = Echo::start()?;
    let mut play = |rounds: u32| (0..rounds).try_for_each(|_| echo.round_trip());
    play(rounds / 10)?;
    let start = Instant::now();
    play(rounds)?;
    println!("{}", (start.elapsed() / (2 * rounds)).as_nanos());
    Ok(())
}
