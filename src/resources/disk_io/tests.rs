//! The policy and its enforcement, on the fake kernel.

use std::fs;

use giveway_api::Action;
use tempfile::TempDir;

use super::policy::DiskPolicy;
use super::*;
use crate::engine::fixture::{Fixture, POOL};
use crate::kernel::fake::tree_of;
use crate::kernel::undo::{self, Overwrite};
use crate::model::snapshot::{BatchIo, Disk, DiskLoad, ServiceIo};

const SECOND_NS: u64 = 1_000_000_000;

fn sysfs() -> TempDir {
    let files = [
        "dev=8:0",
        "diskseq=1",
        "queue/scheduler=[none] mq-deadline",
        "queue/nr_requests=64",
        "queue/rotational=0",
        "queue/iosched/prio_aging_expire=10000",
        "queue/iosched/fifo_batch=16",
    ];
    tree_of(files.iter().map(|file| format!("sda/{file}")))
}

/// The job has 32 IOs in flight on a disk that does 1,000 a second. So many of them are in the device.
fn flooded(in_device: u64) -> impl Fn(&mut Snapshot) {
    move |host| {
        let (busy_ns, device_ns) = (32 * SECOND_NS, in_device * SECOND_NS);
        let (pool, job, service) = (host.pools[0].id, Some(host.jobs[0].id), host.services[0].id);
        let reads = ServiceIo {
            service,
            count: 30,
            p99_ns: 32_000_000,
            tail_ns: 32_000_000,
            busy_ns: SECOND_NS,
            device_ns: SECOND_NS,
        };
        host.disks = vec![Disk {
            name: "sda".into(),
            services: vec![reads],
            batch: vec![BatchIo {
                pool,
                job,
                count: 970,
                busy_ns,
                device_ns,
                ..BatchIo::default()
            }],
            load: Some(DiskLoad { requests: 1000, bytes: 0, busy_ms: 1000 }),
            ..Disk::default()
        }];
    }
}

#[test]
fn a_disk_on_which_batch_queues_gets_mq_deadline_until_the_stop() -> Result<()> {
    let (mut host, devices) = (Fixture::new(DiskPolicy::default()), sysfs());
    let mut disks = DiskIo::new(devices.path())?;
    let queue = || {
        let files = ["scheduler", "nr_requests", "iosched/prio_aging_expire", "iosched/fifo_batch"];
        files.map(|file| fs::read_to_string(devices.path().join("sda/queue").join(file)).unwrap())
    };
    let plan = host.plan(1, flooded(1));
    assert_eq!(disks.reconcile(&mut host.host(), &plan), []);
    assert_eq!(queue(), ["mq-deadline", "256", "500", "0"]);
    assert_eq!(disks.reconcile(&mut host.host(), &Plan::default()), []);
    assert_eq!(queue(), ["none", "64", "10000", "16"]);
    Ok(())
}

#[test]
fn a_queue_in_the_device_gets_io_cost_or_else_a_failure_that_ends_the_limit() -> Result<()> {
    let (mut host, devices) = (Fixture::new(DiskPolicy::default()), sysfs());
    let plan = host.plan(2, flooded(32));
    let failures = DiskIo::new(devices.path())?.reconcile(&mut host.host(), &plan);
    assert_eq!(
        Vec::from_iter(failures.iter().map(|it| (it.step, it.disk.as_deref()))),
        [(Step::IoCost, Some("sda"))]
    );

    for file in ["io.cost.model", "io.cost.qos"] {
        fs::write(host.kernel.dir("/").path().join(file), "")?;
    }
    assert_eq!(DiskIo::new(devices.path())?.reconcile(&mut host.host(), &plan), []);
    assert!(host.kernel.read("/", "io.cost.qos").starts_with("8:0 enable=1 "));
    assert!(host.kernel.read("/", "io.cost.model").contains(" rrandiops=678 "));

    let plan = host.plan(1, |snapshot| {
        flooded(32)(snapshot);
        snapshot.failures.clone_from(&failures);
    });
    assert!(plan.reasons.decisions.iter().any(|step| step.action == Action::ReleaseDisk));
    assert_eq!(plan.limits.disks["sda"].cost_units, None);
    Ok(())
}

#[test]
fn of_the_two_io_cost_files_each_that_the_operator_has_written_since_is_kept() -> Result<()> {
    let files = ["io.cost.model", "io.cost.qos"];
    let operators = ["8:0 ctrl=user model=linear rbps=1", "8:0 enable=1 ctrl=user min=50.00"];
    for theirs in 0..2 {
        let (host, devices) = (Fixture::new(DiskPolicy::default()), sysfs());
        let root = host.kernel.dir("/");
        let queue = queue::DiskQueue::of(devices.path(), &root, "sda");
        files.iter().try_for_each(|file| fs::write(root.path().join(file), ""))?;
        queue.limit(1000).and(queue.limit(700))?;
        fs::write(root.path().join(files[theirs]), operators[theirs])?;
        assert!(queue.limit(500).unwrap_err().to_string().contains("its operator's"));
        queue.lift_limit()?;
        let mut expected = ["8:0 ctrl=auto", "8:0 enable=0 ctrl=auto"];
        expected[theirs] = operators[theirs];
        assert_eq!(files.map(|file| host.kernel.read("/", file)), expected);
    }
    Ok(())
}

#[test]
fn a_new_medium_does_not_end_the_undo_but_a_new_disk_does() -> Result<()> {
    for (aging, expected) in [("500", "none"), ("10000", "mq-deadline")] {
        let (host, devices) = (Fixture::new(DiskPolicy::default()), sysfs());
        let root = host.kernel.dir("/");
        let queue = queue::DiskQueue::of(devices.path(), &root, "sda");
        queue.tune(true)?;
        fs::write(devices.path().join("sda/diskseq"), "2")?;
        fs::write(devices.path().join("sda/queue/iosched/prio_aging_expire"), aging)?;
        queue.untune()?;
        assert_eq!(queue.read("queue/scheduler")?, expected);
    }
    Ok(())
}

#[test]
fn the_io_max_of_a_released_agent_is_restored_but_for_what_the_operator_has_set_since() -> Result<()>
{
    let (mut host, devices) = (Fixture::new(DiskPolicy::default()), sysfs());
    let (pool, max) = (host.kernel.dir(POOL), u64::MAX);
    undo::save(
        &pool,
        "io.max.8:1",
        &Overwrite { original: [max, 5, max, max], written: [[10, 5, 10, 10]; 2] },
    )?;
    pool.write(
        "io.max",
        "8:16 rbps=1 wbps=1 riops=1 wiops=1\n8:1 rbps=10 wbps=5 riops=10 wiops=99",
    )?;
    host.crash();
    let mut disks = DiskIo::new(devices.path())?;
    disks.recover(&mut host.host());
    assert_eq!(disks.reconcile(&mut host.host(), &Plan::default()), []);
    assert_eq!(host.kernel.read(POOL, "io.max"), "8:1 rbps=max wbps=5 riops=max wiops=99");
    assert_eq!(undo::names(&pool), [""; 0]);
    Ok(())
}
