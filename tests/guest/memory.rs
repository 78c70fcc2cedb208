//! Batch is capped, reclaimed and killed first. The guest has 768 MiB and no swap.

use std::os::unix::process::ExitStatusExt;

use anyhow::Context;
use procfs::Current;

use crate::support::*;

/// As Kubernetes gives a Burstable pod with a small request.
const AS_BURSTABLE: &str = "choom -n 950 --";

fn available_mib() -> Result<u64> {
    Ok(procfs::Meminfo::current()?.mem_available.unwrap_or(0) >> 20)
}

fn cache_mib(cgroup: &Cgroup) -> Result<f64> {
    let stat = cgroup.get("memory.stat")?;
    Ok(stat
        .lines()
        .find_map(|line| line.strip_prefix("file "))
        .unwrap_or_default()
        .parse::<f64>()?
        / 1048576.0)
}

/// Batch holds one part of the memory, and the service grows to another. Returns what then lives.
fn grow_into(
    batch_percent: u64,
    service_percent: u64,
    before_growing: impl FnOnce() -> Result<()>,
) -> Result<[bool; 2]> {
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    // The memory of the last round's processes can outlast their cgroups.
    let total_mib = procfs::Meminfo::current()?.mem_total >> 20;
    println!("{} of {total_mib} MiB are available", available_mib()?);
    wait_until("memory to be freed", || Ok(available_mib()? > total_mib * 6 / 10))?;
    let mib = available_mib()?;
    let batch_mib = mib * batch_percent / 100;
    let mut job = batch.load(&format!("hold {batch_mib}"))?;
    // It has its score from the start, and grows when the file is there.
    let script = format!(
        "echo; until [ -e /run/grow ]; do sleep 0.1; done; rm /run/grow; exec giveway-lab load hold {}",
        mib * service_percent / 100
    );
    let mut server = service.start(&format!("{AS_BURSTABLE} sh -c '{script}'"))?;
    server.line()?;
    if loaded_scheduler().is_some() {
        wait_until("the service's score to fall", || Ok(oom_score_adj(&server)? == 0))?;
    }
    before_growing()?;
    std::fs::write("/run/grow", "")?;
    let has_grown = server.line().is_ok();
    // Both may fit after all. MemAvailable leaves out the CPUs' free lists and a dead agent's maps.
    let mut more = Vec::new();
    while has_grown
        && server.ended()?.is_none()
        && batch.get("memory.current")?.parse::<u64>()? >> 20 >= batch_mib
    {
        println!("Both fit, so the service grows further");
        more.push(service.load("hold 8")?);
    }
    // A killed job can take seconds to end, because it runs as batch.
    wait_until("one of the two to end", || Ok(server.ended()?.or(job.ended()?).is_some()))?;
    sleep(1.0);
    Ok([
        has_grown && server.ended()?.is_none(),
        job.ended()?.is_none_or(|exit| exit.signal() != Some(9)),
    ])
}

#[test]
fn a_service_that_grows_into_batchs_memory_lives_whichever_is_larger_and_with_the_agent_dead()
-> Result<()> {
    no_agent();
    // With huge pages the kernel can kill twice, giveway or not: see "Limits" in docs/reference/memory.md.
    // The processes that this one starts inherit the setting.
    nix::sys::prctl::set_thp_disable(true)?;
    assert_eq!(grow_into(45, 85, || Ok(()))?, [false, true], "without giveway, the service dies");
    for (batch, service) in [(45, 85), (70, 60)] {
        let mut agent = Agent::start("")?;
        assert_eq!(grow_into(batch, service, || Ok(()))?, [true, false], "{}", agent.log());
        assert_eq!(
            grow_into(batch, service, || kill(&mut agent))?,
            [true, false],
            "{}",
            agent.log()
        );
    }
    nix::sys::prctl::set_thp_disable(false)?;
    stop_cleanly(&mut Agent::start("--observe")?)
}

