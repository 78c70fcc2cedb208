//! Adds up a recording or the history, a snapshot at a time, in bounded memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Result, ensure};
use giveway_api::Decision;

use super::past::Others;
use super::timeline::{Distribution, Measure, Timeline};
use crate::agent::store::replay::{Replay, Round};
use crate::config::Config;
use crate::model::{Id, IdMap, Plan, Snapshot};
use crate::text::{printable, unicode};

const DECISIONS_KEPT: usize = 200;
const SERVICES_MAX: usize = 20_000;
const SERVICES_WITH_LINES: usize = 500;
/// Beyond this many pairs of a job and a service, the least harmful half is forgotten.
const PAIRS_MAX: usize = 50_000;
/// Each second, harm to so many services is shared out among so many jobs.
const BLAMED: usize = 20;

#[derive(Default)]
pub struct Service {
    pub number: usize,
    pub cpus: Distribution,
    pub runq_p99_ns: Distribution,
    pub io_p99_ns: Distribution,
    pub waited_ns: f64,
    pub behind_batch_ns: f64,
    /// Seconds in which it used a disk.
    pub io_seconds: f64,
}

/// What one job has done to one service.
#[derive(Clone, Copy, Default)]
pub struct Harm {
    pub cpu_wait_ns: f64,
    /// Its share of the disk, times the seconds for which the service used that disk.
    pub disk_seconds: f64,
    pub times_blamed: u64,
}

impl Harm {
    /// In seconds, more or less.
    pub fn weight(&self) -> f64 {
        self.cpu_wait_ns / 1e9 + self.disk_seconds + self.times_blamed as f64
    }
}

/// Of CPUs, or of bytes of memory.
#[derive(Default)]
pub struct Resource {
    pub capacity: f64,
    pub online: Distribution,
    pub batch: Distribution,
    pub lent: Distribution,
    pub spare: Distribution,
}

#[derive(Default)]
pub struct Digest {
    pub file: String,
    pub modes: BTreeSet<&'static str>,
    pub span_ms: Option<[i64; 2]>,
    pub seconds: f64,
    pub admitting_seconds: f64,
    pub resources: [Resource; 2],
    pub timeline: Timeline,
    pub services: BTreeMap<String, Service>,
    /// By job and service.
    pub harms: BTreeMap<(String, String), Harm>,
    pub has_jobs: bool,
    pub actions: BTreeMap<&'static str, u64>,
    pub decisions: VecDeque<Decision>,
    pub is_replayed: bool,
    pub others: Others,
    pub missing: BTreeMap<String, String>,
    pub remarks: Vec<String>,
}

impl Digest {
    /// With a `config`, the decisions are those that it would have led to.
    pub fn of(path: &Path, config: Option<&Config>, range: &RangeInclusive<i64>) -> Result<Digest> {
        let mut replay = Replay::open(path, config)?;
        let (mut digest, mut has_any) =
            (Digest { file: unicode(path), ..Digest::default() }, false);
        while let Some(Round { snapshot, mut plan, taken }) = replay.next()? {
            has_any = true;
            if range.contains(&snapshot.at_unix_ms) {
                match taken.filter(|_| config.is_none()) {
                    Some(taken) => plan.reasons.decisions = taken,
                    None => digest.is_replayed = true,
                }
                digest.add(&snapshot, plan);
            }
        }
        let when = if has_any { "of that time" } else { "yet" };
        ensure!(digest.span_ms.is_some(), "{} has no snapshot {when}", printable(path));
        digest.remarks.extend(replay.remarks());
        let older = path.with_added_extension("1");
        digest.remarks.extend(
            older.exists().then(|| format!("its older part, {}, is left out", printable(&older))),
        );
        Ok(digest)
    }

    pub fn add(&mut self, snapshot: &Snapshot, plan: Plan) {
        let (at, seconds) = (snapshot.at_unix_ms, snapshot.seconds());
        self.span_ms = Some(self.span_ms.map_or([at, at], |[from, to]| [from.min(at), to.max(at)]));
        self.seconds += seconds;
        self.admitting_seconds += seconds * f64::from(plan.not_admitting_because.is_none());
        // A run's first snapshot has no CPU figure, and comes before the scheduler is loaded.
        self.modes.extend(snapshot.mode.filter(|_| snapshot.cpu.is_some()).map(|mode| mode.name()));
        self.has_jobs |= !snapshot.jobs.is_empty();
        let room = BLAMED.saturating_sub(self.missing.len());
        self.missing.extend(snapshot.missing.clone().into_iter().take(room));

        let mut values = self.add_resources(snapshot, &plan);
        values.extend(self.add_services(snapshot));
        self.timeline.add(at, seconds, values);
        self.blame_for_cpus(snapshot);
        self.blame_for_disks(snapshot);
        for decision in plan.reasons.decisions {
            *self.actions.entry(decision.action.name()).or_default() += 1;
            let named = decision
                .evidence
                .as_ref()
                .and_then(|why| why.culprits.first().zip(why.service.as_ref()));
            named
                .into_iter()
                .for_each(|(job, service)| self.harm(&job.cgroup, service).times_blamed += 1);
            self.decisions.push_front(decision);
        }
        self.decisions.truncate(DECISIONS_KEPT);
        if self.harms.len() > PAIRS_MAX {
            let mut harms = Vec::from_iter(std::mem::take(&mut self.harms));
            harms.sort_by(|a, b| b.1.weight().total_cmp(&a.1.weight()));
            self.harms.extend(harms.into_iter().take(PAIRS_MAX / 2));
        }
    }

