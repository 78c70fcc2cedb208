use super::*;
use crate::model::snapshot::{BatchIo, Disk, ServiceIo};

const MS: u64 = 1_000_000;

/// A disk that does 500 IOs a second, at 1 ms each until it is asked for more.
fn disk(service_iops: u64, batch_iops: u64) -> Vec<Disk> {
    let batch_iops = batch_iops.min(501 - service_iops.min(450));
    let latency = if service_iops + batch_iops > 500 { 130 * MS } else { MS };
    let batch = BatchIo {
        pool: BIG,
        job: Some(BIG),
        is_write: false,
        count: batch_iops,
        bytes: batch_iops << 12,
        busy_ns: batch_iops * latency,
    };
    let service =
        ServiceIo { service: SERVICE, count: service_iops, p99_ns: latency, tail_ns: latency };
    let services = Vec::from_iter((service_iops > 0).then_some(service));
    vec![Disk {
        name: "sda".into(),
        online_busy_ns: service_iops * latency,
        online_bytes: service_iops << 12,
        services,
        batch: vec![batch],
    }]
}

fn allowed(plan: &Plan) -> u64 {
    plan.limits.io_max.values().next().map_or(u64::MAX, |limit| limit.count[0])
}

#[test]
fn a_flood_is_held_just_under_what_hurts_until_the_service_goes_quiet() {
    let (mut trial, mut slow_seconds, mut batch_ios) = (Trial::new(""), 0, 0);
    trial.run(6, |host, plan| host.disks = disk(50, allowed(plan)));
    assert_eq!(trial.story(), ["2 sound_disk", "4 limit_disk", "4 stop_admitting"]);
    trial.run(1000, |host, plan| {
        host.disks = disk(50, allowed(plan));
        slow_seconds += u32::from(host.disks[0].services[0].p99_ns > MS);
        batch_ios += host.disks[0].batch[0].count;
    });
    assert!(slow_seconds <= 25 && batch_ios > 350_000, "{slow_seconds} s, {batch_ios} IOs");
    assert_eq!(allowed(trial.run(5, |host, plan| host.disks = disk(0, allowed(plan)))), u64::MAX);
}

#[test]
fn with_a_baseline_there_is_no_sounding() {
    let mut trial = Trial::new("");
    trial.run(5, |host, _| host.disks = disk(50, 0));
    trial.run(9, |host, plan| host.disks = disk(50, allowed(plan)));
    assert_eq!(trial.story(), ["7 limit_disk", "7 stop_admitting"]);
}

#[test]
fn a_service_that_floods_the_disk_itself_triggers_nothing() {
    let mut trial = Trial::new("");
    trial.run(5, |host, _| host.disks = disk(50, 20));
    trial.run(100, |host, _| host.disks = disk(490, 20));
    assert_eq!(trial.story(), [""; 0]);
}

#[test]
fn a_disk_that_is_no_faster_without_batch_is_given_back() {
    let mut trial = Trial::new("");
    trial.run(100, |host, plan| {
        host.disks = disk(50, allowed(plan));
        host.disks[0].services[0].tail_ns = 130 * MS;
    });
    assert_eq!(trial.story(), ["2 sound_disk", "4 release_disk"]);
}

#[test]
fn a_job_that_io_max_does_not_hold_goes_to_the_ladder() {
    let mut trial = Trial::new("");
    trial.run(5, |host, _| host.disks = disk(50, 0));
    trial.run(60, |host, plan| {
        host.disks = disk(50, if plan.jobs.freeze.contains(&BIG) { 0 } else { 500 })
    });
    assert!(trial.story().iter().any(|step| step.ends_with("freeze /big")), "{:?}", trial.story());
}

#[test]
fn large_writes_that_swell_a_busy_services_own_queue_are_blamed_unless_its_load_is_up() {
    for (service_iops, is_blamed) in [(5_000, true), (20_000, false)] {
        let second = |count: u64, p99_ns: u64, batch_iops: u64| {
            let batch = BatchIo {
                pool: BIG,
                job: Some(BIG),
                is_write: true,
                count: batch_iops,
                bytes: batch_iops << 20,
                busy_ns: batch_iops * 8 * MS,
            };
            let services = vec![ServiceIo { service: SERVICE, count, p99_ns, tail_ns: p99_ns }];
            vec![Disk {
                name: "sda".into(),
                online_busy_ns: count * p99_ns,
                online_bytes: count << 12,
                services,
                batch: vec![batch],
            }]
        };
        let mut trial = Trial::new("");
        trial.run(9, |host, _| host.disks = second(5_000, MS / 5, 0));
        trial.run(9, |host, _| host.disks = second(service_iops, 5 * MS, 1000));
        assert_eq!(trial.took(Action::LimitDisk), is_blamed);
    }
}

#[test]
fn a_stray_slow_read_each_second_counts_only_against_a_target() {
    for (config, is_cut_again) in
        [("", false), ("[[service]]\npath = '/web'\nio_p99 = '5ms'", true)]
    {
        let mut trial = Trial::new(config);
        trial.run(9, |host, plan| host.disks = disk(50, allowed(plan)));
        let plan = trial.run(4, |host, plan| {
            host.disks = disk(50, allowed(plan));
            (host.disks[0].services[0].p99_ns, host.disks[0].batch[0].busy_ns) =
                (20 * MS, 900 * MS);
        });
        assert_eq!(allowed(plan) < 300, is_cut_again);
    }
}
