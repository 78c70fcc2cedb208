//! `giveway trace`. It has probes of its own, so it costs nothing once it has ended.

mod names;
mod perfetto;
mod probe;
mod wait;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use giveway_api::VERSION;
use giveway_common::amount::Time;
use giveway_common::terminal::{ignore_broken_pipe, note};

use crate::kernel::{privilege, signals};
use crate::text::{duration, printable_json};
use names::Names;
use perfetto::Perfetto;
use probe::Probe;
use wait::Wait;

const PERIOD: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// The shortest wait to print
    #[arg(long, default_value = "1ms", value_name = "TIME")]
    over: Time,
    /// Only waits for this
    #[arg(long, ignore_case = true)]
    only: Option<Resource>,
    /// Only waits in this cgroup, unit or container and below it, whatever their class
    #[arg(long)]
    cgroup: Option<OsString>,
    /// Batch's own waits too
    #[arg(long)]
    batch: bool,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "TIME")]
    duration: Option<Time>,
    /// Print a line of JSON for each wait
    #[arg(long)]
    json: bool,
    /// Print nothing, and write a file that Perfetto opens. It stops at 256 MiB
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    perfetto: Option<PathBuf>,
    /// The config whose rules give classes [default: /etc/giveway/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Resource {
    Cpu,
    Disk,
}

/// Where waits go.
trait Sink {
    fn add(&mut self, wait: &Wait) -> io::Result<()>;
    fn add_dropped(&mut self, count: u64) -> io::Result<()>;
    /// Returns whether it has room for more.
    fn flush(&mut self) -> io::Result<bool>;
}

struct Lines {
    out: BufWriter<io::Stdout>,
    is_json: bool,
}

impl Sink for Lines {
    fn add(&mut self, wait: &Wait) -> io::Result<()> {
        let line =
            if self.is_json { printable_json(&serde_json::to_string(wait)?) } else { wait.line() };
        writeln!(self.out, "{line}")
    }

    fn add_dropped(&mut self, count: u64) -> io::Result<()> {
        match self.is_json {
            true => {
                writeln!(self.out, r#"{{"version":{VERSION},"kind":"dropped","count":{count}}}"#)
            }
            false => writeln!(self.out, "({count} waits were dropped)"),
        }
    }

    fn flush(&mut self) -> io::Result<bool> {
        self.out.flush().map(|()| true)
    }
}

pub fn run(options: &Options) -> Result<()> {
    privilege::require("tracing")?;
    let stop = signals::listen()?;
    let mut names = Names::start(options)?;
    let mut probe = Probe::load(options.over.duration(), options.only)?;
    let mut sink: Box<dyn Sink> = match &options.perfetto {
        Some(path) => Box::new(Perfetto::create(path)?),
        None => Box::new(Lines { out: BufWriter::new(io::stdout()), is_json: options.json }),
    };
    probe.ignore(&names.unwanted());
    probe.attach()?;
    note(&format!(
        "tracing waits of {} or more",
        duration(options.over.duration().as_nanos() as u64)
    ));
    let (start, mut shown, mut dropped) = (Instant::now(), 0u64, 0);
    let mut round = |is_last: bool| {
        let (events, lost) = probe.take(is_last)?;
        if names.process_events() {
            probe.ignore(&names.unwanted());
        }
        for event in events.iter().filter(|event| names.is_wanted(event.waiter.cgroup_id)) {
            sink.add(&Wait::of(event, probe.unix_ns_at_boot, |id| names.of(id)))?;
            shown += 1;
        }
        dropped += lost;
        (lost > 0).then(|| sink.add_dropped(lost)).transpose()?;
        Ok(sink.flush()? && !is_last)
    };
    let outcome = loop {
        let is_last = stop.recv_timeout(PERIOD).is_ok()
            || options.duration.is_some_and(|time| start.elapsed() >= time.duration());
        match round(is_last) {
            Ok(true) => {}
            other => break other.map(drop),
        }
    };
    note(&format!("{shown} waits in {:.1} s; {dropped} dropped", start.elapsed().as_secs_f64()));
    ignore_broken_pipe(outcome)
}
