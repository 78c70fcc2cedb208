//! What one host offers, by giveway's rule or by another.

use std::ops::Range;

use giveway_cluster::policies::Amount;
use giveway_common::lending::{DemandHistory, LendingConfig, Reading, SLOT_MINUTES};

use crate::services::{DAY, Load, SIZE, WARM_UP};

const HOUR: usize = 60;
const NIGHT: usize = 8 * HOUR;

#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    Nothing,
    /// In the fleet's quietest 8 hours, 95% less 1.1 times the host's peak in them during the warm-up.
    NightWindow,
    /// 60% of the CPU and 65% of the memory, less the last five minutes' mean use.
    Koordinator,
    /// 95%, less 1.1 times the last hour's peak.
    LastHour,
    Giveway,
    /// All but the next hour's peak.
    Oracle,
}

pub struct Lender<'a> {
    rule: Rule,
    pub load: &'a Load,
    night_start: usize,
    learned: DemandHistory,
    /// The CPU that giveway expects to be spare in each of the coming slots.
    outlook: Vec<u64>,
}

/// The minute of the day at which the warm-up's quietest night starts.
pub fn night_start(hosts: &[Load]) -> usize {
    let used = |start: &usize| {
        let minutes = nights(*start).into_iter().flatten();
        minutes.flat_map(|at| hosts.iter().map(move |load| load[at].cpu_millis)).sum::<u64>()
    };
    (0..DAY).step_by(HOUR).min_by_key(used).unwrap_or(0)
}

fn nights(start: usize) -> [Range<usize>; 3] {
    [
        0..(start + NIGHT).saturating_sub(DAY),
        start..start + NIGHT,
        DAY + start..WARM_UP.min(DAY + start + NIGHT),
    ]
}

impl<'a> Lender<'a> {
    pub fn new(rule: Rule, load: &'a Load, night_start: usize) -> Lender<'a> {
        Lender { rule, load, night_start, learned: DemandHistory::default(), outlook: Vec::new() }
    }

    fn peak(&self, minutes: Range<usize>) -> Amount {
        minutes.filter_map(|at| self.load.get(at).copied()).fold(Amount::default(), Amount::max)
    }

    pub fn offer(&mut self, now: usize) -> Amount {
        let cautious = |peak: Amount| SIZE.times(0.95).minus(peak.times(1.1));
        match self.rule {
            Rule::NightWindow if (now + DAY - self.night_start) % DAY < NIGHT => {
                let peaks = nights(self.night_start).map(|night| self.peak(night));
                cautious(peaks.into_iter().fold(Amount::default(), Amount::max))
            }
            Rule::Nothing | Rule::NightWindow => Amount::default(),
            Rule::Koordinator => {
                let used: Amount = self.load[now.saturating_sub(4)..=now].iter().copied().sum();
                let threshold =
                    Amount { cpu_millis: SIZE.times(0.6).cpu_millis, ..SIZE.times(0.65) };
                threshold.minus(used.times(0.2))
            }
            Rule::LastHour => cautious(self.peak(now.saturating_sub(HOUR - 1)..now + 1)),
            Rule::Oracle => SIZE.minus(self.peak(now..now + HOUR + 1)),
            Rule::Giveway => {
                let (config, used) = (LendingConfig::default(), self.load[now]);
                let reading = |capacity, online| Reading {
                    unix_ms: 60_000 * now as i64,
                    seconds: 60.0,
                    capacity,
                    online,
                };
                let cpu = self.learned.lend_cpu(reading(SIZE.cpu_millis, used.cpu_millis), &config);
                let memory = self
                    .learned
                    .lend_memory(reading(SIZE.memory_bytes, used.memory_bytes), &config);
                if now.is_multiple_of(SLOT_MINUTES as usize) {
                    self.outlook = self.learned.outlook(Some(&cpu), None, &config).0;
                }
                Amount { cpu_millis: cpu.reclaimable, memory_bytes: memory.reclaimable }
            }
        }
    }

    /// Nine tenths of the least CPU that is expected to be spare in the coming minutes.
    pub fn lasting_cpu(&self, minutes: f64) -> u64 {
        let slots = 2 + minutes as usize / SLOT_MINUTES as usize;
        self.outlook.iter().take(slots).copied().min().unwrap_or(0) * 9 / 10
    }
}
