//! From the capacity that is lent to each tenant's quota. The only lasting state is the quota itself,
//! so a new leader comes to the same figures.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::scheduler::Amount;

/// A rise counts once it has lasted this long. A fall counts at once.
const RISE_DELAY: Duration = Duration::from_secs(2);
/// A quota is left alone while it is under its share by no more than one part in this many.
const BAND_PARTS: u64 = 50;

/// The least that has lately been lent.
#[derive(Default)]
pub struct Smoother(VecDeque<(Instant, Amount)>);

impl Smoother {
    /// Returns `None` until it has watched for long enough.
    pub fn add(&mut self, now: Instant, lent: Amount) -> Option<Amount> {
        self.0.push_back((now, lent));
        let last_old = self.0.iter().rposition(|&(time, _)| now >= time + RISE_DELAY)?;
        self.0.drain(..last_old);
        self.0.iter().map(|&(_, lent)| lent).reduce(Amount::min)
    }
}

/// Each weight's part of what is lent.
pub fn shares(lent: Amount, weights: &[f64]) -> Vec<Amount> {
    let whole = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    weights.iter().map(|weight| lent.times(weight / whole)).collect()
}

/// It is never over the share. A new quota is in the middle of the band, so that noise needs no write.
pub fn next_quota(present: Amount, share: Amount) -> Amount {
    present.zip(share, |present, share| {
        let band = share / BAND_PARTS;
        if (share - band..=share).contains(&present) { present } else { share - band / 2 }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(cpu_millis: u64) -> Amount {
        Amount { cpu_millis, memory_bytes: 0 }
    }

    #[test]
    fn a_fall_counts_at_once_and_a_blip_upwards_never() {
        let (mut smoother, start) = (Smoother::default(), Instant::now());
        let smoothed = (0..).zip([5, 5, 5, 9, 5, 2, 8, 8, 8]).map(|(second, lent)| {
            Some(smoother.add(start + Duration::from_secs(second), cpu(lent))?.cpu_millis)
        });
        let expected = [None, None].into_iter().chain([5, 5, 5, 2, 2, 2, 8].map(Some));
        assert_eq!(Vec::from_iter(smoothed), Vec::from_iter(expected));
    }

    #[test]
    fn shares_go_by_weight_even_if_all_are_zero() {
        assert_eq!(shares(cpu(800), &[3.0, 0.0, 1.0]), [cpu(600), cpu(0), cpu(200)]);
        assert_eq!(shares(cpu(800), &[0.0]), [cpu(0)]);
    }

    #[test]
    fn noise_needs_no_write_and_no_quota_is_over_its_share() {
        let next = |present, share| next_quota(cpu(present), cpu(share)).cpu_millis;
        assert_eq!([0, 979, 980, 1000, 1001].map(|it| next(it, 1000)), [990, 990, 980, 1000, 990]);
        assert_eq!(next(7, 0), 0);
    }
}
