//! A trial's link to the agent and to the service's metrics.

use anyhow::{Context, Result, ensure};
use giveway_api::{Cgroup, Class, Client, Delay, Mode, Status};

use super::design::Second;
use super::samples::{Counts, Measure, Sample};
use crate::engine::settings::AppSignal;
use crate::model::Id;
use crate::resources::cpu::app_signal;
use crate::resources::cpu::exposition::{Buckets, evaluate};

/// A host whose batch work uses less than this many thousandths of a CPU has none to speak of.
const BATCH_MILLIS_MIN: u64 = 100;
const P99: Option<f64> = Some(0.99);

/// Batch goes on when this is dropped.
pub struct Source {
    client: Client,
    service: Id,
    agent_pid: u32,
    pub mode: Mode,
    pub has_batch: bool,
    is_paused: bool,
    signal: Option<(AppSignal, ureq::Agent)>,
    /// Each histogram as it was last read, if it could be.
    last: [Option<Counts>; 2],
}

fn batch_millis(status: &Status) -> u64 {
    let batch = status.cgroups.iter().filter(|it| it.class == Class::Batch);
    let tops =
        batch.clone().filter(|it| !batch.clone().any(|above| is_below(&it.path, &above.path)));
    tops.filter_map(|it| Some(it.usage.as_ref()?.cpu_millis)).sum()
}

fn is_below(path: &str, above: &str) -> bool {
    path.strip_prefix(above).is_some_and(|rest| rest.starts_with('/'))
}

fn counts_of(delay: &Delay) -> Counts {
    delay
        .histogram
        .iter()
        .map(|it| ([it.from_ns as f64, it.below_ns as f64], it.count as f64))
        .collect()
}

impl Source {
    /// Changes nothing.
    pub fn open(service: Id, signal: Option<AppSignal>) -> Result<Source> {
        let client = Client::default();
        let status =
            client.status().context("a trial needs the agent, which may run with --observe")?;
        let own = status
            .cgroups
            .iter()
            .find(|it| it.id == service)
            .context("the agent does not see that cgroup")?;
        ensure!(own.class != Class::Batch, "that is batch itself, so a trial would pause it");
        let is_inside = |it: &Cgroup| it.class == Class::Batch && is_below(&it.path, &own.path);
        ensure!(
            signal.is_some() || own.path != "/" && !status.cgroups.iter().any(is_inside),
            "its delays would include those of batch below it; name a narrower cgroup, or give --url"
        );
        let source = Source {
            client,
            service,
            agent_pid: status.agent.pid,
            mode: status.scheduler.mode,
            has_batch: batch_millis(&status) >= BATCH_MILLIS_MIN,
            is_paused: false,
            signal: signal.map(|signal| (signal, app_signal::client())),
            last: [None, None],
        };
        source.fetch().transpose().context("cannot use the service's metrics")?;
        Ok(source)
    }

    pub fn measures(&self) -> Vec<Measure> {
        let delay = |name, title: &str| Measure {
            name,
            title: title.into(),
            quantile: P99,
            is_delay: true,
        };
        let Some((AppSignal { series, quantile, .. }, _)) = &self.signal else {
            return vec![
                delay("runq_p99_ns", "the p99 of its waits for a CPU"),
                delay("io_p99_ns", "the p99 of its disk IO"),
            ];
        };
        let figure = quantile.map_or("mean".into(), |it| format!("p{}", (it * 1e6).round() / 1e4));
        let title = format!("the {figure} of {}", series.name);
        vec![Measure { name: "signal", title, quantile: *quantile, is_delay: false }]
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.client.sync()?)
    }

    pub fn pause(&mut self, is_paused: bool) -> Result<()> {
        if is_paused != self.is_paused {
            self.ask(is_paused)?;
        }
        Ok(())
    }

    fn ask(&mut self, is_paused: bool) -> Result<Status> {
        self.is_paused = is_paused;
        let status = self.client.trial(self.service, is_paused)?;
        ensure!(status.agent.pid == self.agent_pid, "the agent was restarted");
        Ok(status)
    }

    /// What has happened since the last call. It also renews the pause.
    pub fn read(&mut self, is_paused: bool) -> Result<Second> {
        let status = self.ask(is_paused)?;
        let service = status
            .cgroups
            .iter()
            .find(|it| it.id == self.service)
            .context("the service has stopped")?;
        let totals = match self.fetch() {
            Some(fetched) => vec![fetched.unwrap_or(Sample::Silent)],
            None => [&service.runq.all, &service.io.all]
                .map(|it| Sample::Histogram(counts_of(it)))
                .to_vec(),
        };
        let gain = |(total, last): (Sample, &mut Option<Counts>)| match total {
            Sample::Histogram(now) => {
                let gain = last.as_ref().map(|last| now.since(last));
                *last = Some(now);
                gain.map_or(Sample::Empty, Sample::Histogram)
            }
            other => other,
        };
        Ok(Second {
            at_unix_ms: jiff::Timestamp::now().as_millisecond(),
            samples: totals.into_iter().zip(&mut self.last).map(gain).collect(),
            batch_cpus: batch_millis(&status) as f64 / 1e3,
        })
    }

    /// A histogram is since the service's start. `None` if the trial has no signal.
    fn fetch(&self) -> Option<Result<Sample>> {
        let (signal, client) = self.signal.as_ref()?;
        let mut cumulative = Buckets::new();
        let value = app_signal::fetch(client, &signal.url)
            .and_then(|page| evaluate(&page, signal, &mut cumulative));
        let mut below = (0.0, 0.0);
        let bucket = |(bits, count): (u64, f64)| {
            let (from, before) = std::mem::replace(&mut below, (f64::from_bits(bits), count));
            ([from, below.0], count - before)
        };
        let counts = cumulative.into_iter().map(bucket).collect();
        Some(value.map(|value| match signal.quantile {
            Some(_) => Sample::Histogram(counts),
            None => value.map_or(Sample::Empty, Sample::Gauge),
        }))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        let _ = self.pause(false);
    }
}
