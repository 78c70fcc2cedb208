//! The cgroups of a status.

use std::collections::HashMap;

use giveway_api::{
    Bucket, Cgroup, Class, Delay, DeviceIo, Io, Origin, RunQueue, Throttling, Traffic,
};

use crate::agent::snapshot::Sampler;
use crate::agent::totals::{CgroupTotals, Delays, Totals};
use crate::kernel::View;
use crate::kernel::histogram::Histogram;
use crate::model::{Assignment, Classes, Id, Node, Tree};
use crate::resources::cpu::Cpu;
use crate::text::unicode;
use crate::wire;

pub struct Listing<'a> {
    pub tree: &'a Tree,
    pub classes: &'a Classes,
    pub cpu: &'a Cpu,
    pub totals: &'a CgroupTotals,
    pub sampler: &'a Sampler,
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
    /// This service and the tops of batch, with their histograms.
    Trial(Id),
}

/// Bounds the number of series, however many cgroups a host has.
const CGROUPS_WITH_METRICS_MAX: usize = 256;

impl<'a> Listing<'a> {
    pub fn new(
        view: View<'a>,
        cpu: &'a Cpu,
        totals: &'a CgroupTotals,
        sampler: &'a Sampler,
        detail: Detail,
    ) -> Self {
        let (View { tree, classes, .. }, throttles) = (view, cpu.scheduler.throttles());
        Listing { tree, classes, cpu, totals, sampler, throttles, detail }
    }

    pub fn cgroups(&self) -> Vec<Cgroup> {
        let unused = Totals::default();
        let describe = |node: &Node| {
            let assignment = self.classes.of(node.id);
            let totals = self.totals.of(node.id).unwrap_or(&unused);
            wire!(Cgroup {
                path: unicode(&node.path),
                id: node.id,
                name: node.title().cloned(),
                class: assignment.class,
                origin: assignment.origin,
                warning: self.warning(node),
                usage: self.sampler.usage_of(node.id),
                runq: self.run_queue(totals),
                io: self.io(totals),
                network: wire!(Traffic {
                    sent_bytes: totals.traffic.bytes.sent,
                    received_bytes: totals.traffic.bytes.received,
                    retransmits: totals.traffic.retransmits
                }),
                throttling: self.throttles.get(&node.id).cloned(),
            })
        };
        match self.detail {
            Detail::Metrics => self.with_metrics().into_iter().map(describe).collect(),
            Detail::Trial(service) => {
                let ids = [&service].into_iter().chain(&self.classes.all_batch_roots);
                ids.filter_map(|&id| self.tree.get(id)).map(describe).collect()
            }
            _ => self.tree.iter().map(describe).collect(),
        }
    }

    fn warning(&self, node: &Node) -> Option<String> {
        let missing =
            self.cpu.fallback.problem(node.id).map(|why| format!("it has no cpu.idle: {why}"));
        let parent =
            node.path.parent().filter(|_| self.classes.fallback_falls_short(node)).map(unicode);
        missing.or(parent
            .map(|parent| format!("cpu.idle alone does not protect services outside {parent}")))
    }

    /// The root, then cgroups with a class of their own, services first, then throttled ones, then named
    /// and limited ones.
    fn with_metrics(&self) -> Vec<&Node> {
        let rank = |node: &Node| match self.classes.of(node.id) {
            _ if node.parent.is_none() => Some(0),
            Assignment { class, origin: Origin::Label | Origin::Rule } => {
                Some(1 + u8::from(class != Class::Latency))
            }
            _ => match self.throttles.get(&node.id) {
                Some(counts) if counts.throttled_periods > 0 => Some(3),
                counts => (node.title().is_some() || counts.is_some()).then_some(4),
            },
        };
        let mut nodes: Vec<_> = self.tree.iter().filter(|node| rank(node).is_some()).collect();
        nodes.sort_by_cached_key(|node| (rank(node), node.id));
        nodes.truncate(CGROUPS_WITH_METRICS_MAX);
        nodes
    }

    fn run_queue(&self, Totals { runq, .. }: &Totals) -> RunQueue {
        wire!(RunQueue {
            all: self.delay(&[&runq.after_wakeup, &runq.after_preemption]),
            behind_batch_ns: runq.behind_batch_ns,
            after_wakeup: self.delay(&[&runq.after_wakeup]),
            after_preemption: self.delay(&[&runq.after_preemption]),
        })
    }

    fn io(&self, totals: &Totals) -> Io {
        let devices = totals.io.iter().map(|((device, direction), io)| {
            wire!(DeviceIo {
                device: device.clone(),
                direction: *direction,
                bytes: io.bytes,
                all: self.delay(&[&io.whole]),
                queued: self.delay(&[&io.queued]),
                on_device: self.delay(&[&io.on_device]),
            })
        });
        wire!(Io {
            all: self.delay(&Vec::from_iter(totals.io.values().map(|io| &io.whole))),
            bytes: totals.io.values().map(|io| io.bytes).sum(),
            devices: devices.collect(),
        })
    }

    /// The sum of these. Its percentiles are those of the two recent windows.
    fn delay(&self, parts: &[&Delays]) -> Delay {
        let all: Histogram = parts.iter().flat_map(|part| [&part.earlier, &part.present]).sum();
        let recent: Histogram = parts.iter().flat_map(|part| [&part.present, &part.previous]).sum();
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
