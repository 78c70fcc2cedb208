//! The value of a service's own signal, from a page in Prometheus's text format.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use crate::engine::settings::{AppSignal, Series};

/// Cumulative counts, by the bits of each upper bound. Those sort as the bounds do.
pub type Buckets = BTreeMap<u64, f64>;

/// The highest of the series that match, or a quantile of their samples since the last page.
pub fn evaluate(page: &str, signal: &AppSignal, last: &mut Buckets) -> Result<Option<f64>> {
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
pub fn quantile_of(cumulative: &[(f64, f64)], quantile: f64) -> Option<f64> {
    let rank = cumulative.last().map(|&(_, all)| all * quantile).filter(|&rank| rank > 0.0)?;
    let index = cumulative.iter().position(|&(_, count)| count >= rank)?;
    let (from, before) = index.checked_sub(1).map_or((0.0, 0.0), |below| cumulative[below]);
    let (to, count) = cumulative[index];
    let value =
        if to.is_finite() { from + (to - from) * (rank - before) / (count - before) } else { from };
    Some(value).filter(|value| value.is_finite())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn signal(series: &str, quantile: Option<f64>) -> AppSignal {
        AppSignal {
            url: String::new(),
            series: series.to_owned().try_into().unwrap(),
            quantile,
            target: 1.0,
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
