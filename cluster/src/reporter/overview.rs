//! What `giveway-cluster status --json` prints.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Reporter;
use super::fleet::Fleet;
use crate::protocol::VERSION;
use crate::scheduler::Amount;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overview {
    pub version: u32,
    pub leader: String,
    pub draining: bool,
    pub degraded: Option<String>,
    pub evictions_last_minute: usize,
    pub evictions_per_minute: usize,
    pub problems: Vec<String>,
    pub fleet: Totals,
    /// Nodes that are in no pool are under the empty name.
    pub pools: BTreeMap<String, Totals>,
    pub nodes: Vec<NodeSummary>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub nodes: usize,
    pub states: BTreeMap<String, usize>,
    pub suffering: usize,
    pub reclaimable: Amount,
    pub schedulers: BTreeMap<String, Allocation>,
    pub runq_p99_ns: Option<Percentiles>,
    pub io_p99_ns: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    pub advertised: Amount,
    pub allocated: Amount,
}

/// Percentiles over the nodes that report the figure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Percentiles {
    pub median: u64,
    pub p99: u64,
    pub worst: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSummary {
    pub name: String,
    pub pool: String,
    pub state: String,
    pub why: Option<String>,
    pub mode: Option<String>,
    pub suffering: bool,
    pub reclaimable: Amount,
    pub schedulers: BTreeMap<String, Allocation>,
    pub runq_p99_ns: Option<u64>,
    pub io_p99_ns: Option<u64>,
    pub silent_ms: u64,
    pub problems: Vec<String>,
}

impl Overview {
    pub(super) fn of(reporter: &Reporter, fleet: &Fleet) -> Overview {
        let env = &reporter.env;
        let (config, now) = (env.config.get(), Instant::now());
        let mut nodes = fleet.nodes(now);
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let mut pools: BTreeMap<&str, Vec<&NodeSummary>> = BTreeMap::new();
        nodes.iter().for_each(|node| pools.entry(&node.pool).or_default().push(node));
        Overview {
            version: VERSION,
            leader: reporter.identity.clone(),
            draining: config.drain,
            degraded: fleet.degraded(),
            evictions_last_minute: env.budget.spent(now),
            evictions_per_minute: config.fleet.evictions_per_minute.0,
            problems: [&env.config.fault, &reporter.webhook_fault]
                .into_iter()
                .filter_map(|it| it.text())
                .chain(fleet.problems())
                .collect(),
            fleet: Totals::of(&Vec::from_iter(&nodes)),
            pools: pools
                .iter()
                .map(|(&name, nodes)| (name.to_owned(), Totals::of(nodes)))
                .collect(),
            nodes,
        }
    }
}

impl Totals {
    fn of(nodes: &[&NodeSummary]) -> Totals {
        let mut totals = Totals {
            nodes: nodes.len(),
            suffering: nodes.iter().filter(|node| node.suffering).count(),
            reclaimable: nodes.iter().map(|node| node.reclaimable).sum(),
            runq_p99_ns: Percentiles::of(
                nodes.iter().filter_map(|node| node.runq_p99_ns).collect(),
            ),
            io_p99_ns: Percentiles::of(nodes.iter().filter_map(|node| node.io_p99_ns).collect()),
            ..Totals::default()
        };
        for node in nodes {
            *totals.states.entry(node.state.clone()).or_default() += 1;
            for (scheduler, held) in &node.schedulers {
                let sum = totals.schedulers.entry(scheduler.clone()).or_default();
                sum.advertised = sum.advertised.zip(held.advertised, u64::saturating_add);
                sum.allocated = sum.allocated.zip(held.allocated, u64::saturating_add);
            }
        }
        totals
    }
}

impl Percentiles {
    fn of(mut values: Vec<u64>) -> Option<Percentiles> {
        values.sort_unstable();
        let at = |percent: usize| {
            values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied()
        };
        Some(Percentiles { median: at(50)?, p99: at(99)?, worst: at(100)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let ranks = |count| {
            Percentiles::of((1..=count).rev().collect()).map(|s| [s.median, s.p99, s.worst])
        };
        assert_eq!(
            [ranks(0), ranks(1), ranks(200)],
            [None, Some([1, 1, 1]), Some([100, 198, 200])]
        );
    }

    #[test]
    fn a_released_status_is_read_and_written_unchanged() -> serde_json::Result<()> {
        let sample = include_str!("../../../tests/released/cluster-status.json");
        let again = serde_json::to_value(serde_json::from_str::<Overview>(sample)?)?;
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(sample)?);
        Ok(())
    }
}
