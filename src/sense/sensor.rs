//! Reads every source, and puts the figures together as one `Snapshot`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use giveway_api::{Mode, Usage};

use super::Probes;
use super::app::AppSignals;
use super::census::CgroupStats;
use super::host::{self, Host};
use super::memory_usage::MemoryStats;
use super::meter::UsageMeter;
use super::pulse::Pulse;
use super::surroundings::Surroundings;
use crate::config::Config;
use crate::engine::Resource;
use crate::kernel::Mount;
use crate::kernel::process;
use crate::model::snapshot::{Cpu, Job, LinkTraffic, Pool, Service};
use crate::model::{Classes, Id, IdSet, Node, Snapshot, Tree};
use crate::text::unicode;
use crate::wire;
use crate::workloads::{Contents, WorkloadIndex};

/// What the agent lends the sensor for a snapshot.
pub struct Sources<'a> {
    pub config: &'a Config,
    pub mount: &'a Mount,
    pub tree: &'a Tree,
    pub classes: &'a Classes,
    pub probes: &'a Probes,
    pub mode: Mode,
    /// The cgroups that giveway's scheduler has throttled since the last snapshot.
    pub throttled: IdSet,
    /// What the shaper has seen cross each link since then.
    pub lanes: BTreeMap<String, [LinkTraffic; 2]>,
}

pub struct Sensor {
    census: Result<CgroupStats>,
    host: Host,
    pulse: Pulse,
    footprints: MemoryStats,
    apps: AppSignals,
    pub surroundings: Surroundings,
    taken_at: Instant,
    interval: Duration,
    /// The whole host's. The kernel keeps no such count in the root cgroup.
    root_usage: Option<(Id, Usage)>,
}

#[derive(Default)]
struct Missing(BTreeMap<String, String>);

impl Missing {
    fn note(&mut self, source: &str, why: Option<&Error>) {
        self.0.extend(why.map(|why| (source.to_owned(), format!("{why:#}"))));
    }

    fn unless<T>(&mut self, source: &str, outcome: Result<T>) -> Option<T> {
        self.note(source, outcome.as_ref().err());
        outcome.ok()
    }
}

impl Sensor {
    pub fn new(config: &Config, mount: &Mount) -> Result<Sensor> {
        Ok(Sensor {
            census: CgroupStats::start(mount),
            host: Host::default(),
            pulse: Pulse::default(),
            footprints: MemoryStats::default(),
            apps: AppSignals::default(),
            surroundings: Surroundings::new(config)?,
            taken_at: Instant::now(),
            interval: Duration::MAX,
            root_usage: None,
        })
    }

    /// Whether the probes hold counts of cgroups that have gone, since this was last asked.
    pub fn take_saw_strangers(&mut self) -> bool {
        std::mem::take(&mut self.pulse.saw_strangers)
            | std::mem::take(&mut self.surroundings.saw_strangers)
    }

    /// As of the last snapshot.
    pub fn usage_of(&self, id: Id) -> Option<Usage> {
        if let Some((_, usage)) = self.root_usage.as_ref().filter(|(root, _)| *root == id) {
            return Some(usage.clone());
        }
        let census = self.census.as_ref().ok()?;
        let entry = census.of(id)?;
        Some(wire!(Usage {
            cpu_ns: entry.total_cpu_ns(),
            cpu_millis: (entry.gain(|row| row.cpu_ns)? as f64 / self.interval.as_secs_f64() / 1e6)
                as u64,
            memory_bytes: census.memory_bytes(id),
        }))
    }

