//! Puts classes and plans in force, keeps them there, and takes them away.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use tracing::{debug, info, warn};

use super::Net;
use super::fences::Fences;
use super::nests::Nests;
use crate::kernel::controllers::{Controller, Controllers};
use crate::kernel::knob::{self, Knob, Value};
use crate::kernel::settings::{Key, Settings};
use crate::kernel::worker::Worker;
use crate::kernel::{Dir, View, undo};
use crate::model::{Id, IdSet, Limits, Plan};
use crate::resources::memory::oom_order::{Look, OomOrder};
use crate::sense::Match;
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
    pub net: Net,
    pub fences: Fences,
    controllers: Controllers,
    settings: Settings,
    oom: OomOrder,
    nests: Nests,
    /// The batch cgroups that should have the memory and io controllers, and why any has not.
    accounted: BTreeMap<Id, Option<String>>,
    /// Those of the last plan.
    limits: Limits,
    disk_problem: Option<String>,
    /// Reclaiming takes as long as writing pages out does.
    reclaimer: Worker,
}

impl Enforcer {
    pub fn new(reach: Reach) -> Result<Enforcer> {
        Ok(Enforcer {
            reach,
            net: Net::default(),
            fences: Fences::new()?,
            controllers: Controllers::default(),
            settings: Settings::default(),
            oom: OomOrder::default(),
            nests: Nests::default(),
            accounted: BTreeMap::new(),
            limits: Limits::default(),
            disk_problem: None,
            // A pool that is still over its cap is asked again, so a backlog would take too much.
            reclaimer: Worker::start("giveway-reclaim", 0)?,
        })
    }

    /// Takes over whatever an agent that crashed has left in force, to keep it or undo it.
    pub fn recover(&mut self, view: View, scratch: &[PathBuf]) {
        self.fences.adopt(view, scratch);
        let mut cgroups = 0;
        for node in view.tree.iter() {
            let dir = view.mount.dir(&node.path);
            let records = undo::names(&dir);
            self.nests.adopt(&dir);
            if records.is_empty() {
                continue;
            }
            cgroups += 1;
            self.controllers.adopt(node.id, &records);
            self.fences.cpusets.adopt(node.id, &records);

            let mut outcomes = vec![self.net.adopt(node.id, &dir), self.oom.adopt(node.id, &dir)];
            outcomes
                .extend(records.iter().map(|record| self.settings.adopt(node.id, &dir, record)));
            outcomes.into_iter().filter_map(Result::err).for_each(|error| warn!("{error:#}"));
        }
        if cgroups > 0 {
            info!(cgroups, "took over the changes of an agent that did not stop cleanly");
        }
    }

    /// Follows a change of classes or of reach. Returns whether all that had to be undone was.
    pub fn follow(&mut self, view: View) -> bool {
        let (net, accounted) = match self.reach {
            Reach::Nothing => (&BTreeSet::new(), BTreeSet::new()),
            _ => (&view.classes.net, view.classes.accounted(view.tree)),
        };
        let mut clean = self.net.spread(view, net, &mut self.controllers);
        self.accounted.retain(|id, _| accounted.contains(id));
        for id in accounted {
            if !self.accounted.contains_key(&id) {
                self.account(view, id);
            }
        }
        clean &= self.oom.follow(view, self.reach == Reach::Everything);
        if self.reach != Reach::Everything {
            clean &= self.fences.hold(view, &Limits::default(), &mut self.controllers);
        }
        clean & self.hold_limits(view)
    }

    fn account(&mut self, view: View, id: Id) {
        let outcomes =
            [Controller::Memory, Controller::Io].map(|c| self.controllers.provide(view, id, c));
        let failure = outcomes.into_iter().find_map(Result::err).zip(view.living(id));
        let problem =
            failure.map(|(error, dir)| format!("{dir} cannot be held back in full: {error:#}"));
        self.accounted.insert(id, problem);
    }

    /// Kills come first, because they may be urgent and other writes may wait.
    pub fn enforce(&mut self, view: View, plan: &Plan) {
        let batch_dir = |id| self.may_restrain(view, id).then(|| view.living(id)).flatten();
        for dir in plan.kill.iter().filter_map(|&id| batch_dir(id)) {
            let _ = dir.write("cgroup.kill", "1").inspect_err(|error| warn!("{error:#}"));
        }
        let excesses: Vec<_> = plan
            .reclaim
            .iter()
            .filter_map(|(&id, &bytes)| Some((id, batch_dir(id)?, bytes)))
            .collect();
        if !excesses.is_empty() {
            self.reclaimer.offer(move || excesses.into_iter().for_each(reclaim));
        }
        if self.reach == Reach::Everything {
            self.fences.hold(view, &plan.limits, &mut self.controllers);
        }
        if let Some(migration) =
            plan.migration.filter(|migration| self.may_restrain(view, migration.job))
        {
            self.fences.migrate(view, &migration);
        }
        if self.limits != plan.limits {
            self.limits = plan.limits.clone();
            self.hold_limits(view);
        }
    }

