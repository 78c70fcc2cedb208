//! One reporter, a real API server, and the simulated nodes of cluster/examples/swarm.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cluster::{Plane, Reporter, is_isolated, isolated};
use crate::command::built;

pub fn measure(nodes: u32) -> Result<()> {
    const SWARM_VARIABLE: &str = "GIVEWAY_SWARM";
    if !is_isolated() {
        let swarm = built("build --example", "swarm")?;
        let mut inside = isolated(std::env::current_exe()?)?;
        inside.args(["bench", "--fleet", &nodes.to_string()]).env(SWARM_VARIABLE, swarm);
        return succeed(inside);
    }
    let plane = Plane::start(false)?;
    plane.install_chart(&json!({ "webhook": { "enabled": false } }))?;
    plane.kubectl("create serviceaccount default")?;
    let reporter = Reporter::of_chart(&plane, 0, "")?;
    let (url, pid) = (&reporter.url, reporter.daemon.process.pid());
    let mut swarm = plane.admin("env");
    swarm.arg(std::env::var(SWARM_VARIABLE)?).args([
        "--ca",
        "ca.crt",
        "--signing-key",
        "signing.key",
    ]);
    swarm.args(["--reporter", url, "--pid", &pid.to_string(), "--nodes", &nodes.to_string()]);
    succeed(swarm).inspect_err(|_| eprintln!("The reporter's log:\n{}", reporter.daemon.log()))
}

fn succeed(mut command: Command) -> Result<()> {
    ensure!(command.status()?.success(), "the fleet's benchmark failed");
    Ok(())
}
