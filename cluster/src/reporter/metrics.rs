//! The fleet as Prometheus metrics: by pool, never by node. docs/reference/metrics.md lists them.

use giveway_common::metrics::{Label, Page, Value, count, flag, seconds};

use super::overview::{Overview, Totals};
use crate::scheduler::{Amount, Environment};

/// A standby has no overview.
pub fn render(env: &Environment, overview: Option<&Overview>) -> String {
    let mut page = Page::default();
    page.add("leader", "Whether this replica leads.", &[], flag(overview.is_some()));
    let reloaded = flag(env.config.fault.text().is_none());
    page.add(
        "config_last_reload_successful",
        "Whether the last config reload succeeded.",
        &[],
        reloaded,
    );
    for (name, help, outcomes) in [
        ("reports", "Reports received from nodes, by outcome.", &env.counters.reports),
        (
            "node_writes",
            "Writes of nodes' advertised capacity, by outcome.",
            &env.counters.node_writes,
        ),
        ("evictions", "Eviction attempts, by outcome.", &env.counters.evictions),
    ] {
        for (outcome, times) in outcomes.counts() {
            page.add(name, help, &[("outcome", outcome)], count(times));
        }
    }
    if let Some(overview) = overview {
        page.add(
            "draining",
            "Whether all batch work is being evicted.",
            &[],
            flag(overview.draining),
        );
        let problems = Value::Gauge(overview.problems.len() as f64);
        page.add(
            "problems",
            "Number of faults in the reporter. The status lists them.",
            &[],
            problems,
        );
        let degraded = flag(overview.degraded.is_some());
        page.add("degraded", "Whether too many nodes have suffered at once.", &[], degraded);
        for (name, totals) in &overview.pools {
            add_pool(&mut page, ("pool", name), totals);
        }
    }
    page.render("giveway_cluster")
}

fn add_pool(page: &mut Page, pool: Label, totals: &Totals) {
    for (state, &nodes) in &totals.states {
        page.add(
            "nodes",
            "Nodes in each state.",
            &[pool, ("state", state)],
            Value::Gauge(nodes as f64),
        );
    }
    let suffering = Value::Gauge(totals.suffering as f64);
    page.add("suffering_nodes", "Nodes whose services suffer from batch.", &[pool], suffering);
    let mut add_amount =
        |[cpus, memory]: [&'static str; 2], help, labels: &[Label], amount: Amount| {
            page.add(cpus, help, labels, Value::Gauge(amount.cpu_millis as f64 / 1e3));
            page.add(memory, help, labels, Value::Gauge(amount.memory_bytes as f64));
        };
    add_amount(
        ["reclaimable_cpus", "reclaimable_memory_bytes"],
        "Spare capacity that nodes report.",
        &[pool],
        totals.reclaimable,
    );
    for (scheduler, held) in &totals.schedulers {
        let labels = [pool, ("scheduler", scheduler)];
        add_amount(
            ["advertised_cpus", "advertised_memory_bytes"],
            "Capacity advertised to a scheduler.",
            &labels,
            held.advertised,
        );
        add_amount(
            ["allocated_cpus", "allocated_memory_bytes"],
            "Capacity that a scheduler has allocated to batch work.",
            &labels,
            held.allocated,
        );
    }
    for (name, help, percentiles) in [
        (
            "runq_p99_seconds",
            "p99 run-queue delay of each node's worst service, ranked across nodes.",
            totals.runq_p99_ns,
        ),
        (
            "io_p99_seconds",
            "p99 disk latency of each node's worst service, ranked across nodes.",
            totals.io_p99_ns,
        ),
    ] {
        let ranks = percentiles.map(|s| [("median", s.median), ("p99", s.p99), ("worst", s.worst)]);
        for (rank, ns) in ranks.into_iter().flatten() {
            page.add(name, help, &[pool, ("rank", rank)], Value::Gauge(seconds(ns)));
        }
    }
}
