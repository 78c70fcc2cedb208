//! What a trial has shown. Each pair of periods gives a ratio, and Student's t gives an interval for their geometric mean.

use distrs::StudentsT;
use serde::Serialize;

use super::design::{Ending, Second, Trial};

pub const PAIRS_MIN: usize = 6;
/// The chance that some measure's interval misses its true value.
const RISK: f64 = 0.05;
/// A delay may grow by this much whatever the tolerance, as delays are a small part of a request.
const TOLERATED_DELAY_NS: f64 = 100e3;
/// With fewer CPUs than this, batch has hardly been there.
const BATCH_CPUS_MIN: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Batch has a cost, which may be more than the tolerance.
    Harm,
    /// Any cost is within the tolerance.
    NoHarm,
    NotEnoughData,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Serialize)]
pub struct Effect {
    pub name: &'static str,
    pub verdict: Verdict,
    /// Those in which both periods have a value.
    pub pairs: usize,
    /// Geometric means over those pairs.
    pub without_batch: Option<f64>,
    pub with_batch: Option<f64>,
    /// As a part of the value without batch.
    pub cost: Option<Interval>,
    pub tolerance: f64,
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> Option<f64> {
    let count = values.len();
    (count > 0).then(|| values.sum::<f64>() / count as f64)
}

fn interval(values: &[f64], risk: f64) -> Option<Interval> {
    let (estimate, count) = (mean(values.iter().copied())?, values.len() as f64);
    let variance = values.iter().map(|it| (it - estimate).powi(2)).sum::<f64>() / (count - 1.0);
    let reach = || StudentsT::ppf(1.0 - risk / 2.0, count - 1.0) * (variance / count).sqrt();
    (values.len() >= PAIRS_MIN).then(|| Interval {
        estimate,
        low: estimate - reach(),
        high: estimate + reach(),
    })
}

/// The logarithms of a measure without and with batch, in each pair that has both.
fn logarithms(trial: &Trial, measure: usize) -> Vec<[f64; 2]> {
    let of = |period: &[Second]| {
        let value =
            trial.measures[measure].over(period.iter().map(|second| &second.samples[measure]));
        value.filter(|&value| value > 0.0).map(f64::ln)
    };
    trial.pairs().filter_map(|[without, with]| Some([of(without)?, of(with)?])).collect()
}

pub fn effects(trial: &Trial) -> Vec<Effect> {
    let all = Vec::from_iter((0..trial.measures.len()).map(|measure| logarithms(trial, measure)));
    let risk = RISK / all.iter().filter(|pairs| pairs.len() >= PAIRS_MIN).count().max(1) as f64;
    let effect = |(measure, pairs): (&super::samples::Measure, Vec<[f64; 2]>)| {
        let [without_batch, with_batch] =
            [0, 1].map(|arm| mean(pairs.iter().map(|it| it[arm])).map(f64::exp));
        let cost =
            interval(&Vec::from_iter(pairs.iter().map(|[without, with]| with - without)), risk);
        let cost = cost.map(|it| Interval {
            estimate: it.estimate.exp_m1(),
            low: it.low.exp_m1(),
            high: it.high.exp_m1(),
        });
        let least =
            without_batch.filter(|_| measure.is_delay).map_or(0.0, |ns| TOLERATED_DELAY_NS / ns);
        let tolerance = trial.design.tolerance.max(least);
        let verdict = match cost {
            Some(cost) if cost.high <= tolerance => Verdict::NoHarm,
            Some(cost) if cost.low > 0.0 && cost.estimate > tolerance / 2.0 => Verdict::Harm,
            _ => Verdict::NotEnoughData,
        };
        Effect {
            name: measure.name,
            verdict,
            pairs: pairs.len(),
            without_batch,
            with_batch,
            cost,
            tolerance,
        }
    };
    trial.measures.iter().zip(all).map(effect).collect()
}

pub fn batch_cpus(seconds: &[Second]) -> Option<f64> {
    mean(seconds.iter().map(|it| it.batch_cpus))
}

pub fn cpus_gained(trial: &Trial) -> Option<Interval> {
    let used = |period| batch_cpus(period).unwrap_or(0.0);
    interval(&Vec::from_iter(trial.pairs().map(|[without, with]| used(with) - used(without))), RISK)
}

/// Why a measure's interval may hide a cost.
fn doubt(trial: &Trial, index: usize) -> Option<&'static str> {
    let measure = &trial.measures[index];
    let over = |period: &[Second]| measure.over(period.iter().map(|it| &it.samples[index]));
    let is_coarse =
        |period: &[Second]| measure.is_coarse(period.iter().map(|it| &it.samples[index]));
    let values = Vec::from_iter(trial.pairs().map(|pair| pair.map(over)));
    // Such pairs give no ratio. If batch makes no difference, they are as common one way as the other.
    let is_worse = |better: Option<f64>, worse: Option<f64>| match (better, worse) {
        (Some(better), Some(worse)) => better <= 0.0 && worse > 0.0,
        (better, _) => better.is_some(),
    };
    let [worse, better] =
        [0, 1].map(|arm| values.iter().filter(|it| is_worse(it[arm], it[1 - arm])).count());
    let gauge =
        Vec::from_iter(trial.seconds.iter().filter_map(|it| measure.level(&it.samples[index])));
    if worse > 2 * better + 1 {
        Some(
            "batch often took the figure from zero or left it without values, which gives no ratio",
        )
    } else if 2 * trial.pairs().filter(|pair| is_coarse(pair[1])).count() > values.len() {
        Some("the histogram's buckets are too coarse to show a change; try without --url")
    } else if measure.quantile.is_none() && gauge.is_sorted() {
        Some("the series never fell, so it is stale or a counter")
    } else {
        None
    }
}

