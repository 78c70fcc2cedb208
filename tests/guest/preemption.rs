//! Batch that stays in the kernel, on a host that has booted with `preempt=voluntary`. The lab's own 6.12
//! cannot change that mode.

use crate::support::*;

const IN_KERNEL: &str = "map-and-fork 1 32";

fn mode() -> Result<Option<String>> {
    giveway_lab::rig::mount_debugfs()?;
    let listing = std::fs::read_to_string("/sys/kernel/debug/sched/preempt").ok();
    Ok(listing.and_then(|listing| listing.split(['(', ')']).nth(1).map(str::to_owned)))
}

fn p99_us(service: &Cgroup) -> Result<f64> {
    let mut requests = service.load("service --work-us 50 --rate 1000 --seconds 0.5")?;
    Ok(requests.result::<Latencies>()?.p99_us())
}

#[test]
fn the_mode_is_switched_for_batch_outlasts_a_crash_and_goes_back_at_a_stop() -> Result<()> {
    no_agent();
    let (booted, (file, arguments)) = (mode()?, config("")?);
    let mut agent = Agent::start(&arguments)?;
    assert_eq!(mode()?, booted, "there is no batch yet");
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    if booted.is_none() {
        let why = "the kernel is built without PREEMPT or PREEMPT_DYNAMIC";
        assert_eq!(protection(&agent, "kernel_preemption")?, (false, why.into()));
        return stop_cleanly(&mut agent);
    }
    assert_eq!(protection(&agent, "kernel_preemption")?, (true, "preempt=full".into()));
    let jobs = [batch.load(IN_KERNEL)?, batch.load(IN_KERNEL)?];
    assert_within("p99, us", p99_us(&service)?, ..300.0);
    drop(jobs);

    std::fs::write(&file, "scheduler.kernel_preemption = false")?;
    agent.reload().and_then(|()| agent.sync())?;
    assert_eq!(mode()?, booted);
    std::fs::write(&file, "")?;
    agent.reload().and_then(|()| agent.sync())?;
    kill(&mut agent)?;
    assert_eq!(mode()?.as_deref(), Some("full"), "under lazy, cpu.idle alone protects badly");
    stop_cleanly(&mut Agent::start("--observe")?)?;
    assert_eq!(mode()?, booted);
    Ok(())
}

#[test]
fn where_the_mode_stays_a_service_avoids_the_job_that_is_slow_to_give_way() -> Result<()> {
    no_agent();
    let (_file, arguments) = config("scheduler.kernel_preemption = false")?;
    let mut agent = Agent::start(&arguments)?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let _jobs =
        [batch.load_under("taskset -c 0", IN_KERNEL)?, batch.load_under("taskset -c 1", "spin 1")?];
    // It starts on the slow job's CPU, and would stay there.
    let mut requests =
        service.load_under("taskset -c 0", "service --work-us 50 --rate 1000 --seconds 2")?;
    run(&format!("taskset -apc 0,1 {}", requests.pid()))?;
    assert_within("p99, us", requests.result::<Latencies>()?.p99_us(), ..300.0);
    stop_cleanly(&mut agent)
}

#[test]
fn no_cpu_idles_while_slow_jobs_are_kicked_from_one_to_another() -> Result<()> {
    no_agent();
    let (_file, arguments) = config("scheduler.kernel_preemption = false")?;
    let mut agent = Agent::start(&arguments)?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let jobs = [batch.load(IN_KERNEL)?, batch.load(IN_KERNEL)?];
    let requests = service.load("service --threads 2 --work-us 50 --rate 1500 --seconds 10")?;
    cpus_used([&batch], 0.3)?;
    assert_within("busy CPUs", cpus_used([&batch, &service], 0.5)?.iter().sum(), 1.9..);
    drop((jobs, requests));
    stop_cleanly(&mut agent)
}
