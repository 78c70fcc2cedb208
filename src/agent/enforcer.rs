//! Puts classes and plans in force through the resources, keeps them there, and takes them away.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use giveway_api::Protection;
use tracing::{info, warn};

use crate::engine::protection::unless;
use crate::engine::{Change, EnforcementLevel, Host, Resource, Settings};
use crate::jobs::Jobs;
use crate::jobs::units::{self, Units};
use crate::kernel::controllers::CgroupController;
use crate::kernel::{Journal, Mount, View};
use crate::model::{Classes, Failure, Id, JobPlan, Plan, Snapshot};
use crate::resources::{self, Resources};
use crate::workloads::{MatchCgroups, Writes, walk};

/// Writes are noticed through inotify. In case one is missed, this many settings are also read back
/// each second.
const RESYNC_COUNT: usize = 4;
const PROBLEMS_SHOWN: usize = 16;
/// Batch's memory and IO can be told apart from the rest only with these.
const ACCOUNTING: [CgroupController; 2] = [CgroupController::MEMORY, CgroupController::IO];

pub struct Enforcer {
    pub level: EnforcementLevel,
    pub config: Settings,
    /// How long a slow write may be waited for.
    pub timeout: Duration,
    pub jobs: Jobs,
    pub units: Units,
    pub resources: Resources,
    pub match_cgroups: MatchCgroups,
    /// The steps of the last plan that did not work.
    pub failures: Vec<Failure>,
    pub(super) journal: Journal,
    /// The batch cgroups that should have the `ACCOUNTING` controllers, and why any has not.
    accounted: BTreeMap<Id, Option<String>>,
}

/// Undoes all that a dead agent has left to hold batch back, but for what only protects services.
pub fn free_jobs(mount: &Mount) -> Result<()> {
    let view = View { mount, tree: &walk(mount)?, classes: &Classes::default() };
    let mut journal = Journal::default();
    journal.recover(view);
    Jobs::default().reconcile(view, &mut journal, &JobPlan::default());
    resources::free_jobs(view, &mut journal).and(units::unmark_all())
}

impl Enforcer {
    pub fn new(
        level: EnforcementLevel,
        config: Settings,
        resources: Resources,
    ) -> Result<Enforcer> {
        let (timeout, jobs, match_cgroups, failures, journal, accounted) = Default::default();
        Ok(Enforcer {
            units: Units::new()?,
            level,
            config,
            timeout,
            jobs,
            resources,
            match_cgroups,
            failures,
            journal,
            accounted,
        })
    }

    pub fn is_dry_run(&self) -> bool {
        self.level != EnforcementLevel::Full
    }

