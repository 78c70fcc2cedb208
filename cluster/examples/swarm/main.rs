//! The fleet of `tools/bench --fleet`: simulated nodes, and the figures of the reporter that holds
//! them. docs/benchmarks.md has the method.

mod nodes;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use giveway_cluster::client::ClientOptions;
use giveway_common::terminal::table;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use tokio::time::sleep;

use nodes::Swarm;

const OFFER: u64 = 20_000;
/// The reporter's default.
const WRITES_PER_SECOND: f64 = 200.0;
const WITHDRAWAL_SECONDS_MAX: f64 = 5.0;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    access: ClientOptions,
    /// Those of the leader, and of the standby
    #[arg(long, required = true)]
    pid: Vec<i32>,
    #[arg(long, required = true)]
    address: Vec<SocketAddr>,
    /// The batch CPU that each node's pods hold
    #[arg(long)]
    held_millis: u64,
    /// The API server's key for tokens
    #[arg(long)]
    signing_key: PathBuf,
    #[arg(long)]
    nodes: usize,
}

/// Totals since the start.
struct Reading {
    at: Instant,
    cpu_seconds: f64,
    /// By the API server's own count: changes to Nodes, and Events.
    writes: f64,
    reports: u64,
    failures: u64,
}

/// The reporter's load during one phase.
struct Load {
    cores: f64,
    writes_per_second: f64,
}

struct Meter {
    client: Client,
    process: Process,
    swarm: Arc<Swarm>,
    rows: Vec<Vec<String>>,
}

