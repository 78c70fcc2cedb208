//! The scheduler comes back after the kernel has unloaded it.

use std::fs;

use giveway_api::Scheduler;

use crate::support::*;

fn await_scheduler(
    agent: &Agent,
    what: &str,
    is_so: impl Fn(&Scheduler) -> bool,
) -> Result<Scheduler> {
    wait_for(what, || Ok(Some(agent.status()?.scheduler).filter(&is_so)))
}

#[test]
fn ejections_are_reported_and_followed_by_reloads_with_growing_pauses() -> Result<()> {
    no_agent();
    let batch = labelled("batch", Class::Batch)?;
    let agent = Agent::start("")?;
    for ejections in [1, 2] {
        fs::write("/proc/sysrq-trigger", "S")?;
        let fallen = await_scheduler(&agent, "the ejection", |now| now.ejections == ejections)?;
        assert_contains(&fallen.last_ejection.unwrap_or_default(), "sysrq");
        assert_eq!(batch.get("cpu.idle")?, "1");
        assert_contains(
            &agent.log(),
            &format!("sysrq-S; cpu.idle holds batch back; reloading in {ejections}s"),
        );
        await_scheduler(&agent, "the reload", |now| now.mode == Mode::SchedExt)?;
    }
    assert_contains(&run("giveway status")?, "Ejections: 2");
    Ok(())
}

/// Before Linux 7.0, a real-time task that never sleeps starves sched_ext on its CPU.
#[test]
#[ignore = "in the long form only"]
fn a_task_pinned_behind_a_real_time_hog_runs_or_is_rescued() -> Result<()> {
    no_agent();
    let agent = Agent::start_with(command("env SCX_TIMEOUT_MS=3000 giveway run"))?;
    let (victim, hog) = (Cgroup::root().bare_child("victim")?, Cgroup::root().bare_child("hog")?);
    let _victim = victim.load_under("taskset -c 3", "spin 1")?;
    let real_time = hog.load_under("taskset -c 3 chrt --fifo 1", "spin 1")?;
    wait_until("the victim to run", || Ok(cpus_used([&victim], 1.0)?[0] > 0.01))?;
    drop(real_time);
    let scheduler = await_scheduler(&agent, "the scheduler", |now| now.mode == Mode::SchedExt)?;
    println!("the last ejection: {:?}", scheduler.last_ejection);
    assert!(scheduler.last_ejection.is_none_or(|why| why.contains("stall")));
    Ok(())
}

#[test]
fn cpu_hotplug_and_gaps_in_cpu_ids_are_followed() -> Result<()> {
    let agent = scheduler()?;
    let batch = labelled("batch", Class::Batch)?;
    let _work = batch.load("switch-affinity 6")?;
    let loads = || agent.log().matches("the scheduler is loaded").count();
    let steps = [("0", [0, 2, 3].as_slice()), ("1", &[0, 1, 2, 3])];
    for (online, cpus) in steps.repeat(if is_long() { 4 } else { 1 }) {
        // Those on a departing CPU are often preempted in the kernel, where they hold up RCU.
        let _pinned =
            (online == "0").then(|| batch.load_under("taskset -c 1", "fork 4")).transpose()?;
        let before = loads();
        fs::write("/sys/devices/system/cpu/cpu1/online", online)?;
        wait_until("the reload", || Ok(loads() > before))?;
        for cpu in cpus {
            run(&format!("taskset -c {cpu} true"))?;
        }
        let scheduler = agent.status()?.scheduler;
        assert_eq!((scheduler.mode, scheduler.ejections), (Mode::SchedExt, 0));
    }
    Ok(())
}
