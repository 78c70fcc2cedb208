//! giveway makes batch cgroups give way to latency-sensitive ones.
//!
//! Data flows one way. Each resource collects its part of a snapshot, its policy and the `engine` turn
//! that into a plan, and the resource and `jobs` put the plan in force through `kernel`. `sched` keeps
//! the BPF scheduler loaded, `serve` answers questions, `store` keeps files, and `agent` is the loop
//! around them. `top`, `trace` and `report` are commands that run outside it.

mod act;
mod agent;
mod cli;
mod config;
mod decide;
mod engine;
mod host;
mod jobs;
mod kernel;
mod model;
mod resources;
mod sched;
mod sense;
mod ui;
mod workloads;

use giveway_api::wire;
use giveway_common::text;

fn main() -> std::process::ExitCode {
    cli::main()
}
