//! Puts classes and plans in force, keeps them there, and takes them away.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use super::IdleFallback;
use super::fences::Fences;
use crate::config::Config;
use crate::engine::{Change, Host, Resource};
use crate::jobs::Jobs;
use crate::kernel::controllers::CgroupController;
use crate::kernel::{Journal, View, undo};
use crate::model::{Failure, Id, Plan};
use crate::workloads::Match;
use crate::workloads::MatchCgroups;
use crate::workloads::Writes;

/// Writes are noticed through inotify. In case one is missed, this many of each kind of setting
/// are also read back each second.
const RESYNC_COUNT: usize = 4;
const PROBLEMS_SHOWN: usize = 16;

/// How much the agent may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EnforcementLevel {
    Observe,
    /// Classes, and the accounting that measuring them needs.
    DryRun,
    Full,
}

pub struct Enforcer {
    pub level: EnforcementLevel,
    pub config: Config,
    /// How long a slow write may be waited for.
    pub timeout: Duration,
    pub net: IdleFallback,
    pub fences: Fences,
    pub jobs: Jobs,
    pub resources: Vec<Box<dyn Resource>>,
    /// The steps of the last plan that did not work.
    pub failures: Vec<Failure>,
    journal: Journal,
    match_cgroups: MatchCgroups,
    /// The batch cgroups that should have the memory and io controllers, and why any has not.
    accounted: BTreeMap<Id, Option<String>>,
}

impl Enforcer {
    pub fn new(
        level: EnforcementLevel,
        config: Config,
        resources: Vec<Box<dyn Resource>>,
    ) -> Result<Enforcer> {
        Ok(Enforcer {
            level,
            config,
            timeout: Duration::ZERO,
            net: IdleFallback::default(),
            fences: Fences::new()?,
            jobs: Jobs::default(),
            resources,
            failures: Vec::new(),
            journal: Journal::default(),
            match_cgroups: MatchCgroups::default(),
            accounted: BTreeMap::new(),
        })
    }

    fn for_each_resource(
        &mut self,
        view: View,
        mut visit: impl FnMut(&mut dyn Resource, &mut Host),
    ) {
        let (config, journal, timeout) = (&self.config, &mut self.journal, self.timeout);
        let is_enforcing = self.level == EnforcementLevel::Full;
        let mut host = Host { config, view, journal, is_enforcing, timeout };
        self.resources.iter_mut().for_each(|resource| visit(resource.as_mut(), &mut host));
    }

    /// Takes over whatever an agent that crashed has left in force, to keep it or undo it.
    pub fn recover(&mut self, view: View) {
        self.fences.recover(view);
        self.for_each_resource(view, |resource, host| resource.recover(host));
        let mut cgroups = 0;
        for node in view.tree.iter() {
            let dir = view.mount.dir(&node.path);
            let records = undo::names(&dir);
            self.match_cgroups.recover(&dir);
            if records.is_empty() {
                continue;
            }
            cgroups += 1;
            self.fences.cpusets.recover(node.id, &records);
            let outcomes =
                [self.net.recover(node.id, &dir), self.journal.recover(node.id, &dir, &records)];
            outcomes.into_iter().filter_map(Result::err).for_each(|error| warn!("{error:#}"));
        }
        if cgroups > 0 {
            info!(cgroups, "took over the changes of an agent that did not stop cleanly");
        }
    }

    /// Follows a change of classes or of reach. Returns whether all that had to be undone was.
    pub fn reconcile_classes(&mut self, view: View, plan: &Plan) -> bool {
        let (net, accounted) = match self.level {
            EnforcementLevel::Observe => (&BTreeSet::new(), BTreeSet::new()),
            _ => (&view.classes.all_batch_roots, view.classes.accounted(view.tree)),
        };
        let mut clean = self.net.spread(view, net, &mut self.journal.controllers);
        self.accounted.retain(|id, _| accounted.contains(id));
        for id in accounted {
            if !self.accounted.contains_key(&id) {
                self.account(view, id);
            }
        }
        self.for_each_resource(view, |resource, host| resource.resync(host, Change::Classes));
        if self.level != EnforcementLevel::Full {
            clean &=
                self.fences.reconcile(view, &Default::default(), &mut self.journal.controllers);
        }
        self.reconcile(view, plan);
        clean & self.release_controllers(view) & self.failures.is_empty()
    }

