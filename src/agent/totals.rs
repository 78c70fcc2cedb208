//! Each cgroup's totals since the agent's start, for the status and the metrics. The probes count single
//! cgroups, and a total here includes all descendants, living or removed.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use giveway_api::Direction;

use crate::kernel::Probes;
use crate::kernel::bpf::{self, intf};
use crate::kernel::histogram::Histogram;
use crate::kernel::probes::Counts;
use crate::kernel::runq::Runq;
use crate::kernel::traffic::TrafficCounts;
use crate::model::{Id, IdMap, Tree};
use crate::text;
use crate::workloads::Watcher;

/// A disk's name, and a direction of IO.
type Device = (String, Direction);

/// One kind of delay: in the present window, in the one before it, and in all before the present one.
#[derive(Clone, Debug, Default)]
pub struct Delays {
    pub present: Histogram,
    pub previous: Histogram,
    pub earlier: Histogram,
}

impl Delays {
    fn start_window(&mut self) {
        self.earlier += &self.present;
        std::mem::swap(&mut self.previous, &mut self.present);
        self.present.clear();
    }
}

#[derive(Clone, Debug, Default)]
pub struct Io<H> {
    pub bytes: u64,
    pub whole: H,
    pub queued: H,
    pub on_device: H,
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub runq: Runq<Delays>,
    pub io: BTreeMap<Device, Io<Delays>>,
    pub traffic: TrafficCounts,
}

impl Totals {
    fn add_runq(&mut self, waits: &Runq<Histogram>) {
        self.runq.behind_batch_ns += waits.behind_batch_ns;
        self.runq.after_wakeup.present += &waits.after_wakeup;
        self.runq.after_preemption.present += &waits.after_preemption;
    }
}

#[derive(Default)]
pub struct CgroupTotals {
    totals: IdMap<Totals>,
    /// Waits that a cgroup and its ancestors have yet to be given. Siblings thus climb the tree as one.
    for_ancestors: IdMap<Runq<Histogram>>,
    /// What the kernel's entries held when they were last read.
    last_io: HashMap<(Id, Device, u32), Io<Histogram>>,
    last_traffic: IdMap<TrafficCounts>,
}

/// Brings a reading up to the kernel's histogram, and returns what that has added.
fn advance(last: &mut Histogram, kernel: &intf::histogram) -> Histogram {
    let delta = last.growth_to(kernel);
    *last += &delta;
    delta
}

impl CgroupTotals {
    pub fn of(&self, id: Id) -> Option<&Totals> {
        self.totals.get(&id)
    }

    /// Adds all that the probes have counted since the last update.
    pub fn update(&mut self, probes: &mut Probes, watcher: &mut Watcher) -> Result<()> {
        watcher.sync();
        let tree = watcher.tree();
        let outcome = probes.for_all(tree, |id, counts| self.add(tree, id, Some(id), counts));
        self.add_to_ancestors(tree);
        outcome?;
        self.totals.retain(|&id, _| tree.contains(id));
        if probes.has_removed() { self.add_removed(probes, watcher) } else { Ok(()) }
    }

    /// Adds only the counts of removed cgroups, and frees their entries in the kernel.
    pub fn add_removed(&mut self, probes: &mut Probes, watcher: &mut Watcher) -> Result<()> {
        let keys = probes.keys();
        watcher.sync();
        let tree = watcher.tree();
        let outcome = probes
            .take_removed(keys, tree, |id, ancestor, counts| self.add(tree, id, ancestor, counts));
        self.add_to_ancestors(tree);
        outcome?;
        self.forget_removed(tree);
        Ok(())
    }

    /// Adds what is new in one cgroup's entry to `lowest` and each of its ancestors.
    fn add(&mut self, tree: &Tree, id: Id, lowest: Option<Id>, counts: Counts) {
        let targets = lowest.into_iter().flat_map(|id| tree.ancestry(id)).map(|node| node.id);
        match counts {
            Counts::Runq(waits) => lowest.into_iter().for_each(|id| self.add_runq(tree, id, waits)),
            Counts::Io(key, stats) => self.add_io(key, stats, targets),
            Counts::Traffic(counts) => self.add_traffic(id, counts, targets),
        }
    }

    fn add_runq(&mut self, tree: &Tree, id: Id, waits: &Runq<Histogram>) {
        if waits.after_wakeup.is_empty() && waits.after_preemption.is_empty() {
            return;
        }
        self.totals.entry(id).or_default().add_runq(waits);
        if let Some(parent) = tree.get(id).and_then(|node| node.parent) {
            let sum = self.for_ancestors.entry(parent).or_default();
            sum.behind_batch_ns += waits.behind_batch_ns;
            sum.after_wakeup += &waits.after_wakeup;
            sum.after_preemption += &waits.after_preemption;
        }
    }

