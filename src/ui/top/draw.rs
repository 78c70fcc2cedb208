//! The screen. It is laid out for 80 by 24, and shows more in more room.

use giveway_api::{Cgroup, Class, Delay, Mode};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Bar, BarChart, Block, Borders, Paragraph, Table};

use super::rows::{COLUMNS, Row, cpus_by_class, held};
use super::state::{Order, Pane, State};
use crate::agent::format::{self, title};
use crate::text::{bytes, cpus, local_time, printable};
use crate::ui::histogram::Log2Histogram;

const SIZE_MIN: (u16, u16) = (72, 16);
/// From this height, the decisions and a histogram are both shown.
const TALL: u16 = 34;
const PANE_ROWS: u16 = 9;
const HINT: &str = "q quit  / filter  a all  Enter histogram  sort: c r b i t n s  ? keys";
const HINT_OF_PAST: &str = "q quit  Left Right 10 s  [ ] 5 min  < > 1 h  / filter  ? keys";
const KEYS: &str = "\
Up, Down, j, k, PgUp, PgDn, Home, End   choose a cgroup
Enter, h   its histogram: waits for a CPU, then for disks. Esc goes back
/          filter by part of a path or a name, or by a class. Esc clears it
a          every cgroup, not only the top ones and those with a class or a name
Sort by    c CPUs, m memory, r run queue, b batch's part, i IO, t limited,
           n name, s class
BY BATCH   the part of its waits for a CPU in which batch had that CPU
LIMITED    the periods in which it ran out of cpu.max. HELD: giveway's own limit";

fn colour(class: Class) -> Color {
    match class {
        Class::Latency => Color::Green,
        Class::Normal => Color::Reset,
        Class::Batch => Color::Yellow,
    }
}

pub fn draw(frame: &mut Frame, state: &mut State) {
    let area = frame.area();
    if area.width < SIZE_MIN.0 || area.height < SIZE_MIN.1 {
        return frame.render_widget(Line::from("Needs 72x16; q quits"), area);
    }
    let is_past = state.reading.at_unix_ms.is_some();
    let is_tall = area.height >= TALL && !is_past;
    let upper_rows = if is_tall || state.pane != Pane::Decisions { PANE_ROWS } else { 0 };
    let lower_rows = if is_tall || upper_rows == 0 { area.height / 4 } else { 0 };
    let [head, body, upper, lower, foot] =
        Layout::vertical([Length(3), Fill(1), Length(upper_rows), Length(lower_rows), Length(1)])
            .areas(area);
    frame.render_widget(Paragraph::new(summary(state)), head);
    let (rows, place) = state.rows();
    let mut scroll = state.table.with_selected(Some(place));
    frame.render_stateful_widget(table(state, &rows, area.width), body, &mut scroll);
    match (state.pane, rows.get(place)) {
        (Pane::Keys, _) => frame.render_widget(Paragraph::new(KEYS).block(pane("Keys")), upper),
        _ if is_past => frame.render_widget(pane("The history keeps no histograms"), upper),
        (Pane::Disk, Some(&row)) => {
            histogram(frame, upper, row, "Disk IO", |cgroup| &cgroup.io.all)
        }
        (_, Some(&row)) => {
            histogram(frame, upper, row, "Waits for a CPU", |cgroup| &cgroup.runq.all)
        }
        (_, None) => frame.render_widget(pane("No cgroup matches"), upper),
    }
    frame.render_widget(decisions(state, lower.height), lower);
    let hint = match (state.is_typing, printable(&state.filter).as_str()) {
        (true, filter) => format!("Filter: {filter}_"),
        (false, "") if is_past => HINT_OF_PAST.to_owned(),
        (false, "") => HINT.to_owned(),
        (false, filter) => format!("Filter: {filter} ({} cgroups; Esc clears it)", rows.len()),
    };
    frame.render_widget(Line::from(hint).reversed(), foot);
    state.table = scroll;
}

