//! The disk probe, against fio. The disk does 500 IOs a second.

use giveway_api::{DeviceIo, Direction};
use giveway_lab::rig::disk::{Disk, Model};
use serde_json::Value;

use crate::support::*;

fn with_io_controller(name: &str) -> Result<Cgroup> {
    Cgroup::root().set("cgroup.subtree_control", "+io +memory")?;
    Cgroup::root().bare_child(name)
}

/// Each thread has one IO in flight. With libaio, fio would time the last ones when it reaps them.
fn fio(cgroup: &Cgroup, options: &str) -> Result<Value> {
    let line = format!(
        "fio --name=job --filename=/dev/slow --direct=1 --thread --numjobs=16 --group_reporting --bs=4k --lat_percentiles=1 \
         --output-format=json {options}"
    );
    let report: Value = serde_json::from_str(&output_of(&mut cgroup.command(&line)?)?)?;
    Ok(report["jobs"][0].clone())
}

fn disk(agent: &Agent, cgroup: &Cgroup, direction: Direction) -> Result<DeviceIo> {
    let devices = status_of(agent, cgroup)?.io.devices;
    Ok(devices
        .into_iter()
        .find(|io| io.device == "slow" && io.direction == direction)
        .unwrap_or_default())
}

fn number(value: &Value) -> f64 {
    value.as_f64().expect("fio reports it")
}

#[test]
fn counts_and_latency_agree_with_fio() -> Result<()> {
    let (agent, _device) = (agent()?, Disk::attach(Model::OneChannel)?);
    for (direction, name) in [(Direction::Read, "read"), (Direction::Write, "write")] {
        let job = with_io_controller(name)?;
        let fio = &fio(&job, &format!("--rw=rand{name} --io_size=64k"))?[name];
        let io = disk(&agent, &job, direction)?;
        assert_near(&format!("{name}s"), io.all.count as f64, number(&fio["total_ios"]), 0.05);
        assert_near("bytes", io.bytes as f64, number(&fio["io_bytes"]), 0.05);
        let mean_ns = io.all.total_ns as f64 / io.all.count as f64;
        assert_near("mean, ns", mean_ns, number(&fio["lat_ns"]["mean"]), 0.05);
        for (ours, theirs) in [(io.all.p50_ns, "50.000000"), (io.all.p99_ns, "99.000000")] {
            let bucket_of = |ns: f64| (ns.log2().floor() + ns / ns.log2().floor().exp2()) * 8.0;
            let theirs = number(&fio["lat_ns"]["percentile"][theirs]);
            assert_within(
                "buckets apart",
                (bucket_of(ours as f64).floor() - bucket_of(theirs).floor()).abs(),
                ..=1.0,
            );
        }
        // The rest is the wait for the disk's one channel.
        assert_near(
            "ns on the device",
            io.on_device.total_ns as f64 / io.all.count as f64,
            2e6,
            0.05,
        );
    }
    Ok(())
}

#[test]
fn frequent_io_is_counted_in_shards_and_none_is_lost() -> Result<()> {
    let (agent, _device) = (agent()?, Disk::attach_instant()?);
    let job = with_io_controller("job")?;
    let fio = &fio(&job, "--rw=randread --io_size=3m")?["read"];
    let dump = run("bpftool map dump name disk_by_cgroup")?;
    let shards = (1..=4).filter(|shard| dump.contains(&format!("\"shard\": {shard}\n")));
    assert_within("shards", shards.count() as f64, 2.0..);
    let reads = disk(&agent, &job, Direction::Read)?.all.count;
    assert_near("reads", reads as f64, number(&fio["total_ios"]), 0.01);
    Ok(())
}

