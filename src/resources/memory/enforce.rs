//! Puts memory limits in force, and reclaims.

use std::collections::BTreeMap;

use tracing::debug;

use crate::engine::Host;
use crate::kernel::knob::{Knob, Value, single};
use crate::kernel::worker::Worker;
use crate::kernel::{Dir, View};
use crate::model::{Failure, Id, IdSet, Plan, Step};

pub fn reconcile(host: &mut Host, plan: &Plan, reclaimer: &Worker) -> Vec<Failure> {
    let (view, limits) = (host.view, &plan.limits);
    let excess =
        |(&id, &bytes)| Some((id, view.may_restrain(id).then(|| view.live_dir(id))??, bytes));
    let excesses = Vec::from_iter(plan.reclaim.iter().filter_map(excess));
    if !excesses.is_empty() {
        reclaimer.try_submit(move || excesses.into_iter().for_each(reclaim));
    }
    let caps = limits.memory_max.iter().filter(|&(&id, _)| view.may_restrain(id));
    let mut wanted =
        BTreeMap::from_iter(caps.map(|(&id, &bytes)| ((id, Knob::MemoryMax), single(bytes))));
    let protected = protection(view, &limits.memory_low);
    wanted.extend(protected.into_iter().map(|(id, bytes)| ((id, Knob::MemoryLow), bytes)));
    let is_own = |knob: &Knob| knob.step() == Step::Memory && *knob != Knob::OomGroup;
    let mut failures = host.journal.reconcile(view, is_own, wanted);

    // Half of a job is of no use. But what happens at an operator's own limit is the operator's choice.
    let groups =
        limits.oom_groups.iter().filter(|&&id| host.journal.is_changed(id, Knob::MemoryMax));
    let wanted = groups.map(|&id| ((id, Knob::OomGroup), single(1))).collect();
    failures.extend(host.journal.reconcile(view, |knob| *knob == Knob::OomGroup, wanted));
    failures
}

/// `memory.low` counts only as far as each ancestor's covers it, so the sum of those below is
/// added to theirs.
fn protection(view: View, services: &BTreeMap<Id, u64>) -> BTreeMap<Id, Value> {
    let above_batch: IdSet = view
        .classes
        .all_batch_roots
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
        let lineage = view.tree.ancestry(id).filter(|node| node.parent.is_some());
        lineage
            .take(if is_inner { 1 } else { usize::MAX })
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
