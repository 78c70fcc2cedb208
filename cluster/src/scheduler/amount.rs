//! A quantity of CPU and memory.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amount {
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

impl Amount {
    pub fn zip(self, other: Amount, merge: impl Fn(u64, u64) -> u64) -> Amount {
        Amount {
            cpu_millis: merge(self.cpu_millis, other.cpu_millis),
            memory_bytes: merge(self.memory_bytes, other.memory_bytes),
        }
    }

    /// The larger of each resource.
    pub fn max(self, other: Amount) -> Amount {
        self.zip(other, u64::max)
    }

    /// The smaller of each resource.
    pub fn min(self, other: Amount) -> Amount {
        self.zip(other, u64::min)
    }

    /// Each resource stops at 0.
    pub fn minus(self, other: Amount) -> Amount {
        self.zip(other, u64::saturating_sub)
    }

    pub fn times(self, factor: f64) -> Amount {
        self.zip(self, |amount, _| (amount as f64 * factor) as u64)
    }

    pub fn is_zero(self) -> bool {
        self == Amount::default()
    }

    /// Whether this is at least `other` in both resources.
    pub fn covers(self, other: Amount) -> bool {
        self.max(other) == self
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Amount>>(amounts: I) -> Amount {
        amounts.fold(Amount::default(), |sum, amount| sum.zip(amount, u64::saturating_add))
    }
}