fn summary(state: &State) -> Vec<Line<'static>> {
    let status = &state.reading.status;
    let (mode, lent) = (status.scheduler.mode, &status.reclaimable);
    let first = match &state.error {
        Some(error) => Line::from(printable(format!("Old figures: {error}"))).red().bold(),
        None => Line::from_iter([
            Span::styled(
                format::mode(mode),
                if mode == Mode::Fallback { Color::Red } else { Color::Reset },
            )
            .bold(),
            format!("   Lent: {}, {}", cpus(lent.cpu_millis), bytes(lent.memory_bytes)).into(),
        ]),
    };
    let used = Class::ALL.into_iter().zip(cpus_by_class(&status.cgroups));
    let used = used.map(|(class, millis)| {
        Span::styled(format!("  {class} {:.2}", millis as f64 / 1e3), colour(class))
    });
    let problems = match status.controller.problems.len() {
        0 => String::new(),
        count => format!("   Problems: {count} (giveway explain)"),
    };
    let second = [Span::raw("CPUs used:")].into_iter().chain(used).chain([problems.red()]);
    let time = state.reading.at_unix_ms.map(|at| local_time(at, "At %F %T   ").cyan().bold());
    let third = time.into_iter().chain([format::admission(&status.controller).into()]);
    vec![first, Line::from_iter(second), Line::from_iter(third)]
}

fn table<'a>(state: &State, rows: &[Row], width: u16) -> Table<'a> {
    let columns = Vec::from_iter(
        COLUMNS.iter().enumerate().filter(|(_, column)| width >= column.needs_width),
    );
    let widths = columns
        .iter()
        .map(|(_, column)| column.heading.len().max(if column.key == 'm' { 10 } else { 7 }) as u16);
    let widths = Vec::from_iter([7].into_iter().chain(widths).chain([6]));
    let name_width = width - widths.iter().map(|width| width + 1).sum::<u16>();
    let heading = |text: &'static str, order| {
        Line::styled(
            text,
            if state.order == order { Style::new().underlined() } else { Style::new() },
        )
    };
    let headings = columns
        .iter()
        .map(|&(index, column)| heading(column.heading, Order::Column(index)).right_aligned());
    let headings = [heading("CGROUP", Order::Name), heading("CLASS", Order::Class)]
        .into_iter()
        .chain(headings)
        .chain([if state.reading.status.controller.dry_run { "WOULD" } else { "HELD" }.into()]);
    let line = |&row: &Row| {
        let figures = columns.iter().map(|(_, column)| {
            Line::from((column.value)(row).map_or("-".into(), column.show)).right_aligned()
        });
        let class = Line::styled(row.now.class.name(), colour(row.now.class));
        let held = Line::from(held(row.now, &state.reading.status.controller.restraints)).red();
        widgets::Row::new(
            [tail(title(row.now), name_width.into()), class]
                .into_iter()
                .chain(figures)
                .chain([held]),
        )
    };
    Table::new(rows.iter().map(line), [name_width].into_iter().chain(widths))
        .header(widgets::Row::new(headings).bold())
        .row_highlight_style(Style::new().reversed())
}

/// The end of a path says the most.
fn tail(name: String, width: usize) -> Line<'static> {
    let fits = |text: &&str| Span::raw(*text).width() < width;
    if Span::raw(&name).width() <= width {
        return name.into();
    }
    let ends = name.char_indices().rev().take(2 * width).map(|(at, _)| &name[at..]);
    format!("…{}", ends.take_while(fits).last().unwrap_or_default()).into()
}

fn pane(title: impl std::fmt::Display) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(format!("{title} ").bold())
}

fn histogram(frame: &mut Frame, area: Rect, row: Row, what: &str, of: fn(&Cgroup) -> &Delay) {
    const BAR_WIDTH: u16 = 5;
    let before = row.before.map_or(&[][..], |before| &of(before).histogram);
    let Log2Histogram(counts) = Log2Histogram::of(&of(row.now).histogram, before);
    let block =
        pane(format!("{what}: {} lately, by {}", counts.iter().sum::<u64>(), title(row.now)));
    // Where the bars do not all fit, the shortest waits share the first.
    let room = usize::from(area.width / (BAR_WIDTH + 1));
    let first = counts
        .iter()
        .position(|&count| count > 0)
        .unwrap_or(0)
        .max(counts.len().saturating_sub(room));
    let bar = |index: usize| {
        let count = if index == first { counts[..=first].iter().sum() } else { counts[index] };
        let from = if count > counts[index] { 0 } else { Log2Histogram::from_us(index) };
        let label = match from {
            ..1024 => format!("{from}us"),
            1024..0x10_0000 => format!("{}ms", from >> 10),
            _ => format!("{}s", from >> 20),
        };
        let text = if count < 100_000 { count.to_string() } else { format!("{}k", count / 1000) };
        Bar::with_label(label, count).text_value(text)
    };
    let chart = BarChart::new(Vec::from_iter((first..counts.len()).map(bar))).bar_width(BAR_WIDTH);
    frame.render_widget(
        chart.bar_style(Color::Cyan).value_style(Style::new().cyan().reversed()).block(block),
        area,
    );
}

