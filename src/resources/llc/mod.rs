//! The last-level cache and memory bandwidth. Batch's threads join a resctrl group, whose share
//! narrows while a service's cycles for each instruction are high.

mod collect;
pub mod config;
mod enforce;
pub mod metrics;
pub mod policy;
pub mod resctrl;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use giveway_api::{Class, Protection};
use tracing::warn;

use crate::engine::protection::{enabled, protection, unless};
use crate::engine::{Host, Resource, Settings, Sources};
use crate::kernel::worker::Periodic;
use crate::kernel::{Journal, Probes, View};
use crate::model::{CacheLimit, Failure, Plan, Snapshot, Step};
use config::CacheConfig;
use enforce::CacheGroup;
use resctrl::Resctrl;

pub struct Llc {
    protections: Periodic<Vec<Protection>>,
    collector: collect::Collector,
    group: CacheGroup,
    failure: Option<Failure>,
}

pub fn protections(config: &CacheConfig) -> Vec<Protection> {
    let read = |()| Resctrl::read(&config.path).map_err(|error| format!("{error:#}"));
    let resctrl = enabled(config.enabled, "cache.enabled").and_then(read);
    vec![protection("cache", resctrl.map(|resctrl| resctrl.names().join(", ")))]
}

impl Llc {
    pub fn new(config: &CacheConfig) -> Result<Llc> {
        let (collector, group, failure) = Default::default();
        let protections = Periodic::start("giveway-resctrl", protections(config))?;
        Ok(Llc { protections, collector, group, failure })
    }
}

fn reconcile_group(group: &mut CacheGroup, view: View, wanted: Option<&CacheLimit>) -> Result<()> {
    let batch = view.tree.iter().filter(|node| view.classes.of(node.id).class == Class::Batch);
    let threads = || {
        batch
            .flat_map(|node| view.mount.dir(&node.path).threads())
            .map(i32::cast_unsigned)
            .collect()
    };
    group.reconcile(view.mount.root(), wanted, threads).context("cannot use resctrl")
}

impl Resource for Llc {
    fn probe(&self) -> Vec<Protection> {
        let cause = self.failure.as_ref().map(|failure| &failure.cause);
        self.protections.get().into_iter().map(|known| unless(known, cause)).collect()
    }

    fn configure(&mut self, _: &Settings, _: &mut Probes) {
        self.protections.expire();
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        let config = sources.config.section();
        self.protections.refresh(config, protections);
        let is_usable = config.enabled && self.protections.get().iter().all(|known| known.active);
        snapshot.cache = is_usable.then(|| self.collector.read(&config.path));
    }

    fn recover(&mut self, host: &mut Host) {
        self.group.recover(host.view.mount.root()).unwrap_or_else(|error| warn!("{error:#}"));
    }

    /// It reads every thread of batch, so it is not repeated for each change of classes.
    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        if host.is_due() {
            let outcome = reconcile_group(&mut self.group, host.view, plan.limits.cache.as_ref());
            self.failure = outcome.err().map(|error| Failure::new(Step::Cache, &error));
        }
        Vec::from_iter(self.failure.clone())
    }

    fn free_jobs(view: View, _: &mut Journal) -> Result<()> {
        let mut group = CacheGroup::default();
        group.recover(view.mount.root())?;
        reconcile_group(&mut group, view, None)
    }
}
