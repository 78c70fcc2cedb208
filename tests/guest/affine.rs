//! When no CPU is free, a task that is woken synchronously waits for its waker's CPU.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use giveway_lab::load::Echo;
use nix::sched::sched_getcpu;

use crate::support::*;

/// Whether this thread is on another CPU than at its last call.
fn has_moved() -> bool {
    thread_local!(static LAST_CPU: Cell<Option<usize>> = const { Cell::new(None) });
    let cpu = sched_getcpu().ok();
    LAST_CPU.replace(cpu).is_some_and(|last| Some(last) != cpu)
}

/// Passes a byte to another thread and back, and returns how often this one changed its CPU.
fn migrations_in(rounds: u32) -> Result<u32> {
    let (mut echo, mut migrations) = (Echo::start()?, 0);
    for _ in 0..rounds {
        echo.round_trip()?;
        migrations += u32::from(has_moved());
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

fn has_moved_after(micros: u64) -> bool {
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros(micros) {
        std::hint::spin_loop();
    }
    has_moved()
}

/// A client keeps two servers busy. Every third request takes over a slice, as it seems to when a
/// hypervisor steals the CPU. Returns how often the three threads changed their CPUs.
fn migrations_of_pool(requests: u32) -> io::Result<u32> {
    let (mut answers, to_client) = io::pipe()?;
    let serve = |id: u8, mut input: io::PipeReader| {
        let mut migrations = 0;
        for micros in [700, 700, 5_000].into_iter().cycle() {
            if input.read(&mut [0])? == 0 {
                break;
            }
            migrations += u32::from(has_moved_after(micros));
            (&to_client).write_all(&[id])?;
        }
        io::Result::Ok(migrations)
    };
    thread::scope(|scope| {
        let (mut servers, mut connections, mut migrations) = (Vec::new(), Vec::new(), 0);
        for id in 0..2 {
            let (input, mut connection) = io::pipe()?;
            servers.push(scope.spawn(move || serve(id, input)));
            connection.write_all(&[0])?;
            connections.push(connection);
        }
        for _ in 0..requests {
            let mut id = [0];
            answers.read_exact(&mut id)?;
            migrations += u32::from(has_moved_after(300));
            connections[usize::from(id[0])].write_all(&[0])?;
        }
        drop(connections);
        let of_servers = servers.into_iter().map(|server| server.join().unwrap());
        Ok(migrations + of_servers.sum::<io::Result<u32>>()?)
    })
}

#[test]
fn threads_that_wake_each_other_seldom_migrate_when_some_runs_are_long() -> Result<()> {
    let _agent = scheduler()?;
    let pools = [(); 4].map(|()| thread::spawn(|| migrations_of_pool(500)));
    let migrations = pools.map(|pool| pool.join().unwrap()).into_iter().sum::<io::Result<u32>>()?;
    assert_within("migrations in 2,000 requests", migrations.into(), ..400.0);
    Ok(())
}

#[test]
fn weights_hold_roughly_between_cgroups_whose_threads_wake_each_other() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) = (labelled("heavy", Class::Normal)?, labelled("light", Class::Normal)?);
    heavy.set("cpu.weight", "300")?;
    let _pairs = (pairs_in(&heavy, 5)?, pairs_in(&light, 5)?);
    sleep(0.6);
    let [more, less] = cpus_used([&heavy, &light], 2.5)?;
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