/// With the reason, if there is not enough data.
pub fn overall(trial: &Trial, effects: &[Effect]) -> (Verdict, Option<&'static str>) {
    let lacking = |why| (Verdict::NotEnoughData, Some(why));
    // A service that uses no disk has no figure for it.
    let judged = Vec::from_iter(effects.iter().filter(|it| it.cost.is_some()).map(|it| it.verdict));
    let doubt = (0..effects.len()).find_map(|measure| doubt(trial, measure));
    match (&trial.ending, cpus_gained(trial)) {
        (Some(Ending::HarmLimit { has_recovered: true, .. }), _) => (Verdict::Harm, None),
        _ if judged.contains(&Verdict::Harm) => (Verdict::Harm, None),
        (Some(Ending::HarmLimit { .. }), _) => {
            lacking("the service stayed slow without batch, so batch may not be the cause")
        }
        (Some(Ending::Cut(_)), _) => lacking("a fault ended the trial"),
        (_, None) => lacking("too few periods were completed"),
        (_, Some(gained)) if gained.estimate < BATCH_CPUS_MIN => {
            lacking("batch hardly ran; try --load")
        }
        _ if doubt.is_some() => (Verdict::NotEnoughData, doubt),
        _ if judged.is_empty() => {
            lacking("the service had too little to do; try a longer --period")
        }
        _ if judged.contains(&Verdict::NotEnoughData) => {
            lacking("the interval is too wide; try a longer --duration")
        }
        _ => (Verdict::NoHarm, None),
    }
}

#[cfg(test)]
mod tests {
    use super::super::design::Design;
    use super::super::samples::{Measure, Sample};
    use super::*;

    const HOUR: Design = Design { pairs: 60, period: 30, tolerance: 0.1, harm_limit: 2.0 };

    /// 200 requests a second. Their times follow a tide, a random walk and noise that lasts for about ten
    /// seconds. `factor` is given the second, and whether batch has run in the one before.
    fn simulate(design: Design, seed: u64, factor: impl Fn(usize, bool) -> f64) -> Trial {
        let p99 =
            Measure { name: "signal", title: String::new(), quantile: Some(0.99), is_delay: false };
        let (mut trial, mut random) =
            (Trial::new(design, vec![p99], !seed), fastrand::Rng::with_seed(seed));
        let (phase, mut walk, mut noise, mut had_batch) = (random.f64() * 6.3, 0.0, 0.0, false);
        while let Some(has_batch) = trial.has_batch() {
            let second = trial.seconds.len();
            walk += (random.f64() - 0.5) * 0.02;
            noise = 0.9 * noise + (random.f64() - 0.5) * 0.15;
            let scale = f64::exp(0.4 * (phase + second as f64 / 900.0).sin() + walk + noise)
                * factor(second, had_batch);
            let mut counts = [0.0; 16];
            for _ in 0..200 {
                counts
                    [((-scale * random.f64().ln() * 32.0) as u32 + 1).ilog2().min(15) as usize] +=
                    1.0;
            }
            let buckets = (0..)
                .zip(counts)
                .map(|(power, count)| ([power, power + 1].map(|it| 2f64.powi(it) - 1.0), count));
            let samples = vec![Sample::Histogram(buckets.collect())];
            trial.record(Second {
                samples,
                batch_cpus: if has_batch { 3.0 } else { 0.0 },
                at_unix_ms: 0,
            });
            had_batch = has_batch;
        }
        trial
    }

