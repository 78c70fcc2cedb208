//! Network bandwidth. The policy gives batch a floor and a ceiling on each link. Between them a BPF
//! program, the shaper, follows the other traffic within milliseconds.

mod collect;
pub mod config;
mod enforce;
mod links;
pub mod metrics;
mod pacing;
pub mod policy;
mod shaper;
#[cfg(test)]
mod tests;

use anyhow::Result;
use giveway_api::Protection;

use crate::engine::protection::{any_of, enabled, protection, unless};
use crate::engine::{Host, Resource, Settings, Sources};
use crate::kernel::worker::Periodic;
use crate::kernel::{Journal, Probes, View};
use crate::model::snapshot::Link;
use crate::model::{Failure, Plan, Snapshot};
use crate::text::rate;
use config::NetworkConfig;
use links::Uplink;

const NETWORK: &str = "network";

pub struct Network {
    /// Asking a driver for its speed can wait on a lock of the whole network stack.
    uplinks: Periodic<Uplinks>,
    collector: collect::Collector,
    shaper: enforce::ShaperManager,
}

/// The links to protect, or why there are none.
type Uplinks = Result<Vec<Uplink>, String>;

fn find_uplinks(config: &NetworkConfig) -> Uplinks {
    enabled(config.enabled, "network.enabled")?;
    let found = Some(links::find(links::DEVICES.as_ref(), config)).filter(|all| !all.is_empty());
    found.ok_or("no physical link is up, and [[network.link]] can name another".into())
}

fn describe(uplinks: Uplinks) -> Protection {
    let describe = |Uplink { name, rate: known, is_paced }| match known {
        Ok(bytes) if is_paced => Ok(format!("{name} at {}", rate(bytes))),
        Ok(bytes) => Ok(format!("{name} at {}, by early drops", rate(bytes))),
        Err(why) => Err(format!("not {name}: {why}")),
    };
    protection(NETWORK, uplinks.and_then(|all| any_of(all.into_iter().map(describe))))
}

pub fn protections(config: &NetworkConfig) -> Vec<Protection> {
    vec![describe(find_uplinks(config))]
}

impl Network {
    pub fn new(config: &NetworkConfig) -> Result<Network> {
        let (collector, shaper) = (Default::default(), enforce::ShaperManager::new()?);
        let uplinks = Periodic::start("giveway-links", find_uplinks(config))?;
        Ok(Network { uplinks, collector, shaper })
    }
}

impl Resource for Network {
    fn probe(&self) -> Vec<Protection> {
        let failure = self.shaper.failure.as_ref();
        vec![unless(describe(self.uplinks.get()), failure.map(|failure| &failure.cause))]
    }

    fn configure(&mut self, config: &Settings, probes: &mut Probes) {
        self.uplinks.expire();
        if probes.measure_traffic(config.section::<NetworkConfig>().enabled) {
            self.shaper.flows = probes.flows().map(Into::into);
        }
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        let (config, mut traffic) =
            (sources.config.section::<NetworkConfig>(), self.shaper.take_traffic());
        self.uplinks.refresh(config, find_uplinks);
        let collected = config.enabled.then(|| self.collector.collect(sources, &mut snapshot.jobs));
        if collected.and_then(|outcome| snapshot.unless_missing(NETWORK, outcome)).is_some() {
            let link = |Uplink { name, rate, is_paced }| {
                let lanes = traffic.remove(&name).unwrap_or_default();
                Some(Link { name, rate_bytes: rate.ok()?, is_paced, lanes })
            };
            snapshot.links = self.uplinks.get().into_iter().flatten().filter_map(link).collect();
        }
    }

    fn recover(&mut self, _: &mut Host) {
        self.shaper.may_be_any = pacing::exists();
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        if host.is_due() {
            self.shaper.reconcile(plan.limits.network.as_ref(), host.timeout);
        }
        Vec::from_iter(self.shaper.failure.clone())
    }

    fn free_jobs(_: View, _: &mut Journal) -> Result<()> {
        pacing::remove()
    }
}
