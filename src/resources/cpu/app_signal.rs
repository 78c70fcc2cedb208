//! Services' own signals. Each is fetched on a thread of its own, so a slow one holds up nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use giveway_common::lock;

use crate::engine::settings::{AppSignal, Series};

const PERIOD: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);
const PAGE_BYTES_MAX: u64 = 8 << 20;

/// `None` if there is no new sample.
type Reading = Result<Option<f64>, String>;

struct Source {
    signal: AppSignal,
    /// Its thread writes here.
    slot: Arc<Mutex<Reading>>,
    taken: Reading,
}

#[derive(Default)]
pub struct AppSignals(Vec<Source>);

impl AppSignals {
    /// Takes each signal's new sample. Starts and stops threads, so that just these are fetched.
    pub fn take_samples(&mut self, signals: &[&AppSignal]) {
        let is_alive = |source: &Source| Arc::weak_count(&source.slot) > 0;
        self.0.retain(|source| signals.contains(&&source.signal) && is_alive(source));
        for &signal in signals {
            if self.0.iter().all(|source| source.signal != *signal) {
                self.0.push(Source {
                    signal: signal.clone(),
                    slot: start(signal.clone()),
                    taken: Ok(None),
                });
            }
        }
        for source in &mut self.0 {
            source.taken = lock(&source.slot).as_mut().map(Option::take).map_err(|why| why.clone());
        }
    }

    pub fn reading(&self, signal: &AppSignal) -> Reading {
        let found = self.0.iter().find(|source| source.signal == *signal);
        found.map_or(Ok(None), |source| source.taken.clone())
    }
}

fn start(signal: AppSignal) -> Arc<Mutex<Reading>> {
    let slot = Arc::new(Mutex::new(Err("it has yet to be fetched".to_owned())));
    let weak = Arc::downgrade(&slot);
    let fetch_until_dropped = move || {
        // The address in the config is the only one that is ever asked.
        let settings = ureq::Agent::config_builder()
            .timeout_global(Some(TIMEOUT))
            .proxy(None)
            .max_redirects(0);
        let (client, mut buckets) = (settings.build().new_agent(), Buckets::new());
        while let Some(slot) = weak.upgrade() {
            let reading =
                fetch(&client, &signal.url).and_then(|page| evaluate(&page, &signal, &mut buckets));
            *lock(&slot) = reading.map_err(|error| format!("{error:#}"));
            drop(slot);
            thread::sleep(PERIOD);
        }
    };
    match thread::Builder::new().name("giveway-signal".into()).spawn(fetch_until_dropped) {
        Ok(_) => slot,
        Err(error) => Arc::new(Mutex::new(Err(format!("cannot start a thread: {error}")))),
    }
}

fn fetch(client: &ureq::Agent, url: &str) -> Result<String> {
    let mut response =
        client.get(url).header("Accept", "text/plain").call().context("cannot fetch it")?;
    ensure!(response.status().is_success(), "its server answered {}", response.status());
    let body = response.body_mut().with_config().limit(PAGE_BYTES_MAX).lossy_utf8(true);
    body.read_to_string().context("cannot read its page, which may be at most 8 MiB")
}

/// Cumulative counts, by the bits of each upper bound. Those sort as the bounds do.
type Buckets = BTreeMap<u64, f64>;

/// The highest of the series that match, or a quantile of their samples since the last page.
fn evaluate(page: &str, signal: &AppSignal, last: &mut Buckets) -> Result<Option<f64>> {
    let name = signal.series.name.trim_end_matches("_bucket").to_owned()
        + if signal.quantile.is_some() { "_bucket" } else { "" };
    let sample = |line: &str| {
        let (series, rest) = Series::parse(line)?;
        let value: f64 = rest.split_whitespace().next()?.parse().ok()?;
        (series.name == name && signal.series.selects(&series)).then_some((series, value))
    };
    let samples: Vec<_> =
        page.lines().filter(|line| line.starts_with(&name)).filter_map(sample).collect();
    if samples.is_empty() {
        bail!("its page has no series {name} with those labels");
    }
    let Some(quantile) = signal.quantile else {
        return Ok(samples
            .iter()
            .map(|&(_, value)| value)
            .filter(|v| v.is_finite())
            .reduce(f64::max));
    };
    let mut buckets = Buckets::new();
    for (series, count) in samples {
        let bound = series.labels.get("le").and_then(|bound| bound.parse::<f64>().ok());
        *buckets.entry(bound.context("a bucket has no bound")?.max(0.0).to_bits()).or_default() +=
            count;
    }
    let before = std::mem::replace(last, buckets);
    let gain =
        |(bits, count): (&u64, &f64)| Some((f64::from_bits(*bits), count - before.get(bits)?));
    let gains: Option<Vec<_>> = last.iter().map(gain).collect();
    Ok(gains.and_then(|gains| quantile_of(&gains, quantile)))
}

/// Interpolates within a bucket. `None` if there are no samples, or the server has restarted.
fn quantile_of(cumulative: &[(f64, f64)], quantile: f64) -> Option<f64> {
    let rank = cumulative.last().map(|&(_, all)| all * quantile).filter(|&rank| rank > 0.0)?;
    let index = cumulative.iter().position(|&(_, count)| count >= rank)?;
    let (from, before) = index.checked_sub(1).map_or((0.0, 0.0), |below| cumulative[below]);
    let (to, count) = cumulative[index];
    let value =
        if to.is_finite() { from + (to - from) * (rank - before) / (count - before) } else { from };
    Some(value).filter(|value| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signal(series: &str, quantile: Option<f64>) -> AppSignal {
        AppSignal {
            url: String::new(),
            series: series.to_owned().try_into().unwrap(),
            quantile,
            target: 1.0,
        }
    }

    #[test]
    fn a_sample_counts_once() {
        let (signal, slot) = (signal("lag", None), Arc::new(Mutex::new(Ok(Some(2.0)))));
        let _thread = Arc::downgrade(&slot);
        let mut signals =
            AppSignals(vec![Source { signal: signal.clone(), slot, taken: Ok(None) }]);
        for expected in [Some(2.0), None] {
            signals.take_samples(&[&signal]);
            assert_eq!(
                [signals.reading(&signal), signals.reading(&signal)],
                [Ok(expected), Ok(expected)]
            );
        }
    }

    #[test]
    fn the_worst_matching_series_counts_and_an_absent_one_is_an_error() {
        let page = "# HELP lag x\nlag{a=\"1\",b=\"x\"} 3 17\r\nlag{a=\"1\"} NaN\nlag{a=\"2\"} 9\nlag_max{a=\"1\"} 7\n";
        let read = |series| evaluate(page, &signal(series, None), &mut Buckets::new()).ok();
        assert_eq!(
            [read("lag{a='1'}"), read("lag"), read("lag{a='3'}")],
            [Some(Some(3.0)), Some(Some(9.0)), None]
        );
    }

    #[test]
    fn a_quantile_is_of_the_samples_since_the_last_page() {
        let (signal, mut last) = (signal("t", Some(0.9)), Buckets::new());
        let mut read = |[a, b, c]: [u32; 3]| {
            let page = format!(
                "t_bucket{{le=\"1\"}} {a}\nt_bucket{{le=\"3\"}} {b}\nt_bucket{{le=\"+Inf\"}} {c}"
            );
            evaluate(&page, &signal, &mut last).unwrap()
        };
        let pages = [[900, 900, 900], [908, 910, 910], [908, 910, 910], [908, 910, 920], [1, 1, 1]];
        assert_eq!(pages.map(&mut read), [None, Some(2.0), None, Some(3.0), None]);
    }
}
