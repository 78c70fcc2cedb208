//! `giveway-cluster status`.

use anyhow::{Context, Result};
use giveway_common::terminal::{print, print_json, table};
use giveway_common::text::{bytes, duration, printable};

use crate::client::{ClientOptions, ReporterClient};
use crate::protocol::STATUS_ROUTE;
use crate::reporter::overview::{Allocation, NodeSummary, Overview, Percentiles, Totals};
use crate::scheduler::{Amount, LENDING};

const NODES_SHOWN: usize = 20;

pub async fn run(client_options: ClientOptions, json: bool, all: bool) -> Result<()> {
    let address = client_options.reporter.clone();
    // Keep the raw JSON, so that an older client prints the fields that it does not know.
    let response: serde_json::Value =
        (ReporterClient::new(client_options)?.get(STATUS_ROUTE).await)
            .with_context(|| format!("cannot ask the reporter at {address}"))?;
    if json {
        print_json(&response)
    } else {
        print(&render(&serde_json::from_value(response)?, all))
    }
}

fn render(overview: &Overview, all: bool) -> String {
    let Overview { leader, fleet, pools, nodes, .. } = overview;
    let mut lines = vec![format!("Leader: {leader}")];
    lines.extend(overview.draining.then(|| "Draining: all batch work is being evicted".into()));
    lines.extend(overview.degraded.iter().map(|why| format!("Degraded: {why}")));
    lines.push(format!(
        "Evictions in the last minute: {} of at most {}",
        overview.evictions_last_minute, overview.evictions_per_minute
    ));
    lines.extend(overview.problems.iter().map(|problem| format!("Problem: {problem}")));
    let mut lines: Vec<_> = lines.iter().map(printable).collect();

    let figures = ["RECLAIMABLE", "ADVERTISED", "ALLOCATED", "RUNQ P99", "IO P99"];
    let mut summary = table(&[&["POOL", "LENDING", "SUFFERING"][..], &figures].concat());
    let named = pools.iter().filter(|(name, _)| !name.is_empty() || pools.len() > 1);
    summary.add_rows(named.map(|(name, totals)| pool_row(name, totals)));
    summary.add_row(pool_row("(all)", fleet));
    lines.push(format!("\n{}", summary.trim_fmt()));

    let mut shown: Vec<_> = nodes.iter().collect();
    if !all {
        shown.sort_by_key(|node| {
            (!node.suffering, node.state == LENDING && node.problems.is_empty())
        });
        shown.truncate(NODES_SHOWN);
    }
    let mut list = table(&[&["NODE", "POOL", "STATE"][..], &figures, &["WHY"]].concat());
    list.add_rows(shown.iter().map(|node| node_row(node)));
    lines.extend((!shown.is_empty()).then(|| format!("\n{}", list.trim_fmt())));
    let hidden = nodes.len() - shown.len();
    lines.extend((hidden > 0).then(|| format!("\n{hidden} more with --all")));
    lines.join("\n")
}

fn amounts<'a>(
    reclaimable: Amount,
    held: impl Iterator<Item = &'a Allocation> + Clone,
) -> [String; 3] {
    let (advertised, allocated) = (held.clone().map(|h| h.advertised), held.map(|h| h.allocated));
    [reclaimable, advertised.sum(), allocated.sum()].map(|amount| {
        format!("{:.1} CPU, {}", amount.cpu_millis as f64 / 1e3, bytes(amount.memory_bytes))
    })
}

fn pool_name(name: &str) -> String {
    if name.is_empty() { "-".into() } else { printable(name) }
}

fn pool_row(name: &str, totals: &Totals) -> Vec<String> {
    let percentiles = |percentiles: Option<Percentiles>| {
        percentiles
            .map_or("-".into(), |s| format!("{} (worst {})", duration(s.median), duration(s.worst)))
    };
    let lending = format!("{} of {}", totals.states.get(LENDING).unwrap_or(&0), totals.nodes);
    let mut row = vec![pool_name(name), lending, totals.suffering.to_string()];
    row.extend(amounts(totals.reclaimable, totals.schedulers.values()));
    row.extend([totals.runq_p99_ns, totals.io_p99_ns].map(percentiles));
    row
}

fn node_row(node: &NodeSummary) -> Vec<String> {
    let mut row = vec![printable(&node.name), pool_name(&node.pool), printable(&node.state)];
    row.extend(amounts(node.reclaimable, node.schedulers.values()));
    row.extend([node.runq_p99_ns, node.io_p99_ns].map(|ns| ns.map_or("-".into(), duration)));
    row.push(node.why.iter().chain(&node.problems).map(printable).collect::<Vec<_>>().join("; "));
    row
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unhealthy_nodes_come_first_and_control_codes_are_escaped() {
        let node = |n| NodeSummary {
            name: format!("n{n:02}"),
            state: LENDING.into(),
            ..NodeSummary::default()
        };
        let mut nodes: Vec<_> = (0..30).map(node).collect();
        (nodes[29].state, nodes[29].why) = ("NotAdmitting".into(), Some("\x1b[2J".into()));
        let page = render(&Overview { nodes, ..Overview::default() }, false);
        let first = page.lines().skip_while(|line| !line.starts_with("NODE")).nth(1).unwrap();
        assert!(first.starts_with("n29") && first.ends_with(r"\u{1b}[2J"), "{page}");
        assert!(page.ends_with("10 more with --all"));
    }
}