#[test]
#[ignore = "in the long form only"]
fn with_the_agent_dead_the_kernel_takes_batchs_cache_before_the_services() -> Result<()> {
    no_agent();
    let mut agent = Agent::start("")?;
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    run(
        "sh -c 'mkfs.ext4 -qF -E nodiscard /dev/vda && mount /dev/vda /mnt && truncate -s 100M /mnt/a /mnt/b'",
    )?;
    // The service's is the older, so the kernel alone would take that first.
    for (cgroup, file) in [(&service, "a"), (&batch, "b")] {
        output_of(
            &mut cgroup
                .command(&format!("sh -c 'for i in 1 2 3; do cat /mnt/{file}; done >/dev/null'"))?,
        )?;
    }
    sleep(2.0);

    await_file(&service, "memory.low", |low| low.parse().is_ok_and(|low: u64| low >= 100 << 20))?;
    kill(&mut agent)?;
    let hog = Cgroup::root().bare_child("hog")?;
    let mut holders = vec![hog.load(&format!("hold {}", available_mib()? - 200))?];
    while cache_mib(&batch)? > 50.0 {
        holders.push(hog.load("hold 12")?);
    }
    let kept = cache_mib(&service)?;
    drop((holders, hog));
    run("umount /mnt")?;
    assert_within("MiB of the service's cache, once half of batch's is gone", kept, 95.0..);
    stop_cleanly(&mut Agent::start("--observe")?)?;
    assert_eq!(service.get("memory.low").unwrap_or("0".into()), "0");
    Ok(())
}

#[test]
fn a_leak_kills_its_own_job_whole_and_costs_a_larger_sibling_nothing() -> Result<()> {
    no_agent();
    let (mut agent, pool) = (Agent::start("")?, labelled("batch", Class::Batch)?);
    let (sibling, leaker) = (pool.bare_child("sibling")?, pool.bare_child("leaker")?);
    let mut holder = sibling.load(&format!("hold {}", available_mib()? * 55 / 100))?;
    let mut worker =
        sibling.start("sh -c 'while :; do giveway --version >/dev/null || exit; done'")?;
    let (mut leak, mut helper) = (leaker.load("leak 15")?, leaker.start("sleep 1000")?);
    assert_eq!([leak.wait()?.signal(), helper.wait()?.signal()], [Some(9); 2]);
    assert_eq!((holder.ended()?, worker.ended()?), (None, None), "{}", agent.log());
    let stalled_us =
        sibling.get("memory.pressure")?.rsplit('=').next().unwrap_or_default().parse()?;
    assert_within("the sibling's stalls, us", stalled_us, ..100_000.0);
    assert_contains(&decision(&agent, Action::Kill)?.detail, "needed more memory");
    stop_cleanly(&mut agent)?;
    assert_eq!(sibling.get("memory.max").unwrap_or("max".into()), "max");
    Ok(())
}

