//! A task that is pinned beside its waker runs in its place, but only if the waker would have slept.

use std::io::{self, Write};
use std::thread;

use giveway_lab::load::Echo;
use nix::sys::resource::{Usage, UsageWho, getrusage};

use crate::support::*;

/// Does some work on a thread that is pinned, as the threads that it starts are. Returns how often
/// the threads of this process slept meanwhile, and how often they were preempted.
fn switches_in(work: fn() -> io::Result<()>) -> Result<[f64; 2]> {
    let pinned = move || {
        confine_this_thread(1..2)?;
        let before = getrusage(UsageWho::RUSAGE_SELF)?;
        work()?;
        let after = getrusage(UsageWho::RUSAGE_SELF)?;
        let counts = [Usage::voluntary_context_switches, Usage::involuntary_context_switches];
        Ok(counts.map(|count| (count(&after) - count(&before)) as f64))
    };
    thread::spawn(pinned).join().expect("the thread has not panicked")
}

#[test]
fn a_round_trip_takes_one_sleep_and_not_two() -> Result<()> {
    let _agent = scheduler()?;
    let [sleeps, _] = switches_in(|| {
        let mut echo = Echo::start()?;
        (0..4_000).try_for_each(|_| echo.round_trip())
    })?;
    assert_within("sleeps for each round", sleeps / 4_000.0, 0.9..1.2);
    Ok(())
}

#[test]
fn a_writer_still_fills_its_pipe_before_the_reader_runs() -> Result<()> {
    let _agent = scheduler()?;
    let [sleeps, preemptions] = switches_in(|| {
        let (mut reader, mut writer) = io::pipe()?;
        thread::spawn(move || io::copy(&mut reader, &mut io::sink()));
        (0..4_000).try_for_each(|_| writer.write_all(&[0; 1024]))
    })?;
    assert_within("switches in 4,000 writes", sleeps + preemptions, ..400.0);
    Ok(())
}
