//! What the metrics of several resources have in common.

use giveway_api::{Cgroup, Delay};
use giveway_common::metrics::{Label, Page, Value, seconds};

/// From 4.096 µs to 4.3 s, by fours. Each is also a bound of the probes' buckets.
const BOUNDS_NS: [u64; 11] = {
    let mut bounds = [1 << 12; 11];
    let mut index = 1;
    while index < bounds.len() {
        bounds[index] = bounds[index - 1] * 4;
        index += 1;
    }
    bounds
};

/// Adds a gauge for each name and help text that has a value.
pub fn add_gauges(
    page: &mut Page,
    labels: &[Label],
    gauges: &[(&'static str, &'static str, Option<u64>)],
) {
    for &(name, help, value) in gauges {
        value
            .into_iter()
            .for_each(|value| page.add(name, help, labels, Value::Gauge(value as f64)));
    }
}

/// The labels that name a cgroup, and then some more.
pub fn labels_of<'a>(cgroup: &'a Cgroup, more: &[Label<'a>]) -> Vec<Label<'a>> {
    let name = cgroup.name.as_deref().map(|name| ("name", name));
    [("cgroup", cgroup.path.as_str())].into_iter().chain(name).chain(more.iter().copied()).collect()
}

pub fn histogram(delay: &Delay) -> Value {
    Value::Histogram(seconds(delay.total_ns), coarse_buckets(delay))
}

fn coarse_buckets(delay: &Delay) -> Vec<(f64, u64)> {
    let mut buckets: Vec<_> =
        BOUNDS_NS.map(seconds).into_iter().chain([f64::MAX]).map(|le| (le, 0)).collect();
    for fine in &delay.histogram {
        buckets[BOUNDS_NS.partition_point(|&bound| bound < fine.below_ns)].1 += fine.count;
    }
    buckets
}

#[cfg(test)]
mod tests {
    use giveway_api::Bucket;

    use super::*;
    use crate::wire;

    #[test]
    fn waits_fall_on_the_right_side_of_a_bound() {
        let bucket = |from_ns, below_ns, count| {
            wire!(Bucket { from_ns: from_ns, below_ns: below_ns, count: count })
        };
        let histogram =
            vec![bucket(3840, 4096, 1), bucket(4096, 4608, 2), bucket(1 << 35, 9 << 32, 4)];
        let counts: Vec<_> =
            coarse_buckets(&wire!(Delay { histogram: histogram })).iter().map(|b| b.1).collect();
        assert_eq!(counts, [1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4]);
    }
}
