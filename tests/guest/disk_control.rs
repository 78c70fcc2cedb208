//! Priority and `io.cost`, on flooded disks. `tools/bench` has the latencies against those of `ionice`.

use giveway_lab::rig::disk::{Disk, Model, Mounted, load_module};
use giveway_lab::rig::flood::Flood;

use crate::support::*;

fn settings(disk: &Disk) -> Result<Vec<String>> {
    let files = ["scheduler", "nr_requests", "iosched/prio_aging_expire", "iosched/fifo_batch"];
    let is_limited = disk.io_cost("qos")?.contains("enable=1");
    Ok(Vec::from_iter(files.iter().flat_map(|file| disk.get(file)).chain([is_limited.to_string()])))
}

/// The service's p99 in milliseconds, and all IOs a second.
fn read_for(seconds: u32, disk: &Disk, service: &Cgroup) -> Result<(f64, f64)> {
    let mut reader = service.load(&format!("{} --seconds {seconds}", disk.reader()))?;
    let (iops, latencies) = disk.iops_during(|| reader.result::<Latencies>())?;
    Ok((latencies.p99_us() / 1e3, iops))
}

/// All IOs a second with batch under `ionice`. mq-deadline leaves up to a fifth of a disk idle while
/// it serves the service, and how much depends on the kernel.
fn iops_under_ionice(model: Model, flood: Flood) -> Result<f64> {
    let (disk, cgroup) = (Disk::attach(model)?, Cgroup::root().child("reference")?);
    disk.use_deadline()?;
    let _flooding = flood.start(&disk, &disk.path(), &cgroup, "ionice -c3")?;
    Ok(read_for(2, &disk, &cgroup)?.1)
}

