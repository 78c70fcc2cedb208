//! A plan in words and tables. The page shows the same ones.

use giveway_common::terminal::table;
use giveway_common::text::{local_time, percent, printable, span};

use super::report::{Figures, Report, Usage};

const GAPS_SHOWN: usize = 10;
const GIB: f64 = (1u64 << 30) as f64;

/// Its first row has the headings.
pub type Rows = Vec<Vec<String>>;

pub fn cpus(millis: f64) -> String {
    format!("{:.1}", millis / 1e3)
}

pub fn gibibytes(bytes: f64) -> String {
    format!("{:.0}", bytes / GIB)
}

fn time(unix_ms: i64) -> String {
    local_time(unix_ms, "%F %H:%M")
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).into()
}

pub fn answer(report: &Report) -> String {
    let Report { hosts, mean, machines_at_least, .. } = report;
    let hosts = if *hosts == 1 { "This host".into() } else { format!("These {hosts} hosts") };
    let at_least =
        machines_at_least.map(|it| format!(", and {it:.1} in the worst hour after the first day"));
    format!(
        "{hosts} could lend as much as {:.1} machines on average{}.",
        mean.machines,
        at_least.unwrap_or_default()
    )
}

pub fn period(report: &Report) -> String {
    let (from, to) = (time(report.from_unix_ms), time(report.to_unix_ms));
    format!("The history runs from {from} to {to}, in local time.")
}

pub fn summary(report: &Report) -> Rows {
    let of = |name: &str, usage: Usage, show: fn(f64) -> String| {
        let part = |amount: u64| {
            let share = percent(Some(amount as f64 / usage.capacity as f64));
            format!("{} ({share})", show(amount as f64))
        };
        let taken_back = format!(
            "{:.2} times a day on a host, for {:.2}% of the time",
            usage.take_backs_per_host_day,
            100.0 * usage.taken_back_share
        );
        row([
            name,
            &show(usage.capacity as f64),
            &part(usage.online),
            &part(usage.lent),
            &taken_back,
        ])
    };
    let headings = row(["MEAN", "CAPACITY", "IN USE", "LENT", "TAKEN BACK"]);
    let memory = report.mean.memory_bytes.map(|usage| of("Memory, GiB", usage, gibibytes));
    [headings, of("CPUs", report.mean.cpu_millis, cpus)].into_iter().chain(memory).collect()
}

pub fn by_time_of_day(report: &Report) -> Rows {
    let of = |(time, figures): (&String, &Figures)| {
        let Figures { cpu_millis: cpu, memory_bytes: memory, machines } = figures;
        let memory = memory.map_or("-".into(), |it| gibibytes(it.lent as f64));
        row([
            time,
            &cpus(cpu.online as f64),
            &cpus(cpu.lent as f64),
            &memory,
            &format!("{machines:.1}"),
        ])
    };
    let headings = row(["HOUR", "CPUS IN USE", "CPUS LENT", "GIB LENT", "MACHINES"]);
    [headings].into_iter().chain(report.by_time_of_day.iter().map(of)).collect()
}

/// A sentence, and the rows if there are any.
pub fn gaps(report: &Report) -> (String, Option<Rows>) {
    let rows = report.gaps.iter().take(GAPS_SHOWN).map(|gap| {
        let others = (gap.hosts > 1).then(|| format!(" and {} more", gap.hosts - 1));
        let hosts = printable(&gap.first_host) + &others.unwrap_or_default();
        row([&hosts, &time(gap.from_unix_ms), &span((gap.to_unix_ms - gap.from_unix_ms) as u64)])
    });
    let rows = Vec::from_iter([row(["HOSTS", "FROM", "FOR"])].into_iter().chain(rows));
    match report.gap_count {
        0 => ("The data has no gaps.".into(), None),
        1..=GAPS_SHOWN => ("A host lends nothing in these gaps in its data:".into(), Some(rows)),
        all => (
            format!("A host lends nothing in a gap in its data. These are the worst of {all}:"),
            Some(rows),
        ),
    }
}

pub fn render(report: &Report) -> String {
    let show = |rows: Rows| {
        let headings = Vec::from_iter(rows[0].iter().map(String::as_str));
        table(&headings).add_rows(rows[1..].to_vec()).trim_fmt()
    };
    let (about_gaps, gaps) = gaps(report);
    let mut parts = vec![format!("{}\n{}", answer(report), period(report))];
    parts.extend([summary(report), by_time_of_day(report)].map(show));
    parts.extend([about_gaps].into_iter().chain(gaps.map(show)));
    parts.extend(report.notes.iter().map(|note| format!("Note: {}", printable(note))));
    parts.join("\n\n")
}
