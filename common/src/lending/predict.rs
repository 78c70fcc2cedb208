//! How much of one resource online work will want in the next hour.
//!
//! The expectation is the recent level, plus the rise that this time of day usually brings. To it is
//! added the most by which an hour's peak has lately passed such expectations, so a host with spikes
//! keeps more back than a steady one, with no tuning.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::histogram::DecayingHistogram;

const DAY_MINUTES: i64 = 24 * 60;
pub const SLOT_MINUTES: i64 = 15;
const SLOTS: usize = (DAY_MINUTES / SLOT_MINUTES) as usize;
const HORIZON_MINUTES: i64 = 60;
/// A day's minutes in one slot replace about half of what it held.
const SLOT_WEIGHT: f64 = 0.05;
/// A minute teaches its slot a rise of at most this part of the allowance, so that one spike is not
/// expected again on the next day.
const SLOT_RISE_MAX: f64 = 0.25;
const RECENT_HALF_LIFE_MINUTES: f64 = 10.0;
/// It is low, because a spike counts as a surprise, and must not count twice.
const RECENT_QUANTILE: f64 = 0.3;
const SURPRISE_HALF_LIFE_MINUTES: f64 = 2.0 * DAY_MINUTES as f64;
/// The prediction covers a common surprise by itself, and a rare one together with the cushion.
const COMMON_QUANTILE: f64 = 0.75;
const RARE_QUANTILE: f64 = 0.995;
/// On the first day the daily pattern itself is a surprise. Only this part of those still counts after it.
const FIRST_DAY_WEIGHT: f32 = 1.0 / 16.0;
/// Shorter bursts lower the offer, but do not teach. The scheduler makes room for those.
const SMOOTHING_SECONDS: f64 = 10.0;

/// It learns from each minute's peak.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Predictor {
    /// Since 1970.
    minute: i64,
    peak: Option<u64>,
    last_peak: u64,
    recent: DecayingHistogram,
    /// By the quarter of an hour, in UTC.
    daily: BTreeMap<u8, u64>,
    surprises: DecayingHistogram,
    /// These are for the present minute. The allowance is for a rare surprise.
    expected: Option<u64>,
    allowance: u64,
    #[serde(skip)]
    common_allowance: u64,
    /// What was expected at the start of each minute of the last hour, and that minute's peak.
    #[serde(skip)]
    last_hour: VecDeque<(u64, u64)>,
    #[serde(skip)]
    smoothed: Option<f64>,
}

fn slot_of(minute: i64) -> u8 {
    (minute.rem_euclid(DAY_MINUTES) / SLOT_MINUTES) as u8
}

impl Predictor {
    /// Learns of the present demand, and returns the prediction. It is never less. The `cushion` is
    /// kept free in any case.
    pub fn predict(&mut self, unix_ms: i64, seconds: f64, demand: u64, cushion: u64) -> u64 {
        let minute = unix_ms.div_euclid(60_000);
        if minute != self.minute {
            self.start_minute(minute);
        }
        let smoothed = self.smoothed.get_or_insert(demand as f64);
        *smoothed += (demand as f64 - *smoothed) * (seconds / SMOOTHING_SECONDS).min(1.0);
        let peak = *self.peak.insert(self.peak.unwrap_or(0).max(*smoothed as u64));
        self.expected
            .unwrap_or(0)
            .saturating_add(self.allowance.saturating_sub(cushion).max(self.common_allowance))
            .max(peak)
            .max(self.last_peak)
            .max(demand)
    }

    /// What each slot usually brings, from the present one on.
    pub fn day_ahead(&self) -> impl Iterator<Item = Option<u64>> {
        let starts = (0..DAY_MINUTES).step_by(SLOT_MINUTES as usize);
        starts.map(|ahead| self.daily.get(&slot_of(self.minute + ahead)).copied())
    }

    pub fn allowance(&self) -> u64 {
        self.allowance
    }

    /// From a half with no history to 1 with a day's. A long pause lowers it again.
    pub fn confidence(&self) -> f64 {
        let left_after_a_day = (-(DAY_MINUTES as f64) / SURPRISE_HALF_LIFE_MINUTES).exp2();
        let day = (1.0 - left_after_a_day) * SURPRISE_HALF_LIFE_MINUTES / std::f64::consts::LN_2;
        0.5 + 0.5 * (self.surprises.weight() / day).clamp(0.0, 1.0)
    }

