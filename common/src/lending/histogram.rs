//! A histogram that forgets. A plan runs it for every minute of every host, so it is laid out for speed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Each bucket is 3% wide.
const GROWTH: f64 = 1.03;
/// A lighter bucket is dropped.
const WEIGHT_MIN: f32 = 1e-3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<u16, f32>", into = "BTreeMap<u16, f32>")]
pub struct DecayingHistogram {
    /// In rising order.
    buckets: Vec<u16>,
    weights: Vec<f32>,
    total: f64,
}

impl From<BTreeMap<u16, f32>> for DecayingHistogram {
    fn from(stored: BTreeMap<u16, f32>) -> Self {
        let (buckets, weights): (_, Vec<_>) = stored.into_iter().unzip();
        DecayingHistogram { buckets, total: sum(&weights), weights }
    }
}

impl From<DecayingHistogram> for BTreeMap<u16, f32> {
    fn from(histogram: DecayingHistogram) -> Self {
        histogram.buckets.into_iter().zip(histogram.weights).collect()
    }
}

/// In eight lanes, which the compiler can add at once.
fn sum(weights: &[f32]) -> f64 {
    let ((whole, rest), mut lanes) = (weights.as_chunks::<8>(), [0.0; 8]);
    for chunk in whole {
        lanes = std::array::from_fn(|lane| lanes[lane] + chunk[lane]);
    }
    lanes.iter().chain(rest).map(|&weight| f64::from(weight)).sum()
}

impl DecayingHistogram {
    pub fn add(&mut self, value: u64) {
        self.add_to((value as f64).max(1.0).log(GROWTH).ceil() as u16, 1.0);
    }

    fn add_to(&mut self, bucket: u16, weight: f32) {
        match self.buckets.binary_search(&bucket) {
            Ok(index) => self.weights[index] += weight,
            Err(index) => {
                self.buckets.insert(index, bucket);
                self.weights.insert(index, weight);
            }
        }
        self.total += f64::from(weight);
    }

    pub fn decay(&mut self, half_lives: f64) {
        let (kept, mut has_faded) = ((-half_lives).exp2() as f32, false);
        for weight in &mut self.weights {
            *weight *= kept;
            has_faded |= *weight <= WEIGHT_MIN;
        }
        if has_faded {
            let mut stays = self.weights.iter().map(|&weight| weight > WEIGHT_MIN);
            self.buckets.retain(|_| stays.next() == Some(true));
            self.weights.retain(|&weight| weight > WEIGHT_MIN);
        }
        self.total = sum(&self.weights);
    }

    pub fn weight(&self) -> f64 {
        self.total
    }

    /// Counts all but this part of what it holds as zeros.
    pub fn discount(&mut self, kept: f32) {
        let moved = self.total as f32 * (1.0 - kept);
        self.weights.iter_mut().for_each(|weight| *weight *= kept);
        self.total *= f64::from(kept);
        self.add_to(0, moved);
    }

    /// The middle of the bucket that holds it.
    pub fn quantile(&self, fraction: f64) -> u64 {
        let mut left = self.total * (1.0 - fraction);
        let found = self.weights.iter().rposition(|&weight| {
            left -= f64::from(weight);
            left < 0.0
        });
        found.map_or(0, |index| GROWTH.powf(f64::from(self.buckets[index]) - 0.5) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_values_fade_and_what_is_stored_reads_back_the_same() {
        let mut histogram = DecayingHistogram::default();
        for value in (1..=100).rev() {
            histogram.add(1000 * value);
            histogram.decay(0.5);
        }
        assert!((1950..=2050).contains(&histogram.quantile(0.4)), "{histogram:?}");
        assert!(histogram.quantile(1.0) < 21_000, "{histogram:?}");
        let stored = serde_json::to_string(&histogram).unwrap();
        assert_eq!(serde_json::from_str::<DecayingHistogram>(&stored).unwrap(), histogram);
    }
}
