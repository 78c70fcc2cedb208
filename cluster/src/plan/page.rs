//! A plan as a page with plots.

use giveway_common::page::plot::{Line, Scale, plots};
use giveway_common::text::printable;
use maud::{Markup, html};

use super::replay::HOUR;
use super::report::{Figures, Hour, Report, Usage};
use super::text::{self, Rows};

pub fn render(report: &Report) -> Markup {
    let (about_gaps, gaps) = text::gaps(report);
    html! {
        p.answer { (text::answer(report)) }
        p { (text::period(report)) }
        (table(&text::summary(report)))
        @for note in &report.notes { p { (printable(note)) } }
        h2 { "Each hour" }
        (plot(report, "CPUs", |it| Some(it.cpu_millis), text::cpus))
        (plot(report, "Memory, in GiB", |it| it.memory_bytes, text::gibibytes))
        h2 { "By time of day" }
        (table(&text::by_time_of_day(report)))
        h2 { "Gaps" }
        p { (about_gaps) }
        @if let Some(rows) = gaps { (table(&rows)) }
        p.method {
            "giveway's own predictor has run over each host's history, from a cold start. All recorded use counts as "
            "that of services. Capacity is taken back when services need what was offered in the last hour. "
            "A machine has the mean size of these hosts. Bursts that are shorter than a sample are not seen."
        }
    }
}

fn table(rows: &Rows) -> Markup {
    html! {
        table {
            tr { @for heading in &rows[0] { th { (heading) } } }
            @for row in &rows[1..] { tr { @for cell in row { td { (cell) } } } }
        }
    }
}

fn plot(
    report: &Report,
    title: &str,
    resource: fn(&Figures) -> Option<Usage>,
    show: fn(f64) -> String,
) -> Markup {
    let line = |name: &str, class: &str, amount: fn(Usage) -> u64| {
        let point = |hour: &Hour| {
            let at = hour.at_unix_ms.max(report.from_unix_ms);
            Some((at as f64, amount(resource(&hour.figures)?) as f64))
        };
        let follows =
            |one: &Hour, next: &Hour| next.at_unix_ms - one.at_unix_ms == 1000 * i64::from(HOUR);
        let runs = report.hours.chunk_by(follows).map(|run| run.iter().filter_map(point).collect());
        let runs = runs.filter(|run: &Vec<_>| !run.is_empty()).collect();
        Line { name: name.into(), class: class.into(), stretches: vec![runs] }
    };
    let lines = [
        line("Capacity", "capacity", |it| it.capacity),
        line("In use", "online", |it| it.online),
        line("Lent", "lent", |it| it.lent),
    ];
    let span = [report.from_unix_ms as f64, report.to_unix_ms as f64];
    plots(title, &[span], &lines, Scale::Linear, show)
}