fn decisions(state: &State, height: u16) -> Paragraph<'static> {
    let steps = &state.reading.decisions;
    let line = |step: &giveway_api::Decision| {
        Line::from(format!(
            "{} {}",
            local_time(step.at_unix_ms, "%T"),
            format::decision(step).join("; ")
        ))
    };
    let title = match (steps.is_empty(), state.reading.status.controller.dry_run) {
        (true, _) if state.reading.at_unix_ms.is_some() => "No decisions in the 15 minutes before",
        (true, _) => "No decisions so far",
        (_, true) => "Decisions, newest first. In this dry run none is carried out",
        _ => "Decisions, newest first",
    };
    Paragraph::new(Vec::from_iter(steps.iter().rev().take(height.into()).map(line)))
        .block(pane(title))
}

#[cfg(test)]
mod tests {
    use giveway_api::{Bucket, Decision, Origin, Status, Usage};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::crossterm::event::KeyCode;

    use super::super::rows::Reading;
    use super::*;
    use crate::wire;

    /// `/web` has waited for so many milliseconds, and for the first behind batch.
    fn reading(waited_ms: u64) -> Reading {
        let cgroup = |id, path: &str, class, millis| {
            let usage = Some(wire!(Usage { cpu_millis: millis }));
            wire!(Cgroup {
                id: id,
                path: path.to_owned(),
                class: class,
                origin: Origin::Label,
                usage: usage
            })
        };
        let mut web = cgroup(3, "/web", Class::Latency, 500);
        (web.runq.behind_batch_ns, web.runq.all.total_ns) = (1_000_000, waited_ms * 1_000_000);
        web.runq.all.histogram = Vec::from_iter(
            (0..30).map(|power| wire!(Bucket { from_ns: 1 << power, count: waited_ms })),
        );
        let long = format!("/{}/etl\x1b[2J", "界".repeat(99));
        let cgroups = vec![
            cgroup(1, "/", Class::Normal, 3000),
            cgroup(2, "/a", Class::Batch, 2000),
            cgroup(4, &long, Class::Batch, 0),
            web,
        ];
        let decisions = vec![wire!(Decision { detail: "frozen\x1b]0;x".into() })];
        Reading { status: wire!(Status { cgroups: cgroups }), decisions, at_unix_ms: None }
    }

    fn screen(state: &mut State, keys: &str, (width, height): (u16, u16)) -> Vec<String> {
        for key in keys.chars() {
            state.press(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into());
        }
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let frame = terminal.draw(|frame| draw(frame, state)).unwrap();
        let lines = frame.buffer.content.chunks(usize::from(width).max(1));
        let squeeze = |line: String| Vec::from_iter(line.split_whitespace()).join(" ");
        lines.map(|line| squeeze(line.iter().map(|cell| cell.symbol()).collect())).collect()
    }

    #[test]
    fn services_come_first_and_keys_sort_and_filter() {
        let mut state = State::new(reading(4));
        let lines = screen(&mut state, "", (80, 24));
        assert_eq!(
            [&lines[1], &lines[4]],
            ["CPUs used: latency 0.50 normal 0.50 batch 2.00", "/web latency 0.50 - 25% - -"]
        );
        assert!(screen(&mut state, "c", (80, 24))[5].starts_with("/a batch"));
        let lines = screen(&mut state, "/ETL\n", (80, 24));
        assert!(
            lines[4].starts_with('…')
                && lines[4].contains(r"/etl\u{1b}[2J batch")
                && lines[5].is_empty(),
            "{lines:#?}"
        );
    }

    #[test]
    fn shares_and_histograms_are_of_the_window_alone() {
        let mut state = State::new(reading(4));
        state.update(Ok(reading(6)));
        let lines = screen(&mut state, "\n", (80, 24));
        assert_eq!(lines[4], "/web latency 0.50 - 0% - -");
        assert!(
            lines[14].starts_with("Waits for a CPU: 60 lately, by /web")
                && lines[22].starts_with("0us 256us"),
            "{lines:#?}"
        );
    }

    #[test]
    fn no_size_or_pane_panics_or_lets_a_control_code_through() {
        let mut state = State::new(reading(4));
        for size in [(0, 0), (1, 1), (71, 40), (72, 16), (100, 33), (120, 34), (400, 100)] {
            for keys in ["", "jjjj\n", "\n", "?", "/none\n"] {
                assert!(!screen(&mut state, keys, size).concat().contains(char::is_control));
            }
            state.filter.clear();
        }
    }
}
