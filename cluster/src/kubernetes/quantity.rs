//! CPU and memory as Kubernetes writes them, both as ordinary resources and as batch resources.

use std::collections::BTreeMap;

use kube_quantity::ParsedQuantity;

use super::{BATCH_CPU, BATCH_MEMORY};
use crate::scheduler::Amount;

pub type Quantities = BTreeMap<String, String>;

/// An amount of either is in the unit of its batch resource: thousandths of a CPU, or bytes.
pub struct Resource {
    pub name: &'static str,
    pub batch_name: &'static str,
    /// How many of those units make 1 of the ordinary resource.
    scale: f64,
}

pub const CPU: Resource = Resource { name: "cpu", batch_name: BATCH_CPU, scale: 1e3 };
pub const MEMORY: Resource = Resource { name: "memory", batch_name: BATCH_MEMORY, scale: 1.0 };

impl Resource {
    pub fn ordinary(&self, of: &Quantities) -> Option<u64> {
        self.ordinary_with("", of)
    }

    /// For a key such as a quota's `requests.cpu`.
    pub fn ordinary_with(&self, prefix: &str, of: &Quantities) -> Option<u64> {
        Some(parse(of.get(&format!("{prefix}{}", self.name))?, self.scale))
    }

    pub fn batch(&self, of: &Quantities) -> Option<u64> {
        Some(parse(of.get(self.batch_name)?, 1.0))
    }

    /// The batch resource, or else the ordinary one.
    pub fn either(&self, of: &Quantities) -> Option<u64> {
        self.batch(of).or_else(|| self.ordinary(of))
    }

    pub fn text(&self, amount: u64) -> String {
        if self.name == CPU.name { format!("{amount}m") } else { self.batch_text(amount) }
    }

    pub fn batch_text(&self, amount: u64) -> String {
        match self.name == MEMORY.name && amount > 0 && amount.is_multiple_of(1 << 20) {
            true => format!("{}Mi", amount >> 20),
            false => amount.to_string(),
        }
    }
}

/// Rounds up, as Kubernetes does. A quantity that is too large becomes `u64::MAX`.
pub fn parse(text: &str, scale: f64) -> u64 {
    let number = ParsedQuantity::try_from(text).ok().and_then(|it| it.to_bytes_f64());
    // The small step undoes the error of writing 0.07 in binary.
    number.map_or(u64::MAX, |number| (number * scale - 1e-6).ceil() as u64)
}

pub fn batch_amount(of: &Quantities) -> Option<Amount> {
    let [cpu, memory] = [CPU.batch(of), MEMORY.batch(of)];
    cpu.or(memory)
        .map(|_| Amount { cpu_millis: cpu.unwrap_or(0), memory_bytes: memory.unwrap_or(0) })
}

/// A missing resource counts as 0.
pub fn ordinary_amount(of: &Quantities) -> Amount {
    Amount {
        cpu_millis: CPU.ordinary(of).unwrap_or(0),
        memory_bytes: MEMORY.ordinary(of).unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_reads_them() {
        for (text, number) in [
            ("1k", 1000),
            ("2000m", 2),
            ("1500m", 2),
            ("1e3", 1000),
            ("1536Mi", 1536 << 20),
            ("123456789012", 123_456_789_012),
            ("0", 0),
            ("1e99", u64::MAX),
            ("9000000000000000000000000P", u64::MAX),
        ] {
            assert_eq!(parse(text, 1.0), number, "{text}");
        }
    }
}
