//! Harm, and the jobs that could be its cause.

use giveway_api::{Culprit, Evidence, Signal, Vitals};
use serde::{Deserialize, Serialize};

use crate::model::snapshot::Job;
use crate::model::{Id, Snapshot};
use crate::wire;

/// A signal must be past its threshold in this many rounds in a row, because one bad second is noise.
pub const BAD_SECONDS: u32 = 2;
const CULPRITS_NAMED: usize = 5;

/// A service is past a threshold, and not through its own doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Harm {
    pub service: Id,
    pub evidence: Evidence,
    /// Jobs and their shares, largest first. None, if no job is in a position to cause it.
    pub culprits: Vec<(Id, f64)>,
}

/// A service, the signal by which it suffers, and the device that the signal is of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HarmKey {
    service: Id,
    signal: Signal,
    device: Option<String>,
}

impl Harm {
    pub fn key(&self) -> HarmKey {
        HarmKey {
            service: self.service,
            signal: self.evidence.signal,
            device: self.evidence.device.clone(),
        }
    }
}

/// What the signal behind some evidence reads in this round, harmful or not.
pub fn reading<'a>(of: &Evidence, vitals: &'a [Vitals]) -> Option<&'a Evidence> {
    let service = vitals.iter().find(|service| of.service.as_ref() == Some(&service.cgroup))?;
    service.signals.iter().find(|now| (now.signal, &now.device) == (of.signal, &of.device))
}

/// The jobs with any weight, each with its share of the total, largest first.
pub fn rank(snapshot: &Snapshot, weight: impl Fn(&Job) -> f64) -> (Vec<(Id, f64)>, Vec<Culprit>) {
    let mut jobs: Vec<_> = snapshot
        .jobs
        .iter()
        .map(|job| (job, weight(job)))
        .filter(|&(_, weight)| weight > 0.0)
        .collect();
    jobs.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total: f64 = jobs.iter().map(|(_, weight)| weight).sum();
    let name = |&(job, weight): &(&Job, f64)| {
        wire!(Culprit { cgroup: job.path.to_string(), share: weight / total })
    };
    let named = jobs.iter().take(CULPRITS_NAMED).map(name).collect();
    (jobs.iter().map(|(job, weight)| (job.id, weight / total)).collect(), named)
}
