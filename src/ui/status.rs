//! `giveway status`.

use std::ffi::OsStr;

use anyhow::{Result, bail};
use comfy_table::CellAlignment;
use giveway_api::{Cgroup, Client, Delay, Status};
use giveway_common::terminal;

use crate::agent::format::{self, is_notable, title};
use crate::kernel::Mount;
use crate::text::{bytes, cpus, percent, printable, unicode};
use crate::ui::histogram::Log2Histogram;
use crate::workloads::Named;

const HEADER: [&str; 9] = [
    "CGROUP",
    "CLASS",
    "FROM",
    "RUNQ P50",
    "RUNQ P99",
    "BEHIND BATCH",
    "IO P50",
    "IO P99",
    "THROTTLED",
];

pub fn run(json: bool, all: bool, histograms: bool, only: Option<&OsStr>) -> Result<()> {
    let client = Client::default();
    let mut status = if histograms { client.status_with_histograms() } else { client.status() }?;
    if let Some(only) = only {
        let found = Mount::find().and_then(|mount| Ok(Named::find_running(&mount, only)?.id()?));
        let text = unicode(only);
        // Only root can read a pod's or a container's name from its cgroup.
        status.cgroups.retain(|cgroup| match found {
            Ok(id) => cgroup.id == id,
            Err(_) => cgroup.path == text || cgroup.name.as_ref() == Some(&text),
        });
        if status.cgroups.is_empty() {
            found?;
            bail!("the agent does not see the cgroup {}", printable(only));
        }
    }
    if json {
        terminal::print_json(&status)
    } else {
        terminal::print(&render(&status, all || only.is_some()))
    }
}

/// None, unless they were asked for.
fn histograms(cgroup: &Cgroup) -> impl Iterator<Item = String> {
    let disks =
        cgroup.io.devices.iter().map(|io| {
            (format!("disk = {}, {}", printable(&io.device), io.direction.name()), &io.all)
        });
    let delays = [("run queue".to_owned(), &cgroup.runq.all)].into_iter().chain(disks);
    delays.filter(|(_, delay)| !delay.histogram.is_empty()).map(|(what, delay)| {
        format!(
            "\ncgroup = {}, {what}\n{}",
            title(cgroup),
            Log2Histogram::of(&delay.histogram, &[]).render()
        )
    })
}

fn render(status: &Status, all: bool) -> String {
    let shown: Vec<_> = status.cgroups.iter().filter(|cgroup| all || is_notable(cgroup)).collect();
    let mut table = terminal::table(&HEADER);
    table.add_rows(shown.iter().map(|cgroup| row(cgroup)));
    table
        .column_iter_mut()
        .skip(3)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));

    let mut lines: Vec<_> = summary(status).iter().map(printable).collect();
    lines.extend([String::new(), table.trim_fmt()]);
    let hidden = status.cgroups.len() - shown.len();
    if hidden > 0 {
        lines.push(format!("\n{hidden} more with --all"));
    }
    lines.extend(shown.into_iter().flat_map(histograms));
    lines.join("\n")
}

fn summary(
    Status { agent, scheduler, probes, reclaimable, controller, protections, cgroups, .. }: &Status,
) -> Vec<String> {
    let mut lines = vec![format::mode(scheduler.mode)];
    lines.extend(scheduler.reason.iter().map(|reason| format!("Because: {reason}")));
    let ejections = scheduler.ejections;
    lines.extend(
        scheduler
            .last_ejection
            .iter()
            .map(|why| format!("Ejections: {ejections}, the last for {why}")),
    );
    lines.push(format!(
        "Reclaimable: {} and {}",
        cpus(reclaimable.cpu_millis),
        bytes(reclaimable.memory_bytes)
    ));
    lines.push(format::admission(controller));
    let (restraints, problems) = (controller.restraints.len(), controller.problems.len());
    if restraints + problems > 0 {
        lines.push(format!(
            "Restraints on batch: {restraints}; problems: {problems} (see `giveway explain`)"
        ));
    }
    let (active, inactive): (Vec<_>, Vec<_>) = protections.iter().partition(|known| known.active);
    let names = Vec::from_iter(active.iter().map(|known| known.name.as_str()));
    lines.extend((!names.is_empty()).then(|| format!("Protections: {}", names.join(", "))));
    lines.extend(inactive.iter().map(|known| format!("  not {}: {}", known.name, known.detail)));
    lines.extend(agent.config_error.iter().map(|why| format!("Old config kept: {why}")));
    if probes.dropped_samples > 0 {
        lines.push(format!("Samples dropped: {}", probes.dropped_samples));
    }
    let mut warnings =
        cgroups.iter().filter_map(|cgroup| Some((&cgroup.path, cgroup.warning.as_ref()?)));
    if let Some((path, warning)) = warnings.next() {
        let others = warnings.count();
        let more = if others > 0 { format!(" ({others} more with --json)") } else { String::new() };
        lines.push(format!("Without the scheduler, {path}: {warning}{more}"));
    }
    lines
}

fn row(cgroup: &Cgroup) -> [String; HEADER.len()] {
    let percentiles = |delay: &Delay| [delay.p50_ns, delay.p99_ns].map(format::percentile);
    let share = |part: u64, whole: u64| percent(format::share(part, whole));
    let ([runq_p50, runq_p99], [io_p50, io_p99]) =
        (percentiles(&cgroup.runq.all), percentiles(&cgroup.io.all));
    let throttling = cgroup.throttling.clone().unwrap_or_default();
    [
        title(cgroup),
        cgroup.class.to_string(),
        cgroup.origin.name().to_owned(),
        runq_p50,
        runq_p99,
        share(cgroup.runq.behind_batch_ns, cgroup.runq.all.total_ns),
        io_p50,
        io_p99,
        share(throttling.throttled_periods, throttling.periods),
    ]
}

#[cfg(test)]
mod tests {
    use giveway_api::{Class, Origin};

    use super::*;
    use crate::wire;

    #[test]
    fn the_table_shows_cgroups_with_a_class_of_their_own_and_counts_the_rest() {
        let mut web = wire!(Cgroup {
            path: "/a/\x1b[2J".into(),
            class: Class::Latency,
            origin: Origin::Label
        });
        web.runq.all = wire!(Delay { total_ns: 400, p50_ns: 4_100, p99_ns: 1_500_000 });
        web.runq.behind_batch_ns = 100;
        let status = wire!(Status { cgroups: vec![web, wire!(Cgroup { path: "/a/b".into() })] });
        let expected = r"Mode: observe (only measuring)
Reclaimable: 0.00 CPUs and 0 KiB
Admitting batch: yes

CGROUP        CLASS    FROM   RUNQ P50  RUNQ P99  BEHIND BATCH  IO P50  IO P99  THROTTLED
/a/\u{1b}[2J  latency  label   4.10 us   1.50 ms           25%       -       -          -

1 more with --all";
        assert_eq!(render(&status, false), expected);
    }
}
