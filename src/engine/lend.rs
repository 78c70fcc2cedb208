//! What the node offers: it falls at once, and grows slowly.

use giveway_api::Budget;
use serde::{Deserialize, Serialize};

use super::predict::Predictor;
use super::settings::LendingConfig;
use crate::model::{Plan, Snapshot};
use crate::wire;

/// The offer takes this long to grow by the whole capacity.
const GROWTH_SECONDS: f64 = 300.0;
/// A longer gap between snapshots earns no more growth.
const GAP_SECONDS_MAX: f64 = 60.0;

/// What outlasts a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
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

impl History {
    pub fn lend(&mut self, snapshot: &Snapshot, config: &LendingConfig, plan: &mut Plan) {
        let Offered { cpu_millis: cpu_offered, memory_bytes: memory_offered } = &mut self.offered;
        let budget = |predictor: &mut Predictor,
                      offered: &mut f64,
                      capacity: u64,
                      online: u64,
                      reserve: u64| {
            let predicted = predictor.predict(snapshot.at_unix_ms, snapshot.seconds(), online)
                as f64
                * (1.0 + config.margin.0);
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
        plan.cpu = snapshot.cpu.as_ref().map(|cpu| {
            let reserve = (cpu.capacity as f64 * config.cpu_reserve.0) as u64;
            budget(&mut self.cpu, cpu_offered, cpu.capacity, cpu.online, reserve)
        });
        plan.memory = snapshot.memory.as_ref().map(|memory| {
            let reserve = config.memory_reserve(memory.total);
            budget(
                &mut self.memory,
                memory_offered,
                memory.total,
                snapshot.online_memory(memory),
                reserve,
            )
        });
    }
}
