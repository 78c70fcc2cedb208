//! Puts memory limits in force, and reclaims.

use tracing::debug;

use crate::engine::Host;
use crate::kernel::controllers::CgroupController;
use crate::kernel::knob::{Knob, Target};
use crate::kernel::worker::Worker;
use crate::kernel::{Dir, Journal, View};
use crate::model::{Failure, Id, IdMap, Plan, Step};

const MAX: Knob = Knob::new("memory.max", CgroupController::MEMORY, Step::Memory);
const LOW: Knob = Knob { file: "memory.low", ..MAX };
const OOM_GROUP: Knob = Knob { file: "memory.oom.group", ..MAX };
/// It is only ever restored, from an undo record of release 0.1.0.
const HIGH: Knob = Knob { file: "memory.high", ..MAX };

pub fn lift_caps(view: View, journal: &mut Journal) {
    [MAX, OOM_GROUP, HIGH].into_iter().for_each(|knob| _ = journal.reconcile(view, knob, []));
}

pub fn reconcile(host: &mut Host, plan: &Plan, reclaimer: &Worker) -> Vec<Failure> {
    let (view, limits) = (host.view, &plan.limits);
    let excess =
        |(&id, &bytes)| Some((id, view.may_restrain(id).then(|| view.live_dir(id))??, bytes));
    let excesses = Vec::from_iter(plan.reclaim.iter().filter_map(excess));
    if !excesses.is_empty() {
        reclaimer.try_submit(move || excesses.into_iter().for_each(reclaim));
    }
    let caps = limits.memory_max.iter().filter(|&(&id, _)| view.may_restrain(id));
    let mut failures =
        host.journal.reconcile(view, MAX, caps.map(|(&id, &bytes)| (id, Target::MemoryCap(bytes))));
    failures.extend(host.journal.reconcile(view, LOW, protection(view, &limits.memory_low)));
    failures.extend(host.journal.reconcile(view, HIGH, []));

    // Half of a job is of no use. But what happens at an operator's own limit is the operator's choice.
    let groups = limits.oom_groups.iter().copied().filter(host.journal.is_changed(MAX));
    let groups = Vec::from_iter(groups.map(|id| (id, Target::AtLeast(1))));
    failures.extend(host.journal.reconcile(view, OOM_GROUP, groups));
    failures
}

/// `memory.low` counts only as far as each ancestor's covers it, so the sum of those below is
/// added to theirs.
fn protection(view: View, services: &IdMap<u64>) -> Vec<(Id, Target)> {
    let may_protect = |id| view.classes.is_service(id) && !view.classes.above_batch.contains(&id);
    let (mut by_parent, mut targets) =
        (IdMap::<u64>::default(), Vec::with_capacity(services.len()));
    for (&id, &bytes) in services.iter().filter(|&(&id, _)| may_protect(id)) {
        let Some(parent) = view.tree.get(id).and_then(|node| node.parent) else { continue };
        *by_parent.entry(parent).or_default() += bytes;
        targets.push((id, Target::Protection { own: bytes, below: 0 }));
    }
    let mut below = IdMap::<u64>::default();
    for (parent, bytes) in by_parent {
        let above = || view.tree.ancestry(parent).filter(|node| node.parent.is_some());
        // A service inside another is already part of that one's figure.
        if !above().any(|node| services.contains_key(&node.id) && may_protect(node.id)) {
            above().for_each(|node| *below.entry(node.id).or_default() += bytes);
        }
    }
    targets.extend(below.into_iter().map(|(id, below)| (id, Target::Protection { own: 0, below })));
    targets
}

/// The kernel gives an error if it frees less than was asked, which is usual.
fn reclaim((id, dir, bytes): (Id, Dir, u64)) {
    if dir.id().is_ok_and(|actual| actual == id) {
        let _ = dir
            .write("memory.reclaim", &bytes.to_string())
            .inspect_err(|error| debug!("{error:#}"));
    }
}
