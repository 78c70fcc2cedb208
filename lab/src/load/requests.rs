//! Open-loop load: requests come when they are due, whether or not the last has been served.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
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
    /// From the time that each request took.
    pub fn of(mut samples: Vec<Duration>) -> Latencies {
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

    /// The slowest, in microseconds.
    pub fn max_us(&self) -> f64 {
        self.at(1000)
    }

    fn at(&self, mille: usize) -> f64 {
        self.per_mille_us.get(mille).map_or(f64::NAN, |&us| us.into())
    }
}

impl Requests {
    pub(super) fn serve(&self, work: Duration) -> Result<()> {
        self.run(|| Ok(|due: Instant| super::compute(work).map(|()| due.elapsed())))
    }

    pub(super) fn touch(&self, path: &Path) -> Result<()> {
        self.run(|| {
            let file = File::options().write(true).open(path)?;
            Ok(move |_| timed(|| file.write_all_at(&[0], 0)))
        })
    }

    pub(super) fn append(&self, path: &Path) -> Result<()> {
        self.run(|| {
            let mut file = File::options().create(true).append(true).open(path)?;
            Ok(move |_| timed(|| file.write_all(b"line\n").and_then(|()| file.sync_data())))
        })
    }

    pub(super) fn read(&self, path: &Path) -> Result<()> {
        #[repr(align(4096))]
        struct Block([u8; 4096]);
        self.run(|| {
            let mut file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?;
            let (blocks, mut block) =
                (file.seek(SeekFrom::End(0))? / 4096, Box::new(Block([0; _])));
            Ok(move |_| timed(|| file.read_exact_at(&mut block.0, 4096 * fastrand::u64(..blocks))))
        })
    }

    /// Each thread calls `connect` once, and what that returns for each request.
    pub(super) fn run<R>(&self, connect: impl Fn() -> Result<R> + Sync) -> Result<()>
    where
        R: FnMut(Instant) -> Result<Duration>,
    {
        nix::sys::prctl::set_timerslack(1)?;
        let start = Instant::now();
        let counted = start + WARM_UP..start + WARM_UP + Duration::from_secs_f64(self.seconds);
        let worker = |index: u64| {
            let mut random = fastrand::Rng::with_seed(self.seed << 32 | index);
            let (mut request, mut due, mut samples) = (connect()?, start, Vec::new());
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

fn timed(work: impl FnOnce() -> io::Result<()>) -> Result<Duration> {
    let began = Instant::now();
    work()?;
    Ok(began.elapsed())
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
