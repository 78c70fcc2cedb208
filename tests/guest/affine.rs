//! When no CPU is free, a task that is woken synchronously waits for its waker's CPU.

use std::io::{self, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use giveway_lab::load::Echo;
use nix::sched::sched_getcpu;

use crate::support::*;

/// Passes a byte to another thread and back, and returns how often this one changed its CPU.
fn migrations_in(rounds: u32) -> Result<u32> {
    let (mut echo, mut cpu, mut migrations) = (Echo::start()?, sched_getcpu()?, 0);
    for _ in 0..rounds {
        echo.round_trip()?;
        migrations += u32::from(std::mem::replace(&mut cpu, sched_getcpu()?) != cpu);
    }
    Ok(migrations)
}

fn pairs_in(cgroup: &Cgroup, count: usize) -> Result<Vec<Process>> {
    (0..count).map(|_| cgroup.start("giveway-lab load ping-pong 100000000")).collect()
}

#[test]
fn threads_that_wake_each_other_seldom_migrate() -> Result<()> {
    let _agent = scheduler()?;
    let others = labelled("others", Class::Normal)?;
    let _pairs = pairs_in(&others, 6)?;
    assert_within("migrations in 5,000 rounds", migrations_in(5_000)?.into(), ..250.0);
    Ok(())
}

#[test]
fn weights_hold_roughly_between_cgroups_whose_threads_wake_each_other() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) = (labelled("heavy", Class::Normal)?, labelled("light", Class::Normal)?);
    heavy.set("cpu.weight", "300")?;
    let _pairs = (pairs_in(&heavy, 5)?, pairs_in(&light, 5)?);
    sleep(0.6);
    let [more, less] = cpus_used([&heavy, &light], 0.8)?;
    assert_within("the heavy cgroup's part", more / (more + less), 0.6..0.85);
    Ok(())
}

#[test]
fn a_task_whose_waker_runs_on_is_taken_by_the_first_cpu_that_comes_free() -> Result<()> {
    const ROUNDS: u32 = 40;
    let _agent = scheduler()?;
    let batch = labelled("batch", Class::Batch)?;
    let _spinners = batch.load("spin 4")?;
    let (start, us) = (Instant::now(), Duration::from_micros);
    let due = |round: u32| start + us(10_000) * (round + 5);
    let sleep_until = |time: Instant| thread::sleep(time.saturating_duration_since(Instant::now()));
    let spin_until = |time: Instant| while Instant::now() < time {};
    let (mut reader, mut writer) = io::pipe()?;
    let mut waits = thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for round in 0..ROUNDS {
                    sleep_until(due(round) - us(500));
                    spin_until(due(round) + us(500));
                }
            });
        }
        scope.spawn(move || {
            (0..ROUNDS).try_for_each(|round| {
                // The extra wake-up makes its last run a brief one.
                sleep_until(due(round) - us(2_000));
                sleep_until(due(round));
                writer.write_all(&[0]).map(|()| spin_until(due(round) + us(2_800)))
            })
        });
        let wait = |round| reader.read_exact(&mut [0]).map(|()| due(round).elapsed());
        (0..ROUNDS).map(wait).collect::<io::Result<Vec<_>>>()
    })?;
    waits.sort();
    assert_within(
        "the third longest wait, us",
        waits[waits.len() - 3].as_micros() as f64,
        ..1_000.0,
    );
    Ok(())
}
