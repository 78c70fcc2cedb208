//! Counts of what the reporter has done, by outcome.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::lock;

#[derive(Default)]
pub struct Counters {
    pub reports: OutcomeCounts,
    pub node_writes: OutcomeCounts,
    pub evictions: OutcomeCounts,
}

#[derive(Default)]
pub struct OutcomeCounts(Mutex<BTreeMap<&'static str, u64>>);

impl OutcomeCounts {
    pub fn add(&self, outcome: &'static str) {
        *lock(&self.0).entry(outcome).or_default() += 1;
    }

    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        lock(&self.0).clone()
    }
}