    fn start_minute(&mut self, minute: i64) {
        let ended = std::mem::replace(&mut self.minute, minute);
        let Some(peak) = self.peak.take() else { return };
        self.last_peak = peak;
        self.recent.add(peak);
        if let Some(expected) = self.expected {
            self.last_hour.push_back((expected, peak));
            let highest = self.last_hour.iter().map(|&(_, peak)| peak).fold(0, u64::max);
            self.surprises.add(highest.saturating_sub(self.last_hour[0].0));
        }
        self.learn_slot(slot_of(ended), peak);

        // A clock that was set back counts as one minute on.
        let passed = minute.saturating_sub(ended).max(1) as f64;
        let kept = (HORIZON_MINUTES as f64 - passed).max(0.0) as usize;
        self.last_hour.drain(..self.last_hour.len().saturating_sub(kept));
        self.recent.decay(passed / RECENT_HALF_LIFE_MINUTES);
        self.surprises.decay(passed / SURPRISE_HALF_LIFE_MINUTES);
        // The recent level lags. A peak that is usual for this time is believed at once.
        let usual_peak = self.daily.get(&slot_of(minute)).map_or(0, |&usual| usual.min(peak));
        let level = self.recent.quantile(RECENT_QUANTILE);
        self.expected = Some(usual_peak.max(level + self.usual_rise()));
        self.allowance = self.surprises.quantile(RARE_QUANTILE);
        self.common_allowance = self.surprises.quantile(COMMON_QUANTILE);
    }

    fn learn_slot(&mut self, slot: u8, peak: u64) {
        if !self.daily.contains_key(&slot) && self.daily.len() + 1 == SLOTS {
            self.surprises.discount(FIRST_DAY_WEIGHT);
        }
        let usual = self.daily.entry(slot).or_insert(peak);
        let taught = (peak as f64).min(*usual as f64 + SLOT_RISE_MAX * self.allowance as f64);
        *usual = (*usual as f64 + SLOT_WEIGHT * (taught - *usual as f64)) as u64;
    }

    /// From the time that the recent level stands for to the next hour's highest slot.
    fn usual_rise(&self) -> u64 {
        let lately = self.daily.get(&slot_of(self.minute - RECENT_HALF_LIFE_MINUTES as i64));
        let ahead = self.day_ahead().take(1 + (HORIZON_MINUTES / SLOT_MINUTES) as usize).flatten();
        ahead.max().zip(lately).map_or(0, |(ahead, &lately)| ahead.saturating_sub(lately))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each minute's prediction.
    fn feed(
        predictor: &mut Predictor,
        minutes: std::ops::Range<i64>,
        demand: impl Fn(i64) -> u64,
    ) -> Vec<u64> {
        minutes.map(|minute| predictor.predict(minute * 60_000, 60.0, demand(minute), 0)).collect()
    }

    #[test]
    fn the_morning_rush_is_expected_before_it_comes() {
        let rush =
            |minute: i64| if (540..600).contains(&(minute % DAY_MINUTES)) { 9000 } else { 1000 };
        let mut predictor = Predictor::default();
        feed(&mut predictor, 0..3 * DAY_MINUTES, rush);
        let day = feed(&mut predictor, 3 * DAY_MINUTES..4 * DAY_MINUTES, rush);
        assert!(
            day[300] < 1100 && day[481] >= 8900 && day[700] < 1100,
            "{:?}",
            [day[300], day[481], day[700]]
        );
    }

    #[test]
    fn a_rush_that_is_new_is_expected_within_a_week() {
        let rush = |minute: i64| match minute % DAY_MINUTES {
            540..600 if minute > 5 * DAY_MINUTES => 9000,
            _ => 1000,
        };
        let predictions = feed(&mut Predictor::default(), 0..12 * DAY_MINUTES, rush);
        for day in predictions.chunks(DAY_MINUTES as usize).skip(6) {
            assert!(day[500] >= 8800, "{}", day[500]);
        }
    }

    #[test]
    fn a_host_with_spikes_keeps_room_for_them() {
        let spiky = |minute: i64| if minute % 97 == 0 { 5000 } else { 1000 };
        let predictions = feed(&mut Predictor::default(), 0..2000, spiky);
        assert!(predictions[200..].iter().all(|&predicted| predicted >= 4900));
    }

    #[test]
    fn the_cushion_takes_a_rare_surprise_and_not_a_common_one() {
        let after = |period: i64| {
            let mut predictor = Predictor::default();
            feed(&mut predictor, 0..1000, |minute| if minute % period == 20 { 1400 } else { 1000 });
            predictor.predict(1000 * 60_000, 1.0, 1000, 500)
        };
        assert!(after(700) < 1100 && after(97) >= 1390, "{:?}", [after(700), after(97)]);
    }

    #[test]
    fn a_burst_of_one_second_each_hour_does_not_stop_the_lending() {
        let mut predictor = Predictor::default();
        let demand = |second: i64| if second % 3600 == 99 { 9000 } else { 1000 };
        let all: Vec<_> =
            (0..86_400).map(|s| predictor.predict(s * 1000, 1.0, demand(s), 0)).collect();
        assert!(all[82_899] == 9000 && all[86_399] < 2000, "{}", all[86_399]);
    }

    #[test]
    fn confidence_takes_a_day_and_a_month_away_loses_it() {
        let mut predictor = Predictor::default();
        assert_eq!(predictor.confidence(), 0.5);
        feed(&mut predictor, 0..DAY_MINUTES + 10, |_| 1000);
        assert_eq!(predictor.confidence(), 1.0);
        predictor.predict(31 * DAY_MINUTES * 60_000, 1.0, 1000, 0);
        assert!(predictor.confidence() < 0.51);
    }
}
