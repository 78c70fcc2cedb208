//! Services' own signals. Each is fetched on a thread of its own, so a slow one holds up nothing.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use giveway_common::lock;

use super::exposition::{Buckets, evaluate};
use crate::engine::settings::AppSignal;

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
        let (client, mut buckets) = (client(), Buckets::new());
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

/// The address that it is given is the only one that it ever asks.
pub fn client() -> ureq::Agent {
    let settings = ureq::Agent::config_builder().timeout_global(Some(TIMEOUT));
    settings.proxy(None).max_redirects(0).build().new_agent()
}

pub fn fetch(client: &ureq::Agent, url: &str) -> Result<String> {
    let mut response =
        client.get(url).header("Accept", "text/plain").call().context("cannot fetch it")?;
    ensure!(response.status().is_success(), "its server answered {}", response.status());
    let body = response.body_mut().with_config().limit(PAGE_BYTES_MAX).lossy_utf8(true);
    body.read_to_string().context("cannot read its page, which may be at most 8 MiB")
}

#[cfg(test)]
mod tests {
    use super::super::exposition::tests::signal;
    use super::*;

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
}
