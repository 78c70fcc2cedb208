//! Gives batch's threads the idle IO priority, as `ionice -c3` does.
//!
//! `io.prio.class` would be simpler, but many kernels lack it. It would also demote batch's dirty
//! pages when a service's `fsync` writes them, which a thread's own priority does not.
//!
//! Children inherit a priority, and they may wander. The kernel ignores the level of an idle priority,
//! so giveway uses two levels that no tool does, and knows its own work wherever it meets it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result};
use giveway_api::Class;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::kernel::{Dir, View, round_robin, undo};
use crate::model::{Failure, Id, Step};

const RECORD: &str = "ioprio";
const WHO_THREAD: libc::c_int = 1;
const CLASS_SHIFT: u32 = 13;
const CLASS_IDLE: i32 = 3;
/// The thread had no priority of its own.
const IDLE_FROM_NONE: i32 = CLASS_IDLE << CLASS_SHIFT | 5;
/// It had the one that its cgroup's record names.
const IDLE_FROM_OWN: i32 = CLASS_IDLE << CLASS_SHIFT | 6;
/// Cgroups that are looked at again each second: of those that did IO, and of all batch.
const RESYNC_ACTIVE: usize = 8;
const RESYNC_ANY: usize = 1;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct UndoRecord {
    /// The last priority that a thread here had chosen for itself.
    own: i32,
}

#[derive(Default)]
pub struct IdlePriority {
    /// Each cgroup whose threads should have it, and its record if there is one yet.
    batch: BTreeMap<Id, Option<UndoRecord>>,
    active_cursor: Option<Id>,
    cursor: Option<Id>,
    problem: Option<(Id, anyhow::Error)>,
}

impl IdlePriority {
    pub fn recover(&mut self, view: View) {
        for node in view.tree.iter() {
            let record = undo::load(&view.mount.dir(&node.path), RECORD).ok().flatten();
            // A child may have inherited it while no agent ran.
            if record.is_some() || node.parent.is_some_and(|id| self.batch.contains_key(&id)) {
                self.batch.insert(node.id, record);
            }
        }
    }

    /// Follows a change of classes.
    pub fn reconcile_classes(&mut self, view: View, is_wanted: bool) {
        let is_batch = |id| is_wanted && view.classes.of(id).class == Class::Batch;
        self.problem = None;
        for (id, record) in Vec::from_iter(self.batch.extract_if(.., |&id, _| !is_batch(id))) {
            let Some(dir) = view.live_dir(id) else { continue };
            let outcome =
                restore(&dir, record.unwrap_or_default()).and_then(|()| undo::forget(&dir, RECORD));
            self.note(view, id, outcome);
        }
        for id in view.tree.iter().map(|node| node.id).filter(|&id| is_batch(id)) {
            if let Entry::Vacant(entry) = self.batch.entry(id) {
                entry.insert(None);
                self.visit(view, id);
            }
        }
    }

    /// A thread can come in with clone3, which nothing reports, and it can set its priority back.
    pub fn resync_some(&mut self, view: View, active: &BTreeMap<Id, ()>) {
        let (busy, any) = (&mut self.active_cursor, &mut self.cursor);
        let due =
            [round_robin(active, busy, RESYNC_ACTIVE), round_robin(&self.batch, any, RESYNC_ANY)];
        due.concat().into_iter().for_each(|id| self.visit(view, id));
    }

    pub fn visit(&mut self, view: View, id: Id) {
        let Some(node) = view.tree.get(id).filter(|_| !self.batch.is_empty()) else { return };
        let dir = view.mount.dir(&node.path);
        let outcome = match self.batch.get_mut(&id) {
            Some(record) => demote(&dir, record),
            None => restore(&dir, UndoRecord::default()),
        };
        self.note(view, id, outcome);
    }

    fn note(&mut self, view: View, id: Id, outcome: Result<()>) {
        if let Some(error) = outcome.err().filter(|_| view.live_dir(id).is_some()) {
            self.problem = Some((id, error));
        }
    }

    pub fn failure(&self) -> Option<Failure> {
        self.problem
            .as_ref()
            .map(|(id, error)| Failure::new(Step::IoPriority, error).in_cgroup(*id))
    }
}

fn demote(dir: &Dir, record: &mut Option<UndoRecord>) -> Result<()> {
    for thread in dir.threads() {
        let Some(now) = priority_of(thread) else { continue };
        let is_own = now >> CLASS_SHIFT != 0 && now >> CLASS_SHIFT != CLASS_IDLE;
        let new = if is_own { UndoRecord { own: now } } else { record.unwrap_or_default() };
        if *record != Some(new) {
            undo::save(dir, RECORD, &new)?;
            *record = Some(new);
        }
        if now >> CLASS_SHIFT != CLASS_IDLE {
            set_priority(thread, if is_own { IDLE_FROM_OWN } else { IDLE_FROM_NONE })?;
        }
    }
    Ok(())
}

fn restore(dir: &Dir, record: UndoRecord) -> Result<()> {
    dir.threads().into_iter().try_for_each(|thread| match priority_of(thread) {
        Some(IDLE_FROM_NONE) => set_priority(thread, 0),
        Some(IDLE_FROM_OWN) => set_priority(thread, record.own),
        _ => Ok(()),
    })
}

fn priority_of(thread: i32) -> Option<i32> {
    // SAFETY: it takes only numbers.
    let priority = unsafe { libc::syscall(libc::SYS_ioprio_get, WHO_THREAD, thread) };
    (priority >= 0).then_some(priority as i32)
}

fn set_priority(thread: i32, priority: i32) -> Result<()> {
    // SAFETY: it takes only numbers.
    match Errno::result(unsafe {
        libc::syscall(libc::SYS_ioprio_set, WHO_THREAD, thread, priority)
    }) {
        Ok(_) | Err(Errno::ESRCH) => Ok(()),
        Err(error) => Err(error).context("cannot set an IO priority, which needs CAP_SYS_NICE"),
    }
}
