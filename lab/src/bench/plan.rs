//! `tools/bench --plan`: the time and the memory of `giveway-cluster plan`, on a generated month.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cluster::{Past, Prometheus, fetched, is_isolated, rerun_isolated};
use crate::command::{command, output_of};
use crate::tide::{self, CPU, MEMORY};

const DAYS: usize = 30;
const STEP_SECONDS: usize = 300;
/// The hosts take turns at so many different loads.
const LOADS: u64 = 40;

pub fn measure(hosts: usize) -> Result<()> {
    if !is_isolated() {
        return fetched("observers").and_then(|_| rerun_isolated(&[]));
    }
    let load = |seed: u64| {
        [(CPU, seed), (MEMORY, !seed)].map(|(of, seed): (tide::Tide, u64)| {
            tide::means(&of.generate(DAYS, seed), STEP_SECONDS)
        })
    };
    let loads: Vec<[Vec<f64>; 2]> = (0..LOADS).map(load).collect();
    let dir = tempfile::tempdir()?;
    let from_csv = |hosts| {
        let path = dir.path().join("fleet.csv");
        let mut file = BufWriter::new(File::create(&path)?);
        writeln!(file, "time,host,cpu_percent,memory_percent")?;
        for index in 0..loads[0][0].len() {
            for (host, [cpu, memory]) in (0..hosts).zip(loads.iter().cycle()) {
                let at = Prometheus::START + index * STEP_SECONDS;
                writeln!(
                    file,
                    "{at},host-{host},{:.1},{:.1}",
                    100.0 * cpu[index],
                    100.0 * memory[index]
                )?;
            }
        }
        file.into_inner()?.sync_all()?;
        time("CSV", hosts, &format!("{path:?}"))
    };
    let (seconds, mebibytes) = from_csv(hosts)?;
    let (tenfold, _) = from_csv(10 * hosts)?;
    println!("Ten times the hosts took {:.1} times as long.", tenfold / seconds);

    let pasts = (0..hosts).zip(loads.iter().cycle()).map(|(host, [cpu, memory])| Past {
        labels: format!(r#"instance="host-{host}""#),
        demands: [cpu, memory],
        cpus: 1,
        has_cadvisor: false,
    });
    let _prometheus = Prometheus::with(pasts, STEP_SECONDS, "")?;
    let source = format!("--prometheus {} --until 2026-02-04T00:00Z", Prometheus::URL);
    let (remote_seconds, remote_mebibytes) = time("Prometheus", hosts, &source)?;
    ensure!(
        seconds.max(remote_seconds) < 60.0
            && mebibytes.max(remote_mebibytes) < 1024
            && tenfold <= 10.0 * seconds,
        "the target is a minute and 1 GiB for 1,000 hosts, and ten times as long for ten times as many"
    );
    Ok(())
}

/// Returns the seconds and the peak memory in MiB.
fn time(source: &str, hosts: usize, arguments: &str) -> Result<(f64, u64)> {
    let (peak, start) = (tempfile::NamedTempFile::new()?, Instant::now());
    let line = format!("time -f %M -o {:?} giveway-cluster plan --json {arguments}", peak.path());
    let report: Value = serde_json::from_str(&output_of(&mut command(&line))?)?;
    let seconds = start.elapsed().as_secs_f64();
    let mebibytes = std::fs::read_to_string(peak)?.trim().parse::<u64>()? >> 10;
    let hours = report["hours"].as_array().context("the plan has no hours")?.len();
    ensure!(report["hosts"] == hosts && hours == 24 * DAYS, "the plan does not cover the data");
    let machines = report["mean"]["machines"].as_f64().unwrap_or(0.0);
    println!(
        "{source}, {hosts} hosts: {seconds:.1} s and {mebibytes} MiB, to find {machines:.1} machines"
    );
    Ok((seconds, mebibytes))
}