impl Meter {
    async fn read(&self) -> Result<Reading> {
        let page =
            self.client.request_text(hyper::Request::get("/metrics").body(Vec::new())?).await?;
        let is_write = |line: &&str| {
            let is = |resource, verb| {
                line.contains(&format!("resource=\"{resource}\""))
                    && line.contains(&format!("verb=\"{verb}\""))
            };
            line.starts_with("apiserver_request_total{")
                && (is("nodes", "PATCH") || is("events", "POST"))
        };
        let counts = page
            .lines()
            .filter(is_write)
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        let stat = self.process.stat()?;
        Ok(Reading {
            at: Instant::now(),
            cpu_seconds: (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64,
            writes: counts.sum(),
            reports: self.swarm.reports.load(Relaxed),
            failures: self.swarm.failures.load(Relaxed),
        })
    }

    /// Returns the cores used and the writes each second, from now until `work` is done.
    async fn phase(&mut self, name: &str, work: impl Future<Output = Result<()>>) -> Result<Load> {
        eprintln!("{name}");
        let before = self.read().await?;
        work.await?;
        let after = self.read().await?;
        let (seconds, writes) =
            ((after.at - before.at).as_secs_f64(), after.writes - before.writes);
        let cores = (after.cpu_seconds - before.cpu_seconds) / seconds;
        self.rows.push(vec![
            name.to_owned(),
            format!("{seconds:.0}"),
            format!("{:.0}", (after.reports - before.reports) as f64 / seconds),
            (after.failures - before.failures).to_string(),
            format!("{cores:.2}"),
            format!("{writes:.0}"),
            format!("{:.1}", writes / seconds),
        ]);
        Ok(Load { cores, writes_per_second: writes / seconds })
    }
}

async fn until(mut condition: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !condition() {
        ensure!(start.elapsed() < Duration::from_secs(900), "the nodes did not converge");
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { access, pid, address, held_millis, signing_key, nodes } = Arguments::parse();
    let ([leader, standby], replicas) =
        pid.try_into().ok().zip(address.try_into().ok()).context("give two replicas")?;
    ensure!((20..=40_000).contains(&nodes), "give 20 to 40,000 nodes");
    giveway_cluster::set_up_tls();
    let client = Client::try_default().await?;
    eprintln!("Creating {nodes} Nodes");
    let swarm = Swarm::create(&client, nodes, OFFER).await?;
    let tokens = swarm.tokens(&client, &signing_key).await?;
    let process = Process::new(leader)?;
    let mut meter =
        Meter { client: client.clone(), process, swarm: Arc::clone(&swarm), rows: Vec::new() };

    let start = async {
        swarm.start(&access, replicas, tokens)?;
        until(|| swarm.count(0..nodes, |millis| millis > OFFER / 2) == nodes).await
    };
    let mut phases = vec![meter.phase("First reports", start).await?];
    // For the last Events, and for every node to be allowed to grow again.
    sleep(Duration::from_secs(30)).await;
    let minute = async {
        sleep(Duration::from_secs(60)).await;
        Ok(())
    };
    phases.push(meter.phase("Nothing changes", minute).await?);

    let twentieth = |index: usize| nodes - index * (nodes / 20)..nodes - (index - 1) * (nodes / 20);
    let withdraw = async |falling: std::ops::Range<usize>| {
        let start = Instant::now();
        swarm.offer(falling.clone(), 0);
        until(|| swarm.count(falling.clone(), |millis| millis == held_millis) == falling.len())
            .await?;
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let (growing, falling) = (0..nodes / 2, twentieth(1));
    let grown = || swarm.count(growing.clone(), |millis| millis > OFFER);
    let (mut race, mut seconds) = (String::new(), [0.0; 2]);
    let storm = async {
        swarm.offer(growing.clone(), 2 * OFFER);
        sleep(Duration::from_secs(6)).await;
        let waiting = growing.len() - grown();
        seconds[0] = withdraw(falling.clone()).await?;
        let overtaken = growing.len() - grown();
        race = format!(
            "{} withdrawals took {:.1} s. Of the {waiting} increases that were queued before them, {overtaken} were still waiting.",
            falling.len(),
            seconds[0]
        );
        ensure!(
            waiting - overtaken <= falling.len() / 2 + 30,
            "withdrawals did not go first: {race}"
        );
        until(|| grown() == growing.len()).await
    };
    phases.push(meter.phase("Half grow, then a twentieth withdraw", storm).await?);

    let peak =
        |process: &Process| anyhow::Ok(process.status()?.vmhwm.context("no peak memory")? >> 10);
    let first_peak = peak(&std::mem::replace(&mut meter.process, Process::new(standby)?))?;
    let leases = Api::<Lease>::namespaced(client, "giveway");
    let holder =
        async || anyhow::Ok(leases.get("giveway").await?.spec.and_then(|it| it.holder_identity));
    let change = async {
        let before = holder().await?;
        kill(Pid::from_raw(leader), Signal::SIGTERM)?;
        while [None, before.clone()].contains(&holder().await?) {
            sleep(Duration::from_millis(50)).await;
        }
        seconds[1] = withdraw(twentieth(2)).await?;
        sleep(Duration::from_secs(20)).await;
        let lending = swarm.count(0..twentieth(2).start, |millis| millis > OFFER / 2);
        ensure!(
            lending == twentieth(2).start,
            "the change of leader has left only {lending} nodes lending"
        );
        Ok(())
    };
    phases.push(meter.phase("The leader changes, then a twentieth withdraw", change).await?);

    let mebibytes = first_peak.max(peak(&meter.process)?);
    let mut rows =
        table(&["PHASE", "SECONDS", "REPORTS/S", "FAILED", "CORES", "WRITES", "WRITES/S"]);
    println!("\n{}\n\n{race}", rows.add_rows(meter.rows).trim_fmt());
    println!(
        "As many took {:.1} s from the change of leader.\nPeak memory: {mebibytes} MiB",
        seconds[1]
    );
    ensure!(
        mebibytes < 1024 && phases.iter().all(|load| load.cores < 1.0),
        "the target is one core and 1 GiB"
    );
    ensure!(seconds.iter().all(|&it| it <= WITHDRAWAL_SECONDS_MAX), "withdrawals may take 5 s");
    ensure!(
        phases.iter().all(|load| load.writes_per_second <= 1.05 * WRITES_PER_SECOND),
        "writes passed their limit"
    );
    ensure!(phases[1].writes_per_second < 0.1, "writes did not stop when nothing changed");
    Ok(())
}