    fn add_resources(&mut self, snapshot: &Snapshot, plan: &Plan) -> Vec<(Measure, f64)> {
        let batch_millis = snapshot.batch_millis();
        let budgets =
            [(&plan.cpu, batch_millis, 1e3), (&plan.memory, snapshot.held_by_batch(), 1.0)];
        let mut values = Vec::new();
        for (kind, (budget, batch, unit)) in budgets.into_iter().enumerate() {
            let Some(budget) = budget else { continue };
            let spare =
                budget.capacity.saturating_sub(budget.predicted).saturating_sub(budget.reserve);
            let [capacity, online, batch, lent, spare] =
                [budget.capacity, budget.online, batch, budget.reclaimable, spare]
                    .map(|amount| amount as f64 / unit);
            let resource = &mut self.resources[kind];
            resource.capacity = capacity;
            let spreads = [
                &mut resource.online,
                &mut resource.batch,
                &mut resource.lent,
                &mut resource.spare,
            ];
            spreads
                .into_iter()
                .zip([online, batch, lent, spare])
                .for_each(|(spread, value)| spread.add(value, snapshot.seconds()));
            let measures = [
                Measure::Capacity(kind),
                Measure::Online(kind),
                Measure::Batch(kind),
                Measure::Lent(kind),
            ];
            values.extend(measures.into_iter().zip([capacity, online, batch, lent]));
        }
        values
    }

    fn add_services(&mut self, snapshot: &Snapshot) -> Vec<(Measure, f64)> {
        let (seconds, mut values, mut io_p99s) =
            (snapshot.seconds(), Vec::new(), IdMap::<u64>::default());
        for io in snapshot.disks.iter().flat_map(|disk| &disk.services).filter(|io| io.count > 0) {
            io_p99s
                .entry(io.service)
                .and_modify(|worst| *worst = io.p99_ns.max(*worst))
                .or_insert(io.p99_ns);
        }
        for seen in &snapshot.services {
            let number = self.services.len();
            if number < SERVICES_MAX && !self.services.contains_key(&*seen.path) {
                self.services
                    .insert(seen.path.to_string(), Service { number, ..Service::default() });
            }
            let Some(service) = self.services.get_mut(&*seen.path) else { continue };
            let has_lines = service.number < SERVICES_WITH_LINES;
            seen.usage
                .cpu_millis
                .into_iter()
                .for_each(|millis| service.cpus.add(millis as f64 / 1e3, seconds));
            if let Some(waits) = seen.runq.as_ref().filter(|waits| waits.count > 0) {
                service.runq_p99_ns.add(waits.p99_ns as f64, seconds);
                service.waited_ns += waits.total_ns as f64;
                service.behind_batch_ns += waits.behind_batch_ns as f64;
                values.extend(
                    has_lines.then_some((Measure::RunqP99(service.number), waits.p99_ns as f64)),
                );
            }
            if let Some(&p99_ns) = io_p99s.get(&seen.id) {
                service.io_p99_ns.add(p99_ns as f64, seconds);
                service.io_seconds += seconds;
                values.extend(has_lines.then_some((Measure::IoP99(service.number), p99_ns as f64)));
            }
        }
        values
    }

    fn harm(&mut self, job: &str, service: &str) -> &mut Harm {
        self.harms.entry((job.to_owned(), service.to_owned())).or_default()
    }

    /// The probes know that a wait was behind batch. Which job is estimated, from their CPU time.
    fn blame_for_cpus(&mut self, snapshot: &Snapshot) {
        let used =
            snapshot.jobs.iter().map(|job| (&job.path, job.usage.cpu_millis.unwrap_or(0) as f64));
        let (whole, jobs) = (used.clone().map(|(_, millis)| millis).sum::<f64>(), largest(used));
        let waits = snapshot.services.iter().filter_map(|service| {
            Some((&service.path, service.runq.as_ref()?.behind_batch_ns as f64))
        });
        for (service, waited_ns) in largest(waits) {
            jobs.iter().for_each(|(job, millis)| {
                self.harm(job, service).cpu_wait_ns += waited_ns * millis / whole
            });
        }
    }

    /// A service that uses several disks is taken to use each as much.
    fn blame_for_disks(&mut self, snapshot: &Snapshot) {
        let paths = snapshot.services.iter().map(|service| (service.id, &service.path));
        let paths = paths.chain(snapshot.io_pools().map(|pool| (pool.id, &pool.path)));
        let paths =
            IdMap::from_iter(paths.chain(snapshot.jobs.iter().map(|job| (job.id, &job.path))));
        let mut disks_used = IdMap::<f64>::default();
        snapshot
            .disks
            .iter()
            .flat_map(|disk| &disk.services)
            .for_each(|io| *disks_used.entry(io.service).or_default() += 1.0);
        for disk in &snapshot.disks {
            let mut busy = BTreeMap::<Id, f64>::new();
            disk.batch.iter().for_each(|io| {
                *busy.entry(io.job.unwrap_or(io.pool)).or_default() += io.busy_ns as f64
            });
            let (whole, jobs) =
                (disk.online_busy_ns as f64 + busy.values().sum::<f64>(), largest(busy));
            for (service, _) in
                largest(disk.services.iter().map(|io| (io.service, io.p99_ns as f64)))
            {
                for (job, busy_ns) in &jobs {
                    let Some((job, path)) = paths.get(job).zip(paths.get(&service)) else {
                        continue;
                    };
                    self.harm(job, path).disk_seconds +=
                        snapshot.seconds() * busy_ns / whole / disks_used[&service];
                }
            }
        }
    }
}

fn largest<T>(amounts: impl IntoIterator<Item = (T, f64)>) -> Vec<(T, f64)> {
    let mut amounts = Vec::from_iter(amounts.into_iter().filter(|(_, amount)| *amount > 0.0));
    amounts.sort_by(|a, b| b.1.total_cmp(&a.1));
    amounts.truncate(BLAMED);
    amounts
}
