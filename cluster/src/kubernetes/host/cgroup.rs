//! Sets the CPU weight and the limits of a pod or a container. A limit is only ever lowered, because the agent throttles
//! through the same files, and that must not be undone.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::Result;

use crate::attributes::{ignore_if_removed, is_batch};
use crate::kubernetes::pod::UNLIMITED;
use crate::scheduler::Amount;

const PERIOD_US: u64 = 100_000;
/// The kernel's bounds.
const QUOTA_US: std::ops::RangeInclusive<u64> = 1000..=(1 << 44) - 1;
/// A memory limit this large counts as no limit, because runtimes and the kernel store it as a
/// signed number.
const UNLIMITED_BYTES: u64 = 1 << 62;
/// The kernel rounds a memory limit to pages, of at most this size.
const PAGE_BYTES_MAX: u64 = 64 << 10;

fn quota_us(millis: u64) -> Option<u64> {
    let quota = millis.saturating_mul(PERIOD_US / 1000).max(*QUOTA_US.start());
    QUOTA_US.contains(&quota).then_some(quota)
}

/// Converts a CPU request to shares, as the kubelet does.
fn shares(millis: u64) -> u64 {
    (millis.saturating_mul(1024) / 1000).clamp(2, 262_144)
}

/// Reads a file's numbers, and writes what `change` makes of them. `max` reads as no limit.
fn adjust(dir: &Path, file: &str, change: impl Fn(&[u64]) -> Option<String>) -> Result<()> {
    let outcome = fs::read_to_string(dir.join(file)).and_then(|text| {
        let numbers: Vec<_> =
            text.split_whitespace().map(|word| word.parse().unwrap_or(UNLIMITED)).collect();
        let Some(value) = change(&numbers) else { return Ok(()) };
        fs::File::options()
            .write(true)
            .truncate(true)
            .open(dir.join(file))?
            .write_all(value.as_bytes())
    });
    ignore_if_removed(outcome, dir, file)
}

/// This works only before the pod is labelled batch. The agent then sets `cpu.idle`, which locks
/// the weight.
fn set_weight(dir: &Path, request_millis: u64) -> Result<()> {
    if is_batch(dir) || fs::read(dir.join("cpu.idle")).is_ok_and(|idle| idle.starts_with(b"1")) {
        return Ok(());
    }
    let weight = 1 + (shares(request_millis) - 2) * 9999 / 262_142;
    adjust(dir, "cpu.weight", |present| (present.first()? < &weight).then(|| weight.to_string()))
}

pub fn limit(dir: &Path, requests: Amount, limits: Amount) -> Result<()> {
    let weight = set_weight(dir, requests.cpu_millis);
    let cpu = adjust(dir, "cpu.max", |present| {
        let (&[quota, period], wanted) = (present.try_into().ok()?, quota_us(limits.cpu_millis)?);
        let is_looser =
            u128::from(quota) * u128::from(PERIOD_US) > u128::from(wanted) * u128::from(period);
        is_looser.then(|| format!("{wanted} {PERIOD_US}"))
    });
    let wanted = limits.memory_bytes;
    let memory = adjust(dir, "memory.max", |present| {
        (wanted < UNLIMITED_BYTES && present.first()?.saturating_sub(wanted) >= PAGE_BYTES_MAX)
            .then(|| wanted.to_string())
    });
    cpu.and(memory).and(weight)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited(before: [&str; 2], cpu_millis: u64, memory_bytes: u64) -> [String; 2] {
        let dir = tempfile::tempdir().unwrap();
        let files = ["cpu.max", "memory.max"].map(|file| dir.path().join(file));
        files.iter().zip(before).for_each(|(file, text)| fs::write(file, text).unwrap());
        fs::write(dir.path().join("cpu.weight"), "1").unwrap();
        limit(dir.path(), Amount::default(), Amount { cpu_millis, memory_bytes }).unwrap();
        files.map(|file| fs::read_to_string(file).unwrap())
    }

    #[test]
    fn a_limit_is_lowered_and_never_raised() {
        let (free, throttled) = (["max 100000", "max"], ["10000 50000", "4096"]);
        assert_eq!(limited(free, 500, 1 << 20), ["50000 100000", "1048576"]);
        assert_eq!(limited(free, 2, UNLIMITED), ["1000 100000", "max"]);
        assert_eq!(limited(free, 1 << 60, 1 << 63), free);
        assert_eq!(limited(throttled, 500, 1 << 20), throttled);
        assert_eq!(limited(throttled, 150, 1 << 20)[0], "15000 100000");
    }
}
