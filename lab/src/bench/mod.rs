//! `tools/bench` and `tools/demo`: each workload under each arm.

mod agent;
mod arm;
mod disk;
mod fleet;
mod gangs;
mod layered;
mod lending;
mod link;
mod mixes;
mod plan;
mod plot;
mod server;
mod shared_disk;
mod table;
mod workload;

use std::collections::BTreeSet;
use std::fs;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::parallel::on_every_core;
use crate::rig::wait_until;
use crate::vm::{DEFAULT_KERNEL, Kernel, Machine};
use arm::{Arm, Fixture};
pub use mixes::compare_in_guest;
use workload::{Measurement, WORKLOADS, Workload};

const FORMAT_VERSION: u32 = 1;

/// What to measure.
#[derive(Args)]
pub struct Bench {
    /// Workloads, with commas between them [default: all]
    #[arg(long, value_delimiter = ',', value_parser = Workload::named)]
    workloads: Vec<Workload>,
    /// Arms, with commas between them [default: those that suit each workload]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    arms: Vec<Arm>,
    /// Runs of each workload under each arm
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeats: u32,
    /// The length of each run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    /// 6.12, 6.18, 7.3, or the path of a kernel image
    #[arg(long, default_value = DEFAULT_KERNEL)]
    kernel: String,
    /// More words for the kernel's command line, such as preempt=none
    #[arg(long, default_value = "")]
    append: String,
    /// Run the guest's CPUs freely, so that they steal time from each other if there are fewer cores
    #[arg(long)]
    free_running: bool,
    /// Use no guest: load schedulers into this machine's own kernel, as root
    #[arg(long, conflicts_with_all = ["kernel", "append", "free_running"])]
    on_this_host: bool,
    /// Other layers for scx_layered, named as in lab/src/bench/layered.json
    #[arg(long, value_name = "FILE")]
    layered_config: Option<PathBuf>,
    /// Write bench.json and latency.svg here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Measure the cluster's reporter instead, with this many simulated nodes
    #[arg(long, value_name = "NODES", exclusive = true, num_args = 0..=1, default_missing_value = "10000")]
    fleet: Option<u32>,
    /// Measure how fast Kueue starts gangs instead, with and without giveway
    #[arg(long, exclusive = true)]
    gangs: bool,
    /// Time `giveway-cluster plan` instead, on a month of this many hosts and of ten times as many
    #[arg(long, value_name = "HOSTS", exclusive = true, num_args = 0..=1, default_missing_value = "1000")]
    plan: Option<usize>,
    /// Compare giveway's shares with EEVDF's instead, in this many random mixes
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["workloads", "arms", "on_this_host"])]
    mixes: Option<u64>,
    /// Replay the load in this folder's CSV files instead, to judge lending, a fleet and the queue of jobs
    #[arg(long, value_name = "DIR", exclusive = true)]
    traces: Option<PathBuf>,
    /// Measure the size of a week of generated history instead, and the time to open it
    #[arg(long, exclusive = true)]
    history: bool,
    #[arg(skip)]
    shares_clock: bool,
}

/// The runs under one arm on one size of machine.
#[derive(Serialize, Deserialize)]
pub struct Shift {
    arm: Arm,
    workloads: Vec<String>,
    repeats: u32,
    seconds: u32,
    layered_config: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Run {
    workload: String,
    arm: Arm,
    cpus: usize,
    kernel: String,
    seed: u32,
    #[serde(flatten)]
    measurement: Measurement,
}

impl Bench {
    /// The reference workload, once under each of four arms.
    pub fn demo(kernel: String) -> Result<Bench> {
        Ok(Bench {
            workloads: vec![Workload::named("reference-40")?],
            arms: vec![Arm::Alone, Arm::Unprotected, Arm::CpuIdle, Arm::Giveway],
            repeats: 1,
            seconds: 2,
            kernel,
            append: String::new(),
            free_running: false,
            on_this_host: false,
            layered_config: None,
            out: None,
            fleet: None,
            gangs: false,
            plan: None,
            mixes: None,
            traces: None,
            history: false,
            shares_clock: true,
        })
    }

