//! Keeps systemd and giveway from surprising each other. A job that is a unit is asked to leave as that
//! unit expects, shows in `systemctl status` that it is frozen, and is noticed when systemd stops it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use giveway_api::Action;
use giveway_common::fault::FaultLatch;
use giveway_common::lock;
use tracing::warn;

use super::{kill, scope, shepherd};
use crate::kernel::systemd::{self, Systemd, unit_at};
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{Dir, View};
use crate::model::{Id, Plan};

/// A frozen unit's description ends with this, the reason, and a bracket. That is its own undo record.
const MARK: &str = " [giveway: ";
const WARNINGS_WAITING_MAX: usize = 4096;
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Known {
    /// Until the first look at all units, a crashed agent's marks may be anywhere.
    marked: Option<BTreeSet<String>>,
    stopping: BTreeSet<Id>,
    /// The submitted jobs whose shepherds could not be told of an eviction.
    unwarned: BTreeSet<Id>,
}

#[derive(Default)]
struct Wanted {
    /// Why each unit is frozen.
    frozen: BTreeMap<String, String>,
    /// The units whose stop would end each job, or a part of it.
    watched: Vec<(Id, String)>,
}

pub struct Units {
    worker: Worker,
    warner: Worker,
    known: Arc<Mutex<Known>>,
    warned: BTreeSet<Id>,
    fault: FaultLatch,
}

/// The units that an operator would look at for a job: its own, and a submitted job's shepherd.
fn own_units(cgroup: &Path) -> Vec<String> {
    let shepherd = scope::job_at(cgroup).map(scope::service_of);
    unit_at(cgroup).map(str::to_owned).into_iter().chain(shepherd).collect()
}

/// Adds a line to the journal of the unit that is, or holds, a job.
pub fn log(cgroup: &Path, message: &str) {
    let mut units = cgroup.ancestors().map(own_units);
    units.find(|units| !units.is_empty()).inspect(|units| systemd::log(units, message));
}

/// Takes away the marks of an agent that has ended.
pub fn unmark_all() -> Result<()> {
    if systemd::is_running() { sync(&Mutex::default(), &Wanted::default()) } else { Ok(()) }
}

impl Units {
    pub fn new() -> std::io::Result<Units> {
        Ok(Units {
            worker: Worker::start("giveway-systemd", 1, DISK_TIMEOUT)?,
            warner: Worker::start("giveway-signals", WARNINGS_WAITING_MAX, DISK_TIMEOUT)?,
            known: Arc::default(),
            warned: BTreeSet::new(),
            fault: FaultLatch::new("follow systemd's units"),
        })
    }

    /// The watched jobs that systemd was stopping, a round ago.
    pub fn stopping(&self) -> BTreeSet<Id> {
        lock(&self.known).stopping.clone()
    }

    /// An earlier agent has given these their signals.
    pub fn count_as_warned(&mut self, jobs: &BTreeSet<Id>) {
        self.warned.extend(jobs);
    }

    pub fn problem(&self) -> Option<String> {
        self.fault.text()
    }

    /// Call it once for each plan.
    pub fn reconcile(&mut self, view: View, plan: &Plan) {
        let unwarned = std::mem::take(&mut lock(&self.known).unwarned);
        let before = &std::mem::take(&mut self.warned) - &unwarned;
        for &id in plan.jobs.warn.iter().filter(|&&id| view.may_restrain(id)) {
            if before.contains(&id) || self.warn(view, id) {
                self.warned.insert(id);
            }
        }
        let mut wanted = Wanted::default();
        for frozen in plan.reasons.restraints.iter().filter(|it| it.action == Action::Freeze) {
            let units = own_units(frozen.cgroup.as_ref());
            wanted.frozen.extend(units.into_iter().map(|unit| (unit, frozen.detail.clone())));
        }
        for &id in &plan.jobs.held_back {
            let line = view.tree.ancestry(id).skip(1).chain(view.tree.subtree(id));
            let units = line.flat_map(|node| own_units(&node.path));
            wanted
                .watched
                .extend(units.filter(|it| !it.ends_with(".slice")).map(|unit| (id, unit)));
        }
        let known = lock(&self.known);
        let is_settled =
            known.marked.as_ref().is_some_and(BTreeSet::is_empty) && known.stopping.is_empty();
        drop(known);
        if !(is_settled && wanted.frozen.is_empty() && wanted.watched.is_empty()) {
            let (known, fault) = (Arc::clone(&self.known), self.fault.clone());
            self.worker.try_submit(move || _ = fault.check(sync(&known, &wanted)));
        }
    }

