//! Makes the kernel's OOM killer take batch before any service, whatever their sizes.
//!
//! A score is a process's part of all memory, in thousandths, plus its `oom_score_adj`. So batch
//! gets 1000 and a service at most 0. Children inherit it, and it outlasts the agent.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_api::{Class, Origin};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::kernel::process;
use crate::kernel::{Dir, Journal, View, round_robin, undo};
use crate::model::{Id, IdMap};

const RECORD: &str = "oom_score_adj";
const BATCH: i16 = 1000;
const SERVICE: i16 = 0;
/// An attribute holds 64 KiB. Any more processes go back to the usual value.
const NOTED_MAX: usize = 2048;
const CGROUPS_NOTED_MAX: usize = 512;
const GENERATIONS_MAX: usize = 32;
const RESYNC_CGROUPS: usize = 2;
const RESYNC_READS: usize = 16;
/// systemd and container runtimes set a score after the process has joined its cgroup.
const RESCANS: u8 = 3;
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(2);

/// What the processes under one label or rule had.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Scores {
    /// What giveway gives them.
    given: i16,
    /// That of the first that it changed.
    usual: Option<i16>,
    /// Process ids and values, in order of id.
    noted: Vec<(i32, i16)>,
    /// By cgroup, the last that it changed there, of those that are not negative. A daemon has left
    /// its ancestors, but seldom its cgroup.
    #[serde(default)]
    by_cgroup: Vec<(Id, i16)>,
}

impl Scores {
    fn find(&self, pid: i32) -> Result<usize, usize> {
        self.noted.binary_search_by_key(&pid, |&(pid, _)| pid)
    }

    /// That of the nearest of a process and its ancestors to have been noted.
    fn of_lineage(&self, lineage: &[i32]) -> Option<i16> {
        lineage.iter().find_map(|&pid| self.find(pid).ok()).map(|index| self.noted[index].1)
    }

    /// What a process would have without giveway, if its present value may be from here. A guess
    /// never makes it harder to kill than is normal. None is made for a service, whose 0 is
    /// most likely its own.
    fn original(&self, pid: i32, now: i16, mut cgroups: impl Iterator<Item = Id>) -> Option<i16> {
        let usual = self.usual.filter(|_| now == self.given)?;
        let of_cgroup =
            |id| self.by_cgroup.iter().find(|(known, _)| *known == id).map(|last| last.1);
        let guess = || cgroups.find_map(of_cgroup).or((usual >= 0).then_some(usual));
        self.of_lineage(&lineage_of(pid)).or_else(|| (self.given == BATCH).then(guess).flatten())
    }

    fn target(&self, original: i16) -> i16 {
        if self.given == BATCH { BATCH } else { original.min(self.given) }
    }

    fn note(&mut self, pid: i32, cgroup: Id, original: i16) {
        if original != self.given {
            self.usual.get_or_insert(original);
        }
        if original != self.given && original >= 0 && !self.by_cgroup.contains(&(cgroup, original))
        {
            self.by_cgroup.retain(|(known, _)| *known != cgroup);
            self.by_cgroup.insert(0, (cgroup, original));
            self.by_cgroup.truncate(CGROUPS_NOTED_MAX);
        }
        match self.find(pid) {
            Ok(index) => self.noted[index].1 = original,
            Err(index) if self.noted.len() < NOTED_MAX => self.noted.insert(index, (pid, original)),
            Err(_) => {}
        }
    }
}

/// How closely to look at a cgroup's processes.
#[derive(Clone, Copy, PartialEq)]
pub enum Scan {
    Newcomers,
    /// Some of the others too.
    Again,
    /// Its source is new, so no value is giveway's yet.
    First,
}

#[derive(Default)]
pub struct OomOrder {
    /// By the cgroup that has the label or rule.
    sources: IdMap<Scores>,
    /// Each cgroup that is under one of them, and which.
    members: BTreeMap<Id, Id>,
    /// Each process that has been dealt with, and under which source.
    known: FxHashMap<i32, Option<Id>>,
    /// The cgroups that have had newcomers, and the looks that are left.
    pending_rescans: IdMap<u8>,
    /// When each process with a negative score was first seen.
    arrived: FxHashMap<i32, Instant>,
    prune_at: usize,
    cursor: Option<Id>,
    resyncs: usize,
    has_tree_changed: bool,
    pub problem: Option<String>,
}

fn lineage_of(pid: i32) -> Vec<i32> {
    std::iter::successors(Some(pid), |&pid| process::parent(pid)).take(GENERATIONS_MAX).collect()
}

