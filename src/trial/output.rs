//! A trial's result, as JSON, as text and as a page.

use std::path::Path;

use giveway_api::Mode;
use giveway_common::page::plot::{Line, Scale, plots};
use maud::{Markup, html};
use serde::Serialize;

use super::design::{Ending, Second, Trial};
use super::samples::Measure;
use super::verdict::{self, Effect, Interval, Verdict};
use crate::text::{duration, printable, span, unicode};

const FORMAT_VERSION: u32 = 1;
/// A plot has about this many points at most.
const POINTS_MAX: usize = 4000;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    service: String,
    mode: Mode,
    /// Whether the trial has added batch work of its own.
    own_load: bool,
    seconds: usize,
    verdict: Verdict,
    reason: Option<&'static str>,
    /// Why it has ended early.
    stopped_because: Option<String>,
    measures: Vec<Effect>,
    cpus_gained: Option<Interval>,
    #[serde(skip)]
    findings: Vec<String>,
}

fn show(measure: &Measure) -> fn(f64) -> String {
    if measure.is_delay { |ns| duration(ns as u64) } else { three_figures }
}

fn three_figures(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).max(0.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

fn capital(title: &str) -> String {
    printable(title).replacen("the", "The", 1)
}

fn finding(measure: &Measure, effect: &Effect) -> Option<String> {
    let [without, with] = [effect.without_batch?, effect.with_batch?].map(show(measure));
    let cost = effect.cost.map_or(String::new(), |Interval { estimate, low, high }| {
        let [estimate, low, high, tolerance] = [estimate, low, high, effect.tolerance].map(|it| 100.0 * it);
        format!(" That is {estimate:+.1}% (95% interval {low:+.1}% to {high:+.1}%), and {tolerance:.0}% is tolerated.")
    });
    Some(format!(
        "{} was {without} without batch and {with} with it.{cost}",
        capital(&measure.title)
    ))
}

fn early_end(trial: &Trial) -> Option<String> {
    match trial.ending.clone()? {
        Ending::Complete => None,
        Ending::Interrupted => Some("it was interrupted".into()),
        Ending::Cut(why) => Some(why),
        Ending::HarmLimit { level: None, .. } => {
            Some("the service stopped answering for its metrics".into())
        }
        Ending::HarmLimit { measure, level: Some(level), limit, .. } => {
            let measure = &trial.measures[measure];
            let [level, limit] = [level, limit].map(show(measure));
            Some(format!(
                "{} stayed at {level} or more beside batch, past the harm limit of {limit}",
                measure.title
            ))
        }
    }
}

impl Report {
    pub fn of(trial: &Trial, service: &Path, mode: Mode, own_load: bool) -> Report {
        let (measures, cpus_gained) = (verdict::effects(trial), verdict::cpus_gained(trial));
        let ((verdict, reason), stopped_because) =
            (verdict::overall(trial, &measures), early_end(trial));
        let stop = stopped_because
            .iter()
            .map(|why| format!("The trial stopped early, because {}.", printable(why)));
        let costs = trial
            .measures
            .iter()
            .zip(&measures)
            .filter_map(|(measure, effect)| finding(measure, effect));
        let gain = cpus_gained.map(|Interval { estimate, low, high }| {
            format!("Batch gained {estimate:.2} CPUs (95% interval {low:.2} to {high:.2}).")
        });
        let findings = stop.chain(costs).chain(gain).collect();
        let (version, service, seconds) = (FORMAT_VERSION, unicode(service), trial.seconds.len());
        Report {
            version,
            service,
            mode,
            own_load,
            seconds,
            verdict,
            reason,
            stopped_because,
            measures,
            cpus_gained,
            findings,
        }
    }

    fn answer(&self) -> String {
        let service = printable(&self.service);
        match self.verdict {
            Verdict::Harm => format!("Harm: batch slows {service}."),
            Verdict::NoHarm => {
                format!("No harm: what batch costs {service} is within the tolerance.")
            }
            Verdict::NotEnoughData => {
                format!("Not enough data on {service}: {}.", self.reason.unwrap_or_default())
            }
        }
    }

    fn method(&self) -> String {
        let load = if self.own_load {
            "included the trial's own, which only computes"
        } else {
            "was the host's own"
        };
        let (time, mode) = (span(1000 * self.seconds as u64), self.mode.name());
        format!("The trial ran for {time}, with the agent in {mode} mode. The batch work {load}.")
    }

    pub fn text(&self) -> String {
        [&[self.answer()], &self.findings[..], &[self.method()]].concat().join("\n")
    }

    pub fn page(&self, trial: &Trial) -> Markup {
        let ends = [trial.seconds.first(), trial.seconds.last()];
        let spans = [ends.map(|second| second.map_or(0.0, |it| it.at_unix_ms as f64))];
        let plot = |title: &str, scale, show, value: &dyn Fn(&[Second]) -> Option<f64>| {
            plots(
                title,
                &spans,
                &[false, true].map(|has_batch| line(trial, has_batch, value)),
                scale,
                show,
            )
        };
        html! {
            p.answer { (self.answer()) }
            @for finding in &self.findings { p { (finding) } }
            p.method { (self.method()) }
            @for (index, measure) in trial.measures.iter().enumerate() {
                @let value = |seconds: &[Second]| match seconds {
                    [one] => measure.level(&one.samples[index]),
                    many => measure.over(many.iter().map(|it| &it.samples[index])),
                };
                (plot(&capital(&measure.title), if measure.is_delay { Scale::Logarithmic } else { Scale::Linear }, show(measure), &value))
            }
            (plot("The CPUs that batch used", Scale::Linear, three_figures, &verdict::batch_cpus))
        }
    }
}

/// A stretch for each time that batch has run, or has not.
fn line(trial: &Trial, has_batch: bool, value: &dyn Fn(&[Second]) -> Option<f64>) -> Line {
    let indices = Vec::from_iter(0..trial.seconds.len());
    let runs = indices.chunk_by(|&a, &b| trial.had_batch(a) == trial.had_batch(b));
    let stretch = |run: &[usize]| {
        let points =
            trial.seconds[run[0]..][..run.len()].chunks(indices.len().div_ceil(POINTS_MAX));
        Vec::from_iter(
            points.filter_map(|seconds| Some((seconds[0].at_unix_ms as f64, value(seconds)?))),
        )
    };
    let stretches = runs
        .filter(|run| trial.had_batch(run[0]) == has_batch)
        .map(stretch)
        .filter(|it| !it.is_empty());
    let (name, class) =
        if has_batch { ("with batch", "batch") } else { ("without batch", "online") };
    Line { name: name.into(), class: class.into(), stretches: vec![stretches.collect()] }
}
