//! A service that reads from a disk that batch floods.

use std::collections::BTreeMap;

use anyhow::Result;

use super::arm::{Arm, Fixture};
use super::workload::{Figure, Measurement};
use crate::load::Latencies;
use crate::rig::Cgroup;
use crate::rig::disk::{Disk, Model, Mounted};
use crate::rig::flood::Flood;

const SETTLING_SECONDS: u32 = 8;
const MEASURED_SECONDS: u32 = 20;

/// Each run has a new disk and the flood comes first, so nothing is known of the disk without it.
pub fn measure(fixture: &Fixture, model: Model, flood: Flood, seed: u32) -> Result<Measurement> {
    let disk = Disk::attach(model)?;
    let _mounted =
        (flood == Flood::BufferedWrites).then(|| Mounted::ext4(&disk.path())).transpose()?;
    Cgroup::root().set("cgroup.subtree_control", "+io +memory")?;
    if fixture.arm == Arm::Ionice {
        disk.use_deadline()?;
    } else if let Some(percent) = fixture.arm.io_cost_percent() {
        set_io_cost(fixture, &disk, percent)?;
    }
    let start_flood = || flood.start(&disk, &disk.path(), &fixture.batch, fixture.batch_wrapper());
    let _flooding = fixture.arm.has_batch().then(start_flood).transpose()?;
    let read = |seconds| {
        fixture.online.load(&format!("{} --seconds {seconds} --seed {seed}", disk.reader()))
    };
    let onset = read(SETTLING_SECONDS)?.result::<Latencies>()?;
    let mut reader = read(MEASURED_SECONDS)?;
    let (iops, latencies) = disk.iops_during(|| reader.result::<Latencies>())?;
    let figures = BTreeMap::from([
        (Figure::P50Us, latencies.p50_us()),
        (Figure::P99Us, latencies.p99_us()),
        (Figure::OnsetP99Us, onset.p99_us()),
        (Figure::BatchIops, (iops - latencies.count as f64 / f64::from(MEASURED_SECONDS)).max(0.0)),
    ]);
    Ok(Measurement { figures, latencies: Some(latencies) })
}

/// The model is a part of the disk's true speed. The kernel applies `min` and `max` only once it has
/// a reason to change the rate, so they are no way to set that part.
fn set_io_cost(fixture: &Fixture, disk: &Disk, percent: u32) -> Result<()> {
    let (root, device, iops) = (Cgroup::root(), disk.numbers()?, disk.iops() * percent / 100);
    let model =
        ["r", "w"].map(|d| format!("{d}bps=1000000000 {d}seqiops={iops} {d}randiops={iops}"));
    root.set("io.cost.model", format!("{device} ctrl=user model=linear {}", model.join(" ")))?;
    let qos = format!("{device} enable=1 ctrl=user rpct=0 wpct=0 min=100 max=100");
    if fixture.arm != Arm::IoCostWeighted {
        return root.set("io.cost.qos", qos + " rlat=10000 wlat=10000");
    }
    root.set("io.cost.qos", qos)?;
    fixture.online.set("io.weight", 10_000)?;
    fixture.batch.set("io.weight", 1)
}
