//! What is measured, and how. docs/benchmarks.md describes each workload.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::arm::{Arm, Fixture};
use super::server::Server;
use crate::command::output_of;
use crate::load::Latencies;
use crate::rig::disk::Model;
use crate::rig::flood::Flood;
use crate::rig::link::Route;
use crate::rig::postgres::Postgres;
use crate::rig::{self, Cgroup, Meter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Reference { load_percent: u32 },
    Fitful,
    Server(Server),
    Postgres { is_saturated: bool },
    InKernel,
    Wide { is_crowded: bool },
    FileLock { writers: u32 },
    Switch,
    Hackbench,
    Build,
    Disk(Model, Flood),
    SharedDisk,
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

pub const WORKLOADS: [Workload; 35] = {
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
        workload("redis", 4, Kind::Server(Server::Redis)),
        workload("memcached", 4, Kind::Server(Server::Memcached)),
        workload("nginx", 4, Kind::Server(Server::Nginx)),
        workload("postgres", 4, Kind::Postgres { is_saturated: false }),
        workload("postgres-saturated", 4, Kind::Postgres { is_saturated: true }),
        workload("reference-20", 4, Kind::Reference { load_percent: 20 }),
        workload("reference-40", 4, Kind::Reference { load_percent: 40 }),
        workload("reference-70", 4, Kind::Reference { load_percent: 70 }),
        workload("reference-20x8", 8, Kind::Reference { load_percent: 20 }),
        workload("reference-40x8", 8, Kind::Reference { load_percent: 40 }),
        workload("reference-70x8", 8, Kind::Reference { load_percent: 70 }),
        workload("fitful", 4, Kind::Fitful),
        workload("in-kernel", 2, Kind::InKernel),
        workload("two-nodes", 32, Kind::Wide { is_crowded: false }),
        workload("two-nodes-crowded", 32, Kind::Wide { is_crowded: true }),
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
        workload("postgres-disk", 2, Kind::SharedDisk),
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
    PerSecond,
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

    fn of_service(latencies: Latencies, cpus_used: [f64; 2]) -> Measurement {
        let [service, batch] = cpus_used.map(|used| 100.0 * used / rig::cpus() as f64);
        let figures = [
            (Figure::P50Us, latencies.p50_us()),
            (Figure::P99Us, latencies.p99_us()),
            (Figure::ServiceCpuPercent, service),
            (Figure::BatchCpuPercent, batch),
            (Figure::BusyPercent, service + batch),
        ];
        Measurement { figures: figures.into(), latencies: Some(latencies) }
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
        matches!(self.kind, Kind::Disk(..) | Kind::SharedDisk | Kind::Link { .. })
    }

    /// It runs a server that `tools/lib/fetch-servers` provides.
    pub fn needs_servers(self) -> bool {
        matches!(self.kind, Kind::Server(Server::Memcached | Server::Nginx))
    }

    /// Whether the arm belongs in this workload's table, when no arms are asked for.
    pub fn suits(self, arm: Arm) -> bool {
        match self.kind {
            Kind::Switch => matches!(arm, Arm::Alone | Arm::Observe | Arm::Giveway),
            Kind::Hackbench | Kind::Build | Kind::Postgres { is_saturated: true } => {
                matches!(arm, Arm::Alone | Arm::Giveway)
            }
            Kind::Server(_) | Kind::Postgres { .. } => matches!(
                arm,
                Arm::Alone | Arm::CpuIdle | Arm::Layered | Arm::Giveway | Arm::GivewayAlone
            ),
            Kind::InKernel | Kind::Wide { .. } => {
                matches!(arm, Arm::Alone | Arm::CpuIdle | Arm::Giveway)
            }
            Kind::FileLock { .. } => {
                matches!(arm, Arm::Alone | Arm::Unprotected | Arm::CpuIdle | Arm::Giveway)
            }
            Kind::Disk(..) => {
                arm.is_for_disks() || matches!(arm, Arm::Alone | Arm::Unprotected | Arm::Giveway)
            }
            Kind::SharedDisk | Kind::Link { .. } => {
                matches!(arm, Arm::Alone | Arm::Unprotected | Arm::Giveway)
            }
            Kind::Crowd { .. } => arm == Arm::Giveway,
            _ => !matches!(arm, Arm::Observe | Arm::GivewayAlone) && !arm.is_for_disks(),
        }
    }

    /// The seed is the same for every arm, so all get the same requests.
    pub fn measure(self, fixture: &Fixture, seconds: f64, seed: u32) -> Result<Measurement> {
        let cpus = rig::cpus();
        let timing = format!("--seconds {seconds} --seed {seed}");
        let service =
            |load: u32| format!("service --threads {} --rate {} {timing}", 2 * cpus, load * 10);
        let (scratch, spin) = (tempfile::tempdir_in("/dev/shm")?, format!("spin {}", 2 * cpus));
        match self.kind {
            Kind::Reference { load_percent } => requests(fixture, &service(load_percent), &spin),
            Kind::Fitful => requests(fixture, &service(40), &format!("fitful {}", 3 * cpus)),
            Kind::FileLock { writers } => {
                let file = scratch.path().join("shared");
                fs::write(&file, "")?;
                let file = file.display();
                let _saturating = fixture.online.load(&spin)?;
                // The floor must not reach the holder merely because it is the only batch there is.
                let _other_batch = fixture.start_batch(&spin)?;
                let touch =
                    format!("touch {file} --rate 50 --seconds {} --seed {seed}", 3.0 * seconds);
                requests(fixture, &touch, &format!("scribble {writers} {file}"))
            }
            Kind::Server(server) => {
                let server = server.start(&fixture.online, scratch.path())?;
                // The first run reads the server's program from the host.
                fixture.online.load(&format!("{} --seconds 0.01", server.client))?.wait()?;
                requests(fixture, &format!("{} {timing}", server.client), &spin)
            }
            Kind::Postgres { is_saturated } => select(fixture, is_saturated, &spin, seconds, seed),
            Kind::InKernel => {
                let service = format!("service --threads 2 --rate 1500 --work-us 50 {timing}");
                let _second_process = fixture.start_batch("map-and-fork 1 128")?;
                requests(fixture, &service, "map-and-fork 1 128")
            }
            Kind::Wide { is_crowded } => {
                let others = Cgroup::root().child("giveway-bench-crowd")?;
                let crowd = || others.load_under("taskset -c 0,1", "spin 40");
                let _crowd = is_crowded.then(crowd).transpose()?;
                let timing = format!("--seconds {} --seed {seed}", seconds / 4.0);
                let service = format!("service --threads {} --rate 2000 --work-us 100", 2 * cpus);
                requests(fixture, &format!("{service} {timing}"), &spin)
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
            Kind::SharedDisk => super::shared_disk::measure(fixture, seed),
            Kind::Link { route, is_paced } => {
                super::link::measure(fixture, route, is_paced, seconds, seed)
            }
            Kind::Crowd { cgroups } => super::agent::cost(cgroups),
        }
    }
}

fn requests(fixture: &Fixture, service: &str, batch: &str) -> Result<Measurement> {
    let _batch = fixture.start_batch(batch)?;
    let mut service = fixture.online.load(service)?;
    let meter = Meter::start([&fixture.online, &fixture.batch])?;
    let latencies: Latencies = service.result()?;
    Ok(Measurement::of_service(latencies, meter.cpus()?))
}

/// PostgreSQL, with its data in memory, looks up one row for each transaction.
fn select(
    fixture: &Fixture,
    is_saturated: bool,
    batch: &str,
    seconds: f64,
    seed: u32,
) -> Result<Measurement> {
    fs::set_permissions(&fixture.cache, Permissions::from_mode(0o755))?;
    let server = Postgres::start(&fixture.online, &fixture.cache.path().join("postgres"), 1)?;
    // This reads the table and its index into the server's buffers.
    server.pgbench("-S -t 600", seed)?.latencies()?;
    if is_saturated {
        let count = server.pgbench(&format!("-S -j 4 -T {seconds}"), seed)?.latencies()?.count;
        return Ok(Measurement::of(Figure::PerSecond, count as f64 / seconds));
    }
    let _batch = fixture.start_batch(batch)?;
    let meter = Meter::start([&fixture.online, &fixture.batch])?;
    let latencies = server.pgbench(&format!("-S -j 8 -R 2000 -T {seconds}"), seed)?.latencies()?;
    Ok(Measurement::of_service(latencies, meter.cpus()?))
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
