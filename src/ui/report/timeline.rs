//! Measures over time, in a bounded number of steps however long a recording is.

use std::collections::BTreeMap;

const STEPS_MAX: i64 = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    /// Each of these is of CPUs if 0, and of memory if 1.
    Capacity(usize),
    Online(usize),
    Batch(usize),
    Lent(usize),
    /// Of the service with this number.
    RunqP99(usize),
    IoP99(usize),
}

/// A mean that is weighted by time, and a peak.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distribution {
    sum: f64,
    seconds: f64,
    pub peak: f64,
}

impl Distribution {
    pub fn add(&mut self, value: f64, seconds: f64) {
        self.merge(Distribution { sum: value * seconds, seconds, peak: value });
    }

    fn merge(&mut self, other: Distribution) {
        *self = Distribution {
            sum: self.sum + other.sum,
            seconds: self.seconds + other.seconds,
            peak: self.peak.max(other.peak),
        };
    }

    pub fn mean(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.sum / self.seconds)
    }
}

#[derive(Default)]
pub struct Timeline {
    /// A step is two to this power of milliseconds.
    power: u32,
    /// The usual time between snapshots.
    pace_ms: f64,
    steps: BTreeMap<i64, BTreeMap<Measure, Distribution>>,
}

impl Timeline {
    pub fn add(
        &mut self,
        at_ms: i64,
        seconds: f64,
        values: impl IntoIterator<Item = (Measure, f64)>,
    ) {
        self.pace_ms += (1e3 * seconds - self.pace_ms) / 8.0;
        let step = self.steps.entry(at_ms >> self.power).or_default();
        values
            .into_iter()
            .for_each(|(measure, value)| step.entry(measure).or_default().add(value, seconds));
        let length = |steps: &BTreeMap<i64, _>| {
            Some(steps.last_key_value()?.0.saturating_sub(*steps.first_key_value()?.0))
        };
        while length(&self.steps) > Some(STEPS_MAX) {
            self.power += 1;
            for (index, step) in std::mem::take(&mut self.steps) {
                let wider = self.steps.entry(index >> 1).or_default();
                step.into_iter()
                    .for_each(|(measure, spread)| wider.entry(measure).or_default().merge(spread));
            }
        }
    }

    fn time_of(&self, index: i64) -> f64 {
        (index << self.power) as f64
    }

    /// The times of the first step and of the last.
    pub fn span(&self) -> [f64; 2] {
        [self.steps.keys().next(), self.steps.keys().last()]
            .map(|index| self.time_of(*index.unwrap_or(&0)))
    }

    /// Each step's time and mean, in stretches. Where nothing was measured there is a gap, not a zero.
    pub fn line(&self, measure: Measure) -> Vec<Vec<(f64, f64)>> {
        let points = self
            .steps
            .iter()
            .filter_map(|(&index, step)| Some((self.time_of(index), step.get(&measure)?.mean()?)));
        let level = self.time_of(1) + 2.0 * self.pace_ms;
        Vec::from_iter(points).chunk_by(|a, b| b.0 - a.0 <= level).map(<[_]>::to_vec).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_recording_keeps_its_means_and_its_gap_in_few_steps() {
        let mut timeline = Timeline::default();
        for second in (0..40_000).chain(60_000..100_000) {
            timeline.add(
                second * 1000,
                1.0,
                [(Measure::Online(0), if second < 50_000 { 2.0 } else { 5.0 })],
            );
        }
        let line = timeline.line(Measure::Online(0));
        assert_eq!(Vec::from_iter(line.iter().map(|stretch| stretch[1].1)), [2.0, 5.0]);
        assert!((150..=400).contains(&line.concat().len()));
    }
}
