//! One second on one disk: who is past a threshold, and whether batch could be why.

use giveway_api::{Evidence, Signal};

use super::limit::total;
use crate::config::Config;
use crate::engine::baseline::Baseline;
use crate::engine::{Harm, rank};
use crate::model::snapshot::{Disk, Job, ServiceIo};
use crate::model::{Id, IdMap, Snapshot};
use crate::wire;

/// Batch matters if it has this many IOs in flight on average, and this part of all that are.
pub const IN_FLIGHT_MIN: f64 = 0.5;
const SHARE_MIN: f64 = 1.0 / 3.0;
/// Without a target, no lower latency counts as harm.
pub const HARMLESS_SECONDS: f64 = 0.0005;

/// A service on a disk.
#[derive(Default)]
pub struct User {
    pub baseline: Baseline,
    pub learned_at: u64,
    pub used_at: u64,
    pub bad_seconds: u32,
    /// Its IOs a second, while it was well.
    pub usual_count: Baseline,
}

/// One disk's second.
pub struct Moment<'a> {
    pub now: u64,
    pub disk: &'a Disk,
    pub snapshot: &'a Snapshot,
    pub config: &'a Config,
    /// Where each service is in the snapshot.
    pub services: &'a IdMap<usize>,
}

impl Moment<'_> {
    pub fn batch_in_flight(&self) -> f64 {
        self.disk.batch.iter().map(|io| io.busy_ns as f64).sum::<f64>()
            / 1e9
            / self.snapshot.seconds()
    }

    /// Harm raises what services have in flight. So bytes count too, unless their own load is up.
    pub fn batch_matters(&self, users: &IdMap<User>) -> bool {
        let seconds = self.snapshot.seconds();
        let is_large = |batch: f64, online: f64| batch >= SHARE_MIN * (batch + online);
        let is_as_usual = |io: &ServiceIo| {
            let most = users.get(&io.service).and_then(|user| user.usual_count.threshold(2.0));
            most.is_none_or(|most| io.count as f64 / seconds <= most)
        };
        let (in_flight, [_, bytes]) = (self.batch_in_flight(), total(&self.disk.batch, 1.0));
        in_flight >= IN_FLIGHT_MIN
            && (is_large(in_flight, self.disk.online_busy_ns as f64 / 1e9 / seconds)
                || is_large(bytes, self.disk.online_bytes as f64)
                    && self.disk.services.iter().all(is_as_usual))
    }

    pub fn path_of(&self, service: Id) -> Option<&str> {
        Some(&self.snapshot.services[*self.services.get(&service)?].path)
    }

    /// In seconds.
    pub fn target_of(&self, service: Id) -> Option<f64> {
        Some(self.config.service(self.path_of(service)?)?.io_p99?.seconds())
    }

    /// A target is raised to leave some room above what the disk does without batch.
    pub fn evidence(&self, io: &ServiceIo, user: &User) -> Evidence {
        let target = self.target_of(io.service);
        let threshold = match target {
            Some(target) => Some(target.max(1.25 * user.baseline.mean().unwrap_or(0.0))),
            None => user.baseline.threshold(2.0).map(|learned| learned.max(HARMLESS_SECONDS)),
        };
        wire!(Evidence {
            signal: Signal::IoP99,
            device: Some(self.disk.name.clone()),
            measured: if target.is_some() { io.p99_ns } else { io.tail_ns } as f64 / 1e9,
            threshold: threshold,
        })
    }

    pub fn harm(&self, disk: &Disk, io: &ServiceIo, user: &User) -> Harm {
        let mut by_job: IdMap<f64> = IdMap::default();
        for (job, io) in disk.batch.iter().filter_map(|io| Some((io.job?, io))) {
            *by_job.entry(job).or_default() += io.busy_ns as f64;
        }
        let busy = |job: &Job| by_job.get(&job.id).copied().unwrap_or(0.0);
        let (mut evidence, culprits) = (self.evidence(io, user), rank(self.snapshot, busy));
        (evidence.service, evidence.culprits) =
            (self.path_of(io.service).map(str::to_owned), culprits.1);
        Harm { service: io.service, evidence, culprits: culprits.0 }
    }
}

pub fn is_over(evidence: &Evidence) -> bool {
    evidence.threshold.is_some_and(|threshold| evidence.measured > threshold)
}
