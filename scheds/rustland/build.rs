//! Generates the BPF half of the scheduler.
//!
//! The builder writes into the working directory and asks cargo to watch what it wrote. It runs in
//! a child process, in OUT_DIR, so that the source tree stays clean and builds stay cached.

use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Result, ensure};

fn main() -> Result<()> {
    if env::args().len() > 1 {
        fs::create_dir_all("src")?;
        return scx_rustland_core::RustLandBuilder::new()?.build();
    }
    println!("cargo::rerun-if-changed=build.rs");
    let mut builder = Command::new(env::current_exe()?);
    builder.arg("generate").current_dir(env::var("OUT_DIR")?).stdout(Stdio::null());
    ensure!(builder.status()?.success(), "scx_rustland_core's builder failed");
    Ok(())
}