fn score(pid: i32) -> Option<i16> {
    fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).ok()?.trim().parse().ok()
}

fn set_score(pid: i32, value: i16) -> Result<()> {
    match fs::write(format!("/proc/{pid}/oom_score_adj"), value.to_string()) {
        Err(_) if !process::exists(pid) => Ok(()),
        other => other.context("cannot set oom_score_adj, which needs CAP_SYS_RESOURCE"),
    }
}

impl OomOrder {
    pub fn recover(&mut self, view: View, journal: &mut Journal) {
        self.sources.extend(journal.load_leftovers(view, RECORD, |_, dir| undo::load(dir, RECORD)));
    }

    /// Follows a change of classes. Returns whether all that had to be undone was.
    pub fn reconcile_classes(&mut self, view: View, is_wanted: bool) -> bool {
        self.has_tree_changed = true;
        let is_source = |id| matches!(view.classes.of(id).origin, Origin::Label | Origin::Rule);
        let is_wanted = is_wanted && view.classes.sources().any(|(_, class)| class == Class::Batch);
        let given = |id| match view.classes.of(id).class {
            _ if !is_wanted || !is_source(id) => None,
            Class::Batch => Some(BATCH),
            Class::Latency => Some(SERVICE),
            Class::Normal => None,
        };
        let (mut clean, mut before) = (true, std::mem::take(&mut self.members));
        // One that was removed stays until `resync_some`, as a process may have left it just before.
        let has_ended = |&id: &Id, scores: &mut Scores| {
            view.tree.contains(id) && given(id) != Some(scores.given)
        };
        for (id, scores) in self.sources.extract_if(has_ended) {
            clean &= view.undo(id, |dir| restore(view, id, dir, &scores));
            view.tree.subtree(id).for_each(|node| _ = before.remove(&node.id));
        }
        self.known.retain(|_, source| source.is_none_or(|id| self.sources.contains_key(&id)));
        let (mut changed, mut new_sources) = (Vec::new(), crate::model::IdSet::default());
        for node in view.tree.iter().filter(|_| is_wanted) {
            if let Some(given) = given(node.id).filter(|_| !self.sources.contains_key(&node.id)) {
                self.sources.insert(node.id, Scores { given, ..Scores::default() });
                new_sources.insert(node.id);
            }
            let inherited = || self.members.get(&node.parent?).copied();
            let source =
                if is_source(node.id) { given(node.id).map(|_| node.id) } else { inherited() };
            self.members.extend(source.map(|source| (node.id, source)));
            let scan = if source.is_some_and(|id| new_sources.contains(&id)) {
                Scan::First
            } else {
                Scan::Newcomers
            };
            changed.extend((before.get(&node.id) != source.as_ref()).then_some((node.id, scan)));
        }
        changed.into_iter().for_each(|(id, scan)| self.visit(view, id, scan));
        clean
    }

    /// Looks again at a few processes. They may have come in with clone3, or been changed since.
    pub fn resync_some(&mut self, view: View) {
        self.resyncs += 1;
        if std::mem::take(&mut self.has_tree_changed) {
            self.sources.retain(|&id, _| view.tree.contains(id));
        }
        self.arrived.retain(|&pid, _| process::exists(pid));
        let mut due = round_robin(&self.members, &mut self.cursor, RESYNC_CGROUPS);
        self.pending_rescans.retain(|&id, scans| {
            due.push(id);
            *scans -= 1;
            *scans > 0
        });
        due.into_iter().for_each(|id| self.visit(view, id, Scan::Again));
        if self.known.len() > self.prune_at {
            self.known.retain(|&pid, _| process::exists(pid));
            self.sources
                .values_mut()
                .for_each(|scores| scores.noted.retain(|&(pid, _)| process::exists(pid)));
            self.prune_at = 2 * self.known.len() + 256;
        }
    }

