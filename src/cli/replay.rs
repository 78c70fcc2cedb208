//! `giveway replay`: a recording, through `decide`, with any config.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use giveway_api::VERSION;

use crate::agent::format;
use crate::agent::store::replay::{Replay, Round};
use crate::config::Config;
use crate::model::{Plan, Snapshot};
use crate::text::{bytes, cpus, printable_json};

#[derive(Default)]
struct Totals {
    seconds: f64,
    admitting_seconds: f64,
    lent_cpu_milli_seconds: f64,
    lent_byte_seconds: f64,
    decisions: usize,
}

pub fn run(recording: &Path, config: Option<&Path>, json: bool) -> Result<()> {
    let config = config.map(|path| Config::load(Some(path))).transpose()?;
    let (mut replay, mut totals) = (Replay::open(recording, config.as_ref())?, Totals::default());
    let mut out = BufWriter::new(io::stdout().lock());
    while let Some(Round { snapshot, plan, .. }) = replay.next()? {
        totals.add(&snapshot, &plan);
        let lines = if json {
            vec![as_json(&snapshot, &plan)]
        } else {
            plan.reasons.decisions.iter().map(format::entry).collect()
        };
        if let Err(error) = lines.iter().try_for_each(|line| writeln!(out, "{line}")) {
            return super::ignore_broken_pipe(Err(error));
        }
    }
    super::ignore_broken_pipe(out.flush())?;
    drop(out);
    replay.remarks().for_each(|remark| super::note(&remark));
    if json { Ok(()) } else { super::print(&totals.summary()) }
}

fn as_json(snapshot: &Snapshot, plan: &Plan) -> String {
    let line = serde_json::json!({
        "version": VERSION,
        "at_unix_ms": snapshot.at_unix_ms,
        "admitting": plan.not_admitting_because.is_none(),
        "cpu": plan.cpu,
        "memory": plan.memory,
        "decisions": plan.reasons.decisions,
    });
    printable_json(&line.to_string())
}

impl Totals {
    fn add(&mut self, snapshot: &Snapshot, plan: &Plan) {
        let (seconds, lent) = (snapshot.seconds(), plan.reclaimable());
        self.seconds += seconds;
        self.admitting_seconds += seconds * f64::from(plan.not_admitting_because.is_none());
        self.lent_cpu_milli_seconds += seconds * lent.cpu_millis as f64;
        self.lent_byte_seconds += seconds * lent.memory_bytes as f64;
        self.decisions += plan.reasons.decisions.len();
    }

    fn summary(&self) -> String {
        let mean = |sum: f64| sum / self.seconds.max(f64::MIN_POSITIVE);
        format!(
            "Replayed: {:#}\nDecisions: {}\nAdmitting: {:.0}% of the time\nLent on average: {} and {}",
            jiff::SignedDuration::from_secs(self.seconds.round() as i64),
            self.decisions,
            100.0 * mean(self.admitting_seconds),
            cpus(mean(self.lent_cpu_milli_seconds) as u64),
            bytes(mean(self.lent_byte_seconds) as u64),
        )
    }
}
