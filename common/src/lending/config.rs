//! The `[lending]` table of the agent's config.

use serde::Deserialize;

use crate::amount::{Percent, Size};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LendingConfig {
    pub margin: Option<Percent>,
    cpu_reserve: Percent,
    memory_reserve: Option<Size>,
    /// The parts above a cluster's watermarks.
    #[serde(skip)]
    cpu_reserve_min: f64,
    #[serde(skip)]
    memory_reserve_min: f64,
}

impl Default for LendingConfig {
    fn default() -> Self {
        LendingConfig {
            margin: None,
            cpu_reserve: Percent(0.05),
            memory_reserve: None,
            cpu_reserve_min: 0.0,
            memory_reserve_min: 0.0,
        }
    }
}

impl LendingConfig {
    /// By default there is none, because the scheduler takes a CPU back at once.
    pub fn cpu_margin(&self) -> f64 {
        self.margin.map_or(0.0, |margin| margin.0)
    }

    pub fn memory_margin(&self) -> f64 {
        self.margin.map_or(0.1, |margin| margin.0)
    }

    pub fn cpu_reserve(&self, capacity: u64) -> u64 {
        (capacity as f64 * self.cpu_reserve.0.max(self.cpu_reserve_min)) as u64
    }

    /// The part of that reserve which a rare rise in demand may use. A watermark is not to be passed.
    pub fn cpu_cushion(&self, capacity: u64) -> u64 {
        (capacity as f64 * (self.cpu_reserve.0 - self.cpu_reserve_min).max(0.0)) as u64
    }

    pub fn memory_reserve(&self, total: u64) -> u64 {
        let default = (total / 20).max(128 << 20).min(total / 8);
        let own = self.memory_reserve.map_or(default, |size| size.out_of(total));
        own.max(Size::Part(self.memory_reserve_min).out_of(total))
    }

    pub fn keep_at_least(&mut self, cpu: f64, memory: f64) {
        (self.cpu_reserve_min, self.memory_reserve_min) = (cpu, memory);
    }
}