    fn add_to_ancestors(&mut self, tree: &Tree) {
        for (parent, waits) in self.for_ancestors.drain() {
            for node in tree.ancestry(parent) {
                self.totals.entry(node.id).or_default().add_runq(&waits);
            }
        }
    }

    fn add_io(
        &mut self,
        key: &intf::io_key,
        stats: &intf::io_stats,
        targets: impl Iterator<Item = Id>,
    ) {
        let device = (text::from_c(&key.device), bpf::direction_of(key));
        let last = self.last_io.entry((key.cgroup_id, device.clone(), key.shard)).or_default();
        let bytes = stats.bytes.wrapping_sub(std::mem::replace(&mut last.bytes, stats.bytes));
        let whole = advance(&mut last.whole, &stats.whole);
        let queued = advance(&mut last.queued, &stats.queued);
        let on_device = advance(&mut last.on_device, &stats.on_device);
        let is_new = bytes > 0 || !(whole.is_empty() && queued.is_empty() && on_device.is_empty());
        for target in targets.filter(|_| is_new) {
            let sum = self.totals.entry(target).or_default().io.entry(device.clone()).or_default();
            sum.bytes += bytes;
            sum.whole.present += &whole;
            sum.queued.present += &queued;
            sum.on_device.present += &on_device;
        }
    }

    /// A count starts again from nothing if the probe is turned off and on.
    fn add_traffic(&mut self, id: Id, now: TrafficCounts, targets: impl Iterator<Item = Id>) {
        let before = self.last_traffic.insert(id, now).unwrap_or_default();
        let delta = |now: u64, before| now.checked_sub(before).unwrap_or(now);
        for target in targets.filter(|_| before != now) {
            let sum = &mut self.totals.entry(target).or_default().traffic;
            sum.bytes.sent += delta(now.bytes.sent, before.bytes.sent);
            sum.bytes.received += delta(now.bytes.received, before.bytes.received);
            sum.retransmits += delta(now.retransmits, before.retransmits);
        }
    }

    /// Call it only once the entries of removed cgroups have been taken from the kernel.
    fn forget_removed(&mut self, tree: &Tree) {
        self.totals.retain(|&id, _| tree.contains(id));
        self.last_traffic.retain(|&id, _| tree.contains(id));
        self.last_io.retain(|&(id, ..), _| tree.contains(id));
    }

    pub fn start_window(&mut self) {
        for Totals { runq, io, .. } in self.totals.values_mut() {
            let io =
                io.values_mut().flat_map(|io| [&mut io.whole, &mut io.queued, &mut io.on_device]);
            io.chain([&mut runq.after_wakeup, &mut runq.after_preemption])
                .for_each(Delays::start_window);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::histogram::kernel_histogram;

    fn waits(samples: &[u64]) -> Runq<Histogram> {
        let after_wakeup = Histogram::default().growth_to(&kernel_histogram(samples));
        Runq { after_wakeup, ..Runq::default() }
    }

    /// In all, in the present window, and in the one before.
    fn totals(sums: &CgroupTotals, id: Id) -> [u64; 3] {
        let Delays { present, previous, earlier } = &sums.of(id).unwrap().runq.after_wakeup;
        [earlier.total_ns() + present.total_ns(), present.total_ns(), previous.total_ns()]
    }

    #[test]
    fn each_ancestor_counts_a_wait_once_and_keeps_it_when_the_cgroup_goes() {
        let mut sums = CgroupTotals::default();
        let tree = Tree::of(&["/a/x", "/a/y"]);
        let [a, x, y] = ["/a", "/a/x", "/a/y"].map(|path| tree.id_of(path));
        for (id, ns) in [(x, 100), (y, 20), (a, 3)] {
            sums.add_runq(&tree, id, &waits(&[ns]));
        }
        sums.add_to_ancestors(&tree);
        assert_eq!([tree.root(), a, x, y].map(|id| totals(&sums, id)[0]), [123, 123, 100, 20]);
        sums.forget_removed(&Tree::of(&["/a"]));
        assert!(sums.of(x).is_none());
        assert_eq!(totals(&sums, a)[0], 123);
    }

    #[test]
    fn old_waits_leave_the_recent_windows_but_not_the_total() {
        let mut sums = CgroupTotals::default();
        sums.add_runq(&Tree::of(&[]), 1, &waits(&[100]));
        sums.start_window();
        sums.add_runq(&Tree::of(&[]), 1, &waits(&[20]));
        assert_eq!(totals(&sums, 1), [120, 20, 100]);
        sums.start_window();
        assert_eq!(totals(&sums, 1), [120, 0, 20]);
    }
}
