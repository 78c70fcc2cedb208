//! PostgreSQL and pgbench.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Cgroup, Process, wait_until};
use crate::command::output_of;
use crate::load::Latencies;

const NOBODY: u32 = 65534;

/// It is stopped when dropped.
pub struct Postgres<'a> {
    server: Process,
    programs: Programs<'a>,
}

struct Programs<'a> {
    cgroup: &'a Cgroup,
    bin: PathBuf,
    sockets: TempDir,
}

/// A run of pgbench, on 8 connections.
pub struct Pgbench {
    process: Process,
    logs: TempDir,
}

fn nobodys_dir() -> Result<TempDir> {
    let dir = tempfile::tempdir_in("/dev/shm")?;
    std::os::unix::fs::chown(&dir, Some(NOBODY), None)?;
    Ok(dir)
}

impl Programs<'_> {
    fn command(&self, line: &str) -> Result<Command> {
        let as_nobody = format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups");
        let mut command =
            self.cgroup.command(&format!("{as_nobody} {}/{line}", self.bin.display()))?;
        command.current_dir("/").env("PGHOST", self.sockets.path());
        Ok(command)
    }
}

impl<'a> Postgres<'a> {
    /// Creates the database, with pgbench's tables at this scale, unless `data` exists.
    pub fn start(cgroup: &'a Cgroup, data: &Path, scale: u32) -> Result<Self> {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let bin = versions.map(|it| it.path().join("bin")).max().context("install PostgreSQL")?;
        let (programs, is_new) =
            (Programs { cgroup, bin, sockets: nobodys_dir()? }, !data.exists());
        if is_new {
            fs::create_dir(data)?;
            std::os::unix::fs::chown(data, Some(NOBODY), None)?;
            output_of(programs.command("initdb --no-sync --no-locale")?.arg(data))?;
        }
        let mut server = programs.command("postgres -h '' -c log_min_messages=fatal")?;
        server.arg("-D").arg(data).arg("-k").arg(programs.sockets.path());
        let server = Process::start(&mut server)?;
        wait_until("PostgreSQL", || Ok(output_of(&mut programs.command("pg_isready")?).is_ok()))?;
        if is_new {
            output_of(&mut programs.command(&format!("pgbench -iq -s {scale} postgres"))?)?;
        }
        Ok(Postgres { server, programs })
    }

    /// Starts a run with these options.
    pub fn pgbench(&self, options: &str, seed: u32) -> Result<Pgbench> {
        let logs = nobodys_dir()?;
        let line = format!("pgbench -n -c 8 --random-seed={seed} --log {options} postgres");
        let mut command = self.programs.command(&line)?;
        Ok(Pgbench {
            process: Process::start(command.current_dir(&logs).stdout(Stdio::null()))?,
            logs,
        })
    }
}

impl Pgbench {
    /// Waits for its end. With a rate, each transaction is timed from when it was due.
    pub fn latencies(mut self) -> Result<Latencies> {
        ensure!(self.process.wait()?.success(), "pgbench failed");
        let micros =
            |line: &str| Some(Duration::from_micros(line.split(' ').nth(2)?.parse().ok()?));
        let mut times = Vec::new();
        for log in fs::read_dir(&self.logs)? {
            times.extend(fs::read_to_string(log?.path())?.lines().filter_map(micros));
        }
        Ok(Latencies::of(times))
    }
}

impl Drop for Postgres<'_> {
    fn drop(&mut self) {
        let _ = self.server.stop();
    }
}
