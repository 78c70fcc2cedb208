//! `giveway trial`: what batch costs one real service, from randomised periods with and without it.

mod design;
mod output;
mod samples;
mod source;
mod verdict;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use giveway_api::Class;
use giveway_common::amount::{Percent, Time};
use giveway_common::page::Page;
use giveway_common::progress::{Progress, say};
use giveway_common::terminal::{note, print, print_json};

use crate::config::Config;
use crate::engine::settings::{AppSignal, Series};
use crate::kernel::{Mount, host_stats, privilege, signals};
use crate::sandbox::load::{Kind, Load};
use crate::sandbox::{Process, Sandbox};
use crate::text::{printable, span};
use crate::workloads::Named;
use design::{Design, Ending, Trial};
use source::Source;

const PAGE: Page = Page("trial");
const SECOND: Duration = Duration::from_secs(1);
/// A load of its own outlasts its period by this much, if the trial has been stopped.
const LOAD_SLACK: Duration = Duration::from_secs(10);
const PERIOD_SECONDS_MIN: u64 = 5;

#[derive(clap::Args)]
pub struct Options {
    /// A cgroup, a unit or a container
    service: OsString,
    /// How long the trial takes
    #[arg(long, default_value = "1h", value_name = "TIME")]
    duration: Time,
    /// How long batch runs or is paused at a stretch. Its first sixth is not counted
    #[arg(long, default_value = "30s", value_name = "TIME")]
    period: Time,
    /// Judge by this page of Prometheus metrics [default: the service's signal in the config, or else its delays]
    #[arg(long, requires = "series")]
    url: Option<String>,
    /// The series on that page, such as latency_seconds{path="/"}. Higher must be worse
    #[arg(long, requires = "url", value_parser = |text: &str| Series::try_from(text.to_owned()))]
    series: Option<Series>,
    /// Take this quantile of the series, which is then a histogram
    #[arg(long, requires = "url")]
    quantile: Option<f64>,
    /// The greatest cost that counts as no harm
    #[arg(long, default_value = "10%", value_name = "PERCENT")]
    tolerance: Percent,
    /// Stop once the service is this many times worse than its worst without batch, for 3 s
    #[arg(long, default_value_t = 2.0, value_name = "FACTOR")]
    harm_limit: f64,
    /// Add a batch thread for each CPU, even if the host has batch work of its own
    #[arg(long)]
    load: bool,
    /// Where the page with plots goes
    #[arg(long, short, default_value = "giveway-trial.html", value_name = "FILE")]
    out: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Only say what would be done
    #[arg(long, conflicts_with = "json")]
    dry_run: bool,
}

impl Options {
    fn design(&self) -> Result<Design> {
        let [duration, period] = [self.duration, self.period].map(|time| time.duration().as_secs());
        ensure!(period >= PERIOD_SECONDS_MIN, "--period must be at least {PERIOD_SECONDS_MIN}s");
        ensure!(duration >= 2 * period, "--duration must be at least two periods");
        ensure!(
            self.harm_limit > 1.0 && self.harm_limit.is_finite(),
            "--harm-limit must be more than 1"
        );
        let (pairs, period) = ((duration / period / 2) as usize, period as usize);
        Ok(Design { pairs, period, tolerance: self.tolerance.0, harm_limit: self.harm_limit })
    }

    fn signal(&self) -> Result<Option<AppSignal>> {
        let signal = |(url, series)| {
            AppSignal { url, series, quantile: self.quantile, target: 1.0 }.checked()
        };
        self.url
            .clone()
            .zip(self.series.clone())
            .map(signal)
            .transpose()
            .map_err(|why| anyhow!(why))
    }
}

