//! Takes a snapshot: the host's totals and each workload's usage, and then each resource's own part.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use giveway_api::Usage;

use crate::engine::{Settings, Sources};
use crate::kernel::cgroup_stats::CgroupStats;
use crate::kernel::host_stats::{self, HostStats};
use crate::kernel::{Mount, Probes, View};
use crate::model::snapshot::{Cpu, Job, Pool, Service};
use crate::model::{Id, Snapshot};
use crate::resources::Resources;
use crate::text::unicode;
use crate::wire;
use crate::workloads::pod_bounds::{bound_by_shared_limit, shared_cpus};
use crate::workloads::{Contents, MemoryStats, UsageMeter, WorkloadIndex};

pub struct Sampler {
    stats: Result<CgroupStats>,
    host: HostStats,
    memory: MemoryStats,
    /// It is kept for as long as the cgroups, their classes and what they hold stay the same.
    workloads: Option<WorkloadIndex>,
    /// The agent's cgroup, when that was made.
    own: Option<Id>,
    taken_at: Instant,
    interval: Duration,
    /// The whole host's. The kernel keeps no such count in the root cgroup.
    root_usage: Option<(Id, Usage)>,
}

impl Sampler {
    pub fn new(mount: &Mount) -> Sampler {
        let (host, memory, workloads, own, root_usage) = Default::default();
        let (stats, taken_at) = (CgroupStats::start(mount), Instant::now());
        let interval = Duration::MAX;
        Sampler { stats, host, memory, workloads, own, taken_at, interval, root_usage }
    }

    /// Call it after each change to the tree or its classes.
    pub fn forget_workloads(&mut self) {
        self.workloads = None;
    }

    /// As of the last snapshot.
    pub fn usage_of(&self, id: Id) -> Option<Usage> {
        if let Some((_, usage)) = self.root_usage.as_ref().filter(|(root, _)| *root == id) {
            return Some(usage.clone());
        }
        let stats = self.stats.as_ref().ok()?;
        let entry = stats.of(id)?;
        Some(wire!(Usage {
            cpu_ns: entry.total_cpu_ns(),
            cpu_millis: (entry.delta(|row| row.cpu_ns)? as f64 / self.interval.as_secs_f64() / 1e6)
                as u64,
            memory_bytes: entry.memory_bytes(),
        }))
    }

    pub fn has_processes(&self, id: Id) -> bool {
        self.stats.as_ref().is_ok_and(|stats| stats.of(id).is_some_and(|it| it.has_processes()))
    }

    pub fn take(
        &mut self,
        config: &Settings,
        view: View,
        probes: &Probes,
        resources: &mut Resources,
    ) -> Snapshot {
        let before = std::mem::replace(&mut self.taken_at, Instant::now());
        self.interval = (self.taken_at - before).max(Duration::from_millis(1));
        let mut snapshot = Snapshot {
            at_unix_ms: jiff::Timestamp::now().as_millisecond(),
            interval_ms: self.interval.as_millis() as u64,
            ..Snapshot::default()
        };
        let online_cpus =
            &snapshot.unless_missing("cpu", host_stats::online_cpus()).unwrap_or_default();
        let stats = self.stats.as_mut().map_err(|error| anyhow!("{error:#}"));
        let walk = stats
            .and_then(|stats| stats.walk(config.controller.counters, online_cpus, self.interval));
        let is_walked = snapshot.unless_missing("usage", walk).is_some();
        let idle = self.add_host(view, online_cpus.len(), &mut snapshot);
        // Without batch's part of it, the host's memory says nothing of online demand.
        snapshot.memory.take_if(|_| !is_walked);

        let stats = self.stats.as_ref().ok().filter(|_| is_walked);
        let own = view.mount.own_cgroup().and_then(|dir| dir.id().ok());
        if std::mem::replace(&mut self.own, own) != own
            || stats.is_none_or(|it| it.has_new_members())
        {
            self.workloads = None;
        }
        let workloads = &*self.workloads.get_or_insert_with(|| index(view, own, stats));
        snapshot.memory.iter_mut().for_each(|host| bound_by_shared_limit(view, workloads, host));
        let meter = stats
            .map(|stats| UsageMeter::new(view, stats, workloads, &mut self.memory, self.interval));
        add_workloads(view, workloads, stats, meter.as_ref(), &mut snapshot);
        snapshot.cpu = meter.zip(idle).map(|(meter, idle)| {
            let batch: u64 =
                workloads.pools.iter().filter_map(|pool| meter.cpu_millis(pool.id)).sum();
            let (capacity, shared) = (online_cpus.len() as u64 * 1000, shared_cpus(view, own));
            let is_shared =
                |(cpu, _): &(&usize, f64)| shared.as_ref().is_none_or(|it| it.contains(cpu));
            let spare: f64 =
                online_cpus.iter().zip(idle).filter(is_shared).map(|(_, idle)| idle).sum();
            Cpu { capacity, online: capacity.saturating_sub(spare as u64 + batch) }
        });
        let sources = Sources { config, view, workloads, probes, stats, online_cpus };
        resources.iter_mut().for_each(|resource| resource.collect(&sources, &mut snapshot));
        snapshot
    }