    pub fn snapshot(&mut self, sources: &Sources, resources: &mut [Box<dyn Resource>]) -> Snapshot {
        let Sources { config, mount, tree, classes, probes, .. } = *sources;
        let now = Instant::now();
        let interval =
            (now - std::mem::replace(&mut self.taken_at, now)).max(Duration::from_millis(1));
        self.interval = interval;
        let mut missing = Missing::default();

        let cpus = missing.unless("cpu", host::online_cpus()).unwrap_or_default();
        let walked = self
            .census
            .as_mut()
            .map(|census| census.take(config.controller.counters, &cpus, interval));
        let census = match walked {
            Ok(outcome) => missing.unless("usage", outcome),
            Err(error) => missing.unless("usage", Err(anyhow::anyhow!("{error:#}"))),
        };
        let census = census.and(self.census.as_ref().ok());
        let busy = missing.unless("cpu", self.host.busy(cpus.len(), interval)).flatten();
        if let Some(millis) = busy.filter(|_| mount.is_whole()) {
            let (_, usage) = self.root_usage.get_or_insert_with(|| (tree.root(), Usage::default()));
            usage.cpu_millis = millis;
            usage.cpu_ns += millis * interval.as_micros() as u64;
        }
        // Without batch's part of it, the host's memory says nothing of online demand.
        let memory = missing.unless("memory", host::memory()).filter(|_| census.is_some());
        let is_short =
            memory.as_ref().is_some_and(|m| m.available < config.lending.memory_reserve(m.total));
        let pressure =
            self.host.pressure(interval).map_err(|error| error.context("boot with psi=1"));
        let pressure = missing.unless("pressure", pressure).flatten();

        let agent = mount.own_cgroup().and_then(|dir| dir.id().ok());
        let workloads =
            WorkloadIndex::of(tree, classes, agent, |id| match census.and_then(|c| c.of(id)) {
                Some(entry) if entry.is_threaded() => Contents::Threads,
                Some(entry) if entry.has_processes() => Contents::Processes,
                _ => Contents::OnlyCgroups,
            });
        let mut waits = missing.unless("runq", self.pulse.waits(probes, &workloads));
        missing.0.extend(probes.disk_missing().map(|why| ("disk".to_owned(), why.to_owned())));
        missing.note("reclaim", census.and_then(CgroupStats::reclaim_missing));
        missing.note("counters", census.and_then(CgroupStats::counters_missing));

        let meter = census.map(|census| {
            UsageMeter::new(census, &workloads, &mut self.footprints, sources, interval)
        });
        let usage = |id| meter.as_ref().map(|meter| meter.usage(id)).unwrap_or_default();
        let limited = limited_services(sources, census, &workloads);
        let signal_of = |node: &Node| config.service(&node.path)?.signal.as_ref();
        self.apps.take_samples(
            &workloads.services.iter().filter_map(|node| signal_of(node)).collect::<Vec<_>>(),
        );

        let services = workloads.services.iter().map(|node| {
            let path = unicode(&node.path);
            let app = signal_of(node).map(|signal| self.apps.reading(signal)).transpose();
            let app = app.map_err(|why| missing.0.insert(format!("signal of {path}"), why));
            Service {
                id: node.id,
                usage: usage(node.id),
                runq: waits.as_mut().map(|waits| waits.remove(&node.id).unwrap_or_default()),
                hit_own_limit: limited.contains(&node.id),
                app: app.ok().flatten().flatten(),
                path,
            }
        });
        let pools = workloads.pools.iter().map(|node| Pool {
            id: node.id,
            path: unicode(&node.path),
            memory: meter.as_ref().and_then(|meter| meter.memory_usage(node.id)),
            oom_kills: 0,
        });
        let jobs = workloads.jobs.iter().filter_map(|node| {
            let entry = census?.of(node.id).filter(|entry| entry.is_populated())?;
            Some(Job {
                id: node.id,
                path: unicode(&node.path),
                pool: workloads.owner(node.id).pool?,
                priority: classes.priority(node.id).unwrap_or(0),
                work_ms: entry.total_cpu_ns() / 1_000_000,
                is_spared: node.is_spared,
                is_managed: node.is_spared || node.name.is_some(),
                resident_bytes: is_short.then(|| resident_bytes(node.id, sources)),
                usage: usage(node.id),
                ..Job::default()
            })
        });
        let cpu = meter.as_ref().zip(busy).map(|(meter, busy)| {
            let batch: u64 =
                workloads.pools.iter().filter_map(|pool| meter.cpu_millis(pool.id)).sum();
            Cpu { capacity: cpus.len() as u64 * 1000, online: busy.saturating_sub(batch) }
        });
        let mut snapshot = Snapshot {
            at_unix_ms: jiff::Timestamp::now().as_millisecond(),
            mode: Some(sources.mode),
            interval_ms: interval.as_millis() as u64,
            cpu,
            memory,
            pressure,
            services: services.collect(),
            pools: pools.collect(),
            jobs: jobs.collect(),
            missing: missing.0,
            ..Snapshot::default()
        };
        resources.iter_mut().for_each(|resource| resource.collect(&workloads, &mut snapshot));
        self.surroundings.add_to(&mut snapshot, &cpus, &workloads, sources);
        snapshot
    }
}

/// The services that have run into a `cpu.max`, under either scheduler.
fn limited_services(
    sources: &Sources,
    census: Option<&CgroupStats>,
    workloads: &WorkloadIndex,
) -> IdSet {
    let by_kernel = |id| census.and_then(|c| c.of(id)?.gain(|row| row.throttled_periods)) > Some(0);
    let limited =
        workloads.owners.keys().filter(|&&id| sources.throttled.contains(&id) || by_kernel(id));
    limited
        .flat_map(|&id| sources.tree.subtree(id))
        .filter_map(|node| workloads.owner(node.id).service)
        .collect()
}

/// Memory that was charged before a job had the memory controller is not in its own figure.
pub(super) fn resident_bytes(job: Id, sources: &Sources) -> u64 {
    let pids = sources.tree.subtree(job).flat_map(|node| sources.mount.dir(&node.path).processes());
    pids.filter_map(process::private_bytes).sum()
}
