//! The recurring jobs. They are modelled on no particular cluster.

use std::ops::Range;

use fastrand::Rng;

const MINUTE_MS: f64 = 60_000.0;
const GIB: f64 = (1u64 << 30) as f64;

/// Each figure of a job is drawn evenly on a logarithmic scale.
struct Kind {
    count: usize,
    minutes: Range<f64>,
    period_minutes: Range<f64>,
    cpus: Range<f64>,
    gib: Range<f64>,
}

const SHORT: Kind = Kind {
    count: 64,
    minutes: 0.33..10.0,
    period_minutes: 5.0..60.0,
    cpus: 1.0..4.0,
    gib: 0.25..4.0,
};
const LONG: Kind = Kind {
    count: 24,
    minutes: 60.0..360.0,
    period_minutes: 360.0..1440.0,
    cpus: 1.0..8.0,
    gib: 4.0..40.0,
};

/// As cron with a lock would, it is submitted in each period unless its last run is still there.
pub struct Recurring {
    pub is_long: bool,
    pub usual: Run,
    period_ms: u64,
    due_ms: u64,
    random: Rng,
}

#[derive(Clone, Copy)]
pub struct Run {
    pub cpu_millis: u64,
    pub cpu_ms: u64,
    pub peak_bytes: u64,
}

pub fn generate(seed: u64) -> Vec<Recurring> {
    let mut random = Rng::with_seed(seed);
    let kinds = [(SHORT, false), (LONG, true)];
    let one = |(kind, is_long): &(Kind, bool)| {
        let mut draw =
            |range: &Range<f64>| range.start * (range.end / range.start).powf(random.f64());
        let (cpus, period_ms) = (draw(&kind.cpus), (draw(&kind.period_minutes) * MINUTE_MS) as u64);
        let usual = Run {
            cpu_millis: (cpus * 1000.0) as u64,
            cpu_ms: (cpus * draw(&kind.minutes) * MINUTE_MS) as u64,
            peak_bytes: (draw(&kind.gib) * GIB) as u64,
        };
        Recurring {
            is_long: *is_long,
            usual,
            period_ms,
            due_ms: random.u64(..period_ms),
            random: random.fork(),
        }
    };
    kinds.iter().flat_map(|kind| std::iter::repeat_n(kind, kind.0.count)).map(one).collect()
}

impl Recurring {
    /// A run's work is within 20% of the usual, and its memory within 10%.
    pub fn due(&mut self, now_ms: u64) -> Option<Run> {
        (now_ms >= self.due_ms).then(|| {
            self.due_ms += self.period_ms;
            let mut vary = |usual: u64, by: f64| {
                (usual as f64 * (1.0 + by * (2.0 * self.random.f64() - 1.0))) as u64
            };
            let usual = self.usual;
            Run {
                cpu_ms: vary(usual.cpu_ms, 0.2),
                peak_bytes: vary(usual.peak_bytes, 0.1),
                ..usual
            }
        })
    }
}

impl Run {
    /// It grows evenly from a fifth of its peak, which it reaches half way.
    pub fn held_bytes(&self, done_ms: u64) -> u64 {
        let part = (0.2 + 1.6 * done_ms as f64 / self.cpu_ms as f64).min(1.0);
        (self.peak_bytes as f64 * part) as u64
    }
}