    /// Returns how idle each CPU was, in thousandths.
    fn add_host(&mut self, view: View, cpus: usize, snapshot: &mut Snapshot) -> Option<Vec<f64>> {
        let idle = snapshot.unless_missing("cpu", self.host.idle(cpus, self.interval)).flatten();
        if let Some(idle) = idle.as_ref().filter(|_| view.mount.is_whole()) {
            let millis = (cpus as u64 * 1000).saturating_sub(idle.iter().sum::<f64>() as u64);
            let (_, usage) =
                self.root_usage.get_or_insert_with(|| (view.tree.root(), Usage::default()));
            usage.cpu_millis = millis;
            usage.cpu_ns += millis * self.interval.as_micros() as u64;
        }
        snapshot.memory = snapshot.unless_missing("memory", host_stats::memory());
        let pressure = self.host.pressure(self.interval).context("boot with psi=1");
        snapshot.pressure = snapshot.unless_missing("pressure", pressure).flatten();
        idle
    }
}

fn index(view: View, agent: Option<Id>, stats: Option<&CgroupStats>) -> WorkloadIndex {
    WorkloadIndex::of(view.tree, view.classes, agent, |id| {
        match stats.and_then(|stats| stats.of(id)) {
            Some(entry) if entry.is_threaded() => Contents::Threads,
            Some(entry) if entry.has_processes() => Contents::Processes,
            _ => Contents::OnlyCgroups,
        }
    })
}

fn add_workloads(
    view: View,
    workloads: &WorkloadIndex,
    stats: Option<&CgroupStats>,
    meter: Option<&UsageMeter>,
    snapshot: &mut Snapshot,
) {
    for (source, why) in [
        ("reclaim", stats.and_then(CgroupStats::reclaim_missing)),
        ("counters", stats.and_then(CgroupStats::counters_missing)),
    ] {
        snapshot.missing.extend(why.map(|why| (source.to_owned(), format!("{why:#}"))));
    }
    let usage = |id| meter.and_then(|meter| meter.usage(id)).unwrap_or_default();
    snapshot.services.extend(workloads.services.iter().map(|service| Service {
        id: service.id,
        path: Arc::clone(&service.path),
        usage: usage(service.id),
        ..Service::default()
    }));
    snapshot.pools.extend(workloads.pools.iter().map(|pool| Pool {
        id: pool.id,
        path: Arc::clone(&pool.path),
        memory: meter.and_then(|meter| meter.memory_usage(pool.id)),
        ..Pool::default()
    }));
    snapshot.batch_io.extend(view.classes.batch_io_roots().filter_map(|id| {
        Some(Pool { id, path: unicode(&view.tree.get(id)?.path).into(), ..Pool::default() })
    }));
    snapshot.batch_io.sort_by_key(|it| it.id);
    snapshot.jobs.reserve(workloads.jobs.len());
    snapshot.jobs.extend(workloads.jobs.iter().filter_map(|job| {
        let node = view.tree.get(job.id)?;
        let entry = stats?.of(node.id).filter(|entry| entry.is_populated())?;
        Some(Job {
            id: node.id,
            path: Arc::clone(&job.path),
            pool: job.pool?,
            priority: view.classes.priority(node.id).unwrap_or(0),
            work_ms: entry.total_cpu_ns() / 1_000_000,
            is_spared: node.marks.is_spared,
            is_stopping: node.marks.is_stopping,
            is_managed: node.marks.is_spared || node.name.is_some(),
            usage: usage(node.id),
            ..Job::default()
        })
    }));
}
