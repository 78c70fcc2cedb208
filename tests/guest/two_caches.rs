//! One NUMA node with two last-level caches. CPUs 0 to 2 share one, and CPUs 3 to 5 the other.

use std::io::{self, Read, Write};
use std::thread;

use nix::sched::sched_getcpu;

use crate::support::*;

/// Where a thread that last ran on CPU 5 answers one on CPU 0, after ten requests through a pipe.
fn answering_cpu() -> Result<u8> {
    let ((mut input, mut requests), (mut answers, mut output)) = (io::pipe()?, io::pipe()?);
    let server = thread::spawn(move || -> Result<()> {
        confine_this_thread(5..6)?;
        confine_this_thread(0..6)?;
        while input.read_exact(&mut [0]).is_ok() {
            output.write_all(&[sched_getcpu()?.try_into()?])?;
        }
        Ok(())
    });
    let client = thread::spawn(move || -> Result<u8> {
        confine_this_thread(0..1)?;
        let mut cpu = [0];
        for _ in 0..10 {
            sleep(0.01);
            requests.write_all(&[0])?;
            answers.read_exact(&mut cpu)?;
        }
        Ok(cpu[0])
    });
    server.join().unwrap()?;
    client.join().unwrap()
}

#[test]
fn a_woken_task_follows_its_data_to_the_wakers_cache_only_if_a_cpu_is_idle_there() -> Result<()> {
    let _agent = scheduler()?;
    assert_within("the CPU on an idle host", answering_cpu()?.into(), 1.0..3.0);
    let other = labelled("other", Class::Normal)?;
    let _spinners = other.load_under("taskset -c 1,2", "spin 2")?;
    assert_within("the CPU when the waker's cache is full", answering_cpu()?.into(), 3.0..);
    Ok(())
}
