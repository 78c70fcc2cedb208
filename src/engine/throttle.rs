//! Limits on jobs' `cpu.max`, for harm that comes through the CPU, and the steps back.

use std::collections::{BTreeMap, BTreeSet};

use giveway_api::Action;
use serde::{Deserialize, Serialize};

use super::blame::HarmKey;
use super::{Context, Harm, Proposal};
use crate::model::Id;
use crate::model::snapshot::Job;
use crate::text::cpus;

const HALVINGS_MAX: u32 = 3;
const MILLIS_MIN: u64 = 10;
/// A job that uses less is not harming anyone through the CPU.
pub const SUSPECT_MILLIS: u64 = 50;
/// Each relapse doubles the wait before a throttle is eased, up to this many times.
const DOUBLINGS_MAX: u32 = 5;
/// How long a job's relapses count, once it has been released.
const RELAPSE_MEMORY_MS: u64 = 60_000;

/// With no halvings, the job is free.
#[derive(Default, Serialize, Deserialize)]
struct Throttle {
    halvings: u32,
    /// What the job used before the first.
    unthrottled_millis: u64,
    keys: BTreeSet<HarmKey>,
    changed_at: u64,
    was_eased: bool,
    relapses: u32,
}

impl Throttle {
    fn millis(&self) -> u64 {
        (self.unthrottled_millis >> self.halvings).max(MILLIS_MIN)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Throttles(BTreeMap<Id, Throttle>);

impl Throttles {
    pub fn jobs_for<'a>(&'a self, key: &'a HarmKey) -> impl Iterator<Item = Id> + 'a {
        self.0.iter().filter(|(_, throttle)| throttle.keys.contains(key)).map(|(&id, _)| id)
    }

    /// To a half, and then to an eighth. A relapse takes back only the last easing. Returns false if
    /// there is no tighter limit left to try.
    pub fn tighten(
        &mut self,
        job: &Job,
        harm: &Harm,
        context: &Context,
        out: &mut Proposal,
    ) -> bool {
        let used = job.usage.cpu_millis.unwrap_or(0);
        if used < SUSPECT_MILLIS
            && self.0.get(&job.id).is_none_or(|throttle| throttle.halvings == 0)
        {
            return false;
        }
        let throttle = self.0.entry(job.id).or_default();
        throttle.keys.insert(harm.key());
        // Another service that suffers from the same job must not hurry it.
        let is_too_soon = throttle.halvings > 0
            && !throttle.was_eased
            && context.now < throttle.changed_at + context.config.controller.step.ms();
        if is_too_soon || throttle.halvings == HALVINGS_MAX {
            return is_too_soon;
        }
        if throttle.halvings == 0 {
            throttle.unthrottled_millis = used;
        }
        let is_small_step = throttle.halvings == 0 || throttle.was_eased;
        throttle.halvings = if is_small_step { throttle.halvings + 1 } else { HALVINGS_MAX };
        throttle.relapses += u32::from(std::mem::take(&mut throttle.was_eased));
        throttle.changed_at = context.now;
        let detail = format!("throttled to {}", cpus(throttle.millis()));
        out.reasons.add_decision(Action::Throttle, Some(&job.path), detail, Some(&harm.evidence));
        true
    }

    /// Frees the jobs that are held for nothing else.
    pub fn release(&mut self, key: &HarmKey) {
        self.0.retain(|_, throttle| !(throttle.keys.remove(key) && throttle.keys.is_empty()));
    }

    /// Takes a step back for each job whose harms have been quiet for long enough.
    pub fn ease(
        &mut self,
        context: &Context,
        quiet_since: impl Fn(&HarmKey) -> Option<u64>,
        out: &mut Proposal,
    ) {
        let (now, calm_ms) = (context.now, context.config.controller.calm.ms().max(1));
        self.0.retain(|&id, throttle| {
            let Some(job) = context.job(id) else { return false };
            let last_harms = throttle.keys.iter().filter_map(&quiet_since);
            let quiet_ms = now - last_harms.fold(throttle.changed_at, u64::max);
            if throttle.halvings == 0 {
                return quiet_ms < RELAPSE_MEMORY_MS;
            }
            if quiet_ms >= calm_ms << throttle.relapses.min(DOUBLINGS_MAX)
                && !context.evictions.has(id)
            {
                throttle.halvings -= 1;
                (throttle.changed_at, throttle.was_eased) = (now, true);
                let (action, what) = if throttle.halvings == 0 {
                    throttle.keys.clear();
                    (Action::Release, "no longer throttled".to_owned())
                } else {
                    (Action::Ease, format!("eased to {}", cpus(throttle.millis())))
                };
                let detail = format!("{what}, after {} s without harm", quiet_ms / 1000);
                out.reasons.add_decision(action, Some(&job.path), detail, None);
            }
            true
        });
    }

    pub fn propose(&self, context: &Context, out: &mut Proposal) {
        for (&id, throttle) in self.0.iter().filter(|(_, throttle)| throttle.halvings > 0) {
            let Some(job) = context.job(id) else { continue };
            out.cpu_max.insert(id, throttle.millis());
            let detail = format!("throttled to {}", cpus(throttle.millis()));
            out.reasons.add_restraint(Action::Throttle, &job.path, detail);
        }
    }
}
