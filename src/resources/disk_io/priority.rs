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
/// An attribute holds 64 KiB.
const THREADS_NOTED_MAX: usize = 2048;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct UndoRecord {
    /// The last priority that a thread here had chosen for itself. Those that are not listed get it.
    own: i32,
    /// Thread ids, each with the priority that it had chosen.
    #[serde(default)]
    threads: Vec<(i32, i32)>,
}

#[derive(Default)]
pub struct IdlePriority {
    /// Each cgroup whose threads should have it, and its record if there is one yet.
    batch: BTreeMap<Id, Option<UndoRecord>>,
    /// The listed threads of cgroups that have just stopped being batch. They may have moved on.
    orphans: Vec<(i32, i32)>,
    has_demoted: bool,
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
                self.has_demoted = true;
            }
        }
    }

    /// Follows a change of classes.
    pub fn reconcile_classes(&mut self, view: View, is_wanted: bool) {
        let is_batch = |id| is_wanted && view.classes.has_batch_io(id);
        self.problem = None;
        for (id, record) in Vec::from_iter(self.batch.extract_if(.., |&id, _| !is_batch(id))) {
            let UndoRecord { own, threads } = record.unwrap_or_default();
            self.orphans.extend(threads);
            let Some(dir) = view.live_dir(id) else { continue };
            let outcome = self.restore(&dir, own).and_then(|()| undo::forget(&dir, RECORD));
            self.note(view, id, outcome);
        }
        for id in view.tree.iter().map(|node| node.id).filter(|&id| is_batch(id)) {
            if let Entry::Vacant(entry) = self.batch.entry(id) {
                entry.insert(None);
                self.has_demoted = true;
                self.visit(view, id);
            }
        }
    }

    /// A thread can come in with clone3, which nothing reports, and it can set its priority back.
    pub fn resync_some(&mut self, view: View, active: &BTreeMap<Id, ()>) {
        self.orphans.retain(|&(thread, _)| priority_of(thread) == Some(IDLE_FROM_OWN));
        let (busy, any) = (&mut self.active_cursor, &mut self.cursor);
        let due =
            [round_robin(active, busy, RESYNC_ACTIVE), round_robin(&self.batch, any, RESYNC_ANY)];
        due.concat().into_iter().for_each(|id| self.visit(view, id));
    }

    pub fn visit(&mut self, view: View, id: Id) {
        let Some(node) = view.tree.get(id).filter(|_| self.has_demoted) else { return };
        let dir = view.mount.dir(&node.path);
        let outcome = match self.batch.get_mut(&id) {
            Some(record) => demote(&dir, record),
            None => self.restore(&dir, 0),
        };
        self.note(view, id, outcome);
    }

    /// `usual` is for a thread that had a priority of its own, and that no record lists.
    fn restore(&self, dir: &Dir, usual: i32) -> Result<()> {
        let own = |thread| {
            let listed = self.batch.values().flatten().flat_map(|record| &record.threads);
            self.orphans
                .iter()
                .chain(listed)
                .find(|known| known.0 == thread)
                .map_or(usual, |it| it.1)
        };
        dir.threads().into_iter().try_for_each(|thread| match priority_of(thread) {
            Some(IDLE_FROM_NONE) => set_priority(thread, 0),
            Some(IDLE_FROM_OWN) => set_priority(thread, own(thread)),
            _ => Ok(()),
        })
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
    let threads =
        dir.threads().into_iter().filter_map(|thread| Some((thread, priority_of(thread)?)));
    let threads = Vec::from_iter(threads);
    let is_own = |now: i32| ![0, CLASS_IDLE].contains(&(now >> CLASS_SHIFT));
    let chosen = Vec::from_iter(threads.iter().copied().filter(|&(_, now)| is_own(now)));
    if !chosen.is_empty() || record.is_none() && !threads.is_empty() {
        let mut new = record.clone().unwrap_or_default();
        new.own = chosen.last().map_or(new.own, |&(_, priority)| priority);
        new.threads.retain(|&(thread, _)| priority_of(thread) == Some(IDLE_FROM_OWN));
        new.threads.extend(chosen);
        new.threads.truncate(THREADS_NOTED_MAX);
        undo::save(dir, RECORD, &new)?;
        *record = Some(new);
    }
    let mut undemoted = threads.into_iter().filter(|&(_, now)| now >> CLASS_SHIFT != CLASS_IDLE);
    undemoted.try_for_each(|(thread, now)| {
        set_priority(thread, if is_own(now) { IDLE_FROM_OWN } else { IDLE_FROM_NONE })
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
