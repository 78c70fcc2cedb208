//! Keeps one NodeManager large enough for the containers of running jobs.
//!
//! YARN's maximum allocation follows its largest node, and a job whose request exceeds that fails
//! instead of waiting. While there are applications, the reporter therefore does not lower that
//! maximum. The node that keeps the size is the *anchor*. It may get more work than it lends, which
//! gives way like any batch.

use std::collections::HashMap;

use super::plan::NodeManagerEntry;
use super::units::Units;
use crate::yarn::YarnAmount;
use crate::yarn::api::NodeManagerState;

type Entries = HashMap<String, NodeManagerEntry>;

#[derive(Default)]
pub struct Anchor {
    /// The highest maximum allocation since YARN last had no application.
    size: YarnAmount,
}

impl Anchor {
    /// Sets `anchored` in each entry. `needed` is the largest container that a running job may ask
    /// for. A leader that `is_starting` has yet to hear from some nodes.
    pub fn choose(
        &mut self,
        entries: &mut Entries,
        needed: Option<YarnAmount>,
        is_starting: bool,
        units: &Units,
    ) {
        // YARN takes the largest memory and the most vcores, even from different nodes.
        let largest = running(entries).map(|(.., total)| total).fold(self.size, YarnAmount::max);
        self.size = largest.min(needed.unwrap_or_default());
        let anchors = anchors(entries, self.size, is_starting, units);
        for (id, entry) in entries {
            entry.anchored =
                anchors.iter().filter(|it| it.0 == *id).map(|it| it.1).reduce(YarnAmount::max);
        }
    }
}

fn running(entries: &Entries) -> impl Iterator<Item = (&String, &NodeManagerEntry, YarnAmount)> {
    let running = entries.iter().filter(|(_, it)| it.manager.state == NodeManagerState::Running);
    running.filter_map(|(id, entry)| Some((id, entry, entry.settled_size()?)))
}

fn anchors(
    entries: &Entries,
    size: YarnAmount,
    is_starting: bool,
    units: &Units,
) -> Vec<(String, YarnAmount)> {
    let unmanaged = || running(entries).filter(|(_, entry, _)| entry.desired.is_none());
    if unmanaged().map(|(.., total)| total).fold(units.floor, YarnAmount::max).covers(size) {
        return Vec::new();
    }
    let rank = |&(id, entry, _): &(&String, &NodeManagerEntry, YarnAmount)| {
        let offer = entry.desired.as_ref().and_then(|it| it.offer.clone().ok()).unwrap_or_default();
        let has_room = (offer.covers(units.amount(size)), offer.memory_bytes >> 20 >= size.mib);
        (
            !entry.has_failed_write(),
            has_room,
            entry.anchored.is_some(),
            offer.memory_bytes,
            id.clone(),
        )
    };
    let best = running(entries).filter(|(_, entry, _)| entry.may_anchor()).max_by_key(rank);
    if best.is_none() && !(is_starting && unmanaged().next().is_some()) {
        return Vec::new();
    }
    let mut anchors = Vec::from_iter(best.map(|(id, ..)| (id.clone(), size)));
    // Until the anchor has grown, those that have the size keep it.
    for part in [YarnAmount { vcores: 0, ..size }, YarnAmount { mib: 0, ..size }] {
        let holder =
            best.into_iter().chain(running(entries)).find(|(.., total)| total.covers(part));
        anchors.extend(holder.map(|(id, ..)| (id.clone(), part)));
    }
    anchors
}
