//! A frozen job holds up no service, and does not stay frozen without an agent. A kill is final.

use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use crate::support::*;

const INOTIFY_INSTANCES: &str = "/proc/sys/fs/inotify/max_user_instances";

#[test]
fn a_job_whose_lock_a_service_wants_runs_until_it_lets_go() -> Result<()> {
    no_agent();
    let (service, pool) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let (holder, other) = (pool.bare_child("holder")?, pool.bare_child("other")?);
    let _other_work = other.load("hold 1")?;
    let (_file, arguments) = config(&closed_window()?)?;
    // In the last, the process that took the lock ends before the agent starts.
    let inherited = "sh -c 'exec 9>/run/lock-file; flock 9; exec giveway-lab load lock flock /run/other 1000000'";
    for kind in
        ["flock", "posix", "polled", "inherited"].into_iter().skip(if is_long() { 0 } else { 2 })
    {
        let lock = |kind, work_ms| format!("giveway-lab load lock {kind} /run/lock-file {work_ms}");
        let (hold, want) = match kind {
            "inherited" => (inherited.to_owned(), lock("flock", 0)),
            kind => (lock(kind, 1_000_000), lock(kind, 0)),
        };
        let mut job = holder.start(&hold)?;
        job.line()?;
        let mut agent = Agent::start(&arguments)?;
        assert_eq!(agent.status()?.controller.missing.get("file_locks"), None);
        assert!(is_frozen(&holder)?);
        let mut waiter = service.start(&want)?;
        wait_until("the thaw", || is_frozen(&holder).map(|is| !is))?;
        let [awaited, unwanted] = cpus_used([&holder, &other], 1.0)?;
        assert!(
            awaited > 0.3 && unwanted < 0.1 && is_frozen(&other)?,
            "{kind}: {awaited} {unwanted}"
        );
        assert_contains(&run("giveway explain")?, "/batch/holder: let run for now");

        waiter.stop()?;
        wait_until("the job to be frozen again", || is_frozen(&holder))?;
        job.stop()?;
        stop_cleanly(&mut agent)?;
    }
    Ok(())
}

#[test]
fn a_window_that_closes_on_a_lock_or_a_pipe_costs_a_service_only_a_short_wait() -> Result<()> {
    no_agent();
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let (file, arguments) = config("")?;
    let mut agent = Agent::start(&arguments)?;
    run("mkfifo /run/ask /run/answer")?;
    let _echo = batch.start("sh -c 'exec cat <>/run/ask 1<>/run/answer'")?;
    let mut job = batch.start("giveway-lab load lock flock /run/lock-file 4000")?;
    job.line()?;
    std::fs::write(&file, closed_window()?)?;
    agent.reload()?;
    wait_until("the freeze", || is_frozen(&batch))?;
    // In its short thaws alone, the job would need over a minute.
    let waited: f64 = service.start("giveway-lab load lock flock /run/lock-file 0")?.result()?;
    assert_within("seconds to get the lock", waited, 0.1..20.0);

    // Nothing shows who is waited for here.
    assert!(is_frozen(&batch)?);
    let mut asker = service.start("sh -c 'echo hello >/run/ask; head -n 1 /run/answer'")?;
    assert_eq!(asker.line()?, "hello");
    stop_cleanly(&mut agent)
}

#[test]
fn jobs_are_thawed_while_the_agent_is_stalled_and_freed_when_it_dies() -> Result<()> {
    no_agent();
    let batch = labelled("batch", Class::Batch)?;
    let (_job, (_file, arguments)) = (batch.load("hold 1")?, config(&closed_window()?)?);
    let mut agent = Agent::start(&arguments)?;
    let await_state = |state| wait_until("a freeze or a thaw", || Ok(is_frozen(&batch)? == state));
    let guard = || Ok(run("pgrep -x giveway-guard").ok().map(|pid| pid.trim().to_owned()));
    await_state(true)?;
    // The guard needs no inotify instance.
    let instances = std::fs::read(INOTIFY_INSTANCES)?;
    std::fs::write(INOTIFY_INSTANCES, "0")?;
    agent.process.signal(Signal::SIGSTOP)?;
    await_state(false)?;
    agent.process.signal(Signal::SIGCONT)?;
    await_state(true)?;

    let first = wait_for("the guard", guard)?;
    run(&format!("kill -9 {first}"))?;
    wait_for("another guard", || Ok(guard()?.filter(|pid| *pid != first)))?;
    let start = Instant::now();
    kill(&mut agent)?;
    await_file(&batch, "memory.max", |cap| cap == "max")?;
    await_state(false)?;
    println!("The job was free {:.1?} after the agent died", start.elapsed());
    std::fs::write(INOTIFY_INSTANCES, instances)?;
    stop_cleanly(&mut Agent::start("--observe")?)
}

#[test]
fn a_job_whose_main_thread_has_exited_dies_when_it_is_killed() -> Result<()> {
    no_agent();
    let batch = labelled("batch", Class::Batch)?;
    let mut job = batch.load_under(IGNORING_SIGTERM, "headless")?;
    let status = format!("/proc/{}/status", job.pid());
    wait_until("its main thread to exit", || {
        Ok(std::fs::read_to_string(&status)?.contains("zombie"))
    })?;
    let (_file, arguments) =
        config(&(closed_window()? + "when_closed = 'evict'\n[controller]\ngrace = '1s'"))?;
    let mut agent = Agent::start(&arguments)?;
    decision(&agent, Action::Kill)?;
    assert_eq!(job.wait()?.signal(), Some(9));
    assert_eq!(agent.status()?.controller.problems, [""; 0]);
    stop_cleanly(&mut agent)
}
