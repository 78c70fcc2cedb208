//! `giveway report`: one page that has no scripts and loads nothing.

mod digest;
mod page;
mod plot;
mod summary;
mod timeline;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use giveway_api::VERSION;
use giveway_common::terminal::{print, print_json};

use crate::config::Config;
use crate::kernel::files;
use crate::text::printable;
use digest::Digest;
use summary::Summary;

#[derive(Args)]
pub struct Options {
    /// A file from `giveway run --record`
    recording: PathBuf,
    /// A second, to compare with the first
    other: Option<PathBuf>,
    /// The page to write. It replaces an earlier report, and no other file
    #[arg(short, long, value_name = "FILE", default_value = "giveway-report.html")]
    out: PathBuf,
    /// The config under which lending and decisions are worked out [default: the one that was recorded]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Write no page, and print its figures as JSON
    #[arg(long, conflicts_with = "out")]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let config = options.config.as_deref().map(|path| Config::load(Some(path))).transpose()?;
    let out = printable(&options.out);
    ensure!(options.json || may_replace(&options.out), "{out} exists, and is not a report");
    let paths = [&options.recording].into_iter().chain(&options.other);
    let summaries = paths
        .map(|path| Digest::of(path, config.as_ref()).map(Summary::of))
        .collect::<Result<Vec<_>>>()?;
    if options.json {
        return print_json(&serde_json::json!({ "version": VERSION, "recordings": summaries }));
    }
    files::replace(&options.out, page::render(&summaries).as_bytes())?;
    print(&format!("Wrote {out}"))
}

fn may_replace(path: &Path) -> bool {
    let Ok(meta) = fs::symlink_metadata(path) else { return true };
    let mut start = Vec::new();
    let mut read = || File::open(path)?.take(256).read_to_end(&mut start);
    meta.is_file()
        && read().is_ok()
        && (start.is_empty() || page::is_start_of_one(&String::from_utf8_lossy(&start)))
}
