//! Runs the agent's lending over each host's history, and sums the outcome by the hour.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use giveway_api::Budget;
use giveway_common::lending::{DemandHistory, LendingConfig, Reading};
use giveway_common::progress::Progress;
use rayon::prelude::*;

use super::history::{History, Host};

pub const HOUR: u32 = 3600;
/// The predictor learns from each minute, so a longer sample is given to it once for each.
pub const MINUTE: u32 = 60;

/// Sums over hosts. An amount is multiplied by the seconds for which it held.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub seconds: u64,
    /// A bit for each minute of the hour in which some host has a sample.
    pub minutes: u64,
    pub capacity: u128,
    pub online: u128,
    pub lent: u128,
    /// For CPU, what is lent as far as the same host lends as large a part of its memory.
    pub matched: u128,
    pub take_backs: u64,
    pub taken_back_seconds: u64,
}

impl Sums {
    pub fn add(&mut self, other: &Sums) {
        self.seconds += other.seconds;
        self.minutes |= other.minutes;
        self.capacity += other.capacity;
        self.online += other.online;
        self.lent += other.lent;
        self.matched += other.matched;
        self.take_backs += other.take_backs;
        self.taken_back_seconds += other.taken_back_seconds;
    }
}

pub struct Outcome<'a> {
    pub period: Range<u32>,
    pub hosts: usize,
    /// CPU's and memory's, from the hour in which the period starts.
    pub hours: Vec<[Sums; 2]>,
    /// For the start and the end of each gap, the hosts that have it.
    pub gaps: BTreeMap<(u32, u32), Vec<&'a str>>,
}

/// Finds when services need what batch may hold, if it takes every offer and keeps it for an hour.
#[derive(Default)]
struct TakeBacks {
    /// The last hour's offers that no later one has passed, so the first is the highest.
    offers: VecDeque<(u32, u64)>,
    is_taking_back: bool,
}

impl TakeBacks {
    /// Batch has to give way before the last `kept_free` of the capacity is used.
    fn record(&mut self, at: u32, seconds: u32, budget: &Budget, kept_free: u64) -> Sums {
        while self.offers.front().is_some_and(|&(made_at, _)| at > made_at + HOUR) {
            self.offers.pop_front();
        }
        let held = self.offers.front().map_or(0, |&(_, offer)| offer);
        let is_short = held > budget.capacity.saturating_sub(budget.online + kept_free);
        let was_short = std::mem::replace(&mut self.is_taking_back, is_short);
        while self.offers.back().is_some_and(|&(_, offer)| offer <= budget.reclaimable) {
            self.offers.pop_back();
        }
        self.offers.push_back((at, budget.reclaimable));
        let held_for = |amount: u64| u128::from(amount) * u128::from(seconds);
        Sums {
            seconds: seconds.into(),
            minutes: 1 << (at % HOUR / MINUTE),
            capacity: held_for(budget.capacity),
            online: held_for(budget.online),
            lent: held_for(budget.reclaimable),
            matched: held_for(budget.reclaimable),
            take_backs: u64::from(is_short && !was_short),
            taken_back_seconds: if is_short { seconds.into() } else { 0 },
        }
    }
}

pub fn replay<'a>(history: &'a History, config: &LendingConfig) -> Outcome<'a> {
    let (period, whole) = (history.period(), history.hosts.len() as u64);
    let empty = || Outcome {
        period: period.clone(),
        hosts: 0,
        hours: vec![Default::default(); (period.end.div_ceil(HOUR) - period.start / HOUR) as usize],
        gaps: BTreeMap::new(),
    };
    let (progress, done) = (Progress::of(whole), AtomicU64::new(0));
    let add = |mut outcome: Outcome<'a>, host: &'a Host| {
        outcome.add_host(host, config);
        super::show_progress(&progress, "Replaying", done.fetch_add(1, Ordering::Relaxed), whole);
        outcome
    };
    history.hosts.par_iter().fold(empty, add).reduce(empty, Outcome::merge)
}

impl<'a> Outcome<'a> {
    fn add_host(&mut self, host: &'a Host, config: &LendingConfig) {
        let (mut learned, mut take_backs) = (DemandHistory::default(), <[TakeBacks; 2]>::default());
        let mut covered_until = None;
        for (sample, span) in host.spans() {
            self.note_gap(host, covered_until, Some(span.start));
            covered_until = Some(span.end);
            for at in span.clone().step_by(MINUTE as usize) {
                let seconds = MINUTE.min(span.end - at);
                let reading = |capacity: u64, part: f64| Reading {
                    unix_ms: 1000 * i64::from(at),
                    seconds: seconds.into(),
                    capacity,
                    online: (capacity as f64 * part) as u64,
                };
                let [cpu, memory] =
                    &mut self.hours[(at / HOUR - self.period.start / HOUR) as usize];
                let budget =
                    learned.lend_cpu(reading(host.size.cpu_millis, sample.cpu_peak()), config);
                let mut of_cpu = take_backs[0].record(at, seconds, &budget, 0);
                of_cpu.online =
                    (host.size.times(sample.cpu()).cpu_millis * u64::from(seconds)).into();
                if let Some(part) = sample.memory() {
                    let budget = learned.lend_memory(reading(host.size.memory_bytes, part), config);
                    memory.add(&take_backs[1].record(at, seconds, &budget, budget.reserve));
                    let alike = host.size.times(budget.reclaimable as f64 / budget.capacity as f64);
                    of_cpu.matched =
                        of_cpu.lent.min((alike.cpu_millis * u64::from(seconds)).into());
                }
                cpu.add(&of_cpu);
            }
        }
        self.note_gap(host, covered_until, None);
        self.hosts += 1;
    }

    /// `None` is the period's own start or end, which hosts may miss by a step.
    fn note_gap(&mut self, host: &'a Host, from: Option<u32>, to: Option<u32>) {
        let slack = if from.and(to).is_some() { 0 } else { host.step.max(MINUTE) };
        let (from, to) = (from.unwrap_or(self.period.start), to.unwrap_or(self.period.end));
        if to > from + slack {
            self.gaps.entry((from, to)).or_default().push(&host.name);
        }
    }

    fn merge(mut self, other: Outcome<'a>) -> Outcome<'a> {
        let sums = self.hours.iter_mut().flatten().zip(other.hours.iter().flatten());
        sums.for_each(|(own, other)| own.add(other));
        for (span, hosts) in other.gaps {
            self.gaps.entry(span).or_default().extend(hosts);
        }
        Outcome { hosts: self.hosts + other.hosts, ..self }
    }
}