    fn account(&mut self, view: View, id: Id) {
        let outcomes = [CgroupController::Memory, CgroupController::Io]
            .map(|c| self.journal.controllers.provide(view, id, c));
        let failure = outcomes.into_iter().find_map(Result::err).zip(view.live_dir(id));
        let problem =
            failure.map(|(error, dir)| format!("{dir} cannot be held back in full: {error:#}"));
        self.accounted.insert(id, problem);
    }

    pub fn enforce(&mut self, view: View, plan: &Plan) {
        let changes = self.journal.changes();
        self.reconcile(view, plan);
        if self.level == EnforcementLevel::Full {
            self.fences.reconcile(view, &plan.limits, &mut self.journal.controllers);
            if let Some(migration) = plan.migration.filter(|moved| view.may_restrain(moved.job)) {
                self.fences.migrate(view, &migration);
            }
        }
        if self.journal.changes() != changes {
            self.release_controllers(view);
        }
    }

    fn reconcile(&mut self, view: View, plan: &Plan) {
        let nothing = Plan::default();
        let plan = if self.level == EnforcementLevel::Full { plan } else { &nothing };
        let mut failures = self.jobs.reconcile(view, &mut self.journal, &plan.jobs);
        self.for_each_resource(view, |resource, host| {
            failures.extend(resource.reconcile(host, plan))
        });
        let is_new = |new: &&Failure| {
            !self
                .failures
                .iter()
                .any(|old| (old.step, old.cgroup, &old.disk) == (new.step, new.cgroup, &new.disk))
        };
        failures.iter().filter(is_new).take(PROBLEMS_SHOWN).for_each(|new| warn!("{}", new.cause));
        self.failures = failures;
    }

    pub fn tick(&mut self, view: View) {
        self.jobs.tick(view, &mut self.journal);
    }

    fn release_controllers(&mut self, view: View) -> bool {
        let accounting = self
            .accounted
            .keys()
            .flat_map(|&id| [(id, CgroupController::Memory), (id, CgroupController::Io)]);
        let confined = self.fences.cpusets.cgroups().map(|id| (id, CgroupController::Cpuset));
        let idle = self.net.cgroups().map(|id| (id, CgroupController::Cpu));
        self.journal.release(view, idle.chain(accounting).chain(confined))
    }

    /// Restores what others have overwritten, and deals with processes that have moved.
    /// Returns whether a weight that `cpu.idle` has erased has changed.
    pub fn repair(&mut self, view: View, mut writes: Writes) -> bool {
        for top in writes.controllers {
            if !self.journal.controllers.has_changed(view, top) {
                continue;
            }
            for id in view.tree.subtree(top).map(|node| node.id) {
                writes.settings.insert(id);
                if self.accounted.contains_key(&id) {
                    self.account(view, id);
                }
            }
        }
        for id in writes.settings {
            self.net.check(view, id, &mut self.journal.controllers);
            self.journal.resync(view, id);
        }
        let arrivals = Change::Arrivals(&writes.members);
        self.for_each_resource(view, |resource, host| resource.resync(host, arrivals));
        self.net.take_reweighed()
    }

    pub fn resync_some(&mut self, view: View) {
        self.net.resync_some(view, RESYNC_COUNT, &mut self.journal.controllers);
        self.journal.resync_some(view, RESYNC_COUNT);
        self.for_each_resource(view, |resource, host| resource.resync(host, Change::Unknown));
    }

    pub fn nest(&mut self, view: View, matches: Vec<Match>) {
        self.match_cgroups.reconcile(view, matches);
    }

    pub fn unlabel_match_cgroups(&self) {
        self.match_cgroups.unlabel();
    }

    pub fn remove_match_cgroups(&mut self) -> bool {
        self.match_cgroups.remove_all()
    }

    pub fn problems(&self) -> Vec<String> {
        let failures = self.failures.iter().map(|failure| &failure.cause);
        let others =
            failures.chain(&self.match_cgroups.problem).chain(self.accounted.values().flatten());
        let fences = self.fences.problems().map(|(_, problem)| problem);
        fences.chain(others.cloned()).take(PROBLEMS_SHOWN).collect()
    }
}
