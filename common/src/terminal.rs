//! Output for people: the log, tables and JSON.

use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// `RUST_LOG` replaces the default filter.
pub fn start_logging<W: Write + 'static>(default: &str, writer: fn() -> W) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(
            filter.parse_lossy(std::env::var("RUST_LOG").as_deref().unwrap_or(default)),
        )
        .with_writer(writer)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

pub fn print(text: &str) -> Result<()> {
    ignore_broken_pipe(writeln!(io::stdout(), "{text}"))
}

/// Ignores a broken pipe, which a reader such as `head` causes by stopping early.
pub fn ignore_broken_pipe(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&crate::text::printable_json(&serde_json::to_string_pretty(value)?))
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "note: {text}");
}

/// Columns with two spaces between them, and no borders.
pub fn table(header: &[&str]) -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table
}
