//! `giveway-cluster plan`: what a fleet could have lent, from its history.
//!
//! `prometheus` or `csv` fills a `History`. `replay` runs the agent's own lending over each host,
//! `report` sums that up, and `text` and `page` show it. docs/reference/plan.md is the reference.

pub mod csv;
pub mod history;
mod page;
mod prometheus;
mod replay;
mod report;
mod text;
mod time;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use giveway_common::amount::{Percent, RawValue, Size};
use giveway_common::lending::LendingConfig;
use giveway_common::page::Page;
use giveway_common::progress::Progress;
use giveway_common::terminal::{print, print_json};

use crate::scheduler::Amount;
use report::Report;

const PAGE: Page = Page("plan");

#[derive(Args)]
pub struct PlanOptions {
    /// CSV files, or folders of them
    #[arg(
        value_name = "FILE",
        required_unless_present = "prometheus",
        conflicts_with = "prometheus-options"
    )]
    files: Vec<PathBuf>,
    /// The CPUs of a host whose size the data does not give
    #[arg(long, value_name = "COUNT", default_value_t = 64, value_parser = clap::value_parser!(u64).range(1..=history::CPUS_MAX))]
    cpus: u64,
    /// Its memory
    #[arg(long, value_name = "SIZE", default_value = "256GiB", value_parser = memory_bytes)]
    memory: u64,
    /// Let batch fill a host's CPUs up to this level, as a node pool can
    #[arg(long, value_name = "PERCENT")]
    cpu_watermark: Option<Percent>,
    /// The same for memory
    #[arg(long, value_name = "PERCENT")]
    memory_watermark: Option<Percent>,
    /// Add this to each prediction, as the agent's lending.margin does
    #[arg(long, value_name = "PERCENT")]
    margin: Option<Percent>,
    /// Print JSON, with every hour
    #[arg(long)]
    json: bool,
    /// Also write a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    source: prometheus::PrometheusOptions,
}

fn memory_bytes(text: &str) -> Result<u64, String> {
    match RawValue::Text(text.to_owned()).try_into() {
        Ok(Size::Bytes(bytes)) if history::MEMORY_BYTES.contains(&bytes) => Ok(bytes),
        _ => Err("it must be a size from 16MiB to 1PiB".into()),
    }
}

pub async fn run(options: PlanOptions) -> Result<()> {
    ensure!(
        options.memory_watermark.is_none_or(|it| it.0 >= 0.5),
        "--memory-watermark must be at least 50%"
    );
    options.html.iter().try_for_each(|path| PAGE.check_target(path))?;
    let mut history = match options.files.is_empty() {
        true => prometheus::read(&options.source).await?,
        false => csv::read(&options.files)?,
    };
    let mut notes = history.tidy()?;
    let usual_size = Amount { cpu_millis: options.cpus * 1000, memory_bytes: options.memory };
    notes.extend(history.assume_size(usual_size));

    let mut config = LendingConfig::default();
    let above = |watermark: Option<Percent>| watermark.map_or(0.0, |mark| 1.0 - mark.0);
    config.keep_at_least(above(options.cpu_watermark), above(options.memory_watermark));
    config.margin = options.margin;
    let report = Report::new(replay::replay(&history, &config), notes);
    if let Some(path) = &options.html {
        PAGE.write(path, &page::render(&report))?;
    }
    if options.json { print_json(&report) } else { print(&text::render(&report)) }
}

/// Where there is no terminal, this prints a line for each fifth of the work.
fn show_progress(progress: &Progress, task: &str, done: u64, whole: u64) {
    let fifths = 5 * done / whole.max(1);
    progress.show(done, format!("{task}: {}%", 20 * fifths));
}
