//! Harm that batch has turned out not to cause. It is ignored for a while, and never learned as usual.

use std::collections::BTreeMap;

use giveway_api::{Evidence, Vitals};

use super::blame::{Complaint, Harm, reading};

const EXCUSED_MS: u64 = 600_000;
/// Harm this many times as great is a new matter.
const WORSE: f64 = 1.5;

struct Excuse {
    evidence: Evidence,
    until: u64,
    hurt_at: u64,
}

#[derive(Default)]
pub struct Excuses(BTreeMap<Complaint, Excuse>);

impl Excuses {
    pub fn grant(&mut self, now: u64, complaint: Complaint, evidence: Evidence) {
        self.0.insert(complaint, Excuse { evidence, until: now + EXCUSED_MS, hurt_at: now });
    }

    /// An excuse ends once the service has been well for `calm_ms`, or is much worse.
    pub fn apply(&mut self, now: u64, calm_ms: u64, vitals: &[Vitals], harms: &mut Vec<Harm>) {
        self.0.retain(|_, excuse| {
            let is_over = |now: &Evidence| now.threshold.is_some_and(|most| now.measured > most);
            if reading(&excuse.evidence, vitals).is_some_and(is_over) {
                excuse.hurt_at = now;
            }
            now < excuse.until.min(excuse.hurt_at + calm_ms.max(1))
        });
        harms.retain(|harm| {
            let is_worse = |old: &Excuse| harm.evidence.measured >= WORSE * old.evidence.measured;
            let is_new = self.0.get(&harm.complaint()).is_none_or(is_worse);
            if is_new {
                self.0.remove(&harm.complaint());
            }
            is_new
        });
    }
}
