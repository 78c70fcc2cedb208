//! giveway's test lab: guests, workloads, and the benchmarks that are built from them.

pub mod bench;
pub mod cluster;
pub mod command;
pub mod load;
pub mod mix;
pub mod parallel;
pub mod released;
pub mod replay;
pub mod rig;
pub mod suite;
pub mod tide;
pub mod traces;
pub mod vm;

use std::path::PathBuf;

use anyhow::{Context, Result};

/// The top of the checkout.
pub fn checkout() -> Result<PathBuf> {
    let root = std::env::var_os("GIVEWAY_ROOT").context("run this through a script in tools/")?;
    Ok(root.into())
}
