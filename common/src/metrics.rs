//! A page of Prometheus metrics, built afresh for each scrape.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::text::without_controls;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub type Label<'a> = (&'static str, &'a str);

#[derive(Debug)]
pub enum Value {
    Counter(f64),
    Gauge(f64),
    /// The sum, and each bucket's upper bound and own count. The last bound is `f64::MAX`.
    Histogram(f64, Vec<(f64, u64)>),
}

pub fn count(count: u64) -> Value {
    Value::Counter(count as f64)
}

pub fn flag(set: bool) -> Value {
    Value::Gauge(u8::from(set).into())
}

pub fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    samples: Vec<(Vec<(&'static str, String)>, Value)>,
}

#[derive(Debug, Default)]
pub struct Page(Vec<Family>);

impl Page {
    pub fn add(&mut self, name: &'static str, help: &'static str, labels: &[Label], value: Value) {
        let sample = (labels.iter().map(|&(key, value)| (key, escape(value))).collect(), value);
        match self.0.iter_mut().find(|family| family.name == name) {
            Some(family) => family.samples.push(sample),
            None => self.0.push(Family { name, help, samples: vec![sample] }),
        }
    }

    /// Renders Prometheus's text format, which more tools read than the OpenMetrics that the
    /// encoder writes. They differ in the last line, and in the name by which a counter is
    /// described.
    pub fn render(self, prefix: &str) -> String {
        let counters =
            self.0.iter().filter(|family| matches!(family.samples[0].1, Value::Counter(_)));
        let counters = Vec::from_iter(counters.map(|family| format!("{prefix}_{}", family.name)));
        let mut registry = Registry::with_prefix(prefix);
        registry.register_collector(Box::new(self));
        let mut page = String::new();
        text::encode_registry(&mut page, &registry).expect("writing to a string cannot fail");
        let line =
            |line: &str| match line.starts_with('#').then(|| line.split(' ').nth(2)).flatten() {
                Some(name) if counters.iter().any(|counter| counter == name) => {
                    line.replacen(name, &format!("{name}_total"), 1)
                }
                _ => line.to_owned(),
            };
        page.split_inclusive('\n').map(line).collect()
    }
}

/// Escapes a label value, which the encoder does not do.
fn escape(value: &str) -> String {
    without_controls(value).replace('\\', r"\\").replace('"', "\\\"")
}

impl Value {
    fn encode(&self, metric: &mut MetricEncoder) -> fmt::Result {
        match self {
            Value::Counter(total) => metric.encode_counter::<NoLabelSet, _, f64>(total, None),
            Value::Gauge(level) => metric.encode_gauge(level),
            Value::Histogram(sum, buckets) => {
                let count = buckets.iter().map(|(_, count)| count).sum();
                metric.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
            }
        }
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, samples } in &self.0 {
            let kind = match samples[0].1 {
                Value::Counter(_) => MetricType::Counter,
                Value::Gauge(_) => MetricType::Gauge,
                Value::Histogram(..) => MetricType::Histogram,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in samples {
                match labels.is_empty() {
                    true => value.encode(&mut family),
                    false => value.encode(&mut family.encode_family(labels)?),
                }?;
            }
        }
        Ok(())
    }
}

/// Returns the metric names with this prefix that the queries use and the page does not have.
pub fn missing_metrics<'a>(queries: &'a str, prefix: &str, page: &str) -> Vec<&'a str> {
    let is_served =
        |name: &str| page.lines().any(|line| line.split(['{', ' ']).next() == Some(name));
    let words = queries.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with(prefix) && !is_served(word)).collect()
}
