//! Batch jobs that fill a file system.

use std::os::unix::process::ExitStatusExt;

use giveway_api::Signal;
use nix::sys::statvfs::statvfs;

use crate::support::*;

const EXT4: &str = "mkfs.ext4 -qF -m 0";

#[test]
fn a_job_that_fills_it_is_frozen_before_a_services_write_fails_and_goes_on_when_there_is_room()
-> Result<()> {
    no_agent();
    let (service, pool) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let (bytes, inodes) =
        ("dd if=/dev/zero of=/mnt/fill bs=1M", "bash -c 'for ((n=0;;n++)); do : >/mnt/$n; done'");
    // It takes 8 MiB with each call, and would have it all within a second or two.
    let leaps = "fio --name=fill --filename=/mnt/fill --ioengine=falloc --fallocate=none --rw=write --bs=8M --size=2G --rate=500M";
    let mut cases = vec![(EXT4, leaps, Signal::SpaceAvailable)];
    if is_long() {
        cases.push((EXT4, bytes, Signal::SpaceAvailable));
        cases.push(("mkfs.ext4 -qF -N 30000", inodes, Signal::InodesAvailable));
        // The lab's own 6.12 has no XFS.
        cases.extend(
            run("modprobe xfs").ok().map(|_| ("mkfs.xfs -qf", bytes, Signal::SpaceAvailable)),
        );
    }
    let mut agent = Agent::start("")?;
    for (mkfs, fill, signal) in cases {
        let _mounted = Scratch::mount(mkfs, "rw")?;
        let (small, greedy) = (pool.bare_child("small")?, pool.bare_child("greedy")?);
        let _bystander = small.start("sh -c 'echo kept >/mnt/small; exec sleep 1000'")?;
        let writes = "bash -ec 'for ((n=0;;n++)); do printf %9000s >/mnt/log$n; sleep 0.2; done'";
        let (mut writer, mut filler) = (service.start(writes)?, greedy.start(fill)?);
        wait_until("a freeze", || Ok(filler.ended()?.is_some() || is_frozen(&greedy)?))?;
        sleep(3.0);
        let inodes_left = statvfs("/mnt")?.files_available();
        println!(
            "{mkfs}, {fill}: {} MiB and {inodes_left} inodes are left",
            bytes_at("/mnt")?[1] >> 20
        );
        assert_eq!((filler.ended()?, writer.ended()?), (None, None), "{}", agent.log());
        assert!(is_frozen(&greedy)? && !is_frozen(&small)?, "{}", agent.log());
        let steps = agent.explain()?.decisions;
        let freeze = steps.into_iter().rfind(|step| step.action == Action::Freeze);
        let evidence = freeze.and_then(|step| step.evidence).unwrap_or_default();
        assert_eq!((evidence.signal, &*evidence.culprits[0].cgroup), (signal, "/batch/greedy"));

        writer.stop()?;
        filler.signal(nix::sys::signal::SIGSTOP)?;
        run("sh -c 'truncate -s 0 /mnt/fill && find /mnt -type f -delete'")?;
        wait_until("the thaw", || Ok(!is_frozen(&greedy)?))?;
    }
    assert!(!agent.explain()?.decisions.iter().any(|step| step.action == Action::RequestEviction));
    stop_cleanly(&mut agent)
}

#[test]
fn one_allocation_that_leaves_half_free_costs_the_job_nothing() -> Result<()> {
    no_agent();
    let (_mounted, batch) = (Scratch::mount(EXT4, "rw")?, labelled("batch", Class::Batch)?);
    let mut agent = Agent::start("")?;
    let half = bytes_at("/mnt")?[1] / 2;
    let script = format!("echo >/mnt/first; sleep 2; fallocate -l {half} /mnt/large; sleep 4");
    assert!(batch.start(&format!("sh -ec '{script}'"))?.wait()?.success());
    assert_eq!(agent.explain()?.decisions, []);
    stop_cleanly(&mut agent)
}

#[test]
#[ignore = "in the long form only"]
fn a_job_whose_deleted_file_fills_it_is_killed_and_that_frees_the_space() -> Result<()> {
    no_agent();
    let (_mounted, batch) = (Scratch::mount(EXT4, "rw")?, labelled("batch", Class::Batch)?);
    let (_file, arguments) = config("controller.grace = '1s'")?;
    let mut agent = Agent::start(&arguments)?;
    let mut job = batch.start(
        "sh -c 'trap \"\" TERM; exec >/mnt/gone; rm /mnt/gone; exec dd if=/dev/zero bs=1M'",
    )?;
    assert_eq!(job.wait()?.signal(), Some(9), "{}", agent.log());
    decision(&agent, Action::Admit)?;
    stop_cleanly(&mut agent)
}

#[test]
#[ignore = "in the long form only"]
fn growth_is_laid_to_the_job_that_writes_and_not_to_the_one_that_made_the_file() -> Result<()> {
    no_agent();
    let (_mounted, pool) = (Scratch::mount(EXT4, "rw")?, labelled("batch", Class::Batch)?);
    let (maker, writer) = (pool.bare_child("maker")?, pool.bare_child("writer")?);
    let mut agent = Agent::start("")?;
    run(&format!("fallocate -l {} /mnt/ballast", bytes_at("/mnt")?[1] - (200 << 20)))?;
    let _maker = maker.start("sh -c 'echo first >/mnt/log; exec sleep 1000'")?;
    sleep(3.0);
    let _writer = writer.start("sh -c 'exec dd if=/dev/zero bs=1M >>/mnt/log 2>>/mnt/log'")?;
    assert_eq!(decision(&agent, Action::Freeze)?.cgroup.as_deref(), Some("/batch/writer"));
    stop_cleanly(&mut agent)
}

#[test]
#[ignore = "in the long form only"]
fn a_job_is_not_blamed_for_what_a_service_adds_to_the_file_that_it_made() -> Result<()> {
    no_agent();
    let (_mounted, batch) = (Scratch::mount(EXT4, "rw")?, labelled("batch", Class::Batch)?);
    let (service, mut agent) = (labelled("service", Class::Latency)?, Agent::start("")?);
    run(&format!("fallocate -l {} /mnt/ballast", bytes_at("/mnt")?[1] - (200 << 20)))?;
    // The file passes from one to the other between two of the agent's rounds.
    agent.process.signal(nix::sys::signal::SIGSTOP)?;
    let mut rotator = batch.start("sh -c ': >/mnt/log; echo; exec sleep 1000'")?;
    rotator.line()?;
    let script =
        "exec 3>>/mnt/log; echo; while head -c 8M /dev/zero >&3; do sleep 0.2; done; sleep 3";
    let mut writer = service.start(&format!("sh -c '{script}'"))?;
    writer.line()?;
    agent.process.signal(nix::sys::signal::SIGCONT)?;
    writer.wait()?;
    let steps = agent.explain()?.decisions;
    assert!(steps.iter().all(|step| step.action == Action::StopAdmitting), "{steps:?}");
    stop_cleanly(&mut agent)
}
