//! The agent's own cost.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use giveway_api::{Class, Client};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::workload::{Figure, Measurement};
use crate::rig::Cgroup;

const MEASURED_SECONDS: u32 = 20;

/// The costliest shape: every cgroup is a service or a pool of its own, and none is idle.
pub fn cost(cgroups: usize) -> Result<Measurement> {
    let top = Cgroup::root().child("giveway-bench-crowd")?;
    let client = Client::default().with_timeout(Duration::from_secs(300));
    let member = |index: usize| {
        let cgroup = top.bare_child(index.to_string())?;
        cgroup.label([Class::Latency, Class::Batch][index % 2]).map(|()| cgroup)
    };
    let _members = (0..cgroups).map(member).collect::<Result<Vec<_>>>()?;
    client.sync().context("this workload measures the agent, so it needs the arm giveway")?;
    let home = top.bare_child("home")?;
    let _swarm = home.load(&format!("swarm {}", top.dir().display()))?;
    let pid = client.status()?.agent.pid;
    let is_measured = |service: &giveway_api::Vitals| {
        service.memory_bytes.is_some() && !service.signals.is_empty()
    };
    while client.explain()?.services.iter().filter(|service| is_measured(service)).count()
        < cgroups / 2
    {
        sleep(Duration::from_secs(5));
    }
    sleep(Duration::from_secs(5));

    let clock = clock_getcpuclockid(Pid::from_raw(pid.try_into()?))?;
    let (start, before) = (Instant::now(), Duration::from(clock.now()?));
    sleep(Duration::from_secs(MEASURED_SECONDS.into()));
    let used = (Duration::from(clock.now()?) - before).div_duration_f64(start.elapsed());
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let figures = [
        (Figure::AgentCpuPercent, 100.0 * used),
        (Figure::AgentRssMib, field(&status, "VmRSS:").context("no VmRSS")? as f64 / 1024.0),
        (Figure::BpfMapsMib, map_bytes(pid)? as f64 / f64::from(1 << 20)),
    ];
    let problems = client.explain()?.controller.problems;
    ensure!(problems.is_empty(), "the agent has problems: {problems:?}");
    top.set("cgroup.kill", 1)?;
    Ok(Measurement { figures: figures.into(), latencies: None })
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn map_bytes(pid: u32) -> Result<u64> {
    let files = fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten();
    let infos = files.filter_map(|file| fs::read_to_string(file.path()).ok());
    let maps: BTreeMap<_, _> =
        infos.filter_map(|info| field(&info, "map_id:").zip(field(&info, "memlock:"))).collect();
    Ok(maps.values().sum())
}
