//! Lines over time, as inline SVG. The style sheet gives them their colours.

use maud::{Markup, html};

use crate::text::{local_time, printable};

const HEIGHT: f64 = 200.0;
const MARGINS: Margins = Margins { left: 68.0, right: 10.0, top: 10.0, bottom: 24.0 };
const TIME_TICKS: usize = 5;
const DAY_MS: f64 = 86_400e3;

struct Margins {
    left: f64,
    right: f64,
    top: f64,
    bottom: f64,
}

/// Runs of points with no gap, each a time in milliseconds since 1970 and a value.
pub type Stretches = Vec<Vec<(f64, f64)>>;

pub struct Line {
    pub name: String,
    pub class: String,
    /// In each plot.
    pub stretches: Vec<Stretches>,
}

#[derive(Clone, Copy)]
pub enum Scale {
    /// From nothing, in quarters.
    Linear,
    /// In powers of ten.
    Logarithmic,
}

impl Scale {
    /// They are evenly spaced on the page.
    fn ticks(self, least: f64, most: f64) -> Vec<f64> {
        match self {
            Scale::Linear => (0..=4)
                .map(|quarter| if most > 0.0 { most } else { 1.0 } * f64::from(quarter) / 4.0)
                .collect(),
            Scale::Logarithmic => {
                let first = least.max(1e3).log10().floor() as i32;
                (first..=(most.max(1e3).log10().ceil() as i32).max(first + 1))
                    .map(|power| 10f64.powi(power))
                    .collect()
            }
        }
    }

    fn place(self, value: f64, ticks: &[f64]) -> f64 {
        let warp = |value: f64| if let Scale::Linear = self { value } else { value.max(1.0).ln() };
        let [first, last] = [ticks[0], ticks[ticks.len() - 1]].map(warp);
        ((warp(value) - first) / (last - first)).clamp(0.0, 1.0)
    }
}

/// One plot for each span of time, all on one scale. Nothing, if none has a point.
pub fn plots(
    title: &str,
    spans: &[[f64; 2]],
    lines: &[Line],
    scale: Scale,
    show: fn(f64) -> String,
) -> Markup {
    let values = |line: &Line| line.stretches.concat().concat().into_iter().map(|(_, value)| value);
    let lines = Vec::from_iter(lines.iter().filter(|line| values(line).next().is_some()));
    let all = || lines.iter().flat_map(|line| values(line));
    let Some((least, most)) = all().reduce(f64::min).zip(all().reduce(f64::max)) else {
        return html! {};
    };
    let (ticks, width, Margins { left, right, top, bottom }) =
        (scale.ticks(least, most), 1040.0 / spans.len() as f64, MARGINS);
    let y =
        |value| (HEIGHT - bottom - scale.place(value, &ticks) * (HEIGHT - top - bottom)).round();
    html! {
        h3 { (title) }
        ul.legend { @for line in &lines { li { i class=(line.class) {} (printable(&line.name)) } } }
        div.beside { @for (index, &[from, to]) in spans.iter().enumerate() {
            @let x = |time: f64| left + (time - from) / (to - from).max(1.0) * (width - left - right);
            svg viewBox={ "0 0 " (width) " " (HEIGHT) } role="img" aria-label=(title) {
                @for &tick in &ticks {
                    path.grid d={ "M" (left) " " (y(tick)) "H" (width - right) } {}
                    text x=(left - 6.0) y=(y(tick) + 4.0) text-anchor="end" { (show(tick)) }
                }
                @for tick in 0..TIME_TICKS {
                    @let time = from + (to - from) * tick as f64 / (TIME_TICKS - 1) as f64;
                    @let anchor = if tick == TIME_TICKS - 1 { "end" } else { "middle" };
                    text x=(x(time).round()) y=(HEIGHT - 6.0) text-anchor=(anchor) {
                        (local_time(time as i64, if to - from > DAY_MS { "%b %d %H:%M" } else { "%T" }))
                    }
                }
                @for line in &lines {
                    path class={ "line " (line.class) } d=(path(&line.stretches[index], |(time, value)| (x(time), y(value)))) {
                        title { (printable(&line.name)) }
                    }
                }
            }
        } }
    }
}

/// A stretch of one point comes out as a dot.
fn path(stretches: &[Vec<(f64, f64)>], place: impl Fn((f64, f64)) -> (f64, f64)) -> String {
    let stretch = |points: &Vec<_>| {
        let points = Vec::from_iter(
            points.iter().map(|&point| place(point)).map(|(x, y)| format!("{x:.1},{y}")),
        );
        format!("M{}h0", points.join(" "))
    };
    stretches.iter().map(stretch).collect()
}