#[test]
fn a_wait_for_io_max_is_queueing_and_not_device_time() -> Result<()> {
    let (agent, device) = (agent()?, Disk::attach(Model::OneChannel)?);
    let job = with_io_controller("job")?;
    job.set("io.max", format!("{} riops=25", device.numbers()?))?;
    let fio = fio(&job, "--rw=randread --io_size=12k")?;
    let io = disk(&agent, &job, Direction::Read)?;
    assert_near(
        "mean, ns",
        io.all.total_ns as f64 / io.all.count as f64,
        number(&fio["read"]["lat_ns"]["mean"]),
        0.05,
    );
    assert_within("the queue's part", io.queued.total_ns as f64 / io.all.total_ns as f64, 0.8..);
    Ok(())
}

#[test]
fn writeback_is_charged_to_the_cgroup_that_dirtied_the_pages() -> Result<()> {
    let (agent, _device) = (agent()?, Disk::attach(Model::OneChannel)?);
    let (writer, syncer) = (with_io_controller("writer")?, with_io_controller("syncer")?);
    run("mkfs.ext4 -qF -E nodiscard -O ^has_journal /dev/slow 64M")?;
    run("mount /dev/slow /mnt")?;
    let dirty =
        |file| output_of(&mut writer.command(&format!("dd if=/dev/zero of={file} bs=1M count=8"))?);
    dirty("/mnt/synced")?;
    output_of(&mut syncer.command("sync")?)?;
    dirty("/mnt/left-alone")?;
    for setting in ["dirty_expire_centisecs", "dirty_writeback_centisecs"] {
        std::fs::write(format!("/proc/sys/vm/{setting}"), "10")?;
    }
    wait_until("writeback", || Ok(status_of(&agent, &writer)?.io.bytes >= 16 << 20))?;
    run("umount /mnt")?;
    let written =
        |direction| disk(&agent, &writer, direction).map(|io| io.bytes as f64 / 1048576.0);
    let (synced, background) = (written(Direction::Write)?, written(Direction::Writeback)?);
    assert_near("MiB charged to the writer", synced + background, 16.0, 0.05);
    assert_within("MiB written in the background", background, 8.0..);
    assert_within(
        "bytes of the cgroup that synced",
        status_of(&agent, &syncer)?.io.bytes as f64,
        ..200_000.0,
    );
    Ok(())
}

#[test]
fn io_through_device_mapper_is_counted_once() -> Result<()> {
    let (agent, _device) = (agent()?, Disk::attach(Model::OneChannel)?);
    let job = with_io_controller("job")?;
    let _ = run("modprobe dm-mod");
    run("dmsetup create upper --noudevsync --table '0 65536 linear /dev/slow 0'")?;
    output_of(&mut job.command("dd if=/dev/dm-0 of=/dev/null iflag=direct bs=4k count=100")?)?;
    run("dmsetup remove upper --noudevsync")?;
    assert_eq!(status_of(&agent, &job)?.io.all.count, 100);
    Ok(())
}

#[test]
fn the_flushes_of_durable_writes_are_in_their_latency() -> Result<()> {
    let (agent, device) = (agent()?, Disk::attach(Model::DeepQueue)?);
    // With O_DSYNC the flush is part of the write. After a plain write, it is a request of its own.
    for (name, option) in [("dsync", "--sync=dsync"), ("fdatasync", "--fdatasync=1")] {
        let job = with_io_controller(name)?;
        let line = format!(
            "fio --name=job --filename={} --direct=1 --rw=write --bs=4k --number_ios=200 {option} --output-format=json",
            device.path()
        );
        let report: Value = serde_json::from_str(&output_of(&mut job.command(&line)?)?)?;
        let io = status_of(&agent, &job)?.io;
        assert_near(
            &format!("{name}: ms in all"),
            io.all.total_ns as f64 / 1e6,
            number(&report["jobs"][0]["write"]["runtime"]),
            0.05,
        );
        assert_within("ms for each write", io.all.total_ns as f64 / 200e6, 3.9..);
        assert_near("bytes", io.bytes as f64, 200.0 * 4096.0, 0.05);
    }
    Ok(())
}
