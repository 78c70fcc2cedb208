//! The cost of a context switch.

use std::io::{self, Read, Write};
use std::thread;
use std::time::Instant;

use anyhow::Result;

/// On one CPU, a round is two switches. The figure includes the pipe's read and write.
pub fn ping_pong(rounds: u32) -> Result<()> {
    let ((mut ping_out, mut ping_in), (mut pong_out, mut pong_in)) = (io::pipe()?, io::pipe()?);
    thread::spawn(move || {
        while ping_out.read_exact(&mut [0]).and_then(|()| pong_in.write_all(&[0])).is_ok() {}
    });
    let mut play = |rounds: u32| {
        (0..rounds)
            .try_for_each(|_| ping_in.write_all(&[0]).and_then(|()| pong_out.read_exact(&mut [0])))
    };
    play(rounds / 10)?;
    let start = Instant::now();
    play(rounds)?;
    println!("{}", (start.elapsed() / (2 * rounds)).as_nanos());
    Ok(())
}
