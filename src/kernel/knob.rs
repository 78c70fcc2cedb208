//! The cgroup files that the controller sets, as numbers.

use anyhow::{Context, Result};

use super::controllers::CgroupController;
use crate::model::Step;

/// A file's fields, in its own order. Those that it lacks are 0.
pub type Value = [u64; 4];

/// The value of a file that holds one number.
pub fn single(number: u64) -> Value {
    [number, 0, 0, 0]
}

const UNLIMITED: u64 = u64::MAX;
const IO_FIELDS: [&str; 4] = ["rbps", "wbps", "riops", "wiops"];
/// The least that the kernel takes.
const QUOTA_US_MIN: u64 = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Knob {
    Freeze,
    CpuMax,
    MemoryMax,
    OomGroup,
    MemoryLow,
    IoWeight,
    /// These two are only ever undone, after a crash of release 0.1.0.
    MemoryHigh,
    /// For the disk with these numbers, such as `8:0`.
    IoMax(String),
}

impl Knob {
    pub fn file(&self) -> &'static str {
        match self {
            Knob::Freeze => "cgroup.freeze",
            Knob::CpuMax => "cpu.max",
            Knob::MemoryMax => "memory.max",
            Knob::OomGroup => "memory.oom.group",
            Knob::IoWeight => "io.weight",
            Knob::MemoryHigh => "memory.high",
            Knob::MemoryLow => "memory.low",
            Knob::IoMax(_) => "io.max",
        }
    }

    /// The name of its undo record.
    pub fn record(&self) -> String {
        match self {
            Knob::IoMax(device) => format!("io.max.{device}"),
            other => other.file().to_owned(),
        }
    }

    pub fn of_record(name: &str) -> Option<Knob> {
        let io = name.strip_prefix("io.max.").map(|device| Knob::IoMax(device.to_owned()));
        let others = [
            Knob::Freeze,
            Knob::CpuMax,
            Knob::MemoryMax,
            Knob::OomGroup,
            Knob::MemoryLow,
            Knob::IoWeight,
            Knob::MemoryHigh,
        ];
        io.or_else(|| others.into_iter().find(|knob| knob.file() == name))
    }

    pub fn step(&self) -> Step {
        match self {
            Knob::Freeze => Step::Freeze,
            Knob::CpuMax => Step::CpuMax,
            Knob::MemoryMax | Knob::OomGroup | Knob::MemoryHigh | Knob::MemoryLow => Step::Memory,
            Knob::IoWeight | Knob::IoMax(_) => Step::IoCost,
        }
    }

    pub fn controller(&self) -> Option<CgroupController> {
        match self {
            Knob::Freeze => None,
            Knob::CpuMax => Some(CgroupController::Cpu),
            Knob::MemoryMax | Knob::OomGroup | Knob::MemoryHigh | Knob::MemoryLow => {
                Some(CgroupController::Memory)
            }
            Knob::IoWeight | Knob::IoMax(_) => Some(CgroupController::Io),
        }
    }

    /// What satisfies both the operator and the plan. The plan gives `cpu.max` in thousandths of a
    /// CPU, and `memory.low` as a least value and an amount to add to the operator's.
    pub fn stricter(&self, operators: Value, wanted: Value) -> Value {
        match (self, operators) {
            (Knob::CpuMax, [quota, period, ..]) => [
                quota.min((wanted[0].saturating_mul(period) / 1000).max(QUOTA_US_MIN)),
                period,
                0,
                0,
            ],
            (Knob::Freeze | Knob::OomGroup, _) => operators.max(wanted),
            (Knob::MemoryLow, [bytes, ..]) => {
                [bytes.saturating_add(wanted[1]).max(wanted[0]), 0, 0, 0]
            }
            _ => std::array::from_fn(|field| operators[field].min(wanted[field])),
        }
    }

    pub fn parse(&self, text: &str) -> Result<Value> {
        let line = match self {
            Knob::IoMax(device) => {
                let of_device =
                    text.lines().find_map(|line| line.strip_prefix(device)?.strip_prefix(' '));
                of_device.unwrap_or("max max max max")
            }
            Knob::IoWeight => text.lines().next().unwrap_or(text).trim_start_matches("default"),
            _ => text,
        };
        let mut value = [0; 4];
        for (field, word) in value.iter_mut().zip(line.split_whitespace()) {
            *field = match word.rsplit('=').next() {
                Some("max") => UNLIMITED,
                number => number
                    .and_then(|n| n.parse().ok())
                    .with_context(|| format!("{} holds {text:?}", self.file()))?,
            };
        }
        Ok(value)
    }

    pub fn format(&self, value: Value) -> String {
        let [first, second, third, fourth] =
            value.map(|n| if n == UNLIMITED { "max".to_owned() } else { n.to_string() });
        match self {
            Knob::CpuMax => format!("{first} {second}"),
            Knob::IoWeight => format!("default {first}"),
            Knob::IoMax(device) => {
                let fields = IO_FIELDS.iter().zip([first, second, third, fourth]);
                fields
                    .fold(device.clone(), |line, (name, number)| format!("{line} {name}={number}"))
            }
            _ => first,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tightened(knob: Knob, text: &str, wanted: Value) -> String {
        knob.format(knob.stricter(knob.parse(text).unwrap(), wanted))
    }

    #[test]
    fn no_limit_of_the_operators_is_loosened() {
        assert_eq!(tightened(Knob::CpuMax, "max 50000", [500, 0, 0, 0]), "25000 50000");
        assert_eq!(tightened(Knob::CpuMax, "2000 50000", [500, 0, 0, 0]), "2000 50000");
        assert_eq!(tightened(Knob::MemoryMax, "4096", [8192, 0, 0, 0]), "4096");
        assert_eq!(tightened(Knob::IoWeight, "default 100\n8:0 7", single(1)), "default 1");
        assert_eq!(tightened(Knob::MemoryLow, "max", [8192, 0, 0, 0]), "max");
        assert_eq!(tightened(Knob::MemoryLow, "4096", [0, 8192, 0, 0]), "12288");
        let lines = "8:16 rbps=1 wbps=1 riops=1 wiops=1\n8:1 rbps=max wbps=5 riops=max wiops=99";
        assert_eq!(
            tightened(Knob::IoMax("8:1".into()), lines, [10; 4]),
            "8:1 rbps=10 wbps=5 riops=10 wiops=10"
        );
    }
}
