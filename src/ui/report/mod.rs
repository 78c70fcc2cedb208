//! `giveway report`: one page that has no scripts and loads nothing.

mod digest;
mod page;
mod past;
mod summary;
mod timeline;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use giveway_api::VERSION;
use giveway_common::page::Page;
use giveway_common::terminal::{print, print_json};

use crate::config::Config;
use crate::text::printable;
use crate::ui::past::Past;
use digest::Digest;
use summary::Summary;

const PAGE: Page = Page("report");
const MINUTE_MS: i64 = 60_000;
const DAY_MS: i64 = 86_400_000;

#[derive(Args)]
pub struct Options {
    /// A file from `giveway run --record` [default: the last day of the history]
    #[arg(conflicts_with = "history")]
    recording: Option<PathBuf>,
    /// A second, to compare with the first
    other: Option<PathBuf>,
    /// The page to write. It replaces an earlier report, and no other file
    #[arg(short, long, value_name = "FILE", default_value = "giveway-report.html")]
    out: PathBuf,
    /// Show what this config would have lent and decided, in place of what the agent did
    #[arg(long, value_name = "FILE", requires = "recording")]
    config: Option<PathBuf>,
    /// Write no page, and print its figures as JSON
    #[arg(long, conflicts_with = "out")]
    json: bool,
    #[command(flatten)]
    past: Past,
}

pub fn run(options: &Options) -> Result<()> {
    let config = options.config.as_deref().map(|path| Config::load(Some(path))).transpose()?;
    if !options.json {
        PAGE.check_target(&options.out)?;
    }
    let when = &options.past;
    let range = when.at.map_or_else(|| when.range(), |at| Ok(at..=at + MINUTE_MS))?;
    let paths = options.recording.iter().chain(&options.other);
    let mut digests =
        paths.map(|it| Digest::of(it, config.as_ref(), &range)).collect::<Result<Vec<_>>>()?;
    if digests.is_empty() {
        let history = when.open()?;
        let last_day =
            || when.last_frame(&history).map(|last| last.host.at_unix_ms - DAY_MS..=i64::MAX);
        digests.push(past::digest(&history, if when.has_time() { range } else { last_day()? })?);
    }
    let summaries = Vec::from_iter(digests.into_iter().map(Summary::of));
    if options.json {
        return print_json(&serde_json::json!({ "version": VERSION, "recordings": summaries }));
    }
    PAGE.write(&options.out, &page::render(&summaries))?;
    print(&format!("Wrote {}", printable(&options.out)))
}
