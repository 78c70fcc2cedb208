//! Generated gangs. They are modelled on no particular cluster.

use std::ops::Range;

use fastrand::Rng;
use giveway_cluster::policies::Amount;

/// Each figure is drawn evenly on a logarithmic scale.
const PODS: Range<f64> = 1.0..33.0;
const CPUS_PER_POD: Range<f64> = 0.5..8.0;
const GIB_PER_CPU: Range<f64> = 1.0..8.0;
const MINUTES: Range<f64> = 1.0..360.0;
const PRIORITIES: i32 = 3;

pub struct Job {
    pub pods: usize,
    pub pod: Amount,
    pub minutes: f64,
    pub priority: i32,
    /// How often it has been admitted and has not fitted on the nodes.
    pub false_starts: u32,
    pub due_at: usize,
}

impl Job {
    pub fn generate(random: &mut Rng) -> Job {
        let priority = random.i32(0..PRIORITIES);
        let mut draw =
            |range: Range<f64>| range.start * (range.end / range.start).powf(random.f64());
        let cpus = draw(CPUS_PER_POD);
        let memory_bytes = (cpus * draw(GIB_PER_CPU) * f64::from(1 << 30)) as u64;
        Job {
            pods: draw(PODS) as usize,
            pod: Amount { cpu_millis: (1000.0 * cpus) as u64, memory_bytes },
            minutes: draw(MINUTES),
            priority,
            false_starts: 0,
            due_at: 0,
        }
    }

    pub fn usage(&self) -> Amount {
        self.pod.times(self.pods as f64)
    }
}
