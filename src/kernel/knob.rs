//! The cgroup files that hold a number which giveway may tighten.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::controllers::CgroupController;
use crate::model::Step;

pub const UNLIMITED: u64 = u64::MAX;
/// The least that the kernel takes.
const QUOTA_US_MIN: u64 = 1000;

/// One such file. Whoever sets it declares it as a constant, and has it to itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Knob {
    /// It is also the name of the undo record.
    pub file: &'static str,
    /// What stands before the number, as `default ` does in `io.weight`.
    pub prefix: &'static str,
    pub controller: Option<CgroupController>,
    pub step: Step,
}

/// What a file holds. Format 1 of an undo record stores it as a list of four numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 4]", into = "[u64; 4]")]
pub struct Value {
    pub amount: u64,
    /// Only `cpu.max` has one. Elsewhere it is 0.
    pub period_us: u64,
}

impl From<[u64; 4]> for Value {
    fn from([amount, period_us, ..]: [u64; 4]) -> Self {
        Value { amount, period_us }
    }
}

impl From<Value> for [u64; 4] {
    fn from(value: Value) -> Self {
        [value.amount, value.period_us, 0, 0]
    }
}

/// What giveway wants of a file. The operator's own value is never loosened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    AtMost(u64),
    AtLeast(u64),
    /// At most this many thousandths of a CPU, in the period that the operator has set.
    CpuMillis(u64),
    /// At most this many bytes, but never fewer than the cgroup uses, since that would kill it.
    MemoryCap(u64),
    /// At least `own`, and `below` more than the operator's value. It turns no controller on.
    Protection {
        own: u64,
        below: u64,
    },
}

impl Target {
    /// The value that satisfies both giveway and the operator.
    pub fn applied_to(self, original: Value) -> Value {
        let Value { amount, period_us } = original;
        let amount = match self {
            Target::AtMost(most) | Target::MemoryCap(most) => amount.min(most),
            Target::AtLeast(least) => amount.max(least),
            Target::CpuMillis(millis) => {
                amount.min((millis.saturating_mul(period_us) / 1000).max(QUOTA_US_MIN))
            }
            Target::Protection { own, below } => amount.saturating_add(below).max(own),
        };
        Value { amount, period_us }
    }
}

impl Knob {
    pub const fn new(file: &'static str, controller: CgroupController, step: Step) -> Knob {
        Knob { file, prefix: "", controller: Some(controller), step }
    }

    pub fn parse(&self, text: &str) -> Result<Value> {
        let line = text.lines().next().unwrap_or_default();
        let mut words = line.trim_start_matches(self.prefix).split_whitespace();
        let mut next = || {
            let number = words.next().map_or(Some(0), parse_limit);
            number.with_context(|| format!("{} holds {text:?}", self.file))
        };
        Ok(Value { amount: next()?, period_us: next()? })
    }

    pub fn format(&self, value: Value) -> String {
        match value.period_us {
            0 => format!("{}{}", self.prefix, format_limit(value.amount)),
            period => format!("{} {period}", format_limit(value.amount)),
        }
    }
}

pub fn parse_limit(word: &str) -> Option<u64> {
    if word == "max" { Some(UNLIMITED) } else { word.parse().ok() }
}

pub fn format_limit(number: u64) -> String {
    if number == UNLIMITED { "max".to_owned() } else { number.to_string() }
}

#[cfg(test)]
mod tests {
    use super::Target::{AtMost, CpuMillis, MemoryCap, Protection};
    use super::*;

    fn tightened(prefix: &'static str, text: &str, target: Target) -> String {
        let knob = Knob { file: "knob", prefix, controller: None, step: Step::Memory };
        knob.format(target.applied_to(knob.parse(text).unwrap()))
    }

    #[test]
    fn no_limit_of_the_operators_is_loosened() {
        assert_eq!(tightened("", "max 50000", CpuMillis(500)), "25000 50000");
        assert_eq!(tightened("", "2000 50000", CpuMillis(500)), "2000 50000");
        assert_eq!(tightened("", "4096", MemoryCap(8192)), "4096");
        assert_eq!(tightened("default ", "default 100\n8:0 7", AtMost(1)), "default 1");
        assert_eq!(tightened("", "max", Protection { own: 8192, below: 0 }), "max");
        assert_eq!(tightened("", "4096", Protection { own: 0, below: 8192 }), "12288");
    }
}
