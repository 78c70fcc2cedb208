//! The latency plot: for each workload, each arm's latency by percentile.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::Run;
use super::arm::Arm;
use super::workload::WORKLOADS;

const PANEL: (u32, u32) = (640, 400);
const FONT: &str = "sans-serif";

/// Points of (nines, milliseconds), where 1 nine is p90 and 2 are p99.
type Curves = BTreeMap<Arm, Vec<(f64, f64)>>;

pub fn draw(runs: &[Run], emulated: bool, path: &Path) -> Result<()> {
    let panels = WORKLOADS.iter().map(|workload| (workload.name, curves(runs, workload.name)));
    let panels: Vec<_> = panels.filter(|(_, curves)| !curves.is_empty()).collect();
    if panels.is_empty() {
        return Ok(());
    }
    let columns = panels.len().min(2);
    let rows = panels.len().div_ceil(columns);
    let page = SVGBackend::new(path, (PANEL.0 * columns as u32, PANEL.1 * rows as u32))
        .into_drawing_area();
    page.fill(&WHITE)?;
    for (area, (name, curves)) in page.split_evenly((rows, columns)).iter().zip(&panels) {
        draw_panel(area, &format!("{name}{}", if emulated { " (emulated)" } else { "" }), curves)?;
    }
    Ok(page.present()?)
}

/// Each point is the median of the runs at that percentile.
fn curves(runs: &[Run], workload: &str) -> Curves {
    let mut by_arm: BTreeMap<Arm, Vec<&[u32]>> = BTreeMap::new();
    for run in runs.iter().filter(|run| run.workload == workload) {
        if let Some(latencies) = run.measurement.latencies.as_ref().filter(|l| l.count > 0) {
            by_arm.entry(run.arm).or_default().push(&latencies.per_mille_us);
        }
    }
    let point = |runs: &[&[u32]], mille: usize| {
        let mut values: Vec<_> = runs.iter().map(|run| f64::from(run[mille].max(1))).collect();
        values.sort_unstable_by(f64::total_cmp);
        (-(1.0 - mille as f64 / 1000.0).log10(), super::table::median(&values) / 1e3)
    };
    let milles = || (0..950).step_by(10).chain(950..=999);
    by_arm
        .into_iter()
        .map(|(arm, runs)| (arm, milles().map(|mille| point(&runs, mille)).collect()))
        .collect()
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, title: &str, curves: &Curves) -> Result<()> {
    let values = || curves.values().flatten().map(|point| point.1);
    let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 20))
        .margin(18)
        .x_label_area_size(28)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..3.0, (least * 0.8..most * 1.25).log_scale())?;
    chart
        .configure_mesh()
        .x_labels(4)
        .x_label_formatter(&|nines: &f64| {
            ["p0", "p90", "p99", "p99.9"][nines.round() as usize].to_owned()
        })
        .y_label_formatter(&|ms| format!("{}", (ms * 1e3).round() / 1e3))
        .y_desc("request latency, ms")
        .label_style((FONT, 15))
        .light_line_style(TRANSPARENT)
        .draw()?;
    for (&arm, points) in curves {
        let style = colour(arm).stroke_width(if arm == Arm::Giveway { 3 } else { 2 });
        chart
            .draw_series(LineSeries::new(points.iter().copied(), style))?
            .label(arm.title())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 15))
        .background_style(WHITE.mix(0.85));
    Ok(legend.draw()?)
}

/// Colours that people with colour blindness can tell apart (Okabe and Ito).
fn colour(arm: Arm) -> RGBColor {
    match arm {
        Arm::Alone => BLACK,
        Arm::Unprotected => RGBColor(213, 94, 0),
        Arm::CpuWeight | Arm::IoCostSlow | Arm::IoCost | Arm::IoCostWeighted => {
            RGBColor(230, 159, 0)
        }
        Arm::CpuIdle | Arm::Ionice => RGBColor(204, 121, 167),
        Arm::Observe | Arm::Rustland | Arm::GivewayAlone => RGBColor(153, 153, 153),
        Arm::Layered => RGBColor(0, 114, 178),
        Arm::Bpfland => RGBColor(86, 180, 233),
        Arm::Giveway => RGBColor(0, 158, 115),
    }
}
