//! Finds Spark's executors among the containers, and starts their decommissioning.
//!
//! Spark itself follows only a whole NodeManager's decommissioning, which ends with that daemon's exit.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use tracing::info;

use super::processes::executor_in;
use crate::attributes::set_stopping;
use crate::protocol::Confinement;
use crate::yarn::HAND_OVER_TIMEOUT;
use crate::yarn::container::ContainerId;

#[derive(Default)]
pub struct Executors {
    signalled_at: BTreeMap<ContainerId, Instant>,
}

impl Executors {
    /// `tasks` are the containers that are not masters, with their cgroups. The executors among
    /// them go into `report`, even if there is an error.
    pub fn reconcile(
        &mut self,
        mut tasks: Vec<(ContainerId, PathBuf)>,
        leaving: &[String],
        report: &mut Confinement,
    ) -> Result<()> {
        // The kernel numbers cgroups in the order in which they are made.
        tasks.sort_by_cached_key(|(_, dir)| Reverse(dir.metadata().map_or(0, |meta| meta.ino())));
        let (before, mut outcome) = (std::mem::take(&mut self.signalled_at), Ok(()));
        for (index, (id, dir)) in tasks.into_iter().enumerate() {
            let Some(pid) = executor_in(&dir) else { continue };
            report.executors.push(id.to_string());
            report.is_executor_newest |= index == 0;
            let earlier = before.get(&id).copied();
            let signalled_at = earlier.or(leaving.contains(&id.to_string()).then(Instant::now));
            // It cannot be frozen meanwhile, so this must end even if the reporter is lost.
            let is_stopping = signalled_at.is_some_and(|time| time.elapsed() < HAND_OVER_TIMEOUT);
            outcome = outcome.and(set_stopping(&dir, is_stopping));
            if signalled_at != earlier {
                info!(container = %id, "asking an executor to hand over its data and leave");
                match kill(pid, Signal::SIGPWR) {
                    Ok(()) | Err(Errno::ESRCH) => {}
                    failure => outcome = outcome.and(failure.context("cannot signal an executor")),
                }
            }
            self.signalled_at.extend(signalled_at.map(|time| (id, time)));
        }
        outcome
    }
}
