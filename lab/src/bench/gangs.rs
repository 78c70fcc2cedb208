//! `tools/bench --gangs`: how fast Kueue starts gangs, with and without giveway.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cluster::{Site, fetched, is_isolated, kueue, rerun_isolated};
use crate::rig::{Process, wait_until};

const NODES: u64 = 5;
const GANGS: u32 = 100;
const PODS_PER_GANG: u32 = 10;
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Arm {
    /// The capacity and the quota stay as a reporter has left them.
    Without,
    Reporter,
    ReporterAndWebhook,
}

pub fn measure() -> Result<()> {
    if !is_isolated() {
        return fetched("kueue").and_then(|_| rerun_isolated(&[]));
    }
    let mut site = Site::start(0, &[])?;
    site.install(json!({}), false)?;
    site.add_replica("")?;
    (0..NODES).try_for_each(|node| site.add_node(&format!("node-{node}"), 100_000))?;
    wait_until("a quota", || Ok(site.quota("analytics")? > 65_000 * NODES))?;
    // The first round warms everything up, and is not counted.
    pods_per_second(&site)?;
    let mut rates =
        [Arm::Without, Arm::Reporter, Arm::ReporterAndWebhook].map(|arm| (arm, Vec::new()));
    for round in 0..ROUNDS {
        let mut order = Vec::from_iter(&mut rates);
        if round % 2 == 1 {
            order.reverse();
        }
        for (arm, rates) in order {
            prepare(&mut site, *arm)?;
            rates.push(pods_per_second(&site)?);
            eprintln!("{arm:?}: {rates:.1?}");
        }
    }
    let means = rates.each_ref().map(|(_, rates)| rates.iter().sum::<f64>() / ROUNDS as f64);
    for ((arm, rates), mean) in rates.iter().zip(means) {
        println!(
            "{arm:?}: {mean:.1} pods a second ({:+.1}%), from {rates:.1?}",
            100.0 * (mean / means[0] - 1.0)
        );
    }
    ensure!(means.iter().all(|&mean| mean >= 0.95 * means[0]), "giveway may cost at most 5%");
    Ok(())
}

fn prepare(site: &mut Site, arm: Arm) -> Result<()> {
    for reporter in &mut site.reporters {
        if reporter.daemon.process.ended()?.is_none() {
            reporter.daemon.process.stop()?;
        }
    }
    site.reporters.clear();
    site.install(json!({}), arm == Arm::ReporterAndWebhook)?;
    match arm {
        Arm::Without => (0..NODES).for_each(|node| site.links.silence(&format!("node-{node}"))),
        Arm::Reporter => site.add_replica("")?,
        Arm::ReporterAndWebhook => {
            site.add_replica(&site.plane.take_webhook_address()?)?;
            let mut probe = kueue::gang("analytics", "probe", 1, 100)["spec"]["template"].take();
            (probe["apiVersion"], probe["kind"], probe["metadata"]["name"]) =
                ("v1".into(), "Pod".into(), "probe".into());
            wait_until("the webhook", || {
                Ok(site.plane.try_out(&probe).is_ok_and(|pod| pod["spec"]["priority"] == -100))
            })?;
        }
    }
    (0..NODES)
        .filter(|_| arm != Arm::Without)
        .try_for_each(|node| site.lend(&format!("node-{node}"), 100_000))
}

/// From the moment that a full queue is released until its last pod runs.
fn pods_per_second(site: &Site) -> Result<f64> {
    let (plane, pods) = (&site.plane, GANGS * PODS_PER_GANG);
    let set_policy = |policy: &str| {
        plane.kubectl(&format!(r#"patch clusterqueue analytics --type merge -p '{{"spec":{{"stopPolicy":"{policy}"}}}}'"#))
    };
    let count = |kind: &str| {
        Ok(plane.kubectl(&format!("get -n analytics --no-headers {kind}"))?.lines().count())
    };
    set_policy("Hold")?;
    let gang = |index| kueue::gang("analytics", &format!("gang-{index}"), PODS_PER_GANG, 100);
    plane.create(&Vec::from_iter((0..GANGS).map(gang)))?;
    wait_until("the queue to fill", || count("workloads").map(|it: usize| it == GANGS as usize))?;
    let mut watch = plane.admin(
        "kubectl get pods -n analytics --watch -o name --field-selector status.phase=Running",
    );
    let mut running = Process::start(watch.stdout(Stdio::piped()))?;
    std::thread::sleep(std::time::Duration::from_secs(2));
    set_policy("None")?;
    let (start, mut seen) = (Instant::now(), std::collections::HashSet::new());
    let before = cpu_ms_by_program()?;
    while seen.len() < pods as usize {
        match running.line() {
            Ok(name) => _ = seen.insert(name),
            // The API server ends a watch that falls behind.
            Err(_) if start.elapsed().as_secs() < 600 => running = Process::start(&mut watch)?,
            Err(error) => return Err(error),
        }
    }
    let rate = f64::from(pods) / start.elapsed().as_secs_f64();
    let mut used = cpu_ms_by_program()?;
    used.retain(|program, ms| {
        *ms = (*ms - before.get(program).unwrap_or(&0.0)) / f64::from(pods);
        *ms >= 0.05
    });
    eprintln!("CPU for each pod, in ms: {used:.1?}");
    drop(running);
    plane.kubectl(
        "delete --raw /apis/batch/v1/namespaces/analytics/jobs?propagationPolicy=Background",
    )?;
    wait_until("the gangs to go", || {
        std::thread::sleep(std::time::Duration::from_secs(2));
        count("pods,workloads").map(|it| it == 0)
    })?;
    Ok(rate)
}

/// It includes the children that have ended. The benchmark has a process namespace of its own.
fn cpu_ms_by_program() -> Result<BTreeMap<String, f64>> {
    let mut all = BTreeMap::new();
    for stat in procfs::process::all_processes()?.filter_map(|process| process.ok()?.stat().ok()) {
        let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
        *all.entry(stat.comm).or_default() += 1e3 * ticks / procfs::ticks_per_second() as f64;
    }
    Ok(all)
}