pub fn run(options: &Options) -> Result<()> {
    let (design, signal) = (options.design()?, options.signal()?);
    privilege::require("a trial")?;
    PAGE.check_target(&options.out)?;
    let mount = Mount::find()?;
    let service = Named::find_running(&mount, &options.service)?;
    let path = mount.path_of(&service);
    let signal =
        signal.or(Config::load(None)?.settings().service(&path).and_then(|it| it.signal.clone()));
    let mut source = Source::open(service.id()?, signal)?;
    let has_load = options.load || !source.has_batch;
    let plan = plan(&printable(&path), design, &source, has_load);
    if options.dry_run {
        return print(&plan);
    }
    say(&plan);
    if design.pairs < verdict::PAIRS_MIN {
        note(&format!("a verdict takes at least {} periods", 2 * verdict::PAIRS_MIN));
    }
    let (interrupt, sandbox) = (signals::listen()?, Sandbox::create(&mount)?);
    let mut trial = Trial::new(design, source.measures(), fastrand::u64(..));
    let outcome = conduct(&mut trial, &mut source, has_load.then_some(&sandbox), &interrupt);
    trial.ending.get_or_insert(
        outcome.map_or_else(|error| Ending::Cut(format!("{error:#}")), |()| Ending::Interrupted),
    );
    let mode = source.mode;
    drop((source, sandbox));
    let report = output::Report::of(&trial, &path, mode, has_load);
    if options.json { print_json(&report) } else { print(&report.text()) }?;
    PAGE.write(&options.out, &report.page(&trial))?;
    say(&format!("The plots are in {}.", printable(&options.out)));
    Ok(())
}

fn plan(service: &str, design: Design, source: &Source, has_load: bool) -> String {
    let judged =
        Vec::from_iter(source.measures().into_iter().map(|it| printable(it.title))).join(" and ");
    let load = match has_load {
        true => "In the other half, the trial runs a batch thread for each CPU.",
        false => "In the other half, the host's own batch work runs as usual.",
    };
    format!(
        "This trial of {service} takes {}, in periods of {} s. It judges by {judged}.\n\
         - All batch work is paused in half of the periods, which are chosen at random. {load}\n\
         - The agent is in {} mode.\n\
         - The trial stops if the service is {} times worse than its worst without batch, for 3 s.\n\
         - Ctrl-C ends it early, with a result. However it ends, batch goes on within 10 s.",
        span((2000 * design.pairs * design.period) as u64),
        design.period,
        source.mode.name(),
        design.harm_limit
    )
}

fn conduct(
    trial: &mut Trial,
    source: &mut Source,
    sandbox: Option<&Sandbox>,
    interrupt: &Receiver<()>,
) -> Result<()> {
    let cgroup = sandbox.map(|sandbox| sandbox.cgroup("batch", Class::Batch)).transpose()?;
    let Design { pairs, period, .. } = trial.design;
    // Two periods with batch can follow each other.
    let time = 2 * period as u32 * SECOND + LOAD_SLACK;
    let load =
        Load { kind: Kind::Threads(host_stats::online_cpus()?.len()), cpus: Vec::new(), time };
    let (progress, mut process) = (Progress::of((2 * pairs * period) as u64), None);
    source.sync()?;
    source.read(true)?;
    let mut due_at = Instant::now();
    while let Some(has_batch) = trial.has_batch() {
        if !has_batch || process.as_mut().map_or(Ok(false), Process::has_ended)? {
            process = None;
        }
        source.pause(!has_batch)?;
        if has_batch && process.is_none() {
            process = cgroup.as_ref().map(|dir| Process::load(dir, &load, None)).transpose()?;
        }
        let (second, with) = (trial.seconds.len(), if has_batch { "with" } else { "without" });
        progress.show(
            second as u64,
            format!("period {} of {}, {with} batch", second / period + 1, 2 * pairs),
        );
        due_at = (due_at + SECOND).max(Instant::now() + SECOND / 2);
        if interrupt.recv_timeout(due_at.saturating_duration_since(Instant::now())).is_ok() {
            break;
        }
        trial.record(source.read(!has_batch)?);
    }
    Ok(())
}
