//! The choice between priority and `io.cost`.

use super::*;
use crate::model::snapshot::{BatchIo, Disk, DiskLoad, ServiceIo};
use crate::model::{DiskSetup, Failure, Step};

const MS: u64 = 1_000_000;
const IOPS: u64 = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Queue {
    InKernel,
    InDevice,
}

fn setup(plan: &Plan) -> DiskSetup {
    plan.limits.disks.get("sda").copied().unwrap_or_default()
}

/// A disk that does 1,000 IOs a second, at 1 ms each until it is asked for more.
fn disk(queue: Queue, service_iops: u64, batch_iops: u64, setup: DiskSetup) -> Vec<Disk> {
    let most = setup.cost_units.map_or(IOPS, |units| IOPS.min(units));
    let is_full = most == IOPS && service_iops + batch_iops > IOPS;
    let batch_iops = batch_iops.min(most.saturating_sub(service_iops).max(10));
    let device_ns = if is_full && queue == Queue::InDevice { 64 * MS } else { MS };
    let is_first = setup.is_prioritized && service_iops < IOPS;
    let latency = if is_full && !is_first { 64 * MS } else { device_ns };
    let batch = BatchIo {
        pool: BIG,
        job: Some(BIG),
        is_write: false,
        count: batch_iops,
        bytes: batch_iops << 12,
        busy_ns: batch_iops * if is_full { 64 * MS } else { MS },
        device_ns: batch_iops * device_ns,
    };
    let service = ServiceIo {
        service: SERVICE,
        count: service_iops,
        p99_ns: latency,
        tail_ns: latency,
        busy_ns: service_iops * latency,
        device_ns: service_iops * device_ns,
    };
    vec![Disk {
        name: "sda".into(),
        online_busy_ns: service.busy_ns,
        online_bytes: service_iops << 12,
        online_count: service_iops,
        services: Vec::from_iter((service_iops > 0).then_some(service)),
        batch: Vec::from_iter((batch_iops > 0).then_some(batch)),
        load: Some(DiskLoad { requests: service_iops + batch_iops, bytes: 0, busy_ms: 1000 }),
    }]
}

fn load(queue: Queue, service_iops: u64, batch_iops: u64) -> impl FnMut(&mut Snapshot, &Plan) {
    move |host, plan| host.disks = disk(queue, service_iops, batch_iops, setup(plan))
}

#[test]
fn a_queue_in_the_kernel_needs_priority_and_no_limit() {
    let mut trial = Trial::new("");
    trial.run(1000, load(Queue::InKernel, 50, 5000));
    assert_eq!(trial.story(), ["1 prioritize_disk"]);
    assert_eq!(setup(trial.run(601, load(Queue::InKernel, 50, 0))), DiskSetup::default());
}

#[test]
fn a_queue_in_the_device_is_limited_once_and_the_harm_is_never_brought_back() {
    let mut trial = Trial::new("");
    trial.run(5, load(Queue::InDevice, 50, 0));
    let plan = trial.run(3600, load(Queue::InDevice, 50, 5000));
    assert_eq!((setup(plan).cost_units, plan.limits.io_weight[&BIG]), (Some(700), 100));
    assert_eq!(trial.story(), ["7 limit_disk", "7 stop_admitting", "17 admit"]);
    assert_eq!(setup(trial.run(30, load(Queue::InDevice, 0, 5000))).cost_units, None);
}

#[test]
fn with_no_baseline_a_limit_is_tried_and_kept_only_if_it_helps() {
    for (helps, verdict) in [(true, "5 limit_disk"), (false, "5 release_disk")] {
        let mut trial = Trial::new("");
        trial.run(1000, |host, plan| {
            load(Queue::InDevice, 50, 5000)(host, plan);
            if !helps {
                host.disks[0].services[0].tail_ns = 64 * MS;
            }
        });
        assert_eq!(trial.story(), ["2 sound_disk", verdict]);
    }
}

#[test]
fn a_service_that_needs_more_gets_more_weight_and_then_the_whole_disk() {
    let mut trial = Trial::new("");
    trial.run(10, load(Queue::InDevice, 50, 5000));
    assert_eq!(trial.run(1, load(Queue::InDevice, 300, 5000)).limits.io_weight[&BIG], 1);
    assert_eq!(setup(trial.run(1, load(Queue::InDevice, 700, 5000))).cost_units, None);
}

