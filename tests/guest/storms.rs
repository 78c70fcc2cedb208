//! Abuse. Under each, the scheduler stays loaded and no task waits for as long as the watchdog's
//! 30 s. The long form outlasts the watchdog in every test, and the short form in the first.

use std::time::Instant;

use crate::support::*;

const WATCHDOG_SECONDS: f64 = 30.0;

fn seconds() -> f64 {
    if is_long() { 1.5 * WATCHDOG_SECONDS } else { 2.0 }
}

/// Repeats a step for this long, and then checks on every wait since the agent started.
fn endure(agent: &Agent, seconds: f64, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while start.elapsed().as_secs_f64() < seconds {
        step()?;
    }
    let status = agent.status()?;
    assert_eq!(status.scheduler.mode, Mode::SchedExt, "{}", agent.log());
    let longest = status.cgroups[0].runq.all.histogram.last().map_or(0, |bucket| bucket.from_ns);
    assert_within("the longest wait so far, s", longest as f64 / 1e9, ..WATCHDOG_SECONDS * 0.8);
    Ok(())
}

fn wait() -> Result<()> {
    sleep(0.5);
    Ok(())
}

/// How often each thread of some processes has had a CPU.
fn turns(pids: &[u32]) -> Result<Vec<u64>> {
    let mut turns = Vec::new();
    for &pid in pids {
        for task in procfs::process::Process::new(pid.try_into()?)?.tasks()? {
            turns.push(task?.schedstat()?.pcount);
        }
    }
    Ok(turns)
}

#[test]
fn a_thousand_batch_threads_and_a_tiny_limit_under_saturation() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let tiny = Cgroup::root().child("tiny")?;
    let (crowd, starved) = (batch.load("spin 1000")?, tiny.load("spin 300")?);
    tiny.set("cpu.max", "1000 100000")?;
    let _saturating = service.load("spin 8")?;
    let before = turns(&[crowd.pid(), starved.pid()])?;
    endure(&agent, seconds().max(WATCHDOG_SECONDS + 3.0), wait)?;
    let after = turns(&[crowd.pid(), starved.pid()])?;
    assert_eq!(before.iter().zip(&after).filter(|(before, after)| after > before).count(), 1300);
    tiny.set("cpu.max", "max")
}

#[test]
fn pinned_tasks_and_affinity_churn() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let _pinned = (
        batch.load_under("taskset -c 1", "spin 16")?,
        service.load_under("taskset -c 1", "spin 2")?,
    );
    let _roaming = (batch.load("switch-affinity 16")?, service.load("switch-affinity 8")?);
    let (moved, mut masks) = (batch.load("spin 8")?, ["0", "1,2", "3", "0-3", "1"].iter().cycle());
    endure(&agent, seconds(), || {
        run(&format!("taskset -a -p -c {} {}", masks.next().unwrap_or(&"0"), moved.pid())).map(drop)
    })
}

#[test]
fn fork_storms() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let limited = Cgroup::root().child("limited")?;
    let _storms = (batch.load("fork 16")?, limited.load("fork 8")?, service.load("fork 8")?);
    limited.set("cpu.max", "10000 100000")?;
    endure(&agent, seconds(), wait)
}

#[test]
fn real_time_tasks() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let (switched, _others) =
        (batch.load("spin 1")?, (batch.load("spin 8")?, service.load("fitful 4")?));
    let real_time = Cgroup::root().bare_child("real-time")?;
    let _bursts = real_time.load_under(
        "chrt --fifo 10",
        "service --threads 4 --rate 4 --work-us 50000 --seconds 600",
    )?;
    endure(&agent, seconds(), || {
        run(&format!("chrt --rr -p 1 {}", switched.pid()))?;
        run(&format!("chrt --other -p 0 {}", switched.pid())).map(drop)
    })
}

#[test]
fn cgroups_come_and_go_by_the_thousand() -> Result<()> {
    let agent = scheduler()?;
    let (top, home) = (Cgroup::root().child("top")?, labelled("home", Class::Batch)?);
    let traveller = home.load("spin 2")?;
    let count = if is_long() { 2000 } else { 200 };
    endure(&agent, seconds(), || {
        let cgroups =
            (0..count).map(|index| top.child(index.to_string())).collect::<Result<Vec<_>>>()?;
        for (index, cgroup) in cgroups.iter().enumerate().step_by(10) {
            cgroup.label(Class::ALL[index % 3])?;
            cgroup.set("cpu.max", "5000 10000")?;
            cgroup.set("cgroup.procs", traveller.pid())?;
        }
        home.set("cgroup.procs", traveller.pid())
    })?;
    assert_eq!(agent.status()?.cgroups.len(), 3);
    Ok(())
}

#[test]
fn labels_flap() -> Result<()> {
    let agent = scheduler()?;
    let (job, rival) = (Cgroup::root().child("job")?, labelled("rival", Class::Latency)?);
    job.set("cpu.weight", 250)?;
    let _work = (job.load("fitful 16")?, job.load("spin 16")?, rival.load("spin 4")?);
    let mut classes = Class::ALL.iter().cycle();
    endure(&agent, seconds(), || {
        sleep(0.007);
        job.label(*classes.next().unwrap_or(&Class::Batch))
    })?;
    run("giveway unlabel job")?;
    assert_eq!([job.get("cpu.idle")?, job.get("cpu.weight")?], ["0", "250"]);
    Ok(())
}

#[test]
fn stress_ngs_scheduler_class() -> Result<()> {
    let agent = scheduler()?;
    // The long form gives each stressor of the class its turn, as batch and as latency. The 6.12
    // kernel lacks what the two for netlink need.
    let stressors = match is_long() {
        true => "--class scheduler --sequential 2 --timeout 1 --exclude netlink-proc,netlink-task",
        false => {
            "--affinity 1 --futex 1 --nice 1 --switch 1 --yield 1 --pthread 1 --mutex 1 --timeout 3"
        }
    };
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    // As batch, `switch` may reach its timeout before its first write, which would then kill it.
    let line =
        format!("env --ignore-signal=PIPE stress-ng --quiet --temp-path /dev/shm {stressors}");
    // The kernel admits only one of them to SCHED_DEADLINE.
    for mut stress in [batch.start(&line)?, service.start(&format!("{line} --cyclic-policy fifo"))?]
    {
        while stress.ended()?.is_none() {
            wait()?;
        }
        assert!(stress.wait()?.success(), "a stressor failed");
    }
    endure(&agent, 0.0, wait)
}