#[test]
fn a_job_that_daemonises_gets_its_own_score_back_in_a_pool_that_began_with_a_negative_one()
-> Result<()> {
    no_agent();
    let pool = labelled("batch", Class::Batch)?;
    let monitor = pool.load_under("choom -n -500 --", "hold 1")?;
    let mut agent = Agent::start("")?;
    let daemonise = "until grep -q 1000 /proc/self/oom_score_adj; do sleep 0.1; done; setsid sleep 1000 >/dev/null & echo $!";
    let mut launcher = pool.start(&format!("choom -n 200 -- sh -c '{daemonise}'"))?;
    let daemon = format!("/proc/{}/oom_score_adj", launcher.line()?);
    launcher.wait()?;
    assert_eq!(std::fs::read_to_string(&daemon)?, "1000\n");
    stop_cleanly(&mut agent)?;
    assert_eq!((oom_score_adj(&monitor)?, &*std::fs::read_to_string(&daemon)?), (-500, "200\n"));
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_services_stalls_in_reclaim_are_measured() -> Result<()> {
    no_agent();
    let mut agent = Agent::start("--record /run/memory.jsonl")?;
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    await_file(&batch, "memory.max", |cap| cap != "max")?;
    // A cap follows the room only to within an eighth, and a job that passes it is killed.
    let cap_mib = batch.get("memory.max")?.parse::<u64>()? >> 20;
    // The kernel will kill the job, and with huge pages it can kill the service too.
    nix::sys::prctl::set_thp_disable(true)?;
    let job_mib = (available_mib()? - 140).min(cap_mib - 24);
    let _job = batch.load(&format!("hold {job_mib}")).context("the job has not fitted its cap")?;

    // Or it might kill the job before the service has to reclaim.
    agent.process.signal(Signal::SIGSTOP)?;
    let _server = service.load("hold 300").context("the service has not outlived the job")?;
    nix::sys::prctl::set_thp_disable(false)?;
    agent.process.signal(Signal::SIGCONT)?;
    let has_stalled = |line: &str| {
        let snapshot = serde_json::from_str::<serde_json::Value>(line).unwrap_or_default();
        snapshot["services"][0]["usage"]["reclaim_stall_ns"].as_u64() > Some(0)
    };
    sleep(2.0);
    stop_cleanly(&mut agent)?;

    assert!(std::fs::read_to_string("/run/memory.jsonl")?.lines().any(has_stalled));
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn scores_follow_processes_and_labels_and_go_back_to_what_they_were() -> Result<()> {
    no_agent();
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let (inner, elsewhere) = (batch.bare_child("inner")?, Cgroup::root().bare_child("elsewhere")?);
    let with =
        |cgroup: &Cgroup, score: i32| cgroup.load_under(&format!("choom -n {score} --"), "hold 1");
    let processes = [
        with(&inner, 7)?,
        with(&inner, -300)?,
        with(&inner, 1000)?,
        with(&service, 950)?,
        with(&service, -5)?,
    ];
    let mut agent = Agent::start("")?;
    let scores = || processes.each_ref().map(|process| oom_score_adj(process).unwrap());
    assert_eq!(scores(), [1000, 1000, 1000, 0, -5]);

    elsewhere.set("cgroup.procs", processes[1].pid())?;
    agent.sync()?;
    assert_eq!(scores()[1], -300);
    inner.set("cgroup.procs", processes[1].pid())?;
    run("giveway label batch/inner normal")?;
    assert_eq!(scores(), [7, -300, 1000, 0, -5]);
    run("giveway unlabel batch/inner")?;
    assert_eq!(scores(), [1000, 1000, 1000, 0, -5]);

    kill(&mut agent)?;
    stop_cleanly(&mut Agent::start("")?)?;
    assert_eq!(scores(), [7, -300, 1000, 950, -5]);
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_runtimes_late_score_is_overruled_and_no_guess_makes_a_job_unkillable() -> Result<()> {
    no_agent();
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let elsewhere = Cgroup::root().bare_child("elsewhere")?;
    let pause = batch.load_under("choom -n -998 --", "hold 1")?;
    let mut agent = Agent::start("")?;
    let as_runc = format!(
        "echo 0 >{}/cgroup.procs; sleep 0.1; echo 1000 >/proc/self/oom_score_adj; exec \"$@\"",
        batch.dir().display()
    );
    let container =
        elsewhere.load_under(&format!("choom -n -999 -- sh -c '{as_runc}' sh"), "hold 1")?;
    let server =
        service.load_under("sh -c 'sleep 0.5; exec choom -n 990 -- \"$@\"' sh", "hold 1")?;
    wait_until("the service's score to fall", || Ok(oom_score_adj(&server)? == 0))?;

    // A child that is forked in batch, and leaves before it is seen there.
    let leave = format!(
        "echo 0 >{}/cgroup.procs; sleep 2; cat /proc/self/oom_score_adj",
        elsewhere.dir().display()
    );
    let mut shell = batch.start(&format!("sh -c 'sleep 1; ({leave}); :'"))?;
    assert_eq!(shell.line()?, "0");
    stop_cleanly(&mut agent)?;
    assert_eq!(
        [&pause, &container, &server].map(|process| oom_score_adj(process).unwrap()),
        [-998, 1000, 990]
    );
    Ok(())
}

#[test]
fn no_process_is_left_with_anothers_score_or_priority() -> Result<()> {
    no_agent();
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let (job, elsewhere) =
        (labelled("job", Class::Batch)?, Cgroup::root().bare_child("elsewhere")?);
    let expendable = service.load_under("choom -n 500 --", "hold 1")?;
    let leaver = job.load_under("choom -n 7 -- ionice -c2 -n3", "hold 1")?;
    let siblings = [
        batch.load_under("ionice -c2 -n7", "hold 1")?,
        batch.load_under("ionice -c2 -n1", "hold 1")?,
    ];
    let mut agent = Agent::start("")?;
    let database = service.load("hold 1")?;

    // The agent learns of the move and of the removal together.
    agent.process.signal(Signal::SIGSTOP)?;
    elsewhere.set("cgroup.procs", leaver.pid())?;
    drop(job);
    agent.process.signal(Signal::SIGCONT)?;
    agent.sync()?;
    assert_eq!((oom_score_adj(&leaver)?, &*io_priority(leaver.pid())?), (7, "best-effort: prio 3"));

    stop_cleanly(&mut agent)?;
    assert_eq!([oom_score_adj(&expendable)?, oom_score_adj(&database)?], [500, 0]);
    assert_eq!(
        siblings.each_ref().map(|process| io_priority(process.pid()).unwrap()),
        ["best-effort: prio 7", "best-effort: prio 1"]
    );
    Ok(())
}
