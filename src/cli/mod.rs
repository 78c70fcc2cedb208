//! The command line.

mod config;
mod doctor;
mod exec;
mod label;
mod log;
mod replay;
mod submit;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use giveway_api::Class;
use giveway_common::manuals::Manuals;
use giveway_common::terminal::{self, ignore_broken_pipe, note, print, print_json, table};

use crate::jobs::shepherd::{self, launch};
use crate::jobs::signal;
use crate::jobs::spool::Spool;
use crate::kernel::bpf;
use crate::ui::past::Past;
use crate::ui::{explain, jobs, report, status, top, trace};
use crate::{agent, sandbox, selftest, trial};
use log::Log;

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
        /// Load the scheduler, but only log what the controller would throttle, freeze or kill
        #[arg(long, conflicts_with = "observe")]
        dry_run: bool,
        /// Add each second's measurements to this file, for `giveway report` and `giveway replay`
        #[arg(long, value_name = "FILE")]
        record: Option<PathBuf>,
        /// Be the agent of a selftest: a dry run that reads no config, keeps nothing and takes no jobs
        #[arg(long, hide = true, exclusive = true)]
        temporary: bool,
    },
    /// Give a cgroup, and those below it, a class
    Label {
        /// A path as in /proc/PID/cgroup or under /sys/fs/cgroup, a unit such as nginx.service, or a container
        cgroup: OsString,
        /// latency, normal or batch
        class: Class,
        /// Make the cgroup one batch job. Jobs with a lower priority are evicted first
        #[arg(long, allow_negative_numbers = true)]
        priority: Option<i32>,
    },
    /// Take a cgroup's label away, so that it inherits its class
    Unlabel {
        /// A path as in /proc/PID/cgroup or under /sys/fs/cgroup, a unit such as nginx.service, or a container
        cgroup: OsString,
    },
    /// Run a command in a new cgroup of a class
    Exec {
        /// latency, normal or batch
        #[arg(long)]
        class: Class,
        /// For batch: jobs with a lower priority are evicted first [default: 0]
        #[arg(long, allow_negative_numbers = true)]
        priority: Option<i32>,
        /// For batch: the signal that asks the job to leave [default: TERM]
        #[arg(long, value_parser = signal::parse)]
        signal: Option<i32>,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Queue a command as a batch job of your own, and wait for its output and exit status
    Submit(submit::Options),
    /// Show your submitted jobs: their state, why they wait or were stopped, and what they used
    Jobs {
        /// Show only this job, with its story
        id: Option<u64>,
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Cancel your submitted jobs. One that runs gets its signal and its grace period
    Cancel {
        /// As `giveway jobs` shows them
        #[arg(required = true, value_name = "ID")]
        ids: Vec<u64>,
    },
    /// Show the mode, and each cgroup's class, run-queue delay and disk latency
    Status {
        /// Print every cgroup and figure as JSON
        #[arg(long)]
        json: bool,
        /// List every cgroup, not only the top ones and those with a class of their own
        #[arg(long)]
        all: bool,
        /// Add histograms of each delay since the agent's start, as runqlat and biolatency print them
        #[arg(long)]
        histograms: bool,
        /// Show only this cgroup, unit, container or pod
        cgroup: Option<OsString>,
    },
    /// Watch cgroups' use and delays, what is lent, and recent decisions, now or in the past
    Top(top::Options),
    /// Print each wait for a CPU or a disk that passes a threshold, and whom it was behind. It needs no agent
    Trace(trace::Options),
    /// Make one HTML page from the history, from a recording, or from two side by side. It needs no agent and no root
    Report(report::Options),
    /// Show what is lent and why, and each recent decision with its measurement and culprit
    Explain {
        /// Print everything as JSON
        #[arg(long)]
        json: bool,
        /// List every service and all the decisions that are kept
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        past: Past,
    },
    /// Show what the controller would decide from a recording. It needs no agent and no root
    Replay {
        /// A file from `giveway run --record`
        recording: PathBuf,
        /// The config file [default: the one that was recorded]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Print a line of JSON for each snapshot
        #[arg(long)]
        json: bool,
    },
    /// Check that this host can run giveway, and say how to mend what it lacks
    Doctor {
        /// The config, which decides some protections [default: /etc/giveway/config.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Print the checks as JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure for about a minute, in cgroups of its own, whether giveway works on this host
    Selftest(selftest::Options),
    /// Find out what batch costs one of your services, from periods with and without it
    Trial(trial::Options),
    /// Check a config file, or make the agent read its own again
    #[command(subcommand)]
    Config(config::Command),
    /// Free the jobs of an agent that has ended. The agent and its unit run this themselves
    #[command(hide = true)]
    Guard {
        /// First wait for this agent to close stdin
        #[arg(long, value_name = "PID")]
        watch: Option<u32>,
    },
    /// End the agent, and leave services protected for the next. The package's upgrade runs this
    #[command(hide = true)]
    HandOver,
    /// Be the parent of a submitted job. The agent runs this itself
    #[command(hide = true)]
    Shepherd { spool: PathBuf, id: u64 },
    /// Become a submitted job. Its shepherd runs this itself
    #[command(hide = true)]
    Launch {
        spool: PathBuf,
        id: u64,
        #[command(subcommand)]
        step: launch::Step,
    },
    /// Be a load of a selftest or a trial, which run this themselves
    #[command(hide = true)]
    Load { json: String },
    #[command(flatten)]
    Manuals(Manuals),
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { config, observe, dry_run, record, temporary } => {
            start_logging(|| Log);
            let outcome =
                agent::run(agent::Options { config, observe, dry_run, record, temporary });
            let failure = outcome.err().map(|error| format!("error: {error:#}\n"));
            let _ =
                Log.write_all(failure.as_deref().unwrap_or_default().as_bytes()).and(Log.flush());
            return if failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
        Command::Label { class: Class::Latency | Class::Normal, priority: Some(_), .. }
        | Command::Exec { class: Class::Latency | Class::Normal, priority: Some(_), .. } => {
            Err(anyhow::anyhow!("only batch has a priority"))
        }
        Command::Label { cgroup, class, priority } => label::set(&cgroup, Some(class), priority),
        Command::Unlabel { cgroup } => label::set(&cgroup, None, None),
        Command::Exec { class: Class::Latency | Class::Normal, signal: Some(_), .. } => {
            Err(anyhow::anyhow!("only batch is asked to leave"))
        }
        Command::Exec { class, priority, signal, command } => {
            exec::run(exec::Labels { class, priority, signal }, &command)
        }
        Command::Submit(options) => match submit::run(options) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Jobs { id, json } => jobs::run(id, json),
        Command::Cancel { ids } => jobs::cancel(&ids),
        Command::Shepherd { spool, id } => shepherd::run(&Spool(spool), id),
        Command::Launch { spool, id, step } => {
            return ExitCode::from(launch::run(&Spool(spool), id, step) as u8);
        }
        Command::Explain { json, all, past } => explain::run(json, all, &past),
        Command::Replay { recording, config, json } => {
            replay::run(&recording, config.as_deref(), json)
        }
        Command::Status { json, all, histograms, cgroup } => {
            status::run(json, all, histograms, cgroup.as_deref())
        }
        Command::Guard { watch } => agent::guard::run(watch),
        Command::HandOver => agent::switch::hand_over(),
        Command::Top(options) => top::run(&options),
        Command::Trace(options) => {
            start_logging(io::stderr);
            trace::run(&options)
        }
        Command::Report(options) => report::run(&options),
        Command::Selftest(options) => selftest::run(&options),
        Command::Trial(options) => trial::run(&options),
        Command::Load { json } => sandbox::load::run(&json),
        Command::Config(command) => command.run(),
        Command::Manuals(manuals) => manuals.write(Arguments::command()),
        Command::Doctor { config, json } => doctor::run(config.as_deref(), json),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "error: {error:#}");
    error.downcast_ref().map_or(ExitCode::FAILURE, exec::NotRun::exit_code)
}

fn start_logging<W: Write + 'static>(writer: fn() -> W) {
    // The loader's remarks on what each kernel lacks are of no use to an operator.
    terminal::start_logging(
        "info,scx_utils=error,giveway::resources::cpu::scheduler=error",
        writer,
    );
    bpf::route_libbpf_log();
}
