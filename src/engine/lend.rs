//! What the node offers: it falls at once, and grows slowly.

use giveway_api::Budget;
use serde::{Deserialize, Serialize};

use super::predict::Predictor;
use super::settings::LendingConfig;
use crate::model::snapshot::Cpu;
use crate::model::{Plan, Snapshot};
use crate::wire;

/// The offer takes this long to grow by the whole capacity.
const GROWTH_SECONDS: f64 = 300.0;
/// A longer gap between snapshots earns no more growth.
const GAP_SECONDS_MAX: f64 = 60.0;

/// What outlasts a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DemandHistory {
    cpu: Predictor,
    memory: Predictor,
    offered: Offered,
}

/// What was last offered. Format 1 of the history stores it as a list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "(f64, f64)", into = "(f64, f64)")]
struct Offered {
    cpu_millis: f64,
    memory_bytes: f64,
}

impl From<(f64, f64)> for Offered {
    fn from((cpu_millis, memory_bytes): (f64, f64)) -> Self {
        Offered { cpu_millis, memory_bytes }
    }
}

impl From<Offered> for (f64, f64) {
    fn from(offered: Offered) -> Self {
        (offered.cpu_millis, offered.memory_bytes)
    }
}

impl DemandHistory {
    pub fn lend(&mut self, snapshot: &Snapshot, config: &LendingConfig, plan: &mut Plan) {
        let Offered { cpu_millis: cpu_offered, memory_bytes: memory_offered } = &mut self.offered;
        let budget = |predictor: &mut Predictor, offered: &mut f64, terms: Terms| {
            let Terms { capacity, online, reserve, cushion, margin } = terms;
            let predicted =
                predictor.predict(snapshot.at_unix_ms, snapshot.seconds(), online, cushion) as f64
                    * (1.0 + margin);
            let spare = capacity.saturating_sub(reserve).saturating_sub(predicted.ceil() as u64);
            let growth = capacity as f64 * snapshot.seconds().min(GAP_SECONDS_MAX) / GROWTH_SECONDS;
            *offered = (offered.max(0.0) + growth).min(spare as f64 * predictor.confidence());
            wire!(Budget {
                capacity: capacity,
                online: online,
                predicted: predicted.ceil() as u64,
                reserve: reserve,
                confidence: predictor.confidence(),
                reclaimable: (*offered as u64).min(spare),
            })
        };
        plan.cpu = snapshot.cpu.as_ref().map(|&Cpu { capacity, online }| {
            let (reserve, cushion) = (config.cpu_reserve(capacity), config.cpu_cushion(capacity));
            budget(
                &mut self.cpu,
                cpu_offered,
                Terms { capacity, online, reserve, cushion, margin: config.cpu_margin() },
            )
        });
        plan.memory = snapshot.memory.as_ref().map(|memory| {
            let terms = Terms {
                capacity: memory.total,
                online: snapshot.online_memory(memory),
                reserve: config.memory_reserve(memory.total),
                // Jobs are evicted as soon as the reserve of memory is touched.
                cushion: 0,
                margin: config.memory_margin(),
            };
            budget(&mut self.memory, memory_offered, terms)
        });
    }

    /// The CPU and the memory that are spare now, and then in each quarter of an hour of the next day.
    /// CPU is by what is likely, and memory by what is safe.
    pub fn outlook(&self, plan: &Plan, config: &LendingConfig) -> (Vec<u64>, Vec<u64>) {
        let spare =
            |budget: &Budget, demand: u64| budget.capacity.saturating_sub(budget.reserve + demand);
        let cpu = plan.cpu.iter().flat_map(|budget| {
            let ahead = self.cpu.day_ahead().map(|usual| usual.unwrap_or(budget.online));
            std::iter::once(budget.online).chain(ahead).map(|demand| spare(budget, demand))
        });
        let memory = plan.memory.iter().flat_map(|budget| {
            let with_margin = |usual: u64| {
                ((usual + self.memory.allowance()) as f64 * (1.0 + config.memory_margin())) as u64
            };
            let ahead = self
                .memory
                .day_ahead()
                .map(move |usual| usual.map_or(0, with_margin).max(budget.predicted));
            std::iter::once(budget.predicted).chain(ahead).map(|demand| spare(budget, demand))
        });
        (cpu.collect(), memory.collect())
    }
}

/// What one resource's offer is worked out from.
struct Terms {
    capacity: u64,
    online: u64,
    reserve: u64,
    cushion: u64,
    margin: f64,
}
