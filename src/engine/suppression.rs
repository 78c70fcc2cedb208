//! Harm that batch has turned out not to cause. It is ignored for a while, and never learned as usual.

use std::collections::BTreeMap;

use giveway_api::{Evidence, Vitals};
use serde::{Deserialize, Serialize};

use super::blame::{Harm, HarmKey, reading};

const SUPPRESSED_MS: u64 = 600_000;
/// Harm this many times as great is a new matter.
const WORSE: f64 = 1.5;

#[derive(Serialize, Deserialize)]
struct Suppression {
    evidence: Evidence,
    until: u64,
    harmed_at: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Suppressions(BTreeMap<HarmKey, Suppression>);

impl Suppressions {
    pub fn suppress(&mut self, now: u64, key: HarmKey, evidence: Evidence) {
        self.0.insert(key, Suppression { evidence, until: now + SUPPRESSED_MS, harmed_at: now });
    }

    /// A suppression ends once the service has been well for `calm_ms`, or is much worse.
    pub fn apply(&mut self, now: u64, calm_ms: u64, vitals: &[Vitals], harms: &mut Vec<Harm>) {
        self.0.retain(|_, suppression| {
            let is_over = |now: &Evidence| now.threshold.is_some_and(|most| now.measured > most);
            if reading(&suppression.evidence, vitals).is_some_and(is_over) {
                suppression.harmed_at = now;
            }
            now < suppression.until.min(suppression.harmed_at + calm_ms.max(1))
        });
        harms.retain(|harm| {
            let is_worse =
                |old: &Suppression| harm.evidence.measured >= WORSE * old.evidence.measured;
            let is_new = self.0.get(&harm.key()).is_none_or(is_worse);
            if is_new {
                self.0.remove(&harm.key());
            }
            is_new
        });
    }
}
