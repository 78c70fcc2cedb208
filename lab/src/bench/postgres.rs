//! PostgreSQL with fsync on, on a file system that a mix of batch shares. Under giveway, a time window
//! closes on the way, and then the agent is killed.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use giveway_api::{Action, Client};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::arm::{Arm, Fixture};
use super::workload::{Figure, Measurement, write_program};
use crate::command::{output_of, run};
use crate::load::Latencies;
use crate::rig::disk::{Disk, MOUNT, Model, Mounted};
use crate::rig::{Agent, Cgroup, Process, wait_until};

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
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
    let versions = fs::read_dir("/usr/lib/postgresql").context("install PostgreSQL")?.flatten();
    let bin =
        versions.map(|version| version.path()).max().context("install PostgreSQL")?.join("bin");
    let tool = |line: &str| {
        fixture
            .online
            .command(&format!("{AS_NOBODY} env -C /tmp PGHOST=/tmp {}/{line}", bin.display()))
    };
    run(&format!("install -d -o 65534 {MOUNT}/pg {MOUNT}/build /tmp/pgbench"))?;
    write_program(&Path::new(MOUNT).join("build"))?;
    output_of(&mut tool("initdb --no-sync --no-locale /mnt/pg")?)?;
    let mut server =
        Process::start(&mut tool("postgres -D /mnt/pg -k /tmp -h '' -c log_min_messages=fatal")?)?;
    wait_until("PostgreSQL", || Ok(output_of(&mut tool("pg_isready")?).is_ok()))?;
    output_of(&mut tool("pgbench -iq -s 2 postgres")?)?;
    run("sync")?;

    let start = |(name, line): (&str, String)| {
        let job = fixture.batch.bare_child(name)?;
        anyhow::Ok((job.start(&line)?, job))
    };
    let mix = batch_mix().into_iter().filter(|_| fixture.arm != Arm::Alone);
    let jobs: Vec<(Process, Cgroup)> = mix.map(start).collect::<Result<_>>()?;
    let (seconds, log) = (PHASES.iter().sum::<u64>(), "/tmp/pgbench/log");
    let options =
        format!("-n -N -c 8 -R 40 -T {seconds} --random-seed={seed} -l --log-prefix={log}");
    let mut client = tool(&format!("pgbench {options} postgres"))?;
    let mut client = Process::start(client.stdout(std::process::Stdio::null()))?;
    if fixture.arm == Arm::Giveway {
        close_window_and_kill_agent()?;
    }
    ensure!(client.wait()?.success(), "pgbench failed");
    drop(jobs);
    server.stop()?;
    if fixture.arm == Arm::Giveway {
        fs::remove_file(CONFIG)?;
        fixture.replace_agent(Agent::start("")?);
    }

    // The third field is the time since the transaction was due.
    let micros = |line: &str| Some(Duration::from_micros(line.split(' ').nth(2)?.parse().ok()?));
    let times =
        run(&format!("sh -c 'cat {log}.* && rm {log}.*'"))?.lines().filter_map(micros).collect();
    let latencies = Latencies::of(times);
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
