//! PostgreSQL with fsync on, on a file system that a mix of batch shares. Under giveway, a time window
//! closes on the way, and then the agent is killed.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use giveway_api::{Action, Client};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::arm::{Arm, Fixture};
use super::workload::{Figure, Measurement, write_program};
use crate::command::run;
use crate::rig::disk::{Disk, MOUNT, Model, Mounted};
use crate::rig::postgres::Postgres;
use crate::rig::{Agent, Cgroup, Process};

/// The mix alone, with the window closed, and with the agent dead.
const PHASES: [u64; 3] = [20, 5, 5];
const CONFIG: &str = "/etc/giveway/config.toml";

fn batch_mix() -> [(&'static str, String); 4] {
    let forever = |line: &str| format!("sh -c 'while :; do {line}; done 2>/dev/null'");
    let log = "--filename=/mnt/log --size=64M --rw=write --bs=16k --fdatasync=64";
    [
        ("build", forever("make -s -B CFLAGS=-fPIC -C /mnt/build")),
        ("backup", forever("tar -cf - /mnt/pg | dd of=/mnt/backup bs=1M conv=fsync")),
        ("leaker", forever("giveway-lab load leak 250 >/dev/null")),
        ("log", format!("fio --name=log --time_based --runtime=1h --output=/dev/null {log}")),
    ]
}

pub fn measure(fixture: &Fixture, seed: u32) -> Result<Measurement> {
    let disk = Disk::attach(Model::FourChannels)?;
    let _mounted = Mounted::ext4(&disk.path())?;
    fs::create_dir(format!("{MOUNT}/build"))?;
    write_program(&Path::new(MOUNT).join("build"))?;
    let server = Postgres::start(&fixture.online, &Path::new(MOUNT).join("pg"), 2)?;
    run("sync")?;

    let start = |(name, line): (&str, String)| {
        let job = fixture.batch.bare_child(name)?;
        anyhow::Ok((job.start(&line)?, job))
    };
    let mix = batch_mix().into_iter().filter(|_| fixture.arm.has_batch());
    let jobs: Vec<(Process, Cgroup)> = mix.map(start).collect::<Result<_>>()?;
    let client = server.pgbench(&format!("-N -R 40 -T {}", PHASES.iter().sum::<u64>()), seed)?;
    if fixture.arm == Arm::Giveway {
        close_window_and_kill_agent()?;
    }
    let latencies = client.latencies()?;
    drop((jobs, server));
    if fixture.arm == Arm::Giveway {
        fs::remove_file(CONFIG)?;
        fixture.replace_agent(Agent::start("")?);
    }
    let figures = [
        (Figure::P50Us, latencies.p50_us()),
        (Figure::P99Us, latencies.p99_us()),
        (Figure::MaxUs, latencies.max_us()),
    ];
    Ok(Measurement { figures: figures.into(), latencies: Some(latencies) })
}

fn close_window_and_kill_agent() -> Result<()> {
    sleep(Duration::from_secs(PHASES[0]));
    let hour = |hours| run(&format!("date -u -d '{hours} hours' +%H:%M"));
    let window =
        format!("[windows]\ntime_zone = 'UTC'\nopen = ['{}-{}']", hour(2)?.trim(), hour(3)?.trim());
    fs::create_dir_all("/etc/giveway").and_then(|()| fs::write(CONFIG, window))?;
    Client::default().reload()?;
    sleep(Duration::from_secs(PHASES[1]));
    let status = Client::default().status()?;
    ensure!(
        status.controller.restraints.iter().any(|held| held.action == Action::Freeze),
        "no job is frozen"
    );
    Ok(kill(Pid::from_raw(status.agent.pid.try_into()?), Signal::SIGKILL)?)
}
