//! The page of a report.

use giveway_common::page::plot::{Line, Scale, plots};
use jiff::tz::TimeZone;
use maud::{Markup, html};

use super::summary::{Service, Summary};
use super::timeline::Measure;
use crate::agent::format;
use crate::text::{bytes, duration, local_time, percent, printable};

const SERVICES_LISTED: usize = 20;
const SERVICES_PLOTTED: usize = 5;
const LETTERS: [&str; 2] = ["A", "B"];

type Show = fn(f64) -> String;
const CPUS: Show = |count| format!("{count:.2} CPUs");
const BYTES: Show = |count| bytes(count as u64);
const TIME: Show = |ns| duration(ns as u64);
const SHARE: Show = |share| percent(Some(share));

fn or_dash(value: Option<f64>, show: Show) -> String {
    value.map_or_else(|| "-".to_owned(), show)
}

pub fn render(all: &[Summary]) -> Markup {
    html! {
        (beside(all, origin))
        h2 { "How much could this host lend?" }
        (beside(all, lending))
        (resources(all))
        h2 { "Who hurts whom?" }
        (beside(all, neighbours))
        p.method {
            "A service's waits behind batch are measured, and shared among jobs by their CPU time in each sample. "
            "A job's part of the disk is its part of the time that all IO spent there, while the service used it."
        }
        h2 { "Services" }
        (services(all))
        @if all.iter().any(|summary| !summary.busiest.is_empty()) {
            h2 { "The busiest cgroups that are neither services nor batch" }
            (beside(all, busiest))
        }
        h2 { "Decisions" }
        (beside(all, decisions))
    }
}

fn spans(all: &[Summary]) -> Vec<[f64; 2]> {
    all.iter().map(|summary| summary.timeline.span()).collect()
}

fn busiest(summary: &Summary) -> Markup {
    html! { table {
        tr { th { "Cgroup" } th { "CPUs" } th { "Peak memory" } th { "Disk IO" } th { "CPU wait" } }
        @for other in &summary.busiest { tr {
            td { (printable(other.name.as_ref().unwrap_or(&other.cgroup))) }
            td { (format!("{:.2}", other.cpu_seconds / summary.seconds)) }
            td { (bytes(other.peak_memory_bytes)) } td { (bytes(other.io_bytes)) } td { (duration(other.cpu_wait_ns)) }
        } }
    } }
}

fn beside(all: &[Summary], part: fn(&Summary) -> Markup) -> Markup {
    html! { div.beside { @for (summary, letter) in all.iter().zip(LETTERS) {
        div { @if all.len() > 1 { b.letter { (letter) } } (part(summary)) }
    } } }
}

fn origin(summary: &Summary) -> Markup {
    let length = jiff::SignedDuration::from_secs(summary.seconds.round() as i64);
    html! {
        p {
            code { (printable(&summary.file)) }
            @if !summary.modes.is_empty() { ", in mode " (summary.modes.join(" and ")) }
            br;
            (format!("{length:#}")) ", from " (local_time(summary.from_unix_ms, "%F %T")) " to " (local_time(summary.to_unix_ms, "%F %T")) " (" (TimeZone::system().iana_name().unwrap_or("local time")) ")"
        }
        @for (source, why) in &summary.missing { p.method { (format::missing(source, why)) } }
        @for remark in &summary.remarks { p.method { (remark) } }
    }
}

fn lending(Summary { cpus, memory_bytes, admitting_share, .. }: &Summary) -> Markup {
    html! {
        p.answer { (or_dash(cpus.lent, CPUS)) " and " (or_dash(memory_bytes.lent, BYTES)) " on average" }
        p { "Batch is admitted " (SHARE(*admitting_share)) " of the time." }
        table {
            tr { th { "Mean" } th { "Capacity" } th { "Online" } th { "Batch" } th { "Spare" } th { "Lent" } }
            @for (name, means, show) in [("CPU", cpus, CPUS), ("Memory", memory_bytes, BYTES)] {
                tr { td { (name) } @for value in [means.capacity, means.online, means.batch, means.spare, means.lent] { td { (or_dash(value, show)) } } }
            }
        }
    }
}

fn resources(all: &[Summary]) -> Markup {
    let lines = |kind| {
        let measures = [
            ("capacity", Measure::Capacity(kind)),
            ("online", Measure::Online(kind)),
            ("batch", Measure::Batch(kind)),
            ("lent", Measure::Lent(kind)),
        ];
        measures.map(|(name, measure)| Line {
            name: name.into(),
            class: name.into(),
            stretches: all.iter().map(|summary| summary.timeline.line(measure)).collect(),
        })
    };
    html! {
        p.method {
            "Spare is what the predicted demand and the reserve leave. giveway lends half of that when it has just started, "
            "and all of it once it has learned a day's demand. What is lent falls at once, and grows slowly."
        }
        (plots("CPUs", &spans(all), &lines(0), Scale::Linear, |count| format!("{count:.1}")))
        (plots("Memory", &spans(all), &lines(1), Scale::Linear, BYTES))
    }
}

