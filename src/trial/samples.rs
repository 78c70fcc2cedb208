//! What has been seen of one measure in some time.

use std::collections::BTreeMap;

use crate::resources::cpu::exposition::quantile_of;

/// How many values fell between each two bounds. The bounds are as bits, which sort as they do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts(BTreeMap<[u64; 2], f64>);

impl FromIterator<([f64; 2], f64)> for Counts {
    fn from_iter<I: IntoIterator<Item = ([f64; 2], f64)>>(buckets: I) -> Counts {
        let buckets = buckets.into_iter().filter(|&(_, count)| count > 0.0);
        Counts(buckets.map(|(bounds, count)| (bounds.map(f64::to_bits), count)).collect())
    }
}

impl Counts {
    /// It is empty if the counts have been reset.
    pub fn since(&self, before: &Counts) -> Counts {
        let at = |counts: &Counts, bounds: &[u64; 2]| counts.0.get(bounds).copied().unwrap_or(0.0);
        let is_reset = before.0.iter().any(|(bounds, &count)| at(self, bounds) < count);
        let gain = |(bounds, count): (&[u64; 2], &f64)| {
            (bounds.map(f64::from_bits), count - at(before, bounds))
        };
        self.0.iter().filter(|_| !is_reset).map(gain).collect()
    }

    fn quantile(&self, quantile: f64) -> Option<f64> {
        let (mut cumulative, mut sum) = (Vec::new(), 0.0);
        for (bounds, count) in &self.0 {
            let [from, to] = bounds.map(f64::from_bits);
            cumulative.extend([(from, sum), (to, sum + count)]);
            sum += count;
        }
        quantile_of(&cumulative, quantile)
    }
}

#[derive(Clone, Debug, Default)]
pub enum Sample {
    Histogram(Counts),
    Gauge(f64),
    /// There has been nothing to see.
    #[default]
    Empty,
    /// The service has not answered.
    Silent,
}

/// One figure by which the service is judged. Higher is worse.
#[derive(Clone, Debug)]
pub struct Measure {
    /// For JSON.
    pub name: &'static str,
    pub title: String,
    /// `None` for a gauge.
    pub quantile: Option<f64>,
    /// It is in nanoseconds, and not in a unit of the service's own.
    pub is_delay: bool,
}

impl Measure {
    /// Of one second, from however few values.
    pub fn level(&self, sample: &Sample) -> Option<f64> {
        match sample {
            Sample::Histogram(counts) => counts.quantile(self.quantile?),
            Sample::Gauge(value) => Some(*value),
            Sample::Empty | Sample::Silent => None,
        }
    }

    /// Whether the quantile of these seconds is in a bucket that cannot show a change: the first or the last.
    pub fn is_coarse<'a>(&self, samples: impl Iterator<Item = &'a Sample> + Clone) -> bool {
        let (Some(value), false) = (self.over(samples.clone()), self.is_delay) else {
            return false;
        };
        let hides =
            |[from, to]: [f64; 2]| (from == 0.0 || to.is_infinite()) && (from..to).contains(&value);
        let mut histograms = samples
            .filter_map(|it| if let Sample::Histogram(counts) = it { Some(counts) } else { None });
        histograms.any(|counts| counts.0.keys().any(|bounds| hides(bounds.map(f64::from_bits))))
    }

    /// Of many seconds: a gauge's mean, or a quantile if at least one value lies beyond it.
    pub fn over<'a>(&self, samples: impl Iterator<Item = &'a Sample>) -> Option<f64> {
        let (mut all, mut levels) = (Counts::default(), Vec::new());
        for sample in samples {
            match sample {
                Sample::Histogram(counts) => counts
                    .0
                    .iter()
                    .for_each(|(bounds, count)| *all.0.entry(*bounds).or_default() += count),
                other => levels.extend(self.level(other)),
            }
        }
        match self.quantile {
            Some(quantile) => all
                .quantile(quantile)
                .filter(|_| all.0.values().sum::<f64>() * (1.0 - quantile) >= 1.0),
            None => (!levels.is_empty()).then(|| levels.iter().sum::<f64>() / levels.len() as f64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_of_the_new_values_and_needs_enough_of_them() {
        let counts = |low, high| Counts::from_iter([([0.0, 1.0], low), ([4.0, 8.0], high)]);
        let p99 = Measure { name: "", title: String::new(), quantile: Some(0.99), is_delay: false };
        let since =
            |now: Counts| p99.over([Sample::Histogram(now.since(&counts(500.0, 0.0)))].iter());
        assert_eq!(since(counts(696.0, 4.0)), Some(6.0));
        assert_eq!([since(counts(550.0, 4.0)), since(counts(400.0, 400.0))], [None, None]);
    }
}
