//! When batch runs, and when the trial stops.
//!
//! Periods come in pairs, one with batch and one without, and a coin decides which is first. Drift and
//! tides then fall on both alike. The very first period is without batch, as it sets the harm limit.

use super::samples::{Measure, Sample};

/// A level counts once it has lasted for this many seconds.
const SUSTAINED: usize = 3;
/// After a stop, the service is watched for this many seconds without batch.
const RECOVERY: usize = 10;
/// One part in this of each period still shows the period before, and is not counted.
const WASHOUT_PARTS: usize = 6;
/// No delay that is shorter than this stops a trial.
const HARMLESS_DELAY_NS: f64 = 1e6;
/// This is the limit for a delay that has not been seen without batch.
const UNSEEN_DELAY_NS_MAX: f64 = 100e6;
/// The harm limit goes by this many periods, so that one bad moment does not lift it for good.
const REMEMBERED_PERIODS: usize = 10;

#[derive(Clone, Copy)]
pub struct Design {
    pub pairs: usize,
    /// In seconds.
    pub period: usize,
    pub tolerance: f64,
    pub harm_limit: f64,
}

#[derive(Clone, Default)]
pub struct Second {
    pub at_unix_ms: i64,
    /// One for each measure.
    pub samples: Vec<Sample>,
    pub batch_cpus: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Complete,
    /// The level is `None` if the service has stopped answering.
    HarmLimit {
        measure: usize,
        level: Option<f64>,
        limit: f64,
        has_recovered: bool,
    },
    Interrupted,
    /// A fault has ended it early.
    Cut(String),
}

pub struct Trial {
    pub design: Design,
    pub measures: Vec<Measure>,
    /// Whether each period has batch.
    schedule: Vec<bool>,
    pub seconds: Vec<Second>,
    /// Each measure's sustained levels without batch, with their seconds.
    calm: Vec<Vec<(usize, f64)>>,
    /// The second before which batch was stopped for harm.
    stopped_at: Option<usize>,
    pub ending: Option<Ending>,
}

impl Trial {
    pub fn new(design: Design, measures: Vec<Measure>, seed: u64) -> Trial {
        let mut coin = fastrand::Rng::with_seed(seed);
        let firsts = (0..design.pairs).map(|pair| pair > 0 && coin.bool());
        let (schedule, calm) =
            (firsts.flat_map(|first| [first, !first]).collect(), vec![Vec::new(); measures.len()]);
        Trial {
            design,
            measures,
            schedule,
            seconds: Vec::new(),
            calm,
            stopped_at: None,
            ending: None,
        }
    }

    /// Whether batch is to run in the next second. `None` once the trial is over.
    pub fn has_batch(&self) -> Option<bool> {
        let now = self.seconds.len();
        let goes_on = self.stopped_at.map_or(self.ending.is_none(), |stop| now < stop + RECOVERY);
        goes_on.then(|| self.had_batch(now))
    }

    pub fn had_batch(&self, second: usize) -> bool {
        self.stopped_at.is_none_or(|stop| second < stop)
            && self.schedule[second / self.design.period]
    }

    pub fn record(&mut self, second: Second) {
        self.seconds.push(second);
        let now = self.seconds.len();
        if let Some(Ending::HarmLimit { measure, limit, .. }) = self.ending {
            let levels = self.last_levels(measure);
            let is_well = levels.iter().all(|level| level.is_some_and(|level| level <= limit));
            if let Some(Ending::HarmLimit { has_recovered, .. }) = &mut self.ending {
                *has_recovered = is_well;
            }
            return;
        }
        let is_all = |has_batch| {
            now >= SUSTAINED && (now - SUSTAINED..now).all(|it| self.had_batch(it) == has_batch)
        };
        let (is_with, is_without) =
            (is_all(true), is_all(false) && now % self.design.period > self.washout());
        for measure in 0..self.measures.len() {
            let level = self.last_levels(measure).into_iter().collect::<Option<Vec<_>>>();
            let level = level.and_then(|levels| levels.into_iter().reduce(f64::min));
            if is_without {
                self.calm[measure].extend(level.filter(|it| it.is_finite()).map(|it| (now, it)));
            }
            let limit = self.limit(measure);
            if is_with && level.is_some_and(|level| level > limit) {
                let level = level.filter(|level| level.is_finite());
                self.ending =
                    Some(Ending::HarmLimit { measure, level, limit, has_recovered: false });
                self.stopped_at = Some(now);
                return;
            }
        }
        if now == self.schedule.len() * self.design.period {
            self.ending = Some(Ending::Complete);
        }
    }

    /// A service that does not answer is as bad as can be.
    fn last_levels(&self, measure: usize) -> Vec<Option<f64>> {
        let level = |second: &Second| match &second.samples[measure] {
            Sample::Silent => Some(f64::INFINITY),
            sample => self.measures[measure].level(sample),
        };
        self.seconds.iter().rev().take(SUSTAINED).map(level).collect()
    }

    fn limit(&self, measure: usize) -> f64 {
        let (calm, is_delay) = (&self.calm[measure], self.measures[measure].is_delay);
        let since = calm
            .last()
            .map_or(0, |it| it.0.saturating_sub(REMEMBERED_PERIODS * self.design.period));
        let worst =
            calm.iter().rev().take_while(|it| it.0 >= since).map(|it| it.1).reduce(f64::max);
        match (worst.map(|worst| worst * self.design.harm_limit), is_delay) {
            (Some(limit), true) => limit.max(HARMLESS_DELAY_NS),
            (None, true) => UNSEEN_DELAY_NS_MAX,
            (limit, false) => limit.unwrap_or(f64::MAX),
        }
    }

    fn washout(&self) -> usize {
        self.design.period.div_ceil(WASHOUT_PARTS)
    }

    /// The seconds that count, of each pair that is whole: without batch, and with it.
    pub fn pairs(&self) -> impl Iterator<Item = [&[Second]; 2]> {
        let (period, washout) = (self.design.period, self.washout());
        let scheduled = &self.seconds[..self.stopped_at.unwrap_or(self.seconds.len())];
        scheduled.chunks_exact(2 * period).zip(self.schedule.chunks(2)).map(move |(pair, order)| {
            let (first, second) = (&pair[washout..period], &pair[period + washout..]);
            if order[0] { [second, first] } else { [first, second] }
        })
    }
}
