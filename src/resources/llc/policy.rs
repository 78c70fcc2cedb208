//! Narrows batch's cache and memory bandwidth while a service's cycles per instruction are high.
//! That costs batch less than a throttle, so the engine steps in only when it is not enough.

use giveway_api::{ALL_BATCH, Action, CacheUse, Evidence, Signal};
use serde::{Deserialize, Serialize};

use super::config::CacheConfig;
use crate::engine::{Context, Harm, Policy, Proposal, Reason};
use crate::model::CacheLimit;
use crate::wire;

const PERCENTS: [u64; 4] = [100, 50, 25, 10];
/// Of `calm`, before each step back. A cache takes its time to fill.
const CALM_PERIODS: u64 = 3;

#[derive(Default, Serialize, Deserialize)]
pub struct CachePolicy {
    level: usize,
    changed_at: u64,
    harmed_at: u64,
    /// Batch's, each second, before it was narrowed.
    bandwidth_bytes: Option<u64>,
    evidence: Option<Evidence>,
}

impl Policy for CachePolicy {
    fn plan(&mut self, context: &Context, harms: &[Harm]) -> Proposal {
        let mut proposal = Proposal::default();
        for harm in harms {
            if self.narrow(harm, context, &mut proposal) {
                proposal.handled.push(harm.evidence.clone());
            }
        }
        self.propose(context.config.section(), context, &mut proposal);
        let recent_harm = self.recent_harm(context.now, context.config.controller.calm.ms());
        proposal.refuse.extend(recent_harm.map(|evidence| (Reason::Harm, Some(evidence.clone()))));
        proposal
    }
}

impl CachePolicy {
    /// Why no more batch should come.
    fn recent_harm(&self, now: u64, calm_ms: u64) -> Option<&Evidence> {
        self.evidence.as_ref().filter(|_| now < self.harmed_at + calm_ms)
    }

    /// Returns whether it has dealt with the harm, for now.
    fn narrow(&mut self, harm: &Harm, context: &Context, proposal: &mut Proposal) -> bool {
        if harm.evidence.signal != Signal::Cpi
            || context.snapshot.cache.is_none()
            || !context.config.section::<CacheConfig>().enabled
            || harm.culprits.is_empty()
        {
            return false;
        }
        (self.harmed_at, self.evidence) = (context.now, Some(harm.evidence.clone()));
        if self.level > 0 && context.now < self.changed_at + context.config.controller.step.ms() {
            return true;
        }
        let Some(percent) = PERCENTS.get(self.level + 1) else { return false };
        (self.level, self.changed_at) = (self.level + 1, context.now);
        proposal.reasons.add_decision(
            Action::NarrowCache,
            None,
            format!("batch has {percent}% of the cache and of its memory bandwidth"),
            Some(&harm.evidence),
        );
        true
    }

    fn propose(&mut self, config: &CacheConfig, context: &Context, proposal: &mut Proposal) {
        let Some(cache) = context.snapshot.cache.as_ref().filter(|_| config.enabled) else {
            return *self = CachePolicy::default();
        };
        let bandwidth_bytes =
            cache.moved_bytes.map(|bytes| (bytes as f64 / context.snapshot.seconds()) as u64);
        if self.level == 0 {
            self.bandwidth_bytes = bandwidth_bytes;
        } else if context.now
            >= self.harmed_at.max(self.changed_at)
                + CALM_PERIODS * context.config.controller.calm.ms()
        {
            (self.level, self.changed_at) = (self.level - 1, context.now);
            let detail = format!("batch has {}% of the cache again", PERCENTS[self.level]);
            proposal.reasons.add_decision(Action::WidenCache, None, detail, None);
        }
        let (percent, path) = (PERCENTS[self.level], config.path.clone());
        if self.level > 0 {
            proposal.reasons.add_restraint(
                Action::NarrowCache,
                ALL_BATCH,
                format!("held to {percent}% of the cache"),
            );
        }
        proposal.limits.cache = Some(CacheLimit {
            path,
            percent,
            bandwidth_bytes: self.bandwidth_bytes.filter(|_| self.level > 0),
        });
        proposal.resources.cache = Some(wire!(CacheUse {
            allowed_percent: percent,
            occupancy_bytes: cache.occupancy_bytes,
            bandwidth_bytes: bandwidth_bytes
        }));
    }
}
