//! The safety net: `cpu.idle` on batch, which holds whenever the scheduler is not loaded.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::kernel::controllers::{CgroupController, Controllers};
use crate::kernel::{Dir, View, round_robin, undo};
use crate::model::{Id, IdMap};

const RECORD: &str = "cpu.idle";

/// giveway set `cpu.idle`, which erased this weight.
#[derive(Serialize, Deserialize)]
struct MadeIdle {
    cpu_weight: u32,
}

#[derive(Default)]
pub struct IdleFallback {
    /// The cgroups that giveway made idle, each with the weight that it had.
    idle: IdMap<u32>,
    /// The cgroups that have been dealt with, each with what went wrong, if anything.
    outcomes: BTreeMap<Id, Option<String>>,
    cursor: Option<Id>,
    reweighed: bool,
}

impl IdleFallback {
    pub(super) fn recover(&mut self, id: Id, dir: &Dir) -> Result<()> {
        self.idle.extend(undo::load(dir, RECORD)?.map(|record: MadeIdle| (id, record.cpu_weight)));
        Ok(())
    }

    pub fn erased_weight(&self, id: Id) -> Option<u32> {
        self.idle.get(&id).copied()
    }

    pub(super) fn take_reweighed(&mut self) -> bool {
        std::mem::take(&mut self.reweighed)
    }

    pub fn problem(&self, id: Id) -> Option<&str> {
        self.outcomes.get(&id)?.as_deref()
    }

    pub(super) fn cgroups(&self) -> impl Iterator<Item = Id> {
        self.outcomes.keys().copied()
    }

    /// Puts the net under `wanted` and takes it from all others. Returns whether all that had to
    /// be undone was.
    pub(super) fn spread(
        &mut self,
        view: View,
        wanted: &BTreeSet<Id>,
        controllers: &mut Controllers,
    ) -> bool {
        self.outcomes.retain(|id, _| wanted.contains(id));
        for &id in wanted {
            if let Entry::Vacant(outcome) = self.outcomes.entry(id) {
                outcome.insert(None);
                self.check(view, id, controllers);
            }
        }
        // What fails stays on the books, and is tried again.
        self.idle.retain(|&id, weight| {
            wanted.contains(&id) || !view.undo(id, |dir| restore_weight(dir, *weight))
        });
        self.idle.keys().all(|id| wanted.contains(id))
    }

    pub(super) fn resync_some(&mut self, view: View, count: usize, controllers: &mut Controllers) {
        for id in round_robin(&self.outcomes, &mut self.cursor, count) {
            self.check(view, id, controllers);
        }
    }

    /// Restores what another manager has overwritten, or tries again what failed.
    pub(super) fn check(&mut self, view: View, id: Id, controllers: &mut Controllers) {
        let Some(dir) = self.outcomes.get(&id).and_then(|_| view.live_dir(id)) else { return };
        let provide = || controllers.provide(view, id, CgroupController::Cpu);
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
        undo::save(dir, RECORD, &MadeIdle { cpu_weight })?;
        self.reweighed |= self.idle.insert(id, cpu_weight) != Some(cpu_weight);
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
