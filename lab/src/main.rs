//! The program behind the scripts in tools/.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use giveway_lab::vm::Machine;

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
            Ok(ending.status.into())
        }
    }
}
