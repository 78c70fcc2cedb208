//! Whether one job causes one harm, by experiment.
//!
//! Time is cut into slots, and a coin decides whether the job runs or is paused in each. After each
//! slot the odds against the job are multiplied by a factor. If the job makes no difference, the
//! factor averages 1 whatever the signal does, be it bursts, drift or a tide. By Ville's inequality,
//! the odds then reach `ODDS_TO_CONFIRM` in at most one experiment in that many.

use serde::{Deserialize, Serialize};

use crate::model::{Id, toss};

/// In bits. A job that does harm whenever it runs gets there in about 36 slots.
const ODDS_TO_CONFIRM: f64 = 24.0;
const ODDS_TO_GIVE_UP: f64 = -4.0;
/// Harm alone proves nothing. Pausing the job must also have ended it this often.
const CURES_TO_CONFIRM: u32 = 8;
const CALM_SLOTS_TO_CLEAR: u32 = 3;
/// A signal that has gone silent ends the experiment.
const VOID_SLOTS_MAX: u32 = 5;
/// How much is staked on the job having run, in a slot with harm and in a slot without.
const STAKE_WITH_HARM: f64 = 0.9;
const STAKE_WITHOUT_HARM: f64 = -1.0 / 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Confirmed,
    /// It runs, and there is no harm.
    Cleared,
    /// The harm comes and goes, whether or not it runs.
    Unrelated,
}

#[derive(Serialize, Deserialize)]
pub struct Experiment {
    pub job: Id,
    pub is_paused: bool,
    /// Until the harm comes back, the job simply runs.
    is_random: bool,
    odds: f64,
    cures: u32,
    calm_slots: u32,
    void_slots: u32,
}

impl Experiment {
    pub fn on(job: Id) -> Experiment {
        let (is_paused, is_random) = (false, false);
        Experiment { job, is_paused, is_random, odds: 0.0, cures: 0, calm_slots: 0, void_slots: 0 }
    }

    /// Ends a slot, in which it is not always known whether there was harm. The coin for the next
    /// comes from `seed`, so that a replay tosses the same.
    pub fn end_slot(&mut self, was_harm: Option<bool>, seed: u64) -> Option<Verdict> {
        self.void_slots = if was_harm.is_none() { self.void_slots + 1 } else { 0 };
        if let Some(was_harm) = was_harm {
            if self.is_random {
                let stake = if was_harm { STAKE_WITH_HARM } else { STAKE_WITHOUT_HARM };
                self.odds += (if self.is_paused { 1.0 - stake } else { 1.0 + stake }).log2();
            }
            self.cures += u32::from(self.is_paused && !was_harm);
            if !self.is_paused {
                self.calm_slots = if was_harm { 0 } else { self.calm_slots + 1 };
            }
            self.is_random |= was_harm;
        }
        self.is_paused = self.is_random && toss(seed ^ self.job << 44);
        if self.odds >= ODDS_TO_CONFIRM && self.cures >= CURES_TO_CONFIRM {
            Some(Verdict::Confirmed)
        } else if self.calm_slots >= CALM_SLOTS_TO_CLEAR || self.void_slots >= VOID_SLOTS_MAX {
            Some(Verdict::Cleared)
        } else {
            (self.odds <= ODDS_TO_GIVE_UP).then_some(Verdict::Unrelated)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(run: u64, mut was_harm: impl FnMut(&Experiment) -> Option<bool>) -> Verdict {
        let mut experiment = Experiment::on(7);
        let mut slots = (0..).map(|slot| {
            let was_harm = was_harm(&experiment);
            experiment.end_slot(was_harm, run * 1_000_000 + slot * 3000)
        });
        slots.find_map(|verdict| verdict).unwrap()
    }

    #[test]
    fn only_harm_that_follows_the_coin_is_confirmed() {
        let mut noise = fastrand::Rng::with_seed(1);
        for run in 0..1000 {
            assert_eq!(verdict(run, |now| Some(!now.is_paused)), Verdict::Confirmed);
            assert_eq!(verdict(run, |_| Some(false)), Verdict::Cleared);
            assert_eq!(verdict(run, |_| None), Verdict::Cleared);
            assert_eq!(verdict(run, |_| Some(true)), Verdict::Unrelated);
            assert_ne!(verdict(run, |_| Some(noise.u8(..4) > 0)), Verdict::Confirmed);
        }
    }
}
