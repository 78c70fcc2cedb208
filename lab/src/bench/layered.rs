//! scx_layered as a peer.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::rig::{Cgroup, wait_for, wait_until};

/// docs/benchmarks.md gives the reasons for these settings.
pub const CONFIG: &str = include_str!("layered.json");
const STATS_SOCKET: &str = "/var/run/scx/root/stats";

/// Asks the scheduler itself whether each cgroup's threads are in the layer meant for them.
pub fn confirm_matching(online: &Cgroup, batch: &Cgroup) -> Result<()> {
    let _running = (online.load("spin 1")?, batch.load("spin 2")?, Cgroup::root().load("spin 1")?);
    wait_until("the service's layer to get CPUs", || {
        Ok(layers()?["online"]["cur_nr_cpus"].as_u64() > Some(0))
    })?;
    let layers = layers()?;
    let tasks = ["online", "batch"].map(|layer| layers[layer]["tasks"].as_u64());
    ensure!(tasks == [Some(1), Some(2)], "of 1 and 2 threads, it counts {tasks:?}");
    Ok(())
}

fn layers() -> Result<Value> {
    let mut socket =
        wait_for("scx_layered's statistics", || Ok(UnixStream::connect(STATS_SOCKET).ok()))?;
    socket.write_all(b"{\"req\":\"stats\",\"args\":{\"target\":\"top\"}}\n")?;
    let answer = BufReader::new(socket).lines().next().context("no answer")??;
    Ok(serde_json::from_str::<Value>(&answer)?["args"]["resp"]["layers"].take())
}
