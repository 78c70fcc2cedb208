//! cpu.max and cpu.max.burst.

use crate::support::*;

fn limited(parent: &Cgroup, name: &str, max: &str) -> Result<Cgroup> {
    let cgroup = parent.child(name)?;
    cgroup.set("cpu.max", max)?;
    Ok(cgroup)
}

#[test]
fn a_limit_holds_for_either_tier_and_is_counted() -> Result<()> {
    let agent = scheduler()?;
    for (class, threads) in [(Class::Normal, 1), (Class::Batch, 16)] {
        let job = labelled("job", class)?;
        job.set("cpu.max", "50000 100000")?;
        let _spinners = job.load(&format!("spin {threads}"))?;
        assert_near(&format!("{threads} {class} threads"), cpus_used([&job], 1.0)?[0], 0.5, 0.05);
        let throttling = status_of(&agent, &job)?.throttling.expect("it has a limit");
        assert_within(
            "throttled periods",
            throttling.throttled_periods as f64,
            9.0..=throttling.periods as f64,
        );
        let per_period_ms =
            throttling.throttled_ns as f64 / 1e6 / throttling.throttled_periods as f64;
        assert_near(
            "throttled ms a period",
            per_period_ms,
            100.0 - 50.0 / f64::from(threads.min(4)),
            0.1,
        );
    }
    Ok(())
}

#[test]
fn a_parents_limit_is_shared_by_weight_and_a_childs_own_holds_too() -> Result<()> {
    let _agent = scheduler()?;
    let parent = limited(&Cgroup::root(), "parent", "150000 100000")?;
    let (heavy, light, tight) = (
        parent.child("heavy")?,
        parent.child("light")?,
        limited(&parent, "tight", "10000 100000")?,
    );
    heavy.set("cpu.weight", 300)?;
    let _spinners = (heavy.load("spin 4")?, light.load("spin 8")?, tight.load("spin 4")?);
    // The tight one's debt can differ by a slice for each CPU between the two ends of the window.
    let [all, heavy, light, tight] = cpus_used([&parent, &heavy, &light, &tight], 6.0)?;
    assert_near("the parent", all, 1.5, 0.05);
    assert_near("the child with its own limit", tight, 0.1, 0.05);
    assert_near("the others' ratio", heavy / light, 3.0, 0.1);
    Ok(())
}

#[test]
fn a_limit_follows_changes_beside_other_work() -> Result<()> {
    let _agent = scheduler()?;
    let (job, other) = (Cgroup::root().child("job")?, labelled("other", Class::Batch)?);
    let _spinners = (job.load("spin 4")?, other.load("spin 4")?);
    for (max, expected) in
        [("200000 100000", 2.0), ("2000 10000", 0.2), ("1000 2000", 0.5), ("max", 3.96)]
    {
        job.set("cpu.max", max)?;
        let [used, rest] = cpus_used([&job, &other], 1.0)?;
        assert_near(max, used, expected, 0.05);
        assert_within("busy CPUs", used + rest, 3.85..);
    }
    Ok(())
}

#[test]
fn a_limit_holds_for_tasks_that_sleep_and_fork() -> Result<()> {
    let _agent = scheduler()?;
    let job = limited(&Cgroup::root(), "job", "100000 100000")?;
    let _work = job.load("fitful 12")?;
    assert_near("CPUs", cpus_used([&job], 1.0)?[0], 1.0, 0.05);
    Ok(())
}

#[test]
fn a_limit_holds_for_threads_that_exit_at_once() -> Result<()> {
    let _agent = scheduler()?;
    let job = limited(&Cgroup::root(), "job", "30000 100000")?;
    let _work = job.load("relay")?;
    assert_near("CPUs", cpus_used([&job], 1.0)?[0], 0.3, 0.05);
    Ok(())
}

#[test]
fn burst_lets_saved_quota_be_spent() -> Result<()> {
    let _agent = scheduler()?;
    for (burst_us, expected_ms) in [(0, 100.0), (80_000, 180.0)] {
        let job = Cgroup::root().child("job")?;
        let spinners = job.load("spin 4")?;
        job.set("cpu.max", "100000 400000")?;
        job.set("cpu.max.burst", burst_us)?;
        // The first period has begun. The second goes unused, and the third is measured.
        sleep(0.01);
        spinners.signal(Signal::SIGSTOP)?;
        sleep(0.85);
        let meter = Meter::start([&job])?;
        spinners.signal(Signal::SIGCONT)?;
        sleep(0.2);
        assert_near("ms in one period", meter.cpus()?[0] * 200.0, expected_ms, 0.15);
    }
    Ok(())
}

#[test]
fn a_killed_process_is_not_kept_alive_by_its_limit() -> Result<()> {
    let _agent = scheduler()?;
    // With small pages it needs some 50 ms of CPU to free its memory, which is 50 s of its quota.
    nix::sys::prctl::set_thp_disable(true)?;
    let job = Cgroup::root().child("job")?;
    let processes = [job.load("hold 100")?, job.load("hold 100")?];
    nix::sys::prctl::set_thp_disable(false)?;
    let _spinner = job.load("spin 1")?;
    job.set("cpu.max", "1000 1000000")?;
    sleep(0.1);
    for (mut process, signal) in processes.into_iter().zip([Signal::SIGKILL, Signal::SIGTERM]) {
        let start = std::time::Instant::now();
        process.signal(signal)?;
        process.wait()?;
        assert_within(&format!("seconds after {signal}"), start.elapsed().as_secs_f64(), ..1.0);
    }
    Ok(())
}