#[test]
fn a_queue_in_the_kernel_is_put_in_order_and_batch_keeps_the_rest_of_the_disk() -> Result<()> {
    no_agent();
    load_module("dm-mod");
    let cases = [
        (Model::FourChannels, Flood::DirectWrites, true),
        (Model::OneChannel, Flood::Reads, false),
    ];
    for (model, flood, is_mapped) in cases.into_iter().take(if is_long() { 2 } else { 1 }) {
        let reference = iops_under_ionice(model, flood)?;
        let (mut agent, disk) = (Agent::start("")?, Disk::attach(model)?);
        let (service, batch) =
            (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
        let (before, mut path) = (settings(&disk)?, disk.path());
        if is_mapped {
            run(&format!("dmsetup create upper --noudevsync --table '0 1048576 linear {path} 0'"))?;
            path = "/dev/dm-0".into();
        }
        let flooding = flood.start(&disk, &path, &batch, "")?;
        read_for(2, &disk, &service)?;
        decision(&agent, Action::PrioritizeDisk)?;
        let (p99_ms, iops) = read_for(3, &disk, &service)?;
        // A read waits for batch's one request, and for the service's own. Unprotected, it takes 30 ms or more.
        assert_within(&format!("{model:?}: the p99, ms"), p99_ms, ..12.0);
        assert_within("IOs a second, of those under ionice", iops / reference, 0.9..);
        assert_eq!(
            (io_priority(flooding.pid())?, batch.get("io.max")?),
            ("idle".into(), String::new())
        );
        stop_cleanly(&mut agent)?;
        assert_eq!(
            (settings(&disk)?, io_priority(flooding.pid())?),
            (before, "none: prio 0".into())
        );
        drop(flooding);
        if is_mapped {
            run("dmsetup remove upper --noudevsync")?;
        }
    }
    Ok(())
}

#[test]
fn a_queue_in_the_device_is_kept_short_and_that_limit_does_not_outlast_the_agent() -> Result<()> {
    no_agent();
    let (mut agent, disk) = (Agent::start("")?, Disk::attach(Model::DeepQueue)?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let before = settings(&disk)?;
    read_for(1, &disk, &service)?;
    let _flooding = Flood::Reads.start(&disk, &disk.path(), &batch, "")?;
    read_for(3, &disk, &service)?;
    let evidence = decision(&agent, Action::LimitDisk)?.evidence.unwrap_or_default();
    assert_eq!(
        (evidence.device.as_deref(), &*evidence.culprits[0].cgroup),
        (Some(disk.name), "/batch")
    );
    let (p99_ms, iops) = read_for(3, &disk, &service)?;
    assert_within("the p99, ms", p99_ms, ..5.0);
    assert_within("IOs a second, of the disk's speed", iops / f64::from(disk.iops()), 0.6..0.8);

    kill(&mut agent)?;
    wait_until("the limit to go", || Ok(settings(&disk)? == before))?;
    assert_eq!(batch.get("io.weight")?, "default 100");
    stop_cleanly(&mut Agent::start("--observe")?)
}

#[test]
#[ignore = "in the long form only"]
fn a_daemon_that_does_batchs_io_gives_way_on_a_disk_and_is_never_frozen() -> Result<()> {
    no_agent();
    for (model, action, p99_ms_max) in [
        (Model::FourChannels, Action::PrioritizeDisk, 12.0),
        (Model::DeepQueue, Action::LimitDisk, 5.0),
    ] {
        let (mut agent, disk) = (Agent::start("")?, Disk::attach(model)?);
        let (service, daemon) = (labelled("service", Class::Latency)?, doing_batch_io("daemon")?);
        read_for(1, &disk, &service)?;
        let flooding = Flood::Reads.start(&disk, &disk.path(), &daemon, "")?;
        read_for(3, &disk, &service)?;
        decision(&agent, action)?;
        assert_within(
            &format!("{model:?}: the p99, ms"),
            read_for(3, &disk, &service)?.0,
            ..p99_ms_max,
        );
        assert_eq!([daemon.get("cgroup.freeze")?, io_priority(flooding.pid())?], ["0", "idle"]);
        stop_cleanly(&mut agent)?;
        assert_eq!(io_priority(flooding.pid())?, "none: prio 0");
    }
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn writeback_through_device_mapper_is_limited_on_the_disk_beneath() -> Result<()> {
    no_agent();
    load_module("dm-mod");
    let (mut agent, disk) = (Agent::start("")?, Disk::attach(Model::DeepQueue)?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    run(&format!(
        "dmsetup create upper --noudevsync --table '0 2097152 linear {} 0'",
        disk.path()
    ))?;
    let mounted = Mounted::ext4("/dev/dm-0")?;
    read_for(1, &disk, &service)?;
    let flooding = Flood::BufferedWrites.start(&disk, "/dev/dm-0", &batch, "")?;
    read_for(8, &disk, &service)?;
    let evidence = decision(&agent, Action::LimitDisk)?.evidence.unwrap_or_default();
    assert_eq!(evidence.device.as_deref(), Some(disk.name));
    let (p99_ms, iops) = read_for(3, &disk, &service)?;
    assert_within("the p99, ms", p99_ms, ..12.0);
    assert_within("IOs a second, of the disk's speed", iops / f64::from(disk.iops()), 0.5..);
    stop_cleanly(&mut agent)?;
    assert_contains(&disk.io_cost("qos")?, "enable=0 ctrl=auto");
    assert_contains(&disk.io_cost("model")?, "ctrl=auto");
    drop((flooding, mounted));
    run("dmsetup remove upper --noudevsync").map(drop)
}

#[test]
#[ignore = "in the long form only"]
fn an_operators_io_cost_and_a_jobs_own_priority_are_kept() -> Result<()> {
    no_agent();
    let (mut agent, disk) = (Agent::start("")?, Disk::attach(Model::DeepQueue)?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let qos = |enable| {
        Cgroup::root().set(
            "io.cost.qos",
            format!("{} enable={enable} ctrl=user min=900 max=900", disk.numbers()?),
        )
    };
    qos(1)?;
    let operators = disk.io_cost("qos")?;
    let flooding = Flood::Reads.start(&disk, &disk.path(), &batch, "ionice -c2 -n6")?;
    read_for(5, &disk, &service)?;
    assert_contains(&decision(&agent, Action::ReleaseDisk)?.detail, "an io.cost of its operator's");
    assert_eq!(io_priority(flooding.pid())?, "idle");
    stop_cleanly(&mut agent)?;
    assert_eq!(
        (disk.io_cost("qos")?, io_priority(flooding.pid())?),
        (operators, "best-effort: prio 6".into())
    );
    qos(0)
}

#[test]
#[ignore = "in the long form only"]
fn a_service_that_floods_the_disk_itself_costs_batch_no_limit() -> Result<()> {
    no_agent();
    let (agent, disk) = (Agent::start("")?, Disk::attach(Model::OneChannel)?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    read_for(2, &disk, &service)?;
    let _flooding = Flood::Reads.start(&disk, &disk.path(), &service, "")?;
    // The kernel alone would let an idle request wait for 10 s.
    read_for(1, &disk, &batch)?;
    assert_within("batch's p99, ms", read_for(5, &disk, &batch)?.0, ..1000.0);
    let steps = agent.explain()?.decisions;
    assert!(steps.iter().all(|step| step.action == Action::PrioritizeDisk), "{steps:?}");
    Ok(())
}