    /// Measures, and prints a table for each workload. An arm that fails spoils no other.
    pub fn run(&self) -> Result<()> {
        if let Some(nodes) = self.fleet {
            return fleet::measure(nodes);
        }
        if self.gangs {
            return gangs::measure();
        }
        if let Some(hosts) = self.plan {
            return plan::measure(hosts);
        }
        if let Some(dir) = &self.traces {
            return lending::measure(dir);
        }
        if self.history {
            let mut test = Command::new(crate::command::built("test --no-run --bin", "giveway")?);
            test.args(["history::tests::size_and_speed", "--ignored", "--no-capture", "--quiet"]);
            ensure!(test.status()?.success(), "the history cannot be measured");
            return Ok(());
        }
        if let Some(count) = self.mixes {
            return mixes::compare(&self.machine(4), count);
        }
        let shifts = self.shifts();
        self.prepare(&shifts)?;
        let total =
            shifts.iter().map(|(_, shift)| shift.workloads.len() as u64 * u64::from(self.repeats));
        let style =
            ProgressStyle::with_template("{spinner} {elapsed} [{bar:30}] {pos}/{len} runs")?;
        let progress = ProgressBar::new(total.sum()).with_style(style.progress_chars("=> "));
        if std::io::stderr().is_terminal() {
            progress.enable_steady_tick(std::time::Duration::from_millis(200));
        }
        let work = |(cpus, shift): &(u32, Shift)| {
            let mut runs = Vec::new();
            let outcome = self.work(*cpus, shift, |run| {
                progress.inc(1);
                let place = format!("{}/{}", progress.position(), progress.length().unwrap_or(0));
                progress.suspend(|| eprintln!("[{place}] {}", table::one_line(&run)));
                runs.push(run);
            });
            (runs, outcome.with_context(|| format!("{} on {cpus} CPUs", shift.arm.title())))
        };
        let (runs, outcomes): (Vec<_>, Vec<_>) = match self.on_this_host || self.free_running {
            true => shifts.iter().map(work).unzip(),
            false => on_every_core(&shifts, work).into_iter().unzip(),
        };
        progress.finish_and_clear();
        let failures: Vec<_> =
            outcomes.into_iter().filter_map(Result::err).map(|e| format!("{e:#}")).collect();
        self.report(&runs.into_iter().flatten().collect::<Vec<_>>(), &failures)?;
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    }

    fn shifts(&self) -> Vec<(u32, Shift)> {
        let workloads = if self.workloads.is_empty() { &WORKLOADS[..] } else { &self.workloads };
        let sizes: BTreeSet<u32> = workloads.iter().map(|workload| workload.cpus).collect();
        let mut shifts = Vec::new();
        for (cpus, &arm) in sizes
            .into_iter()
            .flat_map(|cpus| Arm::value_variants().iter().map(move |arm| (cpus, arm)))
        {
            let wanted = |w: &&Workload| {
                w.cpus == cpus
                    && !(self.on_this_host && w.needs_guest() && self.workloads.is_empty())
                    && (self.arms.contains(&arm) || self.arms.is_empty() && w.suits(arm))
            };
            let workloads: Vec<_> =
                workloads.iter().filter(wanted).map(|w| w.name.to_owned()).collect();
            let Bench { repeats, seconds, .. } = *self;
            if !workloads.is_empty() {
                shifts.push((
                    cpus,
                    Shift {
                        arm,
                        workloads,
                        repeats,
                        seconds,
                        layered_config: self.layered_config.clone(),
                    },
                ));
            }
        }
        shifts
    }

