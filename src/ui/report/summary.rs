//! A recording's figures. It is also the format of `--json`. What was not measured is null.

use std::collections::BTreeMap;

use giveway_api::Decision;
use serde::Serialize;

use super::digest::{Digest, Resource};
use super::past::Other;
use super::timeline::{Distribution, Timeline};

const NEIGHBOURS_NAMED: usize = 20;

#[derive(Serialize)]
pub struct Summary {
    pub file: String,
    pub modes: Vec<&'static str>,
    pub from_unix_ms: i64,
    pub to_unix_ms: i64,
    pub seconds: f64,
    pub admitting_share: f64,
    pub cpus: Means,
    pub memory_bytes: Means,
    /// Those that have waited longest behind batch come first.
    pub services: Vec<Service>,
    /// The noisiest come first.
    pub neighbours: Vec<Neighbour>,
    pub actions: BTreeMap<&'static str, u64>,
    /// The last 200, newest first.
    pub decisions: Vec<Decision>,
    /// They are not what the agent did, but what it would do with these measurements.
    pub decisions_are_replayed: bool,
    /// Those that are neither services nor batch. Only the history has them.
    pub busiest: Vec<Other>,
    pub missing: BTreeMap<String, String>,
    pub remarks: Vec<String>,
    #[serde(skip)]
    pub has_jobs: bool,
    #[serde(skip)]
    pub timeline: Timeline,
}

#[derive(Serialize)]
pub struct Means {
    pub capacity: Option<f64>,
    pub online: Option<f64>,
    pub batch: Option<f64>,
    pub lent: Option<f64>,
    /// All that the prediction and the reserve leave.
    pub spare: Option<f64>,
}

/// Of each second's 99th percentile.
#[derive(Serialize)]
pub struct Tail {
    pub mean_ns: f64,
    pub worst_ns: f64,
}

#[derive(Serialize)]
pub struct Service {
    pub cgroup: String,
    pub cpus: Option<f64>,
    pub runq_p99: Option<Tail>,
    pub io_p99: Option<Tail>,
    pub behind_batch_ns: f64,
    pub behind_batch_share: Option<f64>,
    #[serde(skip)]
    pub number: usize,
}

#[derive(Serialize)]
pub struct Neighbour {
    pub job: String,
    pub service: String,
    pub cpu_wait_ns: f64,
    /// Of all the service's waits for a CPU.
    pub cpu_wait_share: Option<f64>,
    /// Of the time that IO spent at a disk, while the service used that disk.
    pub disk_share: Option<f64>,
    pub times_blamed: u64,
}

fn share(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

fn tail(spread: Distribution) -> Option<Tail> {
    Some(Tail { mean_ns: spread.mean()?, worst_ns: spread.peak })
}

fn means(resource: &Resource) -> Means {
    let [online, batch, lent, spare] =
        [resource.online, resource.batch, resource.lent, resource.spare]
            .map(|spread| spread.mean());
    Means { capacity: online.and(Some(resource.capacity)), online, batch, lent, spare }
}

impl Summary {
    pub fn of(digest: Digest) -> Summary {
        let mut harms = Vec::from_iter(digest.harms);
        harms.sort_by(|a, b| b.1.weight().total_cmp(&a.1.weight()));
        let neighbours = Vec::from_iter(harms.into_iter().take(NEIGHBOURS_NAMED).map(
            |((job, service), harm)| {
                let totals = digest.services.get(&service);
                Neighbour {
                    cpu_wait_ns: harm.cpu_wait_ns,
                    cpu_wait_share: totals
                        .and_then(|totals| share(harm.cpu_wait_ns, totals.waited_ns)),
                    disk_share: totals
                        .and_then(|totals| share(harm.disk_seconds, totals.io_seconds)),
                    times_blamed: harm.times_blamed,
                    job,
                    service,
                }
            },
        ));
        let mut services =
            Vec::from_iter(digest.services.into_iter().map(|(cgroup, service)| Service {
                cgroup,
                cpus: service.cpus.mean(),
                runq_p99: tail(service.runq_p99_ns),
                io_p99: tail(service.io_p99_ns),
                behind_batch_ns: service.behind_batch_ns,
                behind_batch_share: share(service.behind_batch_ns, service.waited_ns),
                number: service.number,
            }));
        services.sort_by(|a, b| b.behind_batch_ns.total_cmp(&a.behind_batch_ns));
        let [from_unix_ms, to_unix_ms] = digest.span_ms.unwrap_or_default();
        Summary {
            file: digest.file,
            modes: digest.modes.into_iter().collect(),
            from_unix_ms,
            to_unix_ms,
            seconds: digest.seconds,
            admitting_share: digest.admitting_seconds / digest.seconds,
            cpus: means(&digest.resources[0]),
            memory_bytes: means(&digest.resources[1]),
            services,
            neighbours,
            actions: digest.actions,
            decisions: digest.decisions.into(),
            decisions_are_replayed: digest.is_replayed,
            busiest: digest.others.busiest(),
            missing: digest.missing,
            remarks: digest.remarks,
            has_jobs: digest.has_jobs,
            timeline: digest.timeline,
        }
    }

    pub fn service(&self, cgroup: &str) -> Option<&Service> {
        self.services.iter().find(|service| service.cgroup == cgroup)
    }
}
