//! Each service's waits for a CPU in the last second, its own series, and whether it ran out of quota.

use anyhow::Result;

use super::app_signal::AppSignals;
use crate::engine::Sources;
use crate::kernel::histogram::Buckets;
use crate::model::snapshot::RunqDelay;
use crate::model::{IdMap, IdSet, Snapshot};

#[derive(Default)]
pub struct Collector {
    /// What the kernel had counted for each cgroup at the last snapshot.
    runq: IdMap<Box<Buckets>>,
    apps: AppSignals,
}

impl Collector {
    /// `throttled` has the cgroups that giveway's scheduler has throttled since the last snapshot.
    pub fn collect(&mut self, sources: &Sources, throttled: &IdSet, snapshot: &mut Snapshot) {
        let mut delays = snapshot.unless_missing("runq", self.runq_delays(sources));
        let limited = limited_services(sources, throttled);
        let signals = sources.workloads.services.iter();
        let signals =
            Vec::from_iter(signals.map(|node| sources.config.service(&node.path)?.signal.as_ref()));
        self.apps.take_samples(&Vec::from_iter(signals.iter().copied().flatten()));
        for (service, signal) in snapshot.services.iter_mut().zip(signals) {
            service.runq = delays.as_mut().map(|all| all.remove(&service.id).unwrap_or_default());
            service.hit_own_limit = limited.contains(&service.id);
            match signal.map_or(Ok(None), |signal| self.apps.reading(signal)) {
                Ok(value) => service.app = value,
                Err(why) => _ = snapshot.missing.insert(format!("signal of {}", service.path), why),
            }
        }
    }

    /// For each service that has waited.
    fn runq_delays(&mut self, sources: &Sources) -> Result<IdMap<RunqDelay>> {
        let (workloads, mut deltas) = (sources.workloads, IdMap::<Box<Buckets>>::default());
        deltas.reserve(workloads.services.len());
        self.runq.retain(|&id, _| workloads.owner(id).service.is_some());
        sources.probes.for_each_runq(sources.view.tree, |id, stats| {
            let Some(service) = workloads.owner(id).service else { return };
            let (kernel, behind_ns) =
                ([&stats.after_wakeup, &stats.after_preemption], stats.behind_batch_ns);
            match self.runq.get_mut(&id) {
                Some(last) => last.advance(kernel, behind_ns, deltas.entry(service).or_default()),
                // What it holds may be from long before it was a service.
                None => self.runq.entry(id).or_default().advance(
                    kernel,
                    behind_ns,
                    &mut Buckets::default(),
                ),
            }
        })?;
        let summarise = |delta: &Buckets| RunqDelay {
            count: delta.count(),
            total_ns: delta.total_ns,
            behind_batch_ns: delta.amount,
            p99_ns: delta.p99_ns(),
        };
        Ok(deltas.iter().map(|(&id, delta)| (id, summarise(delta))).collect())
    }
}

/// The services that have run into a `cpu.max`, under either scheduler.
fn limited_services(sources: &Sources, throttled: &IdSet) -> IdSet {
    let Sources { view, workloads, stats, .. } = sources;
    let periods = |id| stats.and_then(|stats| stats.of(id)?.delta(|row| row.throttled_periods));
    let limited =
        workloads.owners.keys().filter(|&&id| throttled.contains(&id) || periods(id) > Some(0));
    let below = limited.flat_map(|&id| view.tree.subtree(id));
    below.filter_map(|node| workloads.owner(node.id).service).collect()
}
