//! giveway makes batch cgroups give way to latency-sensitive ones.
//!
//! The modules are layers, and each imports only those below it: `cli`, `selftest` and `trial`, `ui`,
//! `agent`, `config`, `resources`, `engine`, `jobs` and `sandbox`, `workloads`, `kernel` and `model`.
//! tests/layers.rs checks that.
//!
//! Data flows one way. Each resource collects its part of a snapshot, its policy and the `engine` turn
//! that into a plan, and the resource and `jobs` put the plan in force through `kernel`. The `agent` is
//! the loop around them.

mod agent;
mod cli;
mod config;
mod engine;
mod jobs;
mod kernel;
mod model;
mod resources;
mod sandbox;
mod selftest;
mod trial;
mod ui;
mod workloads;

use giveway_api::wire;
use giveway_common::text;

fn main() -> std::process::ExitCode {
    cli::main()
}