    pub fn visit(&mut self, view: View, id: Id, scan: Scan) {
        let Some(node) = view.tree.get(id).filter(|_| !self.sources.is_empty()) else { return };
        let (own, mut pids) =
            (self.members.get(&id).copied(), view.mount.dir(&node.path).processes());
        let above = view.tree.ancestry(id).map(|node| node.id);
        let enclosing: Vec<Id> =
            above.filter(|&id| self.sources.contains_key(&id) && Some(id) != own).collect();
        let (again, turn) = (
            if scan == Scan::Again { RESYNC_READS } else { 0 },
            self.resyncs * RESYNC_READS % pids.len().max(1),
        );
        pids.rotate_left(turn);
        pids.retain(|&pid| pid as u32 != std::process::id());

        let (mut scores, mut writes) =
            (own.and_then(|own| self.sources.get(&own).cloned()), Vec::new());
        for (index, pid) in pids.into_iter().enumerate() {
            let was_under = self.known.insert(pid, own);
            let is_newcomer = was_under != Some(own);
            let Some(now) = (is_newcomer || index < again).then(|| score(pid)).flatten() else {
                continue;
            };
            if is_newcomer && own.is_some() && scan != Scan::Again {
                self.pending_rescans.insert(id, RESCANS);
            }
            // A runtime's 1000 could not be told from giveway's, and its own low score would be restored.
            let is_young = now < 0
                && self.arrived.entry(pid).or_insert_with(Instant::now).elapsed() < RUNTIME_TIMEOUT;
            if is_young
                && is_newcomer
                && own.is_some()
                && scan != Scan::First
                && !self.is_noted(pid)
            {
                self.known.remove(&pid);
                self.pending_rescans.insert(id, RESCANS);
                continue;
            }
            let brought = || {
                self.inherited_original(pid, now, own, was_under.flatten().iter().chain(&enclosing))
            };
            let original = is_newcomer.then(brought).flatten().unwrap_or(now);
            let target = scores.as_ref().map_or(original, |scores| scores.target(original));
            // One that came with a negative score has inherited nothing from giveway.
            let is_own = target != original
                || scan == Scan::First
                || is_newcomer && self.arrived.contains_key(&pid);
            if let Some(scores) = scores.as_mut().filter(|s| target == s.given && is_own) {
                scores.note(pid, id, original);
            }
            writes.extend((target != now).then_some((pid, target)));
        }
        let outcome =
            own.zip(scores).map_or(Ok(()), |(own, scores)| self.record(view, own, scores));
        let outcome = outcome
            .and_then(|()| writes.into_iter().try_for_each(|(pid, value)| set_score(pid, value)));
        if let Some(error) =
            outcome.err().filter(|_| self.problem.is_none() && view.live_dir(id).is_some())
        {
            warn!("{error:#}");
            self.problem = Some(format!("{error:#}"));
        }
    }

    fn is_noted(&self, pid: i32) -> bool {
        self.sources.values().any(|scores| scores.find(pid).is_ok())
    }

    /// A newcomer's own value, if it has one of giveway's from where it was, or where it was forked.
    fn inherited_original<'a>(
        &self,
        pid: i32,
        now: i16,
        own: Option<Id>,
        mut former: impl Iterator<Item = &'a Id>,
    ) -> Option<i16> {
        let from = |source: &Id| {
            let scores = self.sources.get(source)?;
            scores.original(pid, now, scores.by_cgroup.first().map(|last| last.0).into_iter())
        };
        former.find_map(from).or_else(|| {
            let is_out_of_place =
                now == BATCH && own.is_none_or(|own| self.sources[&own].given != BATCH);
            let lineage = is_out_of_place.then(|| lineage_of(pid))?;
            let source = lineage[1..].iter().find_map(|pid| self.known.get(pid)?.as_ref())?;
            self.sources.get(source).filter(|scores| scores.given == BATCH)?.of_lineage(&lineage)
        })
    }

    fn record(&mut self, view: View, source: Id, scores: Scores) -> Result<()> {
        let has_changed = scores.usual.is_some() && self.sources.get(&source) != Some(&scores);
        if let Some(dir) = has_changed.then(|| view.live_dir(source)).flatten() {
            undo::save(&dir, RECORD, &scores)?;
        }
        self.sources.insert(source, scores);
        Ok(())
    }
}

fn restore(view: View, source: Id, dir: &Dir, scores: &Scores) -> Result<()> {
    // Below, another record knows better. That one is restored, or stays, by itself.
    let has_record = |id| {
        view.live_dir(id).is_some_and(|dir| undo::names(&dir).iter().any(|name| name == RECORD))
    };
    let mut stack = Vec::from_iter(view.tree.get(source).filter(|_| scores.usual.is_some()));
    while let Some(node) = stack.pop() {
        for pid in view.mount.dir(&node.path).processes() {
            let cgroups = view.tree.ancestry(node.id).map(|node| node.id);
            if let Some(original) = score(pid)
                .and_then(|now| scores.original(pid, now, cgroups).filter(|&was| was != now))
            {
                set_score(pid, original)?;
            }
        }
        stack.extend(
            node.children
                .values()
                .filter(|&&id| !has_record(id))
                .filter_map(|&id| view.tree.get(id)),
        );
    }
    undo::forget(dir, RECORD)
}
