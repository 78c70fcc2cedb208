//! Generated online load: two daily peaks, quieter weekends, growth, noise and spikes.
//! It is modelled on no particular host.

use std::f64::consts::TAU;

use fastrand::Rng;

/// The time between samples.
pub const STEP_SECONDS: usize = 10;
const DAY_SECONDS: f64 = 86_400.0;

/// The shape of one resource's demand. Levels are parts of the capacity.
pub struct Tide {
    night: f64,
    /// What the higher peak adds.
    swing: f64,
    /// The standard deviation, as a part of the level.
    noise: f64,
    spikes_a_day: f64,
    spike_heights: (f64, f64),
}

/// From 12% at night to 45%, with 8 spikes a day of another 10 to 35%.
pub const CPU: Tide =
    Tide { night: 0.12, swing: 0.33, noise: 0.06, spikes_a_day: 8.0, spike_heights: (0.10, 0.35) };
/// From 30% to 45%, with 3 spikes a day of another 5 to 15%.
pub const MEMORY: Tide =
    Tide { night: 0.30, swing: 0.15, noise: 0.01, spikes_a_day: 3.0, spike_heights: (0.05, 0.15) };

impl Tide {
    /// Samples from a Monday's midnight on. Spikes come at random, at once, and last 1 to 15 minutes.
    pub fn generate(&self, days: usize, seed: u64) -> Vec<f64> {
        let mut random = Rng::with_seed(seed);
        let moods: Vec<f64> = (0..days).map(|_| 0.9 + 0.2 * random.f64()).collect();
        let (mut drift, mut spike, mut spike_ends) = (0.0, 0.0, 0.0);
        let sample = |seconds: usize| {
            let (day, seconds) = (seconds / DAY_SECONDS as usize, seconds as f64);
            let hour = seconds % DAY_SECONDS / 3600.0;
            let peak = |at: f64, sharpness: f64| {
                (sharpness * ((TAU * (hour - at) / 24.0).cos() - 1.0)).exp()
            };
            let weekend = if day % 7 >= 5 { 0.7 } else { 1.0 };
            let tide = (0.75 * peak(11.5, 3.0)).max(peak(20.5, 4.0)) * weekend * moods[day];
            let growth = 1.0 + 0.005 * seconds / DAY_SECONDS;
            let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
            drift = 0.8 * drift + 0.6 * normal;
            if random.f64() < self.spikes_a_day * STEP_SECONDS as f64 / DAY_SECONDS {
                let (least, most) = self.spike_heights;
                (spike, spike_ends) =
                    (least + (most - least) * random.f64(), seconds + 60.0 + 840.0 * random.f64());
            }
            let level = (self.night + self.swing * tide) * growth * (1.0 + self.noise * drift);
            (level + if seconds < spike_ends { spike } else { 0.0 }).clamp(0.0, 1.0)
        };
        (0..days * DAY_SECONDS as usize).step_by(STEP_SECONDS).map(sample).collect()
    }
}

/// The means of each so many seconds of generated samples.
pub fn means(samples: &[f64], seconds: usize) -> Vec<f64> {
    samples
        .chunks(seconds / STEP_SECONDS)
        .map(|it| it.iter().sum::<f64>() / it.len() as f64)
        .collect()
}