    /// The resources, and what they may change.
    fn parts<'a>(&'a mut self, view: View<'a>) -> (&'a mut Resources, Host<'a>) {
        let Enforcer { config, journal, level, timeout, resources, .. } = self;
        (
            resources,
            Host { config, view, journal, level: *level, is_new_plan: false, timeout: *timeout },
        )
    }

    fn notify(&mut self, view: View, change: Change) {
        let (resources, mut host) = self.parts(view);
        resources.iter_mut().for_each(|resource| resource.resync(&mut host, change));
    }

    /// Takes over whatever an agent that crashed has left in force, to keep it or undo it.
    pub fn recover(&mut self, view: View) {
        let cgroups = self.journal.recover(view);
        ACCOUNTING.into_iter().for_each(|controller| self.journal.recover_controller(controller));
        self.match_cgroups.recover(view);
        let (resources, mut host) = self.parts(view);
        resources.iter_mut().for_each(|resource| resource.recover(&mut host));
        if cgroups > 0 {
            info!(cgroups, "took over the changes of an agent that did not stop cleanly");
        }
    }

    /// Follows a change of classes or of level. Returns whether all that had to be undone was.
    pub fn reconcile_classes(&mut self, view: View, plan: &Plan) -> bool {
        let accounted = match self.level {
            EnforcementLevel::Observe => BTreeSet::new(),
            _ => view.classes.accounted(),
        };
        self.accounted.retain(|id, _| accounted.contains(id));
        self.notify(view, Change::Classes);
        for id in accounted {
            if !self.accounted.contains_key(&id) {
                self.enable_accounting(view, id);
            }
        }
        self.reconcile(view, plan, false);
        self.release_controllers(view) & self.failures.is_empty()
    }

    fn enable_accounting(&mut self, view: View, id: Id) {
        let outcomes =
            ACCOUNTING.map(|controller| self.journal.controllers.provide(view, id, controller));
        let failure = outcomes.into_iter().find_map(Result::err).zip(view.live_dir(id));
        let problem =
            failure.map(|(error, dir)| format!("{dir} cannot be held back in full: {error:#}"));
        self.accounted.insert(id, problem);
    }

    /// Puts a new plan in force.
    pub fn enforce(&mut self, view: View, plan: &Plan) {
        self.reconcile(view, plan, true);
        let plan = if self.is_dry_run() { &plan.of_dry_run() } else { plan };
        self.units.reconcile(view, plan);
        if self.journal.take_has_ended_any() {
            self.release_controllers(view);
        }
    }

    fn reconcile(&mut self, view: View, plan: &Plan, is_new_plan: bool) {
        let plan = if self.is_dry_run() { &plan.of_dry_run() } else { plan };
        let mut failures = self.jobs.reconcile(view, &mut self.journal, &plan.jobs);
        let (resources, host) = self.parts(view);
        let mut host = Host { is_new_plan, ..host };
        failures
            .extend(resources.iter_mut().flat_map(|resource| resource.reconcile(&mut host, plan)));
        // A failure of the whole host must not be crowded out of the list by those of single cgroups.
        failures.sort_by_key(|failure| failure.cgroup.is_some());
        let is_new = |new: &&Failure| !self.failures.iter().any(|old| old.is_of_same_step(new));
        failures.iter().filter(is_new).take(PROBLEMS_SHOWN).for_each(|new| warn!("{}", new.cause));
        self.failures = failures;
    }

    /// Adds what became of the last plan's jobs.
    pub fn collect(&mut self, snapshot: &mut Snapshot) {
        self.jobs.collect(snapshot);
        let stopping = self.units.stopping();
        snapshot.jobs.iter_mut().for_each(|job| job.is_stopping |= stopping.contains(&job.id));
    }

    /// Begins and ends the short thaws of frozen jobs.
    pub fn tick(&mut self, view: View) {
        self.jobs.tick(view, &mut self.journal);
    }

    fn release_controllers(&mut self, view: View) -> bool {
        let accounting = self.accounted.keys().flat_map(|&id| ACCOUNTING.map(|it| (id, it)));
        let in_use = self.resources.iter_mut().flat_map(|resource| resource.controllers());
        self.journal.take_has_ended_any();
        self.journal.release(view, accounting.chain(in_use))
    }

    /// Restores what others have overwritten, and deals with processes that have moved.
    pub fn resync(&mut self, view: View, mut writes: Writes) {
        for top in writes.controllers {
            if !self.journal.controllers.has_changed(view, top) {
                continue;
            }
            for id in view.tree.subtree(top).map(|node| node.id) {
                writes.settings.insert(id);
                if self.accounted.contains_key(&id) {
                    self.enable_accounting(view, id);
                }
            }
        }
        self.notify(view, Change::Writes(&writes.settings));
        writes.settings.iter().for_each(|&id| self.journal.resync(view, id));
        self.notify(view, Change::Arrivals(&writes.members));
    }

    /// Reads a few settings back. Call it each second.
    pub fn resync_some(&mut self, view: View) {
        self.journal.resync_some(view, RESYNC_COUNT);
        self.notify(view, Change::Periodic);
    }

    /// What the host allows, less what is not measured or is only being tried.
    pub fn protections(&self, missing: &BTreeMap<String, String>) -> Vec<Protection> {
        let dry_run = self.is_dry_run().then(|| "this is a dry run".to_owned());
        let others = self.resources.others.iter().flat_map(|resource| resource.probe());
        let others = others.map(|known| {
            let reason = missing.get(&known.name).or(dry_run.as_ref());
            unless(known, reason)
        });
        self.resources.cpu.probe().into_iter().chain(others).collect()
    }

    pub fn problems(&self) -> Vec<String> {
        let failures = self.failures.iter().map(|failure| &failure.cause);
        let all =
            failures.chain(&self.match_cgroups.problem).chain(self.accounted.values().flatten());
        all.cloned().chain(self.units.problem()).take(PROBLEMS_SHOWN).collect()
    }
}
