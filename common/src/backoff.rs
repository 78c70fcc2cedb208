//! Exponential back-off between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Delays that start at a minimum and double up to a maximum.
#[derive(Debug)]
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(min: Duration, max: Duration) -> Backoff {
        let builder =
            ExponentialBuilder::new().with_min_delay(min).with_max_delay(max).without_max_times();
        Backoff { builder, delays: builder.build() }
    }

    /// Returns how long to wait after one more failure.
    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().expect("the number of retries is unlimited")
    }

    /// Starts again from the minimum. Call it after a success.
    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum_and_start_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([(); 5].map(|()| backoff.next_delay().as_secs()), [1, 2, 4, 5, 5]);
        backoff.reset();
        assert_eq!(backoff.next_delay(), Duration::from_secs(1));
    }
}
