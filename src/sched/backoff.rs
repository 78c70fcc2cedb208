//! How long to leave the scheduler unloaded after a failure.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(300);
/// A scheduler that has lasted this long starts afresh.
const STABLE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    /// The pause that follows a scheduler which lasted this long.
    pub fn after(&mut self, lasted: Duration) -> Duration {
        self.last = if lasted >= STABLE { FIRST } else { (self.last * 2).clamp(FIRST, LONGEST) };
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_to_five_minutes_and_start_afresh_after_a_stable_run() {
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..11).map(|_| backoff.after(STABLE / 2).as_secs()).collect();
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(backoff.after(STABLE), FIRST);
    }
}