    fn verdict(trial: &Trial) -> Verdict {
        overall(trial, &effects(trial)).0
    }

    #[test]
    fn under_drifting_load_a_rise_of_a_tenth_is_found_and_none_is_made_up() {
        let verdicts = |rise: f64| {
            let one = |seed: &u64| {
                verdict(&simulate(
                    HOUR,
                    *seed,
                    |_, had_batch| if had_batch { 1.0 + rise } else { 1.0 },
                ))
            };
            let all = giveway_lab::parallel::on_every_core(&Vec::from_iter(0..200), one);
            [Verdict::Harm, Verdict::NoHarm, Verdict::NotEnoughData]
                .map(|kind| all.iter().filter(|&&it| it == kind).count())
        };
        let (none, tenth) = (verdicts(0.0), verdicts(0.1));
        println!("harm, no harm, not enough data: {none:?} with no effect, {tenth:?} with 10%");
        assert!(none[0] <= 10 && none[1] >= 160 && tenth[0] >= 160);
    }

    #[test]
    fn great_harm_stops_batch_within_seconds() {
        let trial = simulate(HOUR, 1, |_, had_batch| if had_batch { 8.0 } else { 1.0 });
        let with_batch = (0..trial.seconds.len()).filter(|&second| trial.had_batch(second)).count();
        assert_eq!((verdict(&trial), with_batch), (Verdict::Harm, 4));
    }

    #[test]
    fn a_slowdown_that_outlasts_batch_is_not_blamed_on_it() {
        let trial = simulate(HOUR, 1, |second, _| if second > 40 { 8.0 } else { 1.0 });
        assert!(matches!(trial.ending, Some(Ending::HarmLimit { has_recovered: false, .. })));
        assert_eq!(verdict(&trial), Verdict::NotEnoughData);
    }

    #[test]
    fn a_short_trial_and_one_in_which_batch_did_not_run_prove_nothing() {
        assert_eq!(
            verdict(&simulate(Design { pairs: 5, ..HOUR }, 1, |_, _| 1.0)),
            Verdict::NotEnoughData
        );
        let mut trial = simulate(HOUR, 1, |_, _| 1.0);
        assert_eq!(verdict(&trial), Verdict::NoHarm);
        trial.seconds.iter_mut().for_each(|second| second.batch_cpus = 0.0);
        assert_eq!(verdict(&trial), Verdict::NotEnoughData);
    }

    /// A trial of twelve pairs, whose samples depend on the second and on batch.
    fn scripted(quantile: Option<f64>, sample: impl Fn(usize, bool) -> Sample) -> Trial {
        let measure = Measure { name: "signal", title: String::new(), quantile, is_delay: false };
        let mut trial = Trial::new(Design { pairs: 12, ..HOUR }, vec![measure], 1);
        while let Some(has_batch) = trial.has_batch() {
            let samples = vec![sample(trial.seconds.len(), has_batch)];
            trial.record(Second {
                samples,
                batch_cpus: f64::from(u8::from(has_batch)),
                at_unix_ms: 0,
            });
        }
        trial
    }

    #[test]
    fn a_series_that_could_not_show_harm_does_not_clear_batch() {
        let reason = |trial: Trial| overall(&trial, &effects(&trial)).1.unwrap_or_default();
        let all_in = |bounds| Sample::Histogram([(bounds, 500.0)].into_iter().collect());
        for bounds in [[0.0, 5.0], [5.0, f64::INFINITY]] {
            assert!(reason(scripted(Some(0.99), |_, _| all_in(bounds))).contains("too coarse"));
        }
        assert!(
            reason(scripted(None, |second, _| Sample::Gauge(1e6 + second as f64)))
                .contains("counter")
        );
        let stalls = |second, has_batch| {
            if has_batch && second > 480 { Sample::Empty } else { all_in([1.0, 2.0]) }
        };
        assert!(reason(scripted(Some(0.99), stalls)).contains("without values"));
    }

    #[test]
    fn neither_silence_nor_a_level_of_zero_lifts_the_harm_limit() {
        let after_silence = |second, has_batch| match second {
            10..15 => Sample::Silent,
            _ => Sample::Gauge(if has_batch { 9.0 } else { 1.0 }),
        };
        let from_zero = |_, has_batch| Sample::Gauge(f64::from(u8::from(has_batch)));
        let silenced = |_, has_batch| if has_batch { Sample::Silent } else { Sample::Empty };
        let trials =
            [scripted(None, after_silence), scripted(None, from_zero), scripted(None, silenced)];
        assert_eq!(trials.map(|trial| trial.seconds.len()), [43; 3]);
    }
}
