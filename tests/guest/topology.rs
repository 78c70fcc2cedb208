//! Two sockets, each a NUMA node of two cores with two threads. CPUs 2n and 2n+1 share a core.

use std::collections::BTreeSet;

use giveway_lab::rig::Process;

use crate::support::*;

/// The cores on which a process's threads last ran.
fn cores_of(process: &Process) -> Result<BTreeSet<i32>> {
    let tasks = procfs::process::Process::new(process.pid().try_into()?)?.tasks()?;
    tasks.map(|task| Ok(task?.stat()?.processor.unwrap_or(-2) / 2)).collect()
}

#[test]
fn whole_idle_cores_are_used_first() -> Result<()> {
    let _agent = scheduler()?;
    let job = labelled("job", Class::Latency)?;
    let spinners = job.load("spin 4")?;
    spinners.signal(Signal::SIGSTOP)?;
    sleep(0.05);
    spinners.signal(Signal::SIGCONT)?;
    sleep(0.3);
    assert_eq!(cores_of(&spinners)?.len(), 4);
    Ok(())
}

#[test]
fn work_spreads_over_both_sockets_and_weights_hold_across_them() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) = (Cgroup::root().child("heavy")?, Cgroup::root().child("light")?);
    heavy.set("cpu.weight", 300)?;
    let spinners = (
        heavy.load_under("taskset -c 0-3", "spin 8")?,
        light.load_under("taskset -c 4-7", "spin 16")?,
    );
    for process in [&spinners.0, &spinners.1] {
        run(&format!("taskset -a -p -c 0-7 {}", process.pid()))?;
    }
    sleep(0.5);
    let [heavy, light] = cpus_used([&heavy, &light], 1.5)?;
    assert_within("busy CPUs", heavy + light, 7.8..);
    assert_near("weights", heavy / light, 3.0, 0.1);
    Ok(())
}

#[test]
fn a_service_preempts_batch_on_the_other_socket_when_its_own_is_full() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let _batch = batch.load("spin 16")?;
    let spinners = service.load_under("taskset -c 0-3", "spin 7")?;
    run(&format!("taskset -a -p -c 0-7 {}", spinners.pid()))?;
    assert_near("the service's CPUs", cpus_used([&service], 0.5)?[0], 7.0, 0.03);
    Ok(())
}

#[test]
fn smt_exclusive_keeps_batch_off_a_latency_tasks_core() -> Result<()> {
    no_agent();
    let (_file, arguments) = config("[scheduler]\nsmt_exclusive = true\n")?;
    let agent = Agent::start(&arguments)?;
    let batch = labelled("batch", Class::Batch)?;
    let _batch = batch.load("spin 16")?;
    for (class, left) in [(Class::Latency, 6.0), (Class::Normal, 7.0)] {
        let service = labelled("service", class)?;
        let _spinner = service.load_under("taskset -c 2", "spin 1")?;
        assert_near(
            &format!("batch's CPUs beside a {class} task"),
            cpus_used([&batch], 0.5)?[0],
            left,
            0.03,
        );
    }
    assert_near("batch's CPUs afterwards", cpus_used([&batch], 0.3)?[0], 8.0, 0.03);
    assert_eq!(agent.status()?.scheduler.ejections, 0);
    Ok(())
}

#[test]
fn a_service_preempts_batch_in_its_own_node_before_it_takes_an_idle_cpu_of_another() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let _batch = batch.load_under("taskset -c 0-3", "spin 4")?;
    let naps = service.load_under("taskset -c 0-3", "nap 2")?;
    run(&format!("taskset -a -p -c 0-7 {}", naps.pid()))?;
    sleep(0.3);
    assert!(cores_of(&naps)?.iter().all(|&core| core < 2), "{:?}", cores_of(&naps)?);
    Ok(())
}

#[test]
fn one_service_can_have_its_cores_to_itself_and_give_them_back() -> Result<()> {
    no_agent();
    let (file, arguments) = config("[[service]]\npath = '/fussy'\nsmt_exclusive = true")?;
    let (batch, agent) = (labelled("batch", Class::Batch)?, Agent::start(&arguments)?);
    let (fussy, other) = (labelled("fussy", Class::Latency)?, labelled("other", Class::Latency)?);
    let _work = (
        batch.load("spin 16")?,
        fussy.load_under("taskset -c 2", "spin 1")?,
        other.load_under("taskset -c 4", "spin 1")?,
    );
    sleep(1.0);
    assert_near("batch's CPUs", cpus_used([&batch], 0.3)?[0], 5.0, 0.03);
    std::fs::write(&file, "")?;
    agent.reload()?;
    sleep(1.0);
    assert_near("batch's CPUs afterwards", cpus_used([&batch], 0.3)?[0], 6.0, 0.03);
    Ok(())
}
