//! Batch gives way at once, and takes all that is left.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use crate::support::*;

/// Far less than a slice, for which a task that failed to preempt would wait.
const AT_ONCE_US: f64 = 500.0;

fn busy_batch() -> Result<(Cgroup, giveway_lab::rig::Process)> {
    let batch = labelled("batch", Class::Batch)?;
    let spinners = batch.load("spin 8")?;
    Ok((batch, spinners))
}

fn assert_served_at_once(service: &Cgroup, wrapper: &str, seconds: f64) -> Result<()> {
    let requests = format!("service --threads 2 --work-us 50 --rate 200 --seconds {seconds}");
    let latencies: Latencies = service.load_under(wrapper, &requests)?.result()?;
    assert_within("p99, us", latencies.p99_us(), ..AT_ONCE_US);
    Ok(())
}

#[test]
fn latency_and_normal_tasks_both_preempt_batch() -> Result<()> {
    let agent = scheduler()?;
    let _batch = busy_batch()?;
    let preemptions =
        || anyhow::Ok(decisions(&agent, "preempt_batch")? + decisions(&agent, "kick_batch")?);
    for class in [Class::Latency, Class::Normal] {
        let before = preemptions()?;
        assert_served_at_once(&labelled("service", class)?, "", 0.5)?;
        assert_within("preemptions", (preemptions()? - before) as f64, 200.0..);
    }
    Ok(())
}

#[test]
fn a_pinned_task_preempts_batch_on_its_cpu() -> Result<()> {
    let _agent = scheduler()?;
    let _batch = busy_batch()?;
    // It cannot move aside for a kernel thread, and one such wait would decide a short run's p99.
    assert_served_at_once(&labelled("service", Class::Latency)?, "taskset -c 2", 2.0)
}

#[test]
fn per_cpu_kernel_threads_preempt_batch() -> Result<()> {
    let _agent = scheduler()?;
    let _batch = busy_batch()?;
    let start = Instant::now();
    for _ in 0..100 {
        // This returns once a worker has run on every CPU.
        std::fs::write("/proc/sys/vm/stat_refresh", "1")?;
    }
    assert_within(
        "a round of all CPUs, us",
        start.elapsed().as_micros() as f64 / 100.0,
        ..AT_ONCE_US,
    );
    Ok(())
}

#[test]
fn tasks_that_wake_together_each_get_a_cpu() -> Result<()> {
    let _agent = scheduler()?;
    let _batch = busy_batch()?;
    let (ready, start) = (Barrier::new(4), Instant::now());
    let racer = || {
        nix::sys::prctl::set_timerslack(1).expect("any thread may");
        ready.wait();
        let rounds = (2..100).map(|round| {
            let due = start + Duration::from_millis(5 * round);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let late = due.elapsed();
            while due.elapsed() < Duration::from_millis(2) {}
            late
        });
        rounds.filter(|late| late.as_micros() as f64 > AT_ONCE_US).count()
    };
    let late: usize = std::thread::scope(|scope| {
        let racers = [(); 4].map(|()| scope.spawn(racer));
        racers.into_iter().map(|racer| racer.join().expect("it does not panic")).sum()
    });
    // The agent or a kernel thread may rightly hold one of the four CPUs.
    assert_within("late wake-ups of 392", late as f64, ..=4.0);
    Ok(())
}

#[test]
fn batch_fills_what_a_service_leaves() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, _spinners) = busy_batch()?;
    let service = labelled("service", Class::Latency)?;
    let _requests = service.load("service --threads 8 --seconds 10")?;
    let [online, spare] = cpus_used([&service, &batch], 0.5)?;
    assert_within("busy CPUs", online + spare, 0.97 * 4.0..);
    Ok(())
}

#[test]
fn under_saturation_batch_gets_only_its_floor() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, _spinners) = busy_batch()?;
    let service = labelled("service", Class::Latency)?;
    let _saturating = service.load("spin 4")?;
    let [online, floor] = cpus_used([&service, &batch], 1.0)?;
    assert_within("the service's part", online / 4.0, 0.97..);
    assert_within("batch's part", floor / 4.0, 0.005..0.015);
    Ok(())
}

#[test]
fn batch_cannot_stretch_its_floor_by_changing_its_own_policy() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let _work = (batch.load("switch-policy 8")?, service.load("spin 4")?);
    assert_within("batch's part", cpus_used([&batch], 1.0)?[0] / 4.0, 0.005..0.015);
    Ok(())
}

#[test]
fn a_service_avoids_a_cpu_whose_batch_task_has_become_real_time() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let promoted = batch.load_under("taskset -c 1", "spin 1")?;
    let _rest = batch.load_under("taskset -c 0,2,3", "spin 3")?;
    run(&format!("taskset -c 0 chrt --fifo -p 1 {}", promoted.pid()))?;
    assert_served_at_once(&service, "", 0.5)
}

#[test]
fn a_brief_task_is_served_at_once_among_hogs_of_its_own_tier() -> Result<()> {
    let _agent = scheduler()?;
    let hogs = labelled("hogs", Class::Normal)?;
    let _spinners = hogs.load("spin 8")?;
    assert_served_at_once(&labelled("service", Class::Normal)?, "", 0.5)
}

#[test]
fn protection_goes_on_while_the_agent_is_stopped() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    agent.process.signal(Signal::SIGSTOP)?;
    let unseen = batch.bare_child("unseen-by-the-agent")?;
    let _spinners = unseen.load("spin 8")?;
    assert_served_at_once(&service, "", 0.5)?;
    let _saturating = service.load("spin 4")?;
    assert_within("batch's CPUs", cpus_used([&batch], 0.3)?[0], ..0.1);
    Ok(())
}
