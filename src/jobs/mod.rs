//! The mechanisms that act on a whole job: a CPU limit, a freeze, a signal and a kill, and the start
//! and the checkpoint of one that was submitted. The engine says when.
//!
//! None may hold up a service. A job that holds a file lock which others wait for is let run. What
//! else it may hold shows no owner, so a frozen job is thawed for a moment twice a second.

mod kill;
mod locks;
pub mod nbd_export;
pub mod scope;
pub mod shepherd;
pub mod signal;
pub mod spool;
pub mod units;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::kernel::controllers::CgroupController;
use crate::kernel::knob::{Knob, Target};
use crate::kernel::{Journal, View};
use crate::model::{Failure, Freeze, Id, JobPlan, Snapshot, Step};
use kill::Kills;
use locks::LockProbe;

pub const FREEZE: Knob =
    Knob { file: "cgroup.freeze", prefix: "", controller: None, step: Step::Freeze };
const CPU_MAX: Knob = Knob::new("cpu.max", CgroupController::CPU, Step::CpuMax);
const THAW_PERIOD: Duration = Duration::from_millis(450);
const LOCK_CHECK_PERIOD: Duration = Duration::from_millis(50);

fn thaw_time(freeze: Freeze) -> Duration {
    Duration::from_millis(match freeze {
        Freeze::Suspend => 20,
        Freeze::Pause => 4,
        Freeze::NoThaw => 0,
    })
}

/// What the cgroups' files were last set for.
#[derive(Default, PartialEq)]
struct RawValue {
    frozen: BTreeSet<Id>,
    awaited: BTreeSet<Id>,
}

#[derive(Default)]
pub struct Jobs {
    /// With no kills.
    plan: JobPlan,
    kills: Kills,
    locks: Option<LockProbe>,
    /// Why there is no probe. A frozen job can then free its locks only in its short thaws.
    locks_missing: Option<String>,
    is_search_due: bool,
    /// The jobs that are let run now, and all that have been since the last snapshot.
    awaited: BTreeSet<Id>,
    were_awaited: BTreeSet<Id>,
    thawed_at: Option<Instant>,
    due_at: Option<Instant>,
    written: RawValue,
    failures: Vec<Failure>,
}

impl Jobs {
    /// A wait for a lock may begin before its holder is frozen, so the probe runs all the time.
    pub fn watch_locks(&mut self) {
        if self.locks.is_some() || self.locks_missing.is_some() {
            return;
        }
        let probe = LockProbe::attach();
        self.locks_missing = probe.as_ref().err().map(|error| format!("{error:#}"));
        self.locks = probe.ok();
    }

    /// Kills come first, because they may be urgent and other writes may wait.
    pub fn reconcile(&mut self, view: View, journal: &mut Journal, plan: &JobPlan) -> Vec<Failure> {
        let mut failures = self.kills.reconcile(view, plan.kill.iter());
        self.is_search_due |= restrained(plan).any(|id| !self.is_restrained(id));
        self.plan = JobPlan { kill: BTreeSet::new(), ..plan.clone() };
        self.advance(view);
        self.write(view, journal);
        failures.extend(self.failures.clone());
        failures
    }

    /// The jobs that may share the CPUs with services, because their limits are in force.
    pub fn boosted(&self, view: View) -> BTreeSet<Id> {
        let is_limited = |&id: &Id| {
            view.may_restrain(id)
                && !self.awaited.contains(&id)
                && self.failures.iter().all(|it| it.cgroup != Some(id))
        };
        self.plan.boost.iter().copied().filter(is_limited).collect()
    }

    /// When `tick` has something to do.
    pub fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    /// Begins and ends thaws, and follows waits for locks.
    pub fn tick(&mut self, view: View, journal: &mut Journal) {
        if self.due_at.is_some_and(|due| Instant::now() >= due) && self.advance(view) {
            self.write(view, journal);
        }
    }

    pub fn collect(&mut self, snapshot: &mut Snapshot) {
        snapshot.awaited.extend(std::mem::replace(&mut self.were_awaited, self.awaited.clone()));
        snapshot.missing.extend(self.locks_missing.clone().map(|why| ("file_locks".into(), why)));
    }

    fn is_restrained(&self, id: Id) -> bool {
        self.plan.freeze.contains_key(&id) || self.plan.cpu_max.contains_key(&id)
    }

    /// Works out what should be in force now. Returns whether that is a change.
    fn advance(&mut self, view: View) -> bool {
        let waits = self.locks.as_ref().and_then(|locks| locks.waits().ok()).unwrap_or_default();
        self.awaited = locks::awaited(view, &waits, |id| self.is_restrained(id));
        self.awaited = restrained(&self.plan).filter(|id| self.awaited.contains(id)).collect();
        self.were_awaited.extend(&self.awaited);
        if let Some(locks) = self.locks.as_ref().filter(|_| self.is_search_due) {
            self.is_search_due = !locks.search.start();
        }

        let now = Instant::now();
        let thawed_at = self.thawed_at.filter(|&at| now < at + THAW_PERIOD).unwrap_or(now);
        let (mut frozen, mut due_at) = (BTreeSet::new(), thawed_at + THAW_PERIOD);
        for (&id, &freeze) in self.plan.freeze.iter().filter(|(id, _)| !self.awaited.contains(id)) {
            let thawed_until = thawed_at + thaw_time(freeze);
            // A freeze that is new begins at once.
            if now < thawed_until && (self.written.frozen.contains(&id) || thawed_at < now) {
                due_at = due_at.min(thawed_until);
            } else {
                frozen.insert(id);
            }
        }
        self.thawed_at = Some(thawed_at);
        self.due_at = restrained(&self.plan).next().map(|_| due_at.min(now + LOCK_CHECK_PERIOD));
        let wanted = RawValue { frozen, awaited: self.awaited.clone() };
        std::mem::replace(&mut self.written, wanted) != self.written
    }

    /// Freezes these cgroups beside those of the plan, until the next `write`. The cgroups around this
    /// process are left out, or nobody would be left to thaw them.
    pub fn freeze_also(
        &self,
        view: View,
        journal: &mut Journal,
        more: &BTreeSet<Id>,
    ) -> Vec<Failure> {
        let own = more.first().and_then(|_| view.mount.own_cgroup()?.id().ok());
        let is_around = |id| own.is_some_and(|own| view.tree.ancestry(own).any(|it| it.id == id));
        let planned = self.written.frozen.iter().filter(|&&id| view.may_restrain(id));
        let frozen = planned.chain(more.iter().filter(|&&id| !is_around(id)));
        journal.reconcile(view, FREEZE, frozen.map(|&id| (id, Target::AtLeast(1))))
    }

    /// Puts the plan's freezes and limits in force, and no others.
    pub fn write(&mut self, view: View, journal: &mut Journal) {
        self.failures = self.freeze_also(view, journal, &BTreeSet::new());
        let is_throttled = |id| view.may_restrain(id) && !self.awaited.contains(&id);
        let throttled = self.plan.cpu_max.iter().filter(|&(&id, _)| is_throttled(id));
        let targets = throttled.map(|(&id, &millis)| (id, Target::CpuMillis(millis)));
        self.failures.extend(journal.reconcile(view, CPU_MAX, targets));
    }
}

fn restrained(plan: &JobPlan) -> impl Iterator<Item = Id> {
    plan.freeze.keys().chain(plan.cpu_max.keys()).copied()
}
