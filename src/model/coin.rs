//! The coin of the agent's experiments.

/// The same seed gives the same side, so that a replay tosses as the agent did.
pub fn toss(seed: u64) -> bool {
    // The first bits from seeds that are close follow a pattern, so the seed is mixed first.
    fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..)).bool()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toss_says_nothing_of_the_next() {
        for step_ms in [1, 1000, 2000, 3000, 4096] {
            let sides = Vec::from_iter((0..10_000).map(|n| toss(1_800_000_000_000 + n * step_ms)));
            for lag in 1..=8 {
                let same = sides.iter().zip(&sides[lag..]).filter(|(a, b)| a == b).count();
                assert!((4800..5200).contains(&same), "{same} at a step of {step_ms}, lag {lag}");
            }
        }
    }
}
