//! Results as text: for each figure, the median of the runs and their range.

use std::collections::{BTreeMap, BTreeSet};

use comfy_table::{CellAlignment, Table, presets};

use super::Run;
use super::arm::Arm;
use super::workload::{Figure, WORKLOADS};

fn heading(figure: Figure) -> &'static str {
    match figure {
        Figure::P50Us => "p50 us",
        Figure::P99Us => "p99 us",
        Figure::MaxUs => "slowest us",
        Figure::OnsetP99Us => "p99 us at first",
        Figure::SwitchNs => "ns a switch",
        Figure::ElapsedMs => "ms",
        Figure::PerSecond => "transactions a second",
        Figure::BatchIops => "batch IOPS",
        Figure::BatchLinkPercent => "batch % of the link",
        Figure::QuietBatchLinkPercent => "then, with no service",
        Figure::AgentCpuPercent => "% of a CPU",
        Figure::AgentRssMib => "RSS MiB",
        Figure::BpfMapsMib => "BPF maps MiB",
        Figure::ServiceCpuPercent => "service CPU %",
        Figure::BatchCpuPercent => "batch CPU %",
        Figure::BusyPercent => "busy %",
    }
}

/// The figure by which arms are compared.
fn is_headline(figure: Figure) -> bool {
    matches!(
        figure,
        Figure::P99Us
            | Figure::SwitchNs
            | Figure::ElapsedMs
            | Figure::PerSecond
            | Figure::AgentCpuPercent
    )
}

fn number(figure: Figure, value: f64) -> String {
    let decimals = usize::from(figure >= Figure::AgentCpuPercent)
        + usize::from(figure == Figure::AgentCpuPercent);
    format!("{value:.decimals$}")
}

pub fn one_line(run: &Run) -> String {
    let figures = run.measurement.figures.iter().filter(|(figure, _)| is_headline(**figure));
    let figures: String =
        figures.map(|(&f, &value)| format!("{} {}", number(f, value), heading(f))).collect();
    format!("{}, {}: {figures}", run.workload, run.arm.title())
}

pub fn all(runs: &[Run]) -> String {
    let of_workload = |name| runs.iter().filter(|run| run.workload == name).collect::<Vec<_>>();
    let tables =
        WORKLOADS.iter().map(|workload| of_workload(workload.name)).filter(|runs| !runs.is_empty());
    tables
        .map(|runs| {
            format!(
                "\n{} ({} CPUs, Linux {})\n\n{}\n",
                runs[0].workload,
                runs[0].cpus,
                runs[0].kernel,
                one(&runs)
            )
        })
        .collect()
}

fn one(runs: &[&Run]) -> Table {
    let mut values: BTreeMap<Arm, BTreeMap<Figure, Vec<f64>>> = BTreeMap::new();
    for run in runs {
        for (&figure, &value) in &run.measurement.figures {
            values.entry(run.arm).or_default().entry(figure).or_default().push(value);
        }
    }
    values
        .values_mut()
        .flat_map(|arm| arm.values_mut())
        .for_each(|list| list.sort_by(f64::total_cmp));
    let figures: BTreeSet<Figure> = values.values().flat_map(|arm| arm.keys().copied()).collect();
    let alone = |figure| {
        values.get(&Arm::Alone).filter(|_| is_headline(figure)).map(|arm| median(&arm[&figure]))
    };

    let mut table = Table::new();
    let headings =
        figures.iter().flat_map(|&f| [Some(heading(f)), alone(f).map(|_| "x alone")]).flatten();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(["arm"].into_iter().chain(headings));
    for (arm, lists) in &values {
        let mut row = vec![arm.title().to_owned()];
        for (&figure, list) in lists {
            row.push(number(figure, median(list)));
            if let ([least, .., most], true, Some(cell)) =
                (&list[..], is_headline(figure), row.last_mut())
            {
                *cell += &format!(" ({}-{})", number(figure, *least), number(figure, *most));
            }
            row.extend(alone(figure).map(|alone| format!("{:.2}", median(list) / alone)));
        }
        table.add_row(row);
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

pub fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::super::workload::Measurement;
    use super::*;

    #[test]
    fn an_arm_shows_its_median_its_range_and_its_ratio_to_alone() {
        let runs = [
            (Arm::Giveway, 300.0),
            (Arm::Alone, 100.0),
            (Arm::Giveway, 110.0),
            (Arm::Giveway, 120.0),
        ];
        let runs = runs.map(|(arm, ns)| {
            let measurement =
                Measurement { figures: [(Figure::SwitchNs, ns)].into(), latencies: None };
            Run {
                workload: "switch".into(),
                arm,
                cpus: 1,
                kernel: "6.18".into(),
                seed: 0,
                measurement,
            }
        });
        assert!(all(&runs).contains("| giveway | 120 (110-300) |    1.20 |"), "{}", all(&runs));
    }
}
