//! Reads a fleet's history from Prometheus, a page of time after another.

mod api;
mod queries;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use giveway_common::amount::Time;
use giveway_common::progress::Progress;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::history::{CPUS_MAX, DAYS_MAX, History, MEMORY_BYTES, Sample};
use super::time::TimeParser;
use crate::scheduler::Amount;
use api::{Points, Server, Steps, TooMuch};
use queries::{Exporter, Queries};

/// A page is sized for about this many points, which bounds the memory of both sides.
const PAGE_POINTS: u32 = 500_000;
const FIRST_PAGE_STEPS: u32 = 12;
/// Prometheus refuses more than 11,000.
const PAGE_STEPS_MAX: u32 = 10_000;

#[derive(Args)]
#[group(id = "prometheus-options")]
#[command(next_help_heading = "Prometheus")]
pub struct PrometheusOptions {
    /// Read from this server instead of files, as in http://localhost:9090
    #[arg(long, value_name = "URL")]
    prometheus: Option<String>,
    /// How many days to read
    #[arg(long, value_name = "COUNT", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=i64::from(DAYS_MAX)))]
    days: u32,
    /// When they end, as in 2026-03-01 or "2026-03-01 14:00" [default: now]
    #[arg(long, value_name = "TIME", value_parser = seconds_since_1970)]
    until: Option<u32>,
    /// The time between samples. It must be at least twice the scrape interval
    #[arg(long, value_name = "TIME", default_value = "5m")]
    step: Time,
    /// Read only the series with these labels, as in 'cluster="eu",pool=~"web.*"'
    #[arg(long, value_name = "MATCHERS", default_value = "", hide_default_value = true)]
    selector: String,
    /// Whose series to read [default: node-exporter, if there are any]
    #[arg(long, ignore_case = true)]
    exporter: Option<Exporter>,
    /// A bearer token to show
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The authority that signed the server's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

fn seconds_since_1970(text: &str) -> Result<u32, &'static str> {
    TimeParser::new(TimeZone::system()).text(text)
}

pub async fn read(options: &PrometheusOptions) -> Result<History> {
    let step = options.step.seconds() as u32;
    ensure!((10..=3600).contains(&step), "--step must be from 10s to 1h");
    let end = options.until.unwrap_or(Timestamp::now().as_second() as u32) / step * step;
    let start = end.saturating_sub(options.days * 86_400);
    let labels = options.selector.trim().trim_start_matches('{').trim_end_matches('}');
    let (server, all) = (Server::new(options)?, Steps { first: start + step, last: end, step });
    let reading = async {
        let exporter = match options.exporter {
            Some(exporter) => exporter,
            None => server.find_exporter(labels, all).await?,
        };
        server.read_pages(&exporter.queries(labels, step), all).await
    };
    let origin = server.url.origin().ascii_serialization();
    let mut history = reading.await.with_context(|| format!("cannot read from {origin}"))?;
    let times = || {
        history
            .hosts
            .iter()
            .flat_map(|host| [host.samples.first(), host.samples.last()])
            .flatten()
            .map(|it| it.at)
    };
    let (first, last) = (times().min().zip(times().max()))
        .context("Prometheus has no rates for that time: check --until, --selector and --step")?;
    if (first - start).max(end - last - step) > 3600 {
        let days = f64::from(last + step - first) / 86_400.0;
        history.notes.push(format!("Prometheus has only {days:.1} of the {} days.", options.days));
    }
    let warnings = server.warnings.into_inner().into_iter().take(5);
    history.notes.extend(warnings.map(|text| format!("Prometheus warns: {text}")));
    Ok(history)
}

impl Server {
    async fn find_exporter(&self, labels: &str, all: Steps) -> Result<Exporter> {
        for &exporter in Exporter::value_variants() {
            let query = [
                ("match[]", exporter.cpu_series(labels)),
                ("start", all.first.to_string()),
                ("end", all.last.to_string()),
            ];
            if !self.get::<Vec<String>>("label/__name__/values", &query).await?.is_empty() {
                return Ok(exporter);
            }
        }
        bail!("it has no series of node_exporter or cAdvisor for that time and --selector")
    }

    async fn read_pages(&self, queries: &Queries, all: Steps) -> Result<History> {
        let (mut history, whole) =
            (History::default(), u64::from(all.last.saturating_sub(all.first)));
        let (mut first, mut steps, mut steps_max) = (all.first, FIRST_PAGE_STEPS, PAGE_STEPS_MAX);
        let (progress, mut seen) = (Progress::of(whole), HashSet::new());
        while first <= all.last {
            super::show_progress(&progress, "Reading", (first - all.first).into(), whole);
            let last = all.last.min(first + (steps - 1) * all.step);
            match self.read_page(queries, Steps { first, last, ..all }, &mut history).await {
                Err(error) if error.is::<TooMuch>() && steps > 1 => {
                    steps /= 2;
                    steps_max = steps;
                }
                Err(error) => return Err(error),
                Ok(names) => {
                    seen.extend(names);
                    let fitting = PAGE_POINTS / history.hosts.len().max(1) as u32;
                    (first, steps) = (last + all.step, fitting.min(2 * steps).clamp(1, steps_max));
                }
            }
        }
        let rateless = seen.iter().filter(|name| history.host(name.as_bytes()).is_none()).count();
        if rateless > 0 {
            history.notes.push(format!(
                "{rateless} of the hosts are left out, as they are scraped too seldom for --step."
            ));
        }
        Ok(history)
    }

    /// It adds nothing unless every query succeeds. Returns the hosts that have figures for memory.
    async fn read_page(
        &self,
        queries: &Queries,
        page: Steps,
        history: &mut History,
    ) -> Result<Vec<String>> {
        let [cpu, peak, memory] =
            [&queries.cpu, &queries.cpu_peak, &queries.memory].map(|it| self.points(it, page));
        let (cpu, peak, memory) = tokio::try_join!(cpu, peak, memory)?;
        let is_sized =
            |name: &String| history.host(name.as_bytes()).is_some_and(|it| it.size.cpu_millis > 0);
        let when = if cpu.keys().all(is_sized) { Steps { first: page.last, ..page } } else { page };
        let sizes = [
            self.points(&queries.cpus, when).await?,
            self.points(&queries.memory_bytes, when).await?,
        ];
        for (name, points) in &cpu {
            let others = [&peak, &memory].map(|all| all.get(name).map_or(&[][..], Vec::as_slice));
            let last = |all: &Points| Some(all.get(name)?.last()?.1 as u64);
            let size = Amount {
                cpu_millis: 1000 * last(&sizes[0]).unwrap_or(0).min(CPUS_MAX),
                memory_bytes: last(&sizes[1]).unwrap_or(0).min(*MEMORY_BYTES.end()),
            };
            for &(at, used) in points {
                let [peak, held] =
                    others.map(|it| Some(it[it.binary_search_by_key(&at, |&(at, _)| at).ok()?].1));
                // A rate is that of the step which has just ended.
                let sample =
                    Sample::new(at - page.step, used, held).with_cpu_peak(peak.unwrap_or(used));
                history.add(name.as_bytes(), sample)?.set_size(at, size);
            }
        }
        Ok(memory.into_keys().collect())
    }
}
