//! The command line.

mod doctor;
mod exec;
mod label;
mod status;

use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use giveway_api::Class;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::{agent, bpf};

/// Makes batch cgroups give way to latency-sensitive ones.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent: load the scheduler and the probes, until stopped
    Run {
        /// The config file [default: /etc/giveway/config.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Only measure: load no scheduler and set no cpu.idle
        #[arg(long)]
        observe: bool,
    },
    /// Give a cgroup, and those below it, a class
    Label {
        /// As in /proc/PID/cgroup, or a path under /sys/fs/cgroup
        cgroup: OsString,
        /// latency, normal or batch
        class: Class,
    },
    /// Take a cgroup's label away, so that it inherits its class
    Unlabel {
        /// As in /proc/PID/cgroup, or a path under /sys/fs/cgroup
        cgroup: OsString,
    },
    /// Run a command in a new cgroup of a class
    Exec {
        /// latency, normal or batch
        #[arg(long)]
        class: Class,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show the mode, and each cgroup's class, run-queue delay and disk latency
    Status {
        /// Print every cgroup and figure as JSON
        #[arg(long)]
        json: bool,
        /// List every cgroup, not only the top ones and those with a class of their own
        #[arg(long)]
        all: bool,
    },
    /// Check that this host can run giveway, and say how to mend what it lacks
    Doctor {
        /// Print the checks as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { config, observe } => {
            start_logging();
            agent::run(agent::Options { config, observe })
        }
        Command::Label { cgroup, class } => label::set(&cgroup, Some(class)),
        Command::Unlabel { cgroup } => label::set(&cgroup, None),
        Command::Exec { class, command } => exec::run(class, &command),
        Command::Status { json, all } => status::run(json, all),
        Command::Doctor { json } => doctor::run(json),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "error: {error:#}");
    error.downcast_ref().map_or(ExitCode::FAILURE, exec::NotRun::exit_code)
}

fn start_logging() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    // The loader's remarks on what each kernel lacks are of no use to an operator.
    let default = || "info,scx_utils=error,giveway::sched::load=error".to_owned();
    tracing_subscriber::fmt()
        .with_env_filter(
            filter.parse_lossy(std::env::var("RUST_LOG").unwrap_or_else(|_| default())),
        )
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    bpf::route_libbpf_log();
}

/// A reader that stops early, as `head` does, is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&crate::text::printable_json(&serde_json::to_string_pretty(value)?))
}

fn note(text: &str) {
    let _ = writeln!(io::stderr(), "note: {text}");
}

/// Columns with two spaces between them, and no borders.
fn table(header: &[&str]) -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table
}
