//! `giveway explain`.

use anyhow::Result;
use giveway_api::{Budget, Client, Explanation, Resources, Vitals};
use giveway_common::terminal;

use super::past::{Past, decisions_before};
use crate::agent::format;
use crate::text::{bytes, cpus, local_time, printable, rate};

const DECISIONS_SHOWN: usize = 20;
const SERVICES_SHOWN: usize = 10;

pub fn run(json: bool, all: bool, past: &Past) -> Result<()> {
    let explanation = if past.is_asked() { recall(past)? } else { Client::default().explain()? };
    if json {
        terminal::print_json(&explanation)
    } else {
        terminal::print(&render(&explanation, all))
    }
}

fn recall(past: &Past) -> Result<Explanation> {
    let history = past.open()?;
    let frame = past.last_frame(&history)?;
    let decisions = match past.since {
        Some(_) => history.decisions(past.range()?),
        None => decisions_before(&history, &frame),
    };
    history.remarks().for_each(|remark| terminal::note(&remark));
    let mut explanation = frame.host.explanation;
    (explanation.at_unix_ms, explanation.decisions) = (Some(frame.host.at_unix_ms), decisions);
    Ok(explanation)
}

fn render(explanation: &Explanation, all: bool) -> String {
    let Explanation { controller, cpu, memory, resources, services, decisions, .. } = explanation;
    let time = explanation.at_unix_ms.map(|at| format!("At {}", local_time(at, "%F %T")));
    let mut lines = Vec::from_iter(time);
    lines.extend([format::admission(controller), String::new()]);
    let mut table =
        terminal::table(&["", "CAPACITY", "ONLINE", "PREDICTED", "RESERVE", "CONFIDENCE", "LENT"]);
    table.add_rows([row("CPU", cpu, cpus), row("Memory", memory, bytes)].into_iter().flatten());
    lines.push(table.trim_fmt());

    let mut section = |title: &str, entries: Vec<String>, limit: usize| {
        let hidden = if all { 0 } else { entries.len().saturating_sub(limit) };
        let more = if hidden > 0 { format!(" ({hidden} more with --all)") } else { String::new() };
        lines.extend((!entries.is_empty()).then(|| format!("\n{title}{more}:")));
        lines.extend(entries.into_iter().skip(hidden).map(|entry| format!("  {entry}")));
    };
    let mut services: Vec<_> = services.iter().collect();
    services.sort_by(|a, b| format::by_nearness_to_threshold(a, b));
    section("Services", services.into_iter().map(service).collect(), SERVICES_SHOWN);
    section("Shared", shared(resources), DECISIONS_SHOWN);
    let restraints =
        controller.restraints.iter().map(|r| printable(format!("{}: {}", r.cgroup, r.detail)));
    section(
        if controller.dry_run { "Would be in force" } else { "In force" },
        restraints.collect(),
        DECISIONS_SHOWN,
    );
    let missing =
        controller.missing.iter().map(|(source, why)| printable(format!("{source}: {why}")));
    section("Not measured", missing.collect(), usize::MAX);
    section("Problems", controller.problems.iter().map(printable).collect(), usize::MAX);
    section("Decisions", decisions.iter().map(format::entry).collect(), DECISIONS_SHOWN);
    let when = if explanation.at_unix_ms.is_some() { "in that time" } else { "so far" };
    lines.extend(decisions.is_empty().then(|| format!("\nNo decisions {when}.")));
    lines.join("\n")
}

fn row(name: &str, budget: &Option<Budget>, show: fn(u64) -> String) -> Option<Vec<String>> {
    let Budget { capacity, online, predicted, reserve, confidence, reclaimable, .. } =
        *budget.as_ref()?;
    let mut cells = vec![name.to_owned()];
    cells.extend([capacity, online, predicted, reserve].map(show));
    cells.extend([format!("{:.0}%", 100.0 * confidence), show(reclaimable)]);
    Some(cells)
}

fn shared(Resources { links, file_systems, nodes, cache, .. }: &Resources) -> Vec<String> {
    let links = links.iter().map(|link| {
        let [online, batch, whole] =
            [link.online_bytes, link.batch_bytes, link.rate_bytes].map(rate);
        format!("{}, {}: {online} online and {batch} batch, of {whole}", link.name, link.direction)
    });
    let file_systems = file_systems.iter().map(|system| {
        let [available, reserve, batch] =
            [system.available_bytes, system.reserve_bytes, system.batch_bytes].map(bytes);
        format!(
            "{}: {available} available, {reserve} in reserve; batch has added {batch}",
            system.path
        )
    });
    let nodes = nodes.iter().map(|node| {
        let [available, total, batch, lent] = [node.available_bytes, node.total_bytes, node.batch_bytes, node.reclaimable_bytes].map(bytes);
        let state = if node.is_short { ", which is short" } else { "" };
        format!("node {}: {available} of {total} available{state}; batch has {batch}, and may have {lent}", node.node)
    });
    let cache = cache.iter().map(|cache| {
        let [held, moved] = [cache.occupancy_bytes, cache.bandwidth_bytes]
            .map(|figure| figure.map_or("an unknown amount".into(), bytes));
        format!("cache: batch has {held}, and moves {moved} a second")
    });
    links.chain(file_systems).chain(nodes).chain(cache).map(printable).collect()
}

fn service(service: &Vitals) -> String {
    let mut use_of: Vec<_> = [service.cpu_millis.map(cpus), service.memory_bytes.map(bytes)]
        .into_iter()
        .flatten()
        .collect();
    use_of.extend(service.pressure.as_ref().map(|pressure| {
        let [cpu, memory, io] =
            [pressure.cpu, pressure.memory, pressure.io].map(|share| 100.0 * share);
        format!("pressure {cpu:.0}% CPU, {memory:.0}% memory, {io:.0}% IO")
    }));
    let signals =
        service.signals.iter().map(|signal| format!("\n    {}", format::measurement(signal)));
    format!("{}: {}{}", printable(&service.cgroup), use_of.join("; "), signals.collect::<String>())
}

#[cfg(test)]
mod tests {
    use giveway_api::{Culprit, Decision, Evidence, Signal};

    use super::*;
    use crate::wire;

    #[test]
    fn a_decision_has_its_measurement_threshold_and_culprit_as_text() {
        let evidence = wire!(Evidence {
            signal: Signal::IoP99,
            service: Some("/db".into()),
            device: Some("sda".into()),
            measured: 0.135,
            threshold: Some(0.0024),
            culprits: vec![wire!(Culprit { cgroup: "/etl\x1b[2J".into(), share: 0.9 })],
        });
        let step = wire!(Decision {
            cgroup: Some("/etl\n".into()),
            detail: "frozen".into(),
            evidence: Some(evidence)
        });
        let page = render(&wire!(Explanation { decisions: vec![step] }), false);
        let lines: Vec<_> = page.lines().rev().take(3).map(|line| &line[23..]).collect();
        let expected = [
            r"culprits: /etl\u{1b}[2J 90%",
            "/db: disk p99 on sda 135 ms, threshold 2.40 ms",
            r"/etl\n: frozen",
        ];
        assert_eq!(lines, expected);
    }
}
