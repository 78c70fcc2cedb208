//! The `cpu.idle` fallback, which holds batch back whenever the scheduler is not loaded.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::kernel::controllers::{CgroupController, Controllers};
use crate::kernel::{Dir, Journal, View, round_robin, undo};
use crate::model::{Id, IdMap};

pub const RECORD: &str = "cpu.idle";

/// giveway set `cpu.idle`, which erased this weight.
#[derive(Serialize, Deserialize)]
struct UndoRecord {
    cpu_weight: u32,
}

#[derive(Default)]
pub struct IdleFallback {
    /// The cgroups that giveway made idle, each with the weight that it had.
    idle: IdMap<u32>,
    /// The cgroups that have been dealt with, each with what went wrong, if anything.
    outcomes: BTreeMap<Id, Option<String>>,
    cursor: Option<Id>,
    has_new_weight: bool,
}

impl IdleFallback {
    pub fn recover(&mut self, view: View, journal: &mut Journal) {
        journal.recover_controller(CgroupController::CPU);
        let found =
            journal.load_leftovers(view, RECORD, |_, dir| undo::load::<UndoRecord>(dir, RECORD));
        self.idle.extend(found.into_iter().map(|(id, record)| (id, record.cpu_weight)));
    }

    pub fn erased_weight(&self, id: Id) -> Option<u32> {
        self.idle.get(&id).copied()
    }

    pub fn take_has_new_weight(&mut self) -> bool {
        std::mem::take(&mut self.has_new_weight)
    }

    pub fn problem(&self, id: Id) -> Option<&str> {
        self.outcomes.get(&id)?.as_deref()
    }

    pub fn cgroups(&self) -> impl Iterator<Item = Id> {
        self.outcomes.keys().copied()
    }

    /// Makes these cgroups idle, and restores all others. Returns whether all that had to
    /// be undone was.
    pub fn reconcile(
        &mut self,
        view: View,
        wanted: &BTreeSet<Id>,
        controllers: &mut Controllers,
    ) -> bool {
        self.outcomes.retain(|id, _| wanted.contains(id));
        for &id in wanted {
            if let Entry::Vacant(outcome) = self.outcomes.entry(id) {
                outcome.insert(None);
                self.resync(view, id, controllers);
            }
        }
        // What fails stays on the books, and is tried again.
        self.idle.retain(|&id, weight| {
            wanted.contains(&id) || !view.undo(id, |dir| restore_weight(dir, *weight))
        });
        self.idle.keys().all(|id| wanted.contains(id))
    }

    pub fn resync_some(&mut self, view: View, count: usize, controllers: &mut Controllers) {
        for id in round_robin(&self.outcomes, &mut self.cursor, count) {
            self.resync(view, id, controllers);
        }
    }

    /// Restores what another manager has overwritten, or tries again what failed.
    pub fn resync(&mut self, view: View, id: Id, controllers: &mut Controllers) {
        let Some(dir) = self.outcomes.get(&id).and_then(|_| view.live_dir(id)) else { return };
        let provide = || controllers.provide(view, id, CgroupController::CPU);
        let problem = self.make_idle(id, &dir, provide).err().map(|error| format!("{error:#}"));
        if let Some(new) = &problem
            && self.problem(id) != Some(new)
            && view.live_dir(id).is_some()
        {
            warn!("{dir} has no cpu.idle to fall back on: {new}");
        }
        self.outcomes.insert(id, problem);
    }

    fn make_idle(
        &mut self,
        id: Id,
        dir: &Dir,
        provide_controller: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match dir.read("cpu.idle")?.as_deref() {
            // If it is the operator's own, there is no record and it is never undone.
            Some("1") => return Ok(()),
            Some(_) => {}
            None => provide_controller()?,
        }
        let weight = dir.read("cpu.weight")?.context("the kernel has no cpu.weight")?.parse()?;
        // Whoever cleared cpu.idle has reset the weight to 100. Any other value is a new wish.
        let cpu_weight = self.erased_weight(id).filter(|_| weight == 100).unwrap_or(weight);
        undo::save(dir, RECORD, &UndoRecord { cpu_weight })?;
        self.has_new_weight |= self.idle.insert(id, cpu_weight) != Some(cpu_weight);
        dir.write("cpu.idle", "1")
    }
}

/// Clearing cpu.idle resets the weight to 100. Any other weight is someone's newer wish.
fn restore_weight(dir: &Dir, weight: u32) -> Result<()> {
    if dir.read("cpu.idle")?.as_deref() == Some("1") {
        dir.write("cpu.idle", "0")?;
    }
    if dir.read("cpu.weight")?.as_deref() == Some("100") {
        dir.write("cpu.weight", &weight.to_string())?;
    }
    undo::forget(dir, RECORD)
}
