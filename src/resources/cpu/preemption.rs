//! The kernel's preemption mode. Under `none` and `voluntary`, a service waits for a batch task's system
//! call to end. Under `lazy`, the fair class does not interrupt another CPU for a wake-up, so with only the
//! `cpu.idle` fallback a service waits for that CPU's tick. giveway therefore switches all three to `full`.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::engine::protection::{Coverage, enabled};
use crate::kernel::{Debugfs, Dir, build_config, undo};

/// It is kept on the root cgroup.
pub const RECORD: &str = "preempt";
const FILE: &str = "sched/preempt";
const FULL: &str = "full";
/// These are the same to a sched_ext scheduler.
const PREEMPTIBLE: [&str; 2] = ["lazy", FULL];

#[derive(Serialize, Deserialize)]
struct UndoRecord {
    original: String,
    written: String,
}

pub struct Preemption {
    debugfs: io::Result<Debugfs>,
    /// This agent, or one that crashed, has seen to the mode. It does so once.
    pub is_claimed: bool,
    error: Option<String>,
}

/// The file lists the modes, with the present one in parentheses.
fn present_mode(listing: &str) -> &str {
    listing.split(['(', ')']).nth(1).unwrap_or(listing).trim()
}

impl Preemption {
    pub fn new(debugfs: io::Result<Debugfs>) -> Preemption {
        // Under lockdown each attempt would add a line to the kernel's log.
        let debugfs = debugfs.and_then(|debugfs| match debugfs.read(FILE) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
            _ => Ok(debugfs),
        });
        Preemption { debugfs, is_claimed: false, error: None }
    }

    fn debugfs(&self) -> io::Result<&Debugfs> {
        self.debugfs.as_ref().map_err(|error| io::Error::other(format!("no debugfs: {error}")))
    }

    fn listing(&self) -> io::Result<String> {
        self.debugfs()?.read(FILE)
    }

    /// `may_switch` says why giveway may not change the mode, if it may not.
    pub fn coverage(&self, may_switch: Result<(), String>) -> Coverage {
        let listing = match self.listing() {
            Ok(listing) => listing,
            Err(_) if is_built_preemptible() => return Ok("the kernel is built preemptible".into()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err("the kernel is built without PREEMPT or PREEMPT_DYNAMIC".into());
            }
            Err(error) => return Err(format!("cannot read the kernel's mode: {error}")),
        };
        let mode = present_mode(&listing);
        if PREEMPTIBLE.contains(&mode) {
            return Ok(format!("preempt={mode}"));
        }
        may_switch.map_err(|why| format!("preempt={mode}, and {why}"))?;
        match (self.is_claimed, &self.error) {
            (false, _) => Ok(format!("preempt={mode}, until the host has a batch cgroup")),
            (true, Some(error)) => Err(error.clone()),
            (true, None) => Err(format!("another program has set preempt={mode}")),
        }
    }

    /// A failure is no problem of the controller's, because the scheduler works around it.
    pub fn claim(&mut self, root: &Dir) {
        if std::mem::replace(&mut self.is_claimed, true) {
            return;
        }
        self.error = self.switch(root).err().map(|error| format!("{error:#}"));
        self.error.iter().for_each(|error| warn!("{error}"));
    }

    fn switch(&self, root: &Dir) -> Result<()> {
        let Ok(listing) = self.listing() else { return Ok(()) };
        let original = present_mode(&listing);
        if original == FULL {
            return Ok(());
        }
        undo::save(root, RECORD, &UndoRecord { original: original.into(), written: FULL.into() })?;
        self.write(FULL)?;
        info!("switched the kernel from preempt={original} to preempt={FULL}");
        Ok(())
    }

    /// Restores the mode, unless someone else has set it since.
    pub fn release(&mut self, root: &Dir) -> Result<()> {
        if !self.is_claimed {
            return Ok(());
        }
        if let Some(UndoRecord { original, written }) = undo::load(root, RECORD)? {
            let listing =
                self.listing().with_context(|| format!("cannot restore preempt={original}"))?;
            if present_mode(&listing) == written {
                self.write(&original)?;
            }
            undo::forget(root, RECORD)?;
        }
        self.is_claimed = false;
        Ok(())
    }

    fn write(&self, mode: &str) -> Result<()> {
        self.debugfs()?.write(FILE, mode).with_context(|| format!("cannot set preempt={mode}"))
    }
}

pub fn is_allowed(by_config: bool) -> Result<(), String> {
    enabled(by_config, "scheduler.kernel_preemption")
}

fn is_built_preemptible() -> bool {
    ["PREEMPT", "PREEMPT_RT"].into_iter().any(build_config::is_named_by_uname)
}