#[test]
fn a_service_that_floods_the_disk_itself_costs_batch_no_limit() {
    let mut trial = Trial::new("");
    trial.run(5, load(Queue::InDevice, 50, 20));
    trial.run(100, load(Queue::InDevice, 1000, 20));
    assert_eq!(trial.story(), [""; 0]);
}

#[test]
fn without_io_cost_the_job_is_paused_and_its_cpu_is_not_cut() {
    let mut trial = Trial::new("");
    trial.run(5, load(Queue::InDevice, 50, 0));
    trial.run(15, |host, plan| {
        let failure = Failure::new(Step::IoCost, &anyhow::anyhow!("the kernel has no io.cost"));
        host.failures.extend(setup(plan).cost_units.map(|_| failure.on_disk("sda")));
        let batch_iops = if plan.jobs.freeze.contains_key(&BIG) { 0 } else { 5000 };
        host.disks = disk(Queue::InDevice, 50, batch_iops, DiskSetup::default());
    });
    assert!(
        trial.plot().contains(&"freeze /big".into()) && !trial.took(Action::Throttle),
        "{:?}",
        trial.story()
    );
}

#[test]
fn a_disk_that_has_become_slow_by_itself_is_given_back() {
    let mut trial = Trial::new("");
    trial.run(5, load(Queue::InDevice, 50, 0));
    trial.run(100, |host, plan| {
        let batch_iops = if plan.jobs.freeze.contains_key(&BIG) { 0 } else { 5000 };
        load(Queue::InDevice, 50, batch_iops)(host, plan);
        host.disks[0].services[0].tail_ns = 64 * MS;
        host.disks[0].batch.iter_mut().for_each(|io| io.busy_ns = io.busy_ns.max(900 * MS));
    });
    assert!(trial.took(Action::Acquit), "{:?}", trial.story());
    assert_eq!((setup(&trial.plan).cost_units, &trial.plan.jobs), (None, &Default::default()));
}

#[test]
fn large_writes_that_swell_a_busy_services_own_queue_are_blamed_unless_its_load_is_up() {
    for (service_iops, is_blamed) in [(5_000, true), (20_000, false)] {
        let second = |count: u64, latency: u64, batch_iops: u64| {
            let mut disks = disk(Queue::InDevice, 1, 1, DiskSetup::default());
            let (disk, busy_ns) = (&mut disks[0], batch_iops * 8 * MS);
            (disk.online_busy_ns, disk.online_bytes) = (count * latency, count << 12);
            (disk.services[0].count, disk.services[0].tail_ns) = (count, latency);
            disk.batch[0] =
                BatchIo { bytes: batch_iops << 20, busy_ns, device_ns: busy_ns, ..disk.batch[0] };
            disks
        };
        let mut trial = Trial::new("");
        trial.run(9, |host, _| host.disks = second(5_000, MS / 5, 0));
        trial.run(9, |host, _| host.disks = second(service_iops, 5 * MS, 1000));
        assert_eq!(trial.took(Action::LimitDisk), is_blamed);
    }
}

#[test]
fn a_stray_slow_read_each_second_counts_only_against_a_target() {
    for (config, is_harm) in [("", false), ("[[service]]\npath = '/web'\nio_p99 = '5ms'", true)] {
        let mut trial = Trial::new(config);
        trial.run(9, load(Queue::InDevice, 50, 0));
        trial.run(4, |host, plan| {
            load(Queue::InDevice, 50, 900)(host, plan);
            host.disks[0].services[0].p99_ns = 20 * MS;
        });
        assert_eq!(trial.took(Action::LimitDisk), is_harm);
    }
}

#[test]
fn a_daemons_flood_keeps_its_limit_and_is_not_laid_to_a_job_beside_it() {
    let mut trial = Trial::new("");
    trial.run(5, load(Queue::InDevice, 50, 0));
    trial.run(100, |host, plan| {
        load(Queue::InDevice, 50, 5000)(host, plan);
        let (disk, busy_ns) = (&mut host.disks[0], 9000 * MS);
        disk.services[0].tail_ns = 64 * MS;
        disk.batch.push(BatchIo { job: None, busy_ns, device_ns: busy_ns, ..disk.batch[0] });
    });
    assert!(
        setup(&trial.plan).cost_units.is_some() && !trial.took(Action::Freeze),
        "{:?}",
        trial.story()
    );
}
