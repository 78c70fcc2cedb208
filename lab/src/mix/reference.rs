//! EEVDF as the measure of what each cgroup is due.
//!
//! A kernel with one run queue for all cgroups, such as Linux 7.3, departs from the weights. Two
//! of its ways can be avoided. By default it scales a cgroup's weight by the number of its running
//! tasks. And a task that yields gives its time to every cgroup, not only to its own. Neither is
//! taken as the measure.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::rig::mount_debugfs;

/// Only a kernel with one run queue has this file. It reads like `up smp (concur) max`.
const MODE_FILE: &str = "/sys/kernel/debug/sched/cgroup_mode";
/// The mode in which weights mean what they mean in other kernels.
const PLAIN_MODE: &str = "smp";

/// EEVDF follows the weights for as long as this lives.
pub struct Reference {
    former_mode: Option<String>,
}

/// Whether this kernel's EEVDF has one run queue for all cgroups.
pub fn has_one_run_queue() -> Result<bool> {
    mount_debugfs()?;
    Ok(Path::new(MODE_FILE).exists())
}

impl Reference {
    pub fn prepare() -> Result<Reference> {
        if !has_one_run_queue()? {
            return Ok(Reference { former_mode: None });
        }
        let modes = fs::read_to_string(MODE_FILE)?;
        let mode = modes.split(['(', ')']).nth(1).context("no cgroup mode is selected")?;
        fs::write(MODE_FILE, PLAIN_MODE)?;
        Ok(Reference { former_mode: Some(mode.to_owned()) })
    }

    /// The load that shows under EEVDF what this one is due. A yielder is due what a spinner is.
    pub fn stand_in_for(&self, load: &str) -> String {
        if self.former_mode.is_some() { load.replace("yield", "spin") } else { load.to_owned() }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        if let Some(mode) = &self.former_mode {
            let _ = fs::write(MODE_FILE, mode);
        }
    }
}
