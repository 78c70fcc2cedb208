//! A service whose own series is noisy whatever batch does. No job may be killed for that.

use std::f64::consts::TAU;

use fastrand::Rng;

use super::*;

const HOUR: u32 = 3600;
const KINDS: [Noise; 5] =
    [Noise::Spikes, Noise::Bursts, Noise::Drift, Noise::Tide, Noise::AfterStart];

/// The series' target is 1.
#[derive(Clone, Copy, Debug)]
enum Noise {
    /// Each second by itself.
    Spikes,
    /// Spells of 2 to 60 s, in which it is past its target.
    Bursts,
    /// A random walk around the target.
    Drift,
    /// A day's rise and fall, with the top past the target.
    Tide,
    /// Bursts in the first minutes of each job, as when a deploy starts both.
    AfterStart,
}

/// What the series reads in each second.
fn series(noise: Noise, seed: u64) -> impl FnMut(i64) -> f64 {
    let mut random = Rng::with_seed(seed);
    let (spell, odds) = (2.0 + 58.0 * random.f64().powi(2), 0.1 + 0.7 * random.f64());
    let (mut is_high, mut level) = (false, 1.0);
    move |second| {
        let jitter = 0.2 * (random.f64() - 0.5);
        is_high ^= random.f64() < 2.0 * if is_high { 1.0 - odds } else { odds } / spell;
        level = (level + 0.05 * jitter).clamp(0.7, 1.3);
        let step = |is_high| if is_high { 2.0 } else { 0.5 };
        jitter
            + match noise {
                Noise::Spikes => step(random.f64() < odds),
                Noise::Bursts => step(is_high),
                Noise::Drift => level,
                Noise::Tide => 0.8 + 0.4 * (TAU * second as f64 / 86_400.0).sin(),
                Noise::AfterStart => step(second % 900 < 20 || second % 900 < 300 && is_high),
            }
    }
}

/// Returns the kills, and the seconds in which any job was throttled and was paused.
fn replay(noise: Noise, seed: u64, hours: u32) -> [usize; 3] {
    let (mut trial, mut series) = (Trial::new(WITH_SIGNAL), series(noise, seed));
    let (mut throttled, mut paused) = (0, 0);
    trial.run(hours * HOUR, |host, plan| {
        let second = host.at_unix_ms / 1000;
        host.services[0].app = Some(series(second));
        // The coin goes by the time, and must differ between seeds.
        host.at_unix_ms += seed as i64 % 1000;
        if matches!(noise, Noise::AfterStart) && second % 900 >= 890 {
            host.jobs.retain(|job| job.id != BIG);
        }
        throttled += usize::from(!plan.jobs.cpu_max.is_empty());
        paused += usize::from(!plan.jobs.freeze.is_empty());
    });
    [trial.steps.iter().filter(|step| step.1 == Action::RequestEviction).count(), throttled, paused]
}

#[test]
fn no_job_is_evicted_in_a_thousand_hours_of_noise() {
    const RUNS: u64 = 8;
    const HOURS: u32 = 25;
    let of_kind = |(kind, noise): (u64, Noise)| {
        let runs = Vec::from_iter((0..RUNS).map(|run| replay(noise, kind * RUNS + run, HOURS)));
        let [evictions, throttled, paused] =
            [0, 1, 2].map(|index| runs.iter().map(|run| run[index]).sum::<usize>());
        let percent = |seconds| 100.0 * seconds as f64 / (RUNS as f64 * f64::from(HOURS * HOUR));
        println!(
            "{noise:?}: {evictions} evictions; throttled {:.1}% of the time, paused {:.1}%",
            percent(throttled),
            percent(paused)
        );
        evictions
    };
    let evictions = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..).zip(KINDS).map(|kind| scope.spawn(move || of_kind(kind))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    assert_eq!(evictions, [0; KINDS.len()]);
}

#[test]
fn a_real_culprit_is_restrained_within_ten_seconds_whatever_noise_came_before() {
    for (seed, noise) in (0..100).zip(KINDS.into_iter().cycle()) {
        let (mut trial, mut series) = (Trial::new(WITH_SIGNAL), series(noise, seed));
        trial.run(600 + 37 * seed as u32, |host, _| {
            host.services[0].app = Some(series(host.at_unix_ms / 1000))
        });
        let mut is_restrained = false;
        trial.run(10, |host, _| {
            is_restrained |= millis_of(host, BIG) <= 2000;
            let harm = if millis_of(host, BIG) > 0 { 3.0 } else { 0.0 };
            host.services[0].app = Some(series(host.at_unix_ms / 1000) + harm);
        });
        assert!(is_restrained, "{noise:?} {seed}: {:?}", trial.story().last_chunk::<8>());
    }
}
