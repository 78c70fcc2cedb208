//! What stays in force from one agent to the next.

use super::queue::*;
use super::*;

#[test]
fn a_restart_undoes_nothing_and_a_stop_undoes_all() -> Result<()> {
    let queue = Queue::with("")?;
    let job = labelled("job", Class::Batch)?;
    let work = job.load("hold 1")?;
    queue.close_window("freeze")?;
    wait_until("the freeze", || Ok(is_frozen(&job)? && oom_score_adj(&work)? == 1000))?;
    let (before, mut looks) = (status()?.agent.pid, 0);
    let mut restart = Process::start(&mut shell("systemctl restart giveway")?)?;
    while restart.ended()?.is_none() {
        assert_eq!((&*job.get("cpu.idle")?, oom_score_adj(&work)?), ("1", 1000));
        assert_ne!(job.get("memory.max")?, "max");
        looks += 1;
        sleep(0.02);
    }
    assert!(looks > 1 && status()?.agent.pid != before);
    wait_until("the job to be frozen still", || is_frozen(&job))?;
    assert_contains(&sh("journalctl -u giveway -n 30")?, "took over from the last agent");

    sh("systemctl stop giveway")?;
    assert_eq!((oom_score_adj(&work)?, is_frozen(&job)?), (0, false));
    // If the agent had turned the controller on for an earlier test's jobs, it has now turned it off.
    if job.get("cgroup.controllers")?.split(' ').any(|name| name == "cpu") {
        assert_eq!(job.get("cpu.idle")?, "0");
    }
    sh("systemctl start giveway").map(drop)
}

#[test]
#[ignore = "in the long form only"]
fn jobs_are_freed_if_no_agent_follows() -> Result<()> {
    let queue = Queue::with("")?;
    let job = labelled("job", Class::Batch)?;
    let _work = job.load("hold 1")?;
    queue.close_window("freeze")?;
    wait_until("the freeze", || is_frozen(&job))?;
    sh("mkdir /run/systemd/system/giveway.service.d; cd $_
        printf '[Service]\\nRestart=no' >once.conf; systemctl daemon-reload
        systemctl kill --kill-who=main -s USR2 giveway")?;
    await_file(&job, "memory.max", |limit| limit == "max")?;
    assert_eq!((&*job.get("cpu.idle")?, is_frozen(&job)?), ("1", false));
    sh("rm -r /run/systemd/system/giveway.service.d; systemctl daemon-reload; systemctl start giveway").map(drop)
}
