//! What is usual for a signal.

use serde::{Deserialize, Serialize};

/// A moving mean and mean deviation.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Baseline {
    mean: f64,
    deviation: f64,
    samples: u32,
}

impl Baseline {
    /// The number of recent samples that it mostly stands for.
    const MEMORY: u32 = 64;

    pub fn of(value: f64) -> Baseline {
        Baseline { mean: value, deviation: 0.0, samples: 1 }
    }

    pub fn learn(&mut self, value: f64) {
        self.samples = (self.samples + 1).min(Self::MEMORY);
        let (weight, error) = (1.0 / f64::from(self.samples), value - self.mean);
        self.mean += weight * error;
        if self.samples > 1 {
            self.deviation += weight * (error.abs() - self.deviation);
        }
    }

    /// For a value that batch may have raised. It can lower the baseline, and never raise it.
    pub fn learn_bound(&mut self, value: f64) {
        if self.mean().is_some_and(|mean| value < mean) {
            self.mean += (value - self.mean) / f64::from(self.samples + 1);
        }
    }

    pub fn samples(&self) -> u32 {
        self.samples
    }

    pub fn mean(&self) -> Option<f64> {
        (self.samples > 0).then_some(self.mean)
    }

    /// This many times the usual value, or more for a signal that varies much.
    pub fn threshold(&self, factor: f64) -> Option<f64> {
        self.mean().map(|mean| (mean * factor).max(mean + 3.0 * self.deviation))
    }
}
