//! What a node offers: it falls at once, and grows slowly. The agent and `giveway-cluster plan` both
//! run this.

mod config;
mod histogram;
mod predict;

use giveway_api::{Budget, wire};
use serde::{Deserialize, Serialize};

pub use config::LendingConfig;
pub use predict::{Predictor, SLOT_MINUTES};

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

/// One resource of a host, over the interval that ends at `unix_ms`.
#[derive(Clone, Copy)]
pub struct Reading {
    pub unix_ms: i64,
    pub seconds: f64,
    pub capacity: u64,
    /// What everything but batch uses.
    pub online: u64,
}

impl DemandHistory {
    pub fn lend_cpu(&mut self, reading: Reading, config: &LendingConfig) -> Budget {
        let terms = Terms {
            reserve: config.cpu_reserve(reading.capacity),
            cushion: config.cpu_cushion(reading.capacity),
            margin: config.cpu_margin(),
        };
        terms.budget(reading, &mut self.cpu, &mut self.offered.cpu_millis)
    }

    pub fn lend_memory(&mut self, reading: Reading, config: &LendingConfig) -> Budget {
        let terms = Terms {
            reserve: config.memory_reserve(reading.capacity),
            // Jobs are evicted as soon as the reserve of memory is touched.
            cushion: 0,
            margin: config.memory_margin(),
        };
        terms.budget(reading, &mut self.memory, &mut self.offered.memory_bytes)
    }

    /// The CPU and the memory that are spare now, and then in each quarter of an hour of the next day.
    /// CPU is by what is likely, and memory by what is safe.
    pub fn outlook(
        &self,
        cpu: Option<&Budget>,
        memory: Option<&Budget>,
        config: &LendingConfig,
    ) -> (Vec<u64>, Vec<u64>) {
        let spare =
            |budget: &Budget, demand: u64| budget.capacity.saturating_sub(budget.reserve + demand);
        let cpu = cpu.into_iter().flat_map(|budget| {
            let ahead = self.cpu.day_ahead().map(|usual| usual.unwrap_or(budget.online));
            std::iter::once(budget.online).chain(ahead).map(|demand| spare(budget, demand))
        });
        let memory = memory.into_iter().flat_map(|budget| {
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
    reserve: u64,
    cushion: u64,
    margin: f64,
}

impl Terms {
    fn budget(self, reading: Reading, predictor: &mut Predictor, offered: &mut f64) -> Budget {
        let Reading { unix_ms, seconds, capacity, online } = reading;
        let predicted = predictor.predict(unix_ms, seconds, online, self.cushion);
        let predicted = (predicted as f64 * (1.0 + self.margin)).ceil() as u64;
        let spare = capacity.saturating_sub(self.reserve).saturating_sub(predicted);
        let growth = capacity as f64 * seconds.min(GAP_SECONDS_MAX) / GROWTH_SECONDS;
        let confidence = predictor.confidence();
        *offered = (offered.max(0.0) + growth).min(spare as f64 * confidence);
        wire!(Budget {
            capacity: capacity,
            online: online,
            predicted: predicted,
            reserve: self.reserve,
            confidence: confidence,
            reclaimable: (*offered as u64).min(spare),
        })
    }
}