    /// Whatever can go wrong before the first run does so now.
    fn prepare(&self, shifts: &[(u32, Shift)]) -> Result<()> {
        if let Some(dir) = &self.out {
            fs::create_dir_all(dir).with_context(|| format!("cannot create {dir:?}"))?;
        }
        if self.on_this_host {
            ensure!(
                !self.workloads.iter().any(|workload| workload.needs_guest()),
                "the disk and link workloads change the machine, so they run only in a guest"
            );
            ensure!(nix::unistd::geteuid().is_root(), "--on-this-host needs root");
            ensure!(fs::exists("/sys/kernel/sched_ext")?, "this machine's kernel has no sched_ext");
        } else {
            Kernel::find(&self.kernel)?;
        }
        let mut names = shifts.iter().flat_map(|(_, shift)| &shift.workloads);
        if names.any(|name| Workload::named(name).is_ok_and(Workload::needs_servers)) {
            let fetched =
                Command::new(crate::checkout()?.join("tools/lib/fetch-servers")).status()?;
            ensure!(fetched.success(), "cannot download the servers");
        }
        let peers: BTreeSet<_> = shifts.iter().filter_map(|(_, shift)| shift.arm.peer()).collect();
        if !peers.is_empty() {
            let built = Command::new(crate::checkout()?.join("tools/lib/fetch-peers"))
                .args(peers)
                .status()?;
            ensure!(built.success(), "cannot build the other schedulers");
        }
        Ok(())
    }

    /// The largest has two sockets, each a NUMA node.
    fn machine(&self, cpus: u32) -> Machine {
        let sockets = if cpus >= 32 { 2 } else { 1 };
        Machine {
            shares_clock: self.shares_clock,
            lockstep: !self.free_running,
            append: self.append.clone(),
            numa: sockets > 1,
            ..Machine::in_lockstep(&self.kernel, &format!("{cpus},sockets={sockets}"))
        }
    }

    fn work(&self, cpus: u32, shift: &Shift, mut on_run: impl FnMut(Run)) -> Result<()> {
        if self.on_this_host {
            return shift.work(on_run);
        }
        let command = ["giveway-lab".to_owned(), "shift".to_owned(), serde_json::to_string(shift)?];
        let mut chatter = Vec::new();
        let ending =
            self.machine(cpus).run_with(&command, |line| match serde_json::from_str(line) {
                Ok(run) => on_run(run),
                Err(_) => chatter.push(line.to_owned()),
            })?;
        ensure!(ending.status == 0, "{}", chatter.join("\n"));
        Ok(())
    }

    fn report(&self, runs: &[Run], failures: &[String]) -> Result<()> {
        let emulated = !self.on_this_host;
        println!("{}", table::all(runs));
        if self.shares_clock {
            println!(
                "These figures are emulated, on CPUs that share one clock. tools/bench is more exact."
            );
        } else if self.free_running {
            println!("These figures are emulated, and depend on this machine's speed and load.");
        } else if emulated {
            println!("These figures are emulated. Each CPU runs one instruction a nanosecond.");
        }
        if let Some(dir) = &self.out {
            let json = serde_json::json!({
                "version": FORMAT_VERSION, "emulated": emulated, "runs": runs, "failures": failures,
            });
            fs::write(dir.join("bench.json"), serde_json::to_string(&json)?)?;
            plot::draw(runs, emulated, &dir.join("latency.svg"))?;
        }
        Ok(())
    }
}

impl Shift {
    /// Works in the guest that `Bench` has booted for it, and prints each run as a line of JSON.
    pub fn work_in_guest(&self) -> Result<()> {
        ensure!(crate::vm::in_guest(), "a shift runs only in a guest");
        self.work(|run| println!("{}", serde_json::json!(run)))
    }

    fn work(&self, mut on_run: impl FnMut(Run)) -> Result<()> {
        let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
        let fixture = Fixture::new(self.arm, self.layered_config.as_deref())?;
        for name in &self.workloads {
            for seed in 0..self.repeats {
                let measurement =
                    Workload::named(name)?.measure(&fixture, self.seconds.into(), seed)?;
                fixture.confirm_in_force()?;
                let (workload, cpus, kernel) = (name.clone(), crate::rig::cpus(), kernel.clone());
                on_run(Run { workload, arm: self.arm, cpus, kernel, seed, measurement });
                for cgroup in [&fixture.online, &fixture.batch] {
                    wait_until("a run's processes to end", || {
                        Ok(cgroup.get("cgroup.events")?.contains("populated 0"))
                    })?;
                }
            }
        }
        Ok(())
    }
}