fn neighbours(summary: &Summary) -> Markup {
    html! {
        @if summary.services.is_empty() || !summary.has_jobs {
            p { "Nobody can tell: " @if summary.services.is_empty() { "no cgroup was latency" } @else { "no batch job ran" } "." }
            p { "Labels and rules change nothing in observe mode, so give services and jobs their classes, and record again." }
        } @else if summary.neighbours.is_empty() {
            @if summary.services.iter().all(|service| service.behind_batch_share == Some(0.0)) {
                p.answer { "No service waited behind batch" }
            } @else {
                p { "No job can be named: some services' waits, or the jobs' use, were not measured." }
            }
        } @else {
            table.names {
                tr { th { "Job" } th { "Service" } th { "CPU wait" } th { "Of its waits" } th { "Of the disk" } th { "Blamed" } }
                @for pair in &summary.neighbours { tr {
                    td { (printable(&pair.job)) } td { (printable(&pair.service)) } td { (TIME(pair.cpu_wait_ns)) }
                    td { (or_dash(pair.cpu_wait_share, SHARE)) } td { (or_dash(pair.disk_share, SHARE)) } td { (pair.times_blamed) }
                } }
            }
        }
    }
}

type Figure = fn(&Service) -> Option<f64>;
const FIGURES: [(&str, Figure, Show); 6] = [
    ("CPUs", |service| service.cpus, |count| format!("{count:.2}")),
    ("Run-queue p99", |service| Some(service.runq_p99.as_ref()?.mean_ns), TIME),
    ("Its worst", |service| Some(service.runq_p99.as_ref()?.worst_ns), TIME),
    ("Behind batch", |service| service.behind_batch_share, SHARE),
    ("Disk p99", |service| Some(service.io_p99.as_ref()?.mean_ns), TIME),
    ("Its worst", |service| Some(service.io_p99.as_ref()?.worst_ns), TIME),
];

fn services(all: &[Summary]) -> Markup {
    let mut names = Vec::new();
    for service in (0..SERVICES_LISTED)
        .flat_map(|rank| all.iter().filter_map(move |summary| summary.services.get(rank)))
    {
        names.extend((!names.contains(&&service.cgroup)).then_some(&service.cgroup));
    }
    let plot = |title, measure: fn(usize) -> Measure, figure: Figure| {
        let worst = |name: &str| {
            all.iter().filter_map(|summary| figure(summary.service(name)?)).fold(0.0, f64::max)
        };
        let mut names = names.clone();
        names.sort_by(|a, b| worst(b).total_cmp(&worst(a)));
        let line = |(rank, name): (usize, &String)| Line {
            name: name.clone(),
            class: format!("s{rank}"),
            stretches: all
                .iter()
                .map(|it| it.service(name).map(|own| it.timeline.line(measure(own.number))))
                .map(Option::unwrap_or_default)
                .collect(),
        };
        let lines = Vec::from_iter(names.into_iter().take(SERVICES_PLOTTED).enumerate().map(line));
        plots(title, &spans(all), &lines, Scale::Logarithmic, TIME)
    };
    html! {
        @if names.is_empty() { p { "None was labelled." } } @else {
            table {
                tr { th { "Service" } @for (heading, ..) in FIGURES { th { (heading) } } }
                @for name in &names { @for (summary, letter) in all.iter().zip(LETTERS) { tr {
                    td { @if all.len() > 1 { b.letter { (letter) } } (printable(name)) }
                    @for (_, figure, show) in FIGURES {
                        @let [first, own] = [&all[0], summary].map(|summary| summary.service(name).and_then(figure));
                        td { (or_dash(own, show)) @if letter != LETTERS[0] { (change(first, own)) } }
                    }
                } } }
            }
            p.method {
                "Each p99 is of one second in a recording, and of ten in the history. The table has their mean and their worst, and the plots their means. "
                "It lists the " (SERVICES_LISTED) " services that waited longest behind batch; " code { "--json" } " has all."
            }
            (plot("Run-queue delay, p99", Measure::RunqP99, FIGURES[1].1))
            (plot("Disk latency, p99", Measure::IoP99, FIGURES[4].1))
        }
    }
}

fn change(from: Option<f64>, to: Option<f64>) -> Markup {
    let ratio = from.zip(to).filter(|(from, _)| *from > 0.0).map(|(from, to)| to / from);
    html! { @if let Some(ratio) = ratio { " " small { "×" (format!("{ratio:.2}")) } } }
}

fn decisions(summary: &Summary) -> Markup {
    const SHOWN: usize = 8;
    let list = |steps: &[giveway_api::Decision]| {
        html! { dl { @for step in steps {
            dt { (local_time(step.at_unix_ms, "%F %T")) }
            dd { @for line in format::decision(step) { div { (line) } } }
        } } }
    };
    let counts = Vec::from_iter(
        summary
            .actions
            .iter()
            .map(|(action, count)| format!("{} {count}", action.replace('_', " "))),
    );
    let (newest, older) = summary.decisions.split_at(summary.decisions.len().min(SHOWN));
    html! {
        p.method {
            @if summary.decisions_are_replayed {
                "These come from a replay, so they are what giveway would have tried, on jobs that did not feel it."
            } @else {
                "These are what the agent decided at the time, under the config that it had then."
            }
        }
        p { @if counts.is_empty() { "None." } @else { "In all: " (counts.join(", ")) "." } }
        (list(newest))
        @if !older.is_empty() { details { summary { "The " (older.len()) " before those" } (list(older)) } }
    }
}
