//! The kernel's preemption mode. Under `none` and `voluntary`, a service waits for a batch task's system
//! call to end. Under `lazy`, the fair class does not interrupt another CPU for a wake-up, so with only the
//! `cpu.idle` fallback a service waits for that CPU's tick. giveway therefore switches all three to `full`.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use giveway_common::lock;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::engine::protection::{Coverage, enabled};
use crate::kernel::worker::Worker;
use crate::kernel::{Debugfs, Dir, build_config, undo};

/// It is kept on the root cgroup.
pub const RECORD: &str = "preempt";
const FILE: &str = "sched/preempt";
const FULL: &str = "full";
const BACKLOG: usize = 16;

#[derive(Serialize, Deserialize)]
struct UndoRecord {
    original: String,
    written: String,
}

pub struct Preemption {
    shared: Arc<Shared>,
    /// A switch rewrites the kernel's code and waits for every CPU many times over, which can take seconds.
    worker: Worker,
    built_mode: Option<&'static str>,
    /// This agent has seen to the mode. It does so once.
    is_claimed: bool,
    /// This agent, or an earlier one, may have left an undo record.
    pub may_have_record: bool,
}

struct Shared {
    debugfs: io::Result<Debugfs>,
    /// Why the worker's last change failed, if it did.
    error: Mutex<Option<String>>,
}

/// The file lists the modes, with the present one in parentheses.
fn present_mode(listing: &str) -> &str {
    listing.split(['(', ')']).nth(1).unwrap_or(listing).trim()
}

impl Preemption {
    pub fn new(debugfs: io::Result<Debugfs>) -> io::Result<Preemption> {
        // Under lockdown each attempt would add a line to the kernel's log.
        let debugfs = debugfs.and_then(|debugfs| match debugfs.read(FILE) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
            _ => Ok(debugfs),
        });
        Ok(Preemption {
            shared: Arc::new(Shared { debugfs, error: Mutex::default() }),
            // It is never replaced, or a restore could overtake the switch that it is to undo.
            worker: Worker::start("giveway-preempt", BACKLOG, Duration::MAX)?,
            built_mode: build_config::preemptible_mode(),
            is_claimed: false,
            may_have_record: false,
        })
    }

    /// `may_switch` says why giveway may not change the mode, if it may not.
    pub fn coverage(&self, may_switch: Result<(), String>, is_fallback: bool) -> Coverage {
        let suffices = |mode: &str| mode == FULL || (mode == "lazy" && !is_fallback);
        let is_switching = !self.worker.wait_idle(Duration::ZERO);
        let listing = match (self.shared.listing(), self.built_mode) {
            (Ok(listing), _) => listing,
            (_, Some(mode)) if suffices(mode) => {
                return Ok("the kernel is built preemptible".into());
            }
            (_, Some(mode)) => {
                return Err(format!("the kernel is built with preempt={mode} alone"));
            }
            (Err(error), None) if error.kind() == ErrorKind::NotFound => {
                return Err("the kernel is built without PREEMPT or PREEMPT_DYNAMIC".into());
            }
            (Err(error), None) => return Err(format!("cannot read the kernel's mode: {error}")),
        };
        let mode = present_mode(&listing);
        if suffices(mode) {
            return Ok(format!("preempt={mode}"));
        }
        may_switch.map_err(|why| format!("preempt={mode}, and {why}"))?;
        match (self.is_claimed, self.error()) {
            (false, _) => Ok(format!("preempt={mode}, until the host has a batch cgroup")),
            (true, Some(error)) => Err(error),
            (true, None) if is_switching => Ok(format!("preempt={mode}, which is being switched")),
            (true, None) => Err(format!("another program has set preempt={mode}")),
        }
    }

    /// A failure is no problem of the controller's, because the scheduler works around it.
    pub fn claim(&mut self, root: &Dir) {
        let switch: Change = |shared, root| shared.switch(root).inspect_err(|it| warn!("{it:#}"));
        self.is_claimed = self.is_claimed || self.submit(root, switch);
        self.may_have_record = true;
    }

    /// Restores the mode, unless someone else has set it since. Unless it `waits`, a failure is that
    /// of an earlier call. The wait has no limit, as the process cannot exit during a switch anyway.
    pub fn release(&mut self, root: &Dir, waits: bool) -> Result<()> {
        let timeout = if waits { Duration::MAX } else { Duration::ZERO };
        self.worker.wait_idle(timeout);
        if (self.may_have_record || self.error().is_some()) && self.submit(root, Shared::restore) {
            (self.is_claimed, self.may_have_record) = (false, false);
        }
        self.worker.wait_idle(timeout);
        self.error().map_or(Ok(()), |error| Err(anyhow!(error)))
    }

    /// Keeps `value` until the changes so far have been made.
    pub fn hold_until_done(&self, value: impl Send + 'static) {
        self.worker.try_submit(move || drop(value));
    }

    fn submit(&self, root: &Dir, change: Change) -> bool {
        let (shared, root) = (Arc::clone(&self.shared), root.clone());
        self.worker.try_submit(move || {
            let error = change(&shared, &root).err().map(|error| format!("{error:#}"));
            *lock(&shared.error) = error;
        })
    }

    fn error(&self) -> Option<String> {
        lock(&self.shared.error).clone()
    }
}

type Change = fn(&Shared, &Dir) -> Result<()>;

impl Shared {
    fn debugfs(&self) -> io::Result<&Debugfs> {
        self.debugfs.as_ref().map_err(|error| io::Error::other(format!("no debugfs: {error}")))
    }

    fn listing(&self) -> io::Result<String> {
        self.debugfs()?.read(FILE)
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

    fn restore(&self, root: &Dir) -> Result<()> {
        let Some(UndoRecord { original, written }) = undo::load(root, RECORD)? else {
            return Ok(());
        };
        let listing =
            self.listing().with_context(|| format!("cannot restore preempt={original}"))?;
        if present_mode(&listing) == written {
            self.write(&original)?;
        }
        undo::forget(root, RECORD)
    }

    fn write(&self, mode: &str) -> Result<()> {
        self.debugfs()?.write(FILE, mode).with_context(|| format!("cannot set preempt={mode}"))
    }
}

pub fn is_allowed(by_config: bool) -> Result<(), String> {
    enabled(by_config, "scheduler.kernel_preemption")
}
