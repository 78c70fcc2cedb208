//! The hosts' own load. Each host runs eight replicas of recorded services.

use std::path::Path;

use anyhow::{Result, ensure};
use fastrand::Rng;
use giveway_cluster::policies::{Amount, csv};
use giveway_common::lending::Predictor;

pub const HOSTS: usize = 48;
pub const SIZE: Amount = Amount { cpu_millis: 64_000, memory_bytes: 256 << 30 };
pub const DAY: usize = 24 * 60;
/// No batch work runs in these minutes, and they are not counted.
pub const WARM_UP: usize = 2 * DAY;
const REPLICAS_PER_HOST: usize = 8;

/// Each minute's use.
pub type Load = Vec<Amount>;

/// Returns every second series. The predictor's constants were chosen on the others.
pub fn read(dir: &Path) -> Result<Vec<Load>> {
    let mut history = csv::read(&[dir.to_owned()])?;
    history.tidy()?;
    let replica = SIZE.times(1.0 / REPLICAS_PER_HOST as f64);
    let held_out = history.hosts.iter().skip(usize::from(history.hosts.len() > 1)).step_by(2);
    let mut all = Vec::from_iter(held_out.map(|series| {
        let (mut load, start) = (Load::new(), series.samples[0].at);
        // A sample also stands for any gap before it.
        for (sample, span) in series.spans() {
            let used = Amount {
                cpu_millis: replica.times(sample.cpu()).cpu_millis,
                memory_bytes: replica.times(sample.memory().unwrap_or(0.0)).memory_bytes,
            };
            load.resize((span.end - start) as usize / 60, used);
        }
        load
    }));
    let minutes = all.iter().map(Vec::len).min().unwrap_or(0);
    ensure!(minutes >= WARM_UP + DAY, "a trace must last for at least 3 days");
    all.iter_mut().for_each(|load| load.truncate(minutes));
    Ok(all)
}

/// What giveway has learned of its day by the end of the warm-up.
fn daily_shape(load: &Load) -> Vec<u64> {
    let mut predictor = Predictor::default();
    for (minute, used) in (0..).zip(&load[..WARM_UP]) {
        predictor.predict(60_000 * minute, 60.0, used.cpu_millis, 0);
    }
    predictor.day_ahead().flatten().collect()
}

/// Each replica goes to a host that has a free slot: to any, or to the one whose daily peak would be
/// lowest with it. No stock plugin of kube-scheduler could follow a hint so closely.
pub fn place(series: &[Load], pairs_peaks: bool, seed: u64) -> Vec<Load> {
    let (mut random, shapes) =
        (Rng::with_seed(seed), Vec::from_iter(series.iter().map(daily_shape)));
    let mut replicas = Vec::from_iter((0..series.len()).cycle().take(HOSTS * REPLICAS_PER_HOST));
    random.shuffle(&mut replicas);
    let mut hosts = vec![Vec::<usize>::new(); HOSTS];
    for replica in replicas {
        let peak = |host: &[usize]| {
            let at = |slot| host.iter().chain([&replica]).map(|&it| shapes[it][slot]).sum::<u64>();
            (0..shapes[replica].len()).map(at).max()
        };
        let free = hosts.iter_mut().filter(|host| host.len() < REPLICAS_PER_HOST);
        let chosen = free.min_by_key(|host| (peak(host).filter(|_| pairs_peaks), random.u32(..)));
        chosen.into_iter().for_each(|host| host.push(replica));
    }
    let load = |host: &Vec<usize>| {
        (0..series[0].len()).map(|minute| host.iter().map(|&it| series[it][minute]).sum()).collect()
    };
    hosts.iter().map(load).collect()
}
