//! Puts classes and plans in force, keeps them there, and takes them away.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use super::Net;
use super::fences::Fences;
use crate::config::Config;
use crate::engine::{Change, Host, Resource};
use crate::jobs::Jobs;
use crate::kernel::controllers::Controller;
use crate::kernel::{Journal, View, undo};
use crate::model::{Failure, Id, Plan};
use crate::workloads::Match;
use crate::workloads::Nests;
use crate::workloads::Writes;

/// Writes are noticed through inotify. In case one is missed, this many of each kind of setting
/// are also read back each second.
const PATROL: usize = 4;
const PROBLEMS_SHOWN: usize = 16;

/// How much the agent may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Nothing,
    /// Classes, and the accounting that measuring them needs.
    Classes,
    Everything,
}

pub struct Enforcer {
    pub reach: Reach,
    pub config: Config,
    /// How long a slow write may be waited for.
    pub timeout: Duration,
    pub net: Net,
    pub fences: Fences,
    pub jobs: Jobs,
    pub resources: Vec<Box<dyn Resource>>,
    /// The steps of the last plan that did not work.
    pub failures: Vec<Failure>,
    journal: Journal,
    nests: Nests,
    /// The batch cgroups that should have the memory and io controllers, and why any has not.
    accounted: BTreeMap<Id, Option<String>>,
}

impl Enforcer {
    pub fn new(
        reach: Reach,
        config: Config,
        resources: Vec<Box<dyn Resource>>,
    ) -> Result<Enforcer> {
        Ok(Enforcer {
            reach,
            config,
            timeout: Duration::ZERO,
            net: Net::default(),
            fences: Fences::new()?,
            jobs: Jobs::default(),
            resources,
            failures: Vec::new(),
            journal: Journal::default(),
            nests: Nests::default(),
            accounted: BTreeMap::new(),
        })
    }

    fn for_each_resource(
        &mut self,
        view: View,
        mut visit: impl FnMut(&mut dyn Resource, &mut Host),
    ) {
        let (config, journal, timeout) = (&self.config, &mut self.journal, self.timeout);
        let is_enforcing = self.reach == Reach::Everything;
        let mut host = Host { config, view, journal, is_enforcing, timeout };
        self.resources.iter_mut().for_each(|resource| visit(resource.as_mut(), &mut host));
    }

    /// Takes over whatever an agent that crashed has left in force, to keep it or undo it.
    pub fn recover(&mut self, view: View) {
        self.fences.adopt(view);
        self.for_each_resource(view, |resource, host| resource.recover(host));
        let mut cgroups = 0;
        for node in view.tree.iter() {
            let dir = view.mount.dir(&node.path);
            let records = undo::names(&dir);
            self.nests.adopt(&dir);
            if records.is_empty() {
                continue;
            }
            cgroups += 1;
            self.fences.cpusets.adopt(node.id, &records);
            let outcomes =
                [self.net.adopt(node.id, &dir), self.journal.adopt(node.id, &dir, &records)];
            outcomes.into_iter().filter_map(Result::err).for_each(|error| warn!("{error:#}"));
        }
        if cgroups > 0 {
            info!(cgroups, "took over the changes of an agent that did not stop cleanly");
        }
    }

    /// Follows a change of classes or of reach. Returns whether all that had to be undone was.
    pub fn follow(&mut self, view: View, plan: &Plan) -> bool {
        let (net, accounted) = match self.reach {
            Reach::Nothing => (&BTreeSet::new(), BTreeSet::new()),
            _ => (&view.classes.net, view.classes.accounted(view.tree)),
        };
        let mut clean = self.net.spread(view, net, &mut self.journal.controllers);
        self.accounted.retain(|id, _| accounted.contains(id));
        for id in accounted {
            if !self.accounted.contains_key(&id) {
                self.account(view, id);
            }
        }
        self.for_each_resource(view, |resource, host| resource.resync(host, Change::Classes));
        if self.reach != Reach::Everything {
            clean &= self.fences.hold(view, &Default::default(), &mut self.journal.controllers);
        }
        self.reconcile(view, plan);
        clean & self.release_controllers(view) & self.failures.is_empty()
    }

    fn account(&mut self, view: View, id: Id) {
        let outcomes = [Controller::Memory, Controller::Io]
            .map(|c| self.journal.controllers.provide(view, id, c));
        let failure = outcomes.into_iter().find_map(Result::err).zip(view.living(id));
        let problem =
            failure.map(|(error, dir)| format!("{dir} cannot be held back in full: {error:#}"));
        self.accounted.insert(id, problem);
    }

    pub fn enforce(&mut self, view: View, plan: &Plan) {
        let changes = self.journal.changes();
        self.reconcile(view, plan);
        if self.reach == Reach::Everything {
            self.fences.hold(view, &plan.limits, &mut self.journal.controllers);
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
        let plan = if self.reach == Reach::Everything { plan } else { &nothing };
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
        let accounting =
            self.accounted.keys().flat_map(|&id| [(id, Controller::Memory), (id, Controller::Io)]);
        let confined = self.fences.cpusets.cgroups().map(|id| (id, Controller::Cpuset));
        let idle = self.net.cgroups().map(|id| (id, Controller::Cpu));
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

    pub fn patrol(&mut self, view: View) {
        self.net.patrol(view, PATROL, &mut self.journal.controllers);
        self.journal.resync_some(view, PATROL);
        self.for_each_resource(view, |resource, host| resource.resync(host, Change::Unknown));
    }

    pub fn nest(&mut self, view: View, matches: Vec<Match>) {
        self.nests.settle(view, matches);
    }

    pub fn unlabel_nests(&self) {
        self.nests.unlabel();
    }

    pub fn dissolve_nests(&mut self) -> bool {
        self.nests.dissolve()
    }

    pub fn problems(&self) -> Vec<String> {
        let failures = self.failures.iter().map(|failure| &failure.cause);
        let others = failures.chain(&self.nests.problem).chain(self.accounted.values().flatten());
        let fences = self.fences.problems().map(|(_, problem)| problem);
        fences.chain(others.cloned()).take(PROBLEMS_SHOWN).collect()
    }
}