    /// A plan is from a snapshot, and a label may have changed since.
    fn may_restrain(&self, view: View, id: Id) -> bool {
        self.reach == Reach::Everything && view.classes.is_all_batch(view.tree, id)
    }

    fn hold_limits(&mut self, view: View) -> bool {
        let wanted = self.wanted_settings(view);
        let clean = self.settings.hold(view, wanted, &mut self.controllers);
        let accounting =
            self.accounted.keys().flat_map(|&id| [(id, Controller::Memory), (id, Controller::Io)]);
        let confined = self.fences.cpusets.cgroups().map(|id| (id, Controller::Cpuset));
        let users =
            self.net.cgroups().map(|id| (id, Controller::Cpu)).chain(accounting).chain(confined);
        clean & self.controllers.release(view, users.chain(self.settings.controllers_used()))
    }

    fn wanted_settings(&mut self, view: View) -> BTreeMap<Key, Value> {
        let (limits, one) = (&self.limits, |number| [number, 0, 0, 0]);
        let mut wanted: Vec<(Key, Value)> =
            limits.freeze.iter().map(|&id| ((id, Knob::Freeze), one(1))).collect();
        wanted
            .extend(limits.cpu_max.iter().map(|(&id, &millis)| ((id, Knob::CpuMax), one(millis))));
        wanted.extend(
            limits.memory_high.iter().map(|(&id, &bytes)| ((id, Knob::MemoryHigh), one(bytes))),
        );
        self.disk_problem = None;
        for ((id, disk), limit) in &limits.io_max {
            // The kernel keeps a count in 32 bits, and reads back the largest as "max".
            let [reads, writes] = limit.count.map(|count| count.min(u64::from(u32::MAX) - 1));
            match knob::device_numbers(disk) {
                Ok(device) => wanted.push((
                    (*id, Knob::IoMax(device)),
                    [limit.bytes[0], limit.bytes[1], reads, writes],
                )),
                Err(error) => self.disk_problem = Some(format!("{error:#}")),
            }
        }
        wanted.retain(|&((id, _), _)| self.may_restrain(view, id));
        if self.reach == Reach::Everything {
            let protection = protection(view, &limits.memory_low);
            wanted.extend(protection.into_iter().map(|(id, bytes)| ((id, Knob::MemoryLow), bytes)));
        }
        wanted.into_iter().collect()
    }

    /// Restores what others have overwritten, and deals with processes that have moved.
    /// Returns whether a weight that `cpu.idle` has erased has changed.
    pub fn repair(&mut self, view: View, mut writes: Writes) -> bool {
        for top in writes.controllers {
            if !self.controllers.has_changed(view, top) {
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
            self.net.check(view, id, &mut self.controllers);
            self.settings.check(view, id, &mut self.controllers);
        }
        writes.members.into_iter().for_each(|id| self.oom.visit(view, id, Look::Newcomers));
        self.net.take_reweighed()
    }

    pub fn patrol(&mut self, view: View) {
        self.net.patrol(view, PATROL, &mut self.controllers);
        self.settings.patrol(view, PATROL, &mut self.controllers);
        self.oom.patrol(view);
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
        let singles =
            [&self.oom.problem, &self.nests.problem, &self.disk_problem].into_iter().flatten();
        let all = singles.chain(self.settings.problems()).chain(self.accounted.values().flatten());
        self.fences
            .problems()
            .map(|(_, problem)| problem)
            .chain(all.cloned())
            .take(PROBLEMS_SHOWN)
            .collect()
    }
}

/// `memory.low` counts only as far as each ancestor's covers it, so the sum of those below is
/// added to theirs.
fn protection(view: View, services: &BTreeMap<Id, u64>) -> BTreeMap<Id, Value> {
    let above_batch: IdSet = view
        .classes
        .net
        .iter()
        .flat_map(|&id| view.tree.ancestry(id))
        .map(|node| node.id)
        .collect();
    let is_protected = |id: Id| {
        services.contains_key(&id) && view.classes.is_service(id) && !above_batch.contains(&id)
    };
    let mut sums: BTreeMap<Id, Value> = BTreeMap::new();
    for (&id, &bytes) in services.iter().filter(|&(&id, _)| is_protected(id)) {
        // A service inside another is already part of that one's figure.
        let is_inner = view.tree.ancestry(id).skip(1).any(|node| is_protected(node.id));
        let line = view.tree.ancestry(id).filter(|node| node.parent.is_some());
        line.take(if is_inner { 1 } else { usize::MAX })
            .for_each(|node| sums.entry(node.id).or_default()[usize::from(node.id != id)] += bytes);
    }
    sums
}

/// The kernel gives an error if it frees less than was asked, which is usual.
fn reclaim((id, dir, bytes): (Id, Dir, u64)) {
    if dir.id().is_ok_and(|actual| actual == id) {
        let _ = dir
            .write("memory.reclaim", &bytes.to_string())
            .inspect_err(|error| debug!("{error:#}"));
    }
}
