//! A real server beside a real batch job: Redis and xz.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};

use super::arm::{Arm, Fixture};
use super::workload::Measurement;
use crate::command::{command, find_program, output_of};
use crate::rig::{self, Meter, Process, wait_until};

pub struct Redis<'a> {
    fixture: &'a Fixture,
    pub socket: String,
    _server: Process,
}

impl<'a> Redis<'a> {
    pub fn start(fixture: &'a Fixture, scratch: &Path) -> Result<Self> {
        let socket = scratch.join("redis.sock").display().to_string();
        // Debian's redis-tools has the server under another name, and starts no service.
        let server = find_program("redis-server").or_else(|_| find_program("redis-check-rdb"))?;
        let line = format!(
            "{} --port 0 --unixsocket {socket} --save '' --hz 1 --dir {}",
            server.display(),
            scratch.display()
        );
        let mut server = fixture.online.command(&line)?;
        let server = Process::start(server.arg0("redis-server").stdout(Stdio::null()))?;
        wait_until("Redis to start", || {
            Ok(output_of(&mut command(&format!("redis-cli -s {socket} incr hits"))).is_ok())
        })?;
        Ok(Redis { fixture, socket, _server: server })
    }

    /// Starts the batch work, unless the arm has none.
    pub fn compressors(&self) -> Result<Vec<Process>> {
        let xz = format!("{} xz -1 --stdout", self.fixture.batch_wrapper());
        let line = format!("sh -c 'exec {xz} </dev/urandom >/dev/null'");
        let count = if self.fixture.arm == Arm::Alone { 0 } else { 2 * rig::cpus() };
        (0..count).map(|_| self.fixture.batch.start(&line)).collect()
    }

    /// Measures with Redis's own client, which sends a request when the last has been answered.
    pub fn benchmark(&self, kind: &str, seconds: f64) -> Result<Measurement> {
        let Redis { fixture, socket, .. } = self;
        let client = |requests: f64| {
            let line = format!("redis-benchmark -s {socket} --csv {kind} -n {requests:.0}");
            output_of(&mut fixture.online.command(&line)?)
        };
        client(200.0)?;
        let _compressors = self.compressors()?;
        client(200.0)?;
        let meter = Meter::start([&fixture.online, &fixture.batch])?;
        let table = client(1500.0 * seconds)?;
        let cpus_used = meter.cpus()?;
        // The last row's columns: test, rps, avg, min, p50, p95, p99 and max, in ms.
        let row: Vec<_> = table.lines().last().unwrap_or_default().split("\",\"").collect();
        let us = |column: usize| {
            anyhow::Ok(row.get(column).context("a column is missing")?.parse::<f64>()? * 1e3)
        };
        Ok(Measurement::of_service(us(4)?, us(6)?, cpus_used))
    }
}
