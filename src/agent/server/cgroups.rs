//! The cgroups of a status.

use std::collections::HashMap;

use giveway_api::{
    Bucket, Cgroup, Class, Delay, DeviceIo, Io, Origin, RunQueue, Throttling, Traffic,
};

use crate::act::IdleFallback;
use crate::kernel::histogram::Histogram;
use crate::model::{Assignment, Classes, Id, Node, Tree};
use crate::sense::{Account, Ledger, Sensor, Series};
use crate::text::unicode;
use crate::wire;

pub struct Listing<'a> {
    pub tree: &'a Tree,
    pub classes: &'a Classes,
    pub net: &'a IdleFallback,
    pub ledger: &'a Ledger,
    pub sensor: &'a Sensor,
    pub throttles: HashMap<Id, Throttling>,
    pub detail: Detail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    /// Every cgroup.
    Totals,
    /// Every cgroup, with its histograms.
    Histograms,
    /// The cgroups that have metrics, with their histograms.
    Metrics,
}

/// Bounds the number of series, however many cgroups a host has.
const CGROUPS_WITH_METRICS_MAX: usize = 256;

/// A histogram since the start, and those of the two recent windows.
type Strand<'a> = [&'a Histogram; 3];

fn strand<const N: usize>(series: &Series<N>, index: usize) -> Strand<'_> {
    [&series.all, &series.recent[0], &series.recent[1]].map(|counts| &counts.delays[index])
}

impl Listing<'_> {
    pub fn cgroups(&self) -> Vec<Cgroup> {
        let unused = Account::default();
        let describe = |node: &Node| {
            let assignment = self.classes.of(node.id);
            let account = self.ledger.account(node.id).unwrap_or(&unused);
            let [sent, received, resent] = account.traffic;
            wire!(Cgroup {
                path: unicode(&node.path),
                id: node.id,
                name: node.name.clone(),
                class: assignment.class,
                origin: assignment.origin,
                warning: self.warning(node),
                usage: self.sensor.usage_of(node.id),
                runq: self.run_queue(&account.runq),
                io: self.io(account),
                network: wire!(Traffic {
                    sent_bytes: sent,
                    received_bytes: received,
                    retransmits: resent
                }),
                throttling: self.throttles.get(&node.id).cloned(),
            })
        };
        match self.detail {
            Detail::Metrics => self.with_metrics().into_iter().map(describe).collect(),
            _ => self.tree.iter().map(describe).collect(),
        }
    }

    fn warning(&self, node: &Node) -> Option<String> {
        let missing = self.net.problem(node.id).map(|why| format!("it has no cpu.idle: {why}"));
        let parent =
            node.path.parent().filter(|_| self.classes.fallback_falls_short(node)).map(unicode);
        missing.or(parent
            .map(|parent| format!("cpu.idle alone does not protect services outside {parent}")))
    }

    /// The root, then cgroups with a class of their own, services first, then named and limited ones.
    fn with_metrics(&self) -> Vec<&Node> {
        let rank = |node: &Node| match self.classes.of(node.id) {
            _ if node.parent.is_none() => Some(0),
            Assignment { class, origin: Origin::Label | Origin::Rule } => {
                Some(1 + u8::from(class != Class::Latency))
            }
            _ => (node.name.is_some() || self.throttles.contains_key(&node.id)).then_some(3),
        };
        let mut nodes: Vec<_> = self.tree.iter().filter(|node| rank(node).is_some()).collect();
        nodes.sort_by_cached_key(|node| (rank(node), node.id));
        nodes.truncate(CGROUPS_WITH_METRICS_MAX);
        nodes
    }

    fn run_queue(&self, series: &Series<2>) -> RunQueue {
        let (wakeup, preemption) = (strand(series, 0), strand(series, 1));
        wire!(RunQueue {
            all: self.delay(&[wakeup, preemption]),
            behind_batch_ns: series.all.amount,
            after_wakeup: self.delay(&[wakeup]),
            after_preemption: self.delay(&[preemption]),
        })
    }

    fn io(&self, account: &Account) -> Io {
        let devices = account.io.iter().map(|((device, direction), series)| {
            wire!(DeviceIo {
                device: device.clone(),
                direction: *direction,
                bytes: series.all.amount,
                all: self.delay(&[strand(series, 0)]),
                queued: self.delay(&[strand(series, 1)]),
                on_device: self.delay(&[strand(series, 2)]),
            })
        });
        let wholes: Vec<_> = account.io.values().map(|series| strand(series, 0)).collect();
        wire!(Io {
            all: self.delay(&wholes),
            bytes: account.io.values().map(|series| series.all.amount).sum(),
            devices: devices.collect(),
        })
    }

    fn delay(&self, strands: &[Strand]) -> Delay {
        let all: Histogram = strands.iter().map(|strand| strand[0]).sum();
        let recent: Histogram = strands.iter().flat_map(|strand| [strand[1], strand[2]]).sum();
        let buckets =
            all.buckets().filter(|_| self.detail != Detail::Totals).map(|(bounds, count)| {
                wire!(Bucket { from_ns: bounds.start, below_ns: bounds.end, count: count })
            });
        wire!(Delay {
            count: all.count(),
            total_ns: all.total_ns(),
            p50_ns: recent.quantile(0.5),
            p99_ns: recent.quantile(0.99),
            histogram: buckets.collect(),
        })
    }
}
