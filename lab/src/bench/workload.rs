//! What is measured, and how. docs/benchmarks.md describes each workload.

use std::collections::BTreeMap;
use std::fs;

use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::arm::{Arm, Fixture};
use super::redis::Redis;
use crate::command::output_of;
use crate::load::Latencies;
use crate::rig::disk::Model;
use crate::rig::flood::Flood;
use crate::rig::link::Route;
use crate::rig::{self, Meter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Reference { load_percent: u32 },
    Fitful,
    Redis { requests: &'static str },
    RedisOpenLoop,
    FileLock { writers: u32 },
    Switch,
    Hackbench,
    Build,
    Disk(Model, Flood),
    Postgres,
    Link { route: Route, is_paced: bool },
    Crowd { cgroups: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub name: &'static str,
    /// The guest's size. On a host, a workload scales to the CPUs that there are.
    pub cpus: u32,
    kind: Kind,
}

pub const WORKLOADS: [Workload; 30] = {
    const fn workload(name: &'static str, cpus: u32, kind: Kind) -> Workload {
        Workload { name, cpus, kind }
    }
    const fn link(in_pod: bool, receives: bool) -> Kind {
        Kind::Link { route: Route { in_pod, is_ipv6: in_pod, receives }, is_paced: true }
    }
    const fn in_place(receives: bool) -> Kind {
        Kind::Link { route: Route { in_pod: false, is_ipv6: false, receives }, is_paced: false }
    }
    [
        workload("reference-20", 4, Kind::Reference { load_percent: 20 }),
        workload("reference-40", 4, Kind::Reference { load_percent: 40 }),
        workload("reference-70", 4, Kind::Reference { load_percent: 70 }),
        workload("reference-20x8", 8, Kind::Reference { load_percent: 20 }),
        workload("reference-40x8", 8, Kind::Reference { load_percent: 40 }),
        workload("reference-70x8", 8, Kind::Reference { load_percent: 70 }),
        workload("fitful", 4, Kind::Fitful),
        workload("redis", 4, Kind::Redis { requests: "-c 1 -t get" }),
        workload("redis-range", 4, Kind::Redis { requests: "-c 4 -t lrange_100" }),
        workload("redis-open", 4, Kind::RedisOpenLoop),
        workload("file-lock", 4, Kind::FileLock { writers: 2 }),
        workload("file-lock-crowd", 4, Kind::FileLock { writers: 8 }),
        workload("switch", 1, Kind::Switch),
        workload("hackbench", 4, Kind::Hackbench),
        workload("build", 4, Kind::Build),
        workload("disk-read", 2, Kind::Disk(Model::OneChannel, Flood::Reads)),
        workload("disk-write", 2, Kind::Disk(Model::FourChannels, Flood::DirectWrites)),
        workload("disk-buffered", 2, Kind::Disk(Model::FourChannels, Flood::BufferedWrites)),
        workload("deep-read", 2, Kind::Disk(Model::DeepQueue, Flood::Reads)),
        workload("deep-write", 2, Kind::Disk(Model::DeepQueue, Flood::DirectWrites)),
        workload("deep-buffered", 2, Kind::Disk(Model::DeepQueue, Flood::BufferedWrites)),
        workload("postgres", 2, Kind::Postgres),
        workload("link-send", 3, link(false, false)),
        workload("link-receive", 3, link(false, true)),
        workload("link-send-pod", 3, link(true, false)),
        workload("link-receive-pod", 3, link(true, true)),
        workload("drop-send", 3, in_place(false)),
        workload("drop-receive", 3, in_place(true)),
        workload("agent-500", 1, Kind::Crowd { cgroups: 500 }),
        workload("agent-5000", 1, Kind::Crowd { cgroups: 5000 }),
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    P50Us,
    P99Us,
    MaxUs,
    OnsetP99Us,
    SwitchNs,
    ElapsedMs,
    BatchIops,
    AgentCpuPercent,
    AgentRssMib,
    BpfMapsMib,
    BatchLinkPercent,
    QuietBatchLinkPercent,
    ServiceCpuPercent,
    BatchCpuPercent,
    BusyPercent,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub figures: BTreeMap<Figure, f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latencies: Option<Latencies>,
}

impl Measurement {
    fn of(figure: Figure, value: f64) -> Measurement {
        Measurement { figures: [(figure, value)].into(), latencies: None }
    }

    pub fn of_service(p50_us: f64, p99_us: f64, cpus_used: [f64; 2]) -> Measurement {
        let [service, batch] = cpus_used.map(|used| 100.0 * used / rig::cpus() as f64);
        let figures = [
            (Figure::P50Us, p50_us),
            (Figure::P99Us, p99_us),
            (Figure::ServiceCpuPercent, service),
            (Figure::BatchCpuPercent, batch),
            (Figure::BusyPercent, service + batch),
        ];
        Measurement { figures: figures.into(), latencies: None }
    }
}

impl Workload {
    pub fn named(name: &str) -> Result<Workload> {
        let found =
            WORKLOADS.into_iter().find(|workload| workload.name.eq_ignore_ascii_case(name.trim()));
        found.with_context(|| format!("the workloads are {}", WORKLOADS.map(|w| w.name).join(", ")))
    }

    /// It adds a disk, or changes the network.
    pub fn needs_guest(self) -> bool {
        matches!(self.kind, Kind::Disk(..) | Kind::Postgres | Kind::Link { .. })
    }

    /// Whether the arm belongs in this workload's table, when no arms are asked for.
    pub fn suits(self, arm: Arm) -> bool {
        match self.kind {
            Kind::Switch => matches!(arm, Arm::Alone | Arm::Observe | Arm::Giveway),
            Kind::Hackbench | Kind::Build => matches!(arm, Arm::Alone | Arm::Giveway),
            Kind::FileLock { .. } => {
                matches!(arm, Arm::Alone | Arm::Unprotected | Arm::CpuIdle | Arm::Giveway)
            }
            Kind::Disk(..) => {
                arm.is_for_disks() || matches!(arm, Arm::Alone | Arm::Unprotected | Arm::Giveway)
            }
            Kind::Postgres | Kind::Link { .. } => {
                matches!(arm, Arm::Alone | Arm::Unprotected | Arm::Giveway)
            }
            Kind::Crowd { .. } => arm == Arm::Giveway,
            _ => arm != Arm::Observe && !arm.is_for_disks(),
        }
    }

    /// The seed is the same for every arm, so all get the same requests.
    pub fn measure(self, fixture: &Fixture, seconds: f64, seed: u32) -> Result<Measurement> {
        let cpus = rig::cpus();
        let timing = format!("--seconds {seconds} --seed {seed}");
        let service =
            |load: u32| format!("service --threads {} --rate {} {timing}", 2 * cpus, load * 10);
        let scratch = tempfile::tempdir_in("/dev/shm")?;
        match self.kind {
            Kind::Reference { load_percent } => {
                requests(fixture, &service(load_percent), &format!("spin {}", 2 * cpus))
            }
            Kind::Fitful => requests(fixture, &service(40), &format!("fitful {}", 3 * cpus)),
            Kind::FileLock { writers } => {
                let file = scratch.path().join("shared");
                fs::write(&file, "")?;
                let (file, spin) = (file.display(), format!("spin {}", 2 * cpus));
                let _saturating = fixture.online.load(&spin)?;
                // The floor must not reach the holder merely because it is the only batch there is.
                let _other_batch =
                    (fixture.arm != Arm::Alone).then(|| fixture.batch.load(&spin)).transpose()?;
                let touch =
                    format!("touch {file} --rate 50 --seconds {} --seed {seed}", 3.0 * seconds);
                requests(fixture, &touch, &format!("scribble {writers} {file}"))
            }
            Kind::Redis { requests } => {
                Redis::start(fixture, scratch.path())?.benchmark(requests, seconds)
            }
            Kind::RedisOpenLoop => {
                let redis = Redis::start(fixture, scratch.path())?;
                let _compressors = redis.compressors()?;
                let client = format!("ask-redis {} --threads {} {timing}", redis.socket, 2 * cpus);
                time_requests(fixture, &client)
            }
            Kind::Switch => {
                let middle = fixture.online.child("middle")?;
                let inner = middle.child("inner")?;
                let ns = inner.start("giveway-lab load ping-pong 60000")?.result()?;
                drop((inner, middle));
                fixture.online.set("cgroup.subtree_control", "-cpu")?;
                Ok(Measurement::of(Figure::SwitchNs, ns))
            }
            Kind::Hackbench => elapsed(fixture, &format!("hackbench --groups {cpus} --loops 100")),
            Kind::Build => build(fixture, scratch.path()),
            Kind::Disk(model, flood) => super::disk::measure(fixture, model, flood, seed),
            Kind::Postgres => super::postgres::measure(fixture, seed),
            Kind::Link { route, is_paced } => {
                super::link::measure(fixture, route, is_paced, seconds, seed)
            }
            Kind::Crowd { cgroups } => super::agent::cost(cgroups),
        }
    }
}

fn requests(fixture: &Fixture, service: &str, batch: &str) -> Result<Measurement> {
    let start_batch = || fixture.batch.load_under(fixture.batch_wrapper(), batch);
    let _batch = (fixture.arm != Arm::Alone).then(start_batch).transpose()?;
    time_requests(fixture, service)
}

fn time_requests(fixture: &Fixture, service: &str) -> Result<Measurement> {
    let mut service = fixture.online.load(service)?;
    let meter = Meter::start([&fixture.online, &fixture.batch])?;
    let latencies: Latencies = service.result()?;
    let measurement =
        Measurement::of_service(latencies.p50_us(), latencies.p99_us(), meter.cpus()?);
    Ok(Measurement { latencies: Some(latencies), ..measurement })
}

/// A generated C program, and its Makefile.
pub fn write_program(scratch: &std::path::Path) -> Result<()> {
    let units: Vec<_> = (0..16).map(|unit| format!("unit{unit}.o")).collect();
    for (unit, object) in units.iter().enumerate() {
        let function = |n| {
            format!(
                "int f{unit}_{n}(int x) {{ for (int i = 0; i < x; i++) x ^= i * {n} + rand(); return x; }}\n"
            )
        };
        let source =
            "#include <stdlib.h>\n".to_owned() + &(0..4 + unit).map(function).collect::<String>();
        fs::write(scratch.join(object).with_extension("c"), source)?;
    }
    fs::write(
        scratch.join("Makefile"),
        format!("all.so: {}\n\t$(CC) -shared -o $@ $^\n", units.join(" ")),
    )?;
    Ok(())
}

/// Compiles and links that.
fn build(fixture: &Fixture, scratch: &std::path::Path) -> Result<Measurement> {
    write_program(scratch)?;
    let line =
        format!("make -s -B -j{} CFLAGS='-O1 -fPIC' -C {}", 2 * rig::cpus(), scratch.display());
    elapsed(fixture, &line)
}

/// Times the second run, when all that the command reads is in memory.
fn elapsed(fixture: &Fixture, line: &str) -> Result<Measurement> {
    output_of(&mut fixture.online.command(line)?)?;
    let mut command = fixture.online.command(line)?;
    let start = Instant::now();
    output_of(&mut command)?;
    Ok(Measurement::of(Figure::ElapsedMs, start.elapsed().as_secs_f64() * 1e3))
}
