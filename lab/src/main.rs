//! The program behind the scripts in tools/.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use giveway_lab::bench::{Bench, Shift};
use giveway_lab::load::Load;
use giveway_lab::suite::Suite;
use giveway_lab::vm::{DEFAULT_KERNEL, Machine};

#[derive(Parser)]
enum Tool {
    /// Run a command as root in a guest that sees this machine's files and cannot change them
    #[command(bin_name = "tools/vm")]
    Vm {
        #[command(flatten)]
        machine: Machine,
        /// The command [default: bash]
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Show a service beside batch work in a guest, with and without giveway
    #[command(bin_name = "tools/demo")]
    Demo {
        /// 6.12, 6.18, 7.3, or the path of a kernel image
        #[arg(long, default_value = DEFAULT_KERNEL)]
        kernel: String,
    },
    /// Measure giveway and its peers. docs/benchmarks.md has the method
    #[command(bin_name = "tools/bench")]
    Bench(Bench),
    /// Run tests in guests
    #[command(bin_name = "tools/test")]
    Test(Suite),
    /// Run a workload in this process
    #[command(subcommand)]
    Load(Load),
    #[command(hide = true)]
    Shift { json: String },
    /// In a guest: compare giveway with EEVDF in the random mixes of these seeds
    Mixes { seeds: Vec<u64> },
    #[command(hide = true)]
    ServeScripts,
}

fn main() -> ExitCode {
    run(Tool::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(tool: Tool) -> Result<ExitCode> {
    match tool {
        Tool::Vm { machine, mut command } => {
            if command.is_empty() {
                command.push("bash".to_owned());
            }
            let ending = machine.run(&command)?;
            if let Some(fault) = ending.kernel_fault {
                eprintln!("The guest's kernel complained:\n{fault}");
            }
            return Ok(ending.status.into());
        }
        Tool::Demo { kernel } => {
            eprintln!("Running a service at 40% load beside batch work, in guests with 4 CPUs.");
            Bench::demo(kernel)?.run()
        }
        Tool::Bench(bench) => bench.run(),
        Tool::Test(suite) => suite.run(),
        Tool::Load(load) => load.run(),
        Tool::Mixes { seeds } => giveway_lab::bench::compare_in_guest(&seeds),
        Tool::ServeScripts => giveway_lab::cluster::line::serve(),
        Tool::Shift { json } => serde_json::from_str::<Shift>(&json)?.work_in_guest(),
    }
    .map(|()| ExitCode::SUCCESS)
}