    /// Sends a job its signal. Returns false if that must be tried again.
    fn warn(&self, view: View, id: Id) -> bool {
        let (Some(node), Some(top)) = (view.tree.get(id), view.live_dir(id)) else { return true };
        let (dirs, chosen) = (view.subtree_dirs(id), top.signal());
        let unit = unit_at(&node.path).filter(|unit| chosen.is_none() && !unit.ends_with(".slice"));
        let Some(unit) = unit.filter(|_| systemd::is_running()).map(str::to_owned) else {
            signal_all(&dirs, chosen);
            return true;
        };
        let (submitted, known) = (scope::job_at(&node.path), Arc::clone(&self.known));
        self.warner.try_submit(move || {
            let outcome = Systemd::connect().and_then(|systemd| match submitted {
                Some(job) => {
                    systemd.signal(&scope::service_of(job), "main", shepherd::EVICT as i32)
                }
                None => signal_unit(&systemd, &unit),
            });
            if let Err(error) = outcome {
                warn!("{error:#}");
                // Without its shepherd's knowledge, a job that saves its state would seem to have completed.
                match submitted {
                    Some(_) => _ = lock(&known).unwarned.insert(id),
                    None => signal_all(&dirs, None),
                }
            }
        })
    }

    /// None, if a signal is still on its way. A second one does less harm than none.
    pub fn surely_warned(&self) -> BTreeSet<Id> {
        let is_idle = self.warner.wait_idle(STOP_TIMEOUT);
        if is_idle { &self.warned - &lock(&self.known).unwarned } else { BTreeSet::new() }
    }

    pub fn stop(&mut self) {
        if self.worker.wait_idle(STOP_TIMEOUT) {
            let known = Arc::clone(&self.known);
            self.worker.try_submit(move || _ = sync(&known, &Wanted::default()));
            self.worker.wait_idle(STOP_TIMEOUT);
        }
    }
}

fn signal_all(dirs: &[Dir], signal: Option<i32>) {
    kill::signal(dirs, signal.unwrap_or(libc::SIGTERM)).unwrap_or_else(|error| warn!("{error:#}"));
}

/// As systemd would, to stop it. The unit is not stopped, so its `Restart=` still applies.
fn signal_unit(systemd: &Systemd, unit: &str) -> Result<()> {
    let signal = systemd.property(unit, "KillSignal")?.downcast_ref()?;
    let mode = systemd.property(unit, "KillMode")?;
    let is_main_only =
        unit.ends_with(".service") && mode.downcast_ref::<&str>()? != "control-group";
    systemd.signal(unit, if is_main_only { "main" } else { "all" }, signal)
}

fn sync(known: &Mutex<Known>, wanted: &Wanted) -> Result<()> {
    let before = lock(known).marked.clone();
    let names = before.as_ref().map(|marked| {
        let all =
            marked.iter().chain(wanted.frozen.keys()).chain(wanted.watched.iter().map(|it| &it.1));
        Vec::from_iter(BTreeSet::from_iter(all.map(String::as_str)))
    });
    if !systemd::is_running() || names.as_ref().is_some_and(Vec::is_empty) {
        let mut known = lock(known);
        (known.marked, known.stopping) = (Some(BTreeSet::new()), BTreeSet::new());
        return Ok(());
    }
    let systemd = Systemd::connect()?;
    let units = systemd.units(names.as_deref())?;
    let stopping = units.iter().filter(|unit| unit.active_state == "deactivating");
    let stopping = BTreeSet::from_iter(stopping.map(|unit| &unit.name));
    let jobs = wanted.watched.iter().filter(|(_, unit)| stopping.contains(unit));
    lock(known).stopping = jobs.map(|&(id, _)| id).collect();

    let (mut marked, mut outcome) = (BTreeSet::new(), Ok(()));
    for unit in &units {
        let reason = wanted.frozen.get(&unit.name).filter(|_| !unit.has_ended());
        let description = described(&unit.description, reason.map(String::as_str));
        let mut is_marked = reason.is_some();
        if description != unit.description {
            systemd::log(
                std::slice::from_ref(&unit.name),
                reason.map_or("no longer frozen", String::as_str),
            );
            let written =
                systemd.set_properties(&unit.name, &[("Description", description.into())]);
            is_marked |= written.is_err();
            outcome = outcome.and(written);
        }
        marked.extend(is_marked.then(|| unit.name.clone()));
    }
    lock(known).marked = Some(marked);
    outcome
}

fn described(description: &str, reason: Option<&str>) -> String {
    let own = description.strip_suffix(']').and_then(|rest| rest.rsplit_once(MARK));
    let own = own.map_or(description, |(own, _)| own);
    reason.map_or(own.to_owned(), |reason| format!("{own}{MARK}{reason}]"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_replaces_the_last_and_leaves_the_units_own_words() {
        let own = "Backup [nightly]";
        let marked = described(&described(own, Some("paused")), Some("frozen"));
        assert_eq!(marked, "Backup [nightly] [giveway: frozen]");
        assert_eq!([described(&marked, None), described(own, None)], [own; 2]);
    }
}
