//! Turns the kernel's counts for single cgroups into totals for subtrees.

use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;

use giveway_api::Direction;

use super::traffic::Totals;
use crate::kernel::bpf::intf;
use crate::kernel::histogram::Histogram;
use crate::model::{Id, Tree};

pub type Device = (String, Direction);

/// Some delays, and one amount that goes with them.
#[derive(Clone, Debug, PartialEq)]
pub struct Counts<const N: usize> {
    pub amount: u64,
    pub delays: [Histogram; N],
}

impl<const N: usize> Default for Counts<N> {
    fn default() -> Self {
        Counts { amount: 0, delays: std::array::from_fn(|_| Histogram::default()) }
    }
}

impl<const N: usize> AddAssign<&Counts<N>> for Counts<N> {
    fn add_assign(&mut self, other: &Counts<N>) {
        self.amount = self.amount.wrapping_add(other.amount);
        self.delays.iter_mut().zip(&other.delays).for_each(|(own, more)| *own += more);
    }
}

impl<const N: usize> Counts<N> {
    /// Catches up with the kernel, and returns the gain if there was one.
    fn advance(&mut self, amount: u64, delays: [&intf::histogram; N]) -> Option<Counts<N>> {
        let gain = Counts {
            amount: amount.wrapping_sub(self.amount),
            delays: std::array::from_fn(|i| self.delays[i].growth_to(delays[i])),
        };
        *self += &gain;
        (gain != Counts::default()).then_some(gain)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Series<const N: usize> {
    pub all: Counts<N>,
    /// The present window and the one before it.
    pub recent: [Counts<N>; 2],
}

impl<const N: usize> Series<N> {
    fn add(&mut self, gain: &Counts<N>) {
        self.all += gain;
        self.recent[0] += gain;
    }

    fn start_window(&mut self) {
        self.recent[1] = std::mem::take(&mut self.recent[0]);
    }
}

/// A cgroup's totals, with those of its descendants.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// Waits after a wake-up and after a preemption. The amount is the time spent behind batch.
    pub runq: Series<2>,
    /// Whole, queued and on the device. The amount is bytes.
    pub io: BTreeMap<Device, Series<3>>,
    pub traffic: Totals,
}

#[derive(Default)]
pub struct Ledger {
    accounts: HashMap<Id, Account>,
    /// What the kernel's entries held when they were last read.
    runq_read: HashMap<Id, Counts<2>>,
    io_read: HashMap<(Id, Device), Counts<3>>,
    traffic_read: HashMap<Id, Totals>,
}

impl Ledger {
    pub fn account(&self, id: Id) -> Option<&Account> {
        self.accounts.get(&id)
    }

    /// Credits what is new in one cgroup's entry to each of `heirs`.
    pub fn post_runq(&mut self, id: Id, stats: &intf::runq_stats, heirs: &[Id]) {
        let delays = [&stats.after_wakeup, &stats.after_preemption];
        let read = self.runq_read.entry(id).or_default();
        let Some(gain) = read.advance(stats.behind_batch_ns, delays) else { return };
        for &heir in heirs {
            self.accounts.entry(heir).or_default().runq.add(&gain);
        }
    }

    /// As `post_runq`.
    pub fn post_io(&mut self, id: Id, device: &Device, stats: &intf::io_stats, heirs: &[Id]) {
        let delays = [&stats.whole, &stats.queued, &stats.on_device];
        let read = self.io_read.entry((id, device.clone())).or_default();
        let Some(gain) = read.advance(stats.bytes, delays) else { return };
        for &heir in heirs {
            let account = self.accounts.entry(heir).or_default();
            account.io.entry(device.clone()).or_default().add(&gain);
        }
    }

    /// As `post_runq`. A count starts again from nothing if the probe is turned off and on.
    pub fn post_traffic(&mut self, id: Id, totals: Totals, heirs: &[Id]) {
        let before = self.traffic_read.insert(id, totals).unwrap_or_default();
        for &heir in heirs.iter().filter(|_| before != totals) {
            for (index, sum) in
                self.accounts.entry(heir).or_default().traffic.iter_mut().enumerate()
            {
                *sum += totals[index].checked_sub(before[index]).unwrap_or(totals[index]);
            }
        }
    }

    /// Forgets removed cgroups. Call it once their entries have been taken from the kernel.
    pub fn close_removed(&mut self, tree: &Tree) {
        self.accounts.retain(|&id, _| tree.contains(id));
        self.runq_read.retain(|&id, _| tree.contains(id));
        self.traffic_read.retain(|&id, _| tree.contains(id));
        self.io_read.retain(|&(id, _), _| tree.contains(id));
    }

    pub fn start_window(&mut self) {
        for account in self.accounts.values_mut() {
            account.runq.start_window();
            account.io.values_mut().for_each(Series::start_window);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::histogram::kernel_histogram;

    fn waits(samples: &[u64]) -> intf::runq_stats {
        intf::runq_stats {
            label_generation: 0,
            class: 0,
            unused: 0,
            behind_batch_ns: 0,
            after_wakeup: kernel_histogram(samples),
            after_preemption: kernel_histogram(&[]),
        }
    }

    fn totals(ledger: &Ledger, id: Id) -> [u64; 3] {
        let Series { all, recent: [present, before] } = &ledger.account(id).unwrap().runq;
        [all, present, before].map(|counts| counts.delays[0].total_ns())
    }

    #[test]
    fn a_parent_keeps_the_counts_of_a_removed_child_once() {
        let mut ledger = Ledger::default();
        ledger.post_runq(2, &waits(&[100]), &[2, 1]);
        ledger.post_runq(2, &waits(&[100, 20]), &[1]);
        ledger.close_removed(&Tree::of(&[]));
        assert!(ledger.account(2).is_none());
        assert_eq!(totals(&ledger, 1)[0], 120);

        // Its last task was still exiting, and has made a new entry.
        ledger.post_runq(2, &waits(&[3]), &[1]);
        assert_eq!(totals(&ledger, 1)[0], 123);
    }

    #[test]
    fn old_waits_leave_the_recent_windows_but_not_the_total() {
        let mut ledger = Ledger::default();
        ledger.post_runq(1, &waits(&[100]), &[1]);
        ledger.start_window();
        ledger.post_runq(1, &waits(&[100, 20]), &[1]);
        assert_eq!(totals(&ledger, 1), [120, 20, 100]);
        ledger.start_window();
        assert_eq!(totals(&ledger, 1), [120, 0, 20]);
    }
}
