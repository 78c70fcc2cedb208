//! Open-loop load: requests come when they are due, whether or not the last has been served.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Args;
use serde::{Deserialize, Serialize};

/// The line that a workload prints once it is under way.
pub const READY: &str = "ready";
const WARM_UP: Duration = Duration::from_millis(200);

/// Poisson arrivals.
#[derive(Args)]
pub struct Requests {
    #[arg(long, default_value_t = 1)]
    threads: u64,
    /// Requests a second, for each thread
    #[arg(long, default_value_t = 400.0)]
    rate: f64,
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// How long requests took.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latencies {
    /// The number of requests.
    pub count: usize,
    /// Microseconds at each thousandth of the distribution, from the least to the greatest.
    pub per_mille_us: Vec<u32>,
}

impl Latencies {
    fn of(mut samples: Vec<Duration>) -> Latencies {
        samples.sort_unstable();
        let at =
            |mille: usize| samples.get((samples.len() * mille).div_ceil(1000).saturating_sub(1));
        let per_mille_us = (0..=1000).filter_map(at).map(|took| took.as_micros() as u32).collect();
        Latencies { count: samples.len(), per_mille_us }
    }

    /// The median, in microseconds.
    pub fn p50_us(&self) -> f64 {
        self.at(500)
    }

    /// The 99th percentile, in microseconds.
    pub fn p99_us(&self) -> f64 {
        self.at(990)
    }

    fn at(&self, mille: usize) -> f64 {
        self.per_mille_us.get(mille).map_or(f64::NAN, |&us| us.into())
    }
}

impl Requests {
    pub(super) fn serve(&self, work: Duration) -> Result<()> {
        self.run(|due| super::compute(work).map(|()| due.elapsed()))
    }

    pub(super) fn touch(&self, path: &Path) -> Result<()> {
        let file = File::options().write(true).open(path)?;
        self.run(|_| {
            let began = Instant::now();
            file.write_all_at(&[0], 0)?;
            Ok(began.elapsed())
        })
    }

    fn run(&self, request: impl Fn(Instant) -> Result<Duration> + Sync) -> Result<()> {
        nix::sys::prctl::set_timerslack(1)?;
        let start = Instant::now();
        let counted = start + WARM_UP..start + WARM_UP + Duration::from_secs_f64(self.seconds);
        let worker = |index: u64| {
            let mut random = fastrand::Rng::with_seed(self.seed << 32 | index);
            let (mut due, mut samples) = (start, Vec::new());
            loop {
                due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / self.rate);
                if due >= counted.end {
                    return anyhow::Ok(samples);
                }
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let took = request(due)?;
                samples.extend(counted.contains(&due).then_some(took));
            }
        };
        let samples = thread::scope(|scope| {
            let workers: Vec<_> =
                (0..self.threads).map(|index| scope.spawn(move || worker(index))).collect();
            thread::sleep(WARM_UP.saturating_sub(start.elapsed()));
            println!("{READY}");
            let joined = workers
                .into_iter()
                .map(|worker| worker.join().map_err(|_| anyhow!("a thread panicked"))?);
            joined.collect::<Result<Vec<_>>>()
        })?;
        println!("{}", serde_json::to_string(&Latencies::of(samples.concat()))?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let latencies = Latencies::of((1..=200).rev().map(Duration::from_micros).collect());
        assert_eq!((latencies.count, latencies.p50_us(), latencies.p99_us()), (200, 100.0, 198.0));
        assert!(Latencies::of(Vec::new()).p99_us().is_nan());
    }
}
