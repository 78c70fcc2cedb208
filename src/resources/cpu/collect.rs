//! Each service's waits for a CPU in the last second, its own series, and whether it ran out of quota.

use anyhow::Result;

use super::app_signal::AppSignals;
use crate::engine::Sources;
use crate::kernel::runq::Waits;
use crate::model::snapshot::RunqDelay;
use crate::model::{IdMap, IdSet, Snapshot};
use crate::workloads::Workload;

#[derive(Default)]
pub struct Collector {
    /// By service. It is kept between rounds only for its memory.
    waits: IdMap<Waits>,
    apps: AppSignals,
}

impl Collector {
    /// `throttled` has the cgroups that giveway's scheduler has throttled since the last snapshot.
    pub fn collect(&mut self, sources: &Sources, throttled: &IdSet, snapshot: &mut Snapshot) {
        let has_waits = snapshot.unless_missing("runq", self.add_up_waits(sources)).is_some();
        let limited = limited_services(sources, throttled);
        let signal_of =
            |service: &Workload| sources.config.service(&*service.path)?.signal.as_ref();
        let signals = Vec::from_iter(sources.workloads.services.iter().map(signal_of));
        self.apps.take_samples(&Vec::from_iter(signals.iter().copied().flatten()));
        for (service, signal) in snapshot.services.iter_mut().zip(signals) {
            service.runq =
                has_waits.then(|| self.waits.get_mut(&service.id).map(take).unwrap_or_default());
            service.hit_own_limit = limited.contains(&service.id);
            match signal.map_or(Ok(None), |signal| self.apps.reading(signal)) {
                Ok(value) => service.app = value,
                Err(why) => _ = snapshot.missing.insert(format!("signal of {}", service.path), why),
            }
        }
    }

    fn add_up_waits(&mut self, sources: &Sources) -> Result<()> {
        let workloads = sources.workloads;
        if self.waits.len() > workloads.services.len() {
            self.waits.retain(|&id, _| workloads.owner(id).service == Some(id));
        }
        sources.probes.take_waits(|id, own| {
            let Some(service) = workloads.owner(id).service else { return };
            let sum = self.waits.entry(service).or_default();
            sum.behind_batch_ns += own.behind_batch_ns;
            sum.delays += &own.delays;
        })
    }
}

fn take(waits: &mut Waits) -> RunqDelay {
    let summary = RunqDelay {
        count: waits.delays.count(),
        total_ns: waits.delays.total_ns(),
        behind_batch_ns: waits.behind_batch_ns,
        p99_ns: waits.delays.quantile(0.99),
    };
    waits.clear();
    summary
}

/// The services that have run into a `cpu.max`, under either scheduler.
fn limited_services(sources: &Sources, throttled: &IdSet) -> IdSet {
    let Sources { view, workloads, stats, .. } = sources;
    let entries = stats.iter().flat_map(|stats| stats.entries());
    let by_kernel = entries.filter(|(_, it)| it.delta(|row| row.throttled_periods) > Some(0));
    let limited = by_kernel.map(|(id, _)| id).chain(throttled.iter().copied());
    let below = limited.flat_map(|id| view.tree.subtree(id));
    below.filter_map(|node| workloads.owner(node.id).service).collect()
}
