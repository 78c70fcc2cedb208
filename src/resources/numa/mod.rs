//! NUMA nodes. Batch's memory is moved off a node that is short, and batch can be kept off the CPUs
//! that services have to themselves.

mod collect;
pub mod config;
mod cpusets;
mod exclusive;
pub mod metrics;
mod migrate;
pub mod policy;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_api::Protection;
use giveway_common::lock;

use crate::engine::protection::{enabled, protection, unless};
use crate::engine::{Host, Resource, Settings, Sources};
use crate::kernel::controllers::CgroupController;
use crate::kernel::host_stats::memory_nodes;
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{Journal, Probes, View};
use crate::model::snapshot::NumaNode;
use crate::model::{Failure, Id, Migration, Plan, Snapshot, Step};
use config::{Avoid, NumaConfig};
use cpusets::Cpusets;

/// Finding the CPUs that services have to themselves reads a file of every cgroup.
const EXCLUSIVE_PERIOD: Duration = Duration::from_secs(5);

pub struct Numa {
    config: NumaConfig,
    nodes: collect::Nodes,
    cpus_for_batch: Option<Vec<usize>>,
    cpus_due_at: Instant,
    cpusets: Cpusets,
    cpuset_failure: Option<Failure>,
    /// A migration takes as long as copying the memory does.
    migrator: Worker,
    migration_failure: Arc<Mutex<Option<Failure>>>,
}

pub fn protections(config: &NumaConfig) -> Vec<Protection> {
    vec![migration(config), avoidance(config)]
}

fn migration(config: &NumaConfig) -> Protection {
    let nodes = |()| match memory_nodes().len() {
        ..=1 => Err("this host has one node".into()),
        count => Ok(format!("{count} nodes")),
    };
    protection("numa", enabled(config.migrate, "numa.migrate").and_then(nodes))
}

fn avoidance(config: &NumaConfig) -> Protection {
    let avoids = enabled(config.avoid != Avoid::Nothing, "numa.avoid");
    protection("exclusive_cpus", avoids.map(|()| "CPUs that a service has to itself".into()))
}

impl Numa {
    pub fn new() -> Result<Numa> {
        let (config, nodes, cpus_for_batch, cpusets, cpuset_failure, migration_failure) =
            Default::default();
        let (cpus_due_at, migrator) =
            (Instant::now(), Worker::start("giveway-numa", 1, DISK_TIMEOUT)?);
        Ok(Numa {
            config,
            nodes,
            cpus_for_batch,
            cpus_due_at,
            cpusets,
            cpuset_failure,
            migrator,
            migration_failure,
        })
    }

    fn migrate(&self, view: View, Migration { job, from, to }: Migration) {
        let dirs = view.subtree_dirs(job);
        let failure = Arc::clone(&self.migration_failure);
        self.migrator.try_submit(move || {
            let outcome = migrate::migrate(&dirs, from, to).context("cannot move batch's memory");
            *lock(&failure) = outcome.err().map(|error| Failure::new(Step::Migration, &error));
        });
    }
}

impl Resource for Numa {
    fn probe(&self) -> Vec<Protection> {
        vec![
            unless(
                migration(&self.config),
                lock(&self.migration_failure).as_ref().map(|it| &it.cause),
            ),
            unless(avoidance(&self.config), self.cpuset_failure.as_ref().map(|it| &it.cause)),
        ]
    }

    fn configure(&mut self, config: &Settings, _: &mut Probes) {
        (self.config, self.cpus_due_at) = (config.section::<NumaConfig>().clone(), Instant::now());
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        if Instant::now() >= self.cpus_due_at {
            self.cpus_due_at = Instant::now() + EXCLUSIVE_PERIOD;
            self.cpus_for_batch = exclusive::cpus_for_batch(sources);
        }
        snapshot.cpus_for_batch.clone_from(&self.cpus_for_batch);
        snapshot.nodes = self.nodes.read(sources);
        let total = snapshot.nodes.iter().map(|node| node.total).sum();
        let reserve = sources.config.lending.memory_reserve(total);
        let is_short = |node: &NumaNode| node.available < node.share_of(reserve, total);
        if self.config.migrate && snapshot.nodes.iter().any(is_short) {
            for job in &mut snapshot.jobs {
                job.movable_bytes = collect::movable(job, sources.view);
            }
        }
    }

    fn recover(&mut self, host: &mut Host) {
        self.cpusets.recover(host.journal);
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let view = host.view;
        if host.is_due() {
            let mut cpus = plan.limits.cpus.clone();
            cpus.retain(|&id, _| view.may_restrain(id));
            let outcome = self.cpusets.reconcile(view, &cpus, &mut host.journal.controllers);
            let outcome = outcome.context("cannot keep batch off services' CPUs");
            self.cpuset_failure = outcome.err().map(|error| Failure::new(Step::Cpuset, &error));
        }
        if let Some(migration) = plan.migration.filter(|moved| view.may_restrain(moved.job)) {
            self.migrate(view, migration);
        }
        // A migration that failed has left nothing to undo.
        let migration = lock(&self.migration_failure).clone().filter(|_| host.is_enforcing());
        self.cpuset_failure.clone().into_iter().chain(migration).collect()
    }

    fn controllers(&self) -> Vec<(Id, CgroupController)> {
        self.cpusets.cgroups().map(|id| (id, CgroupController::CPUSET)).collect()
    }

    fn free_jobs(view: View, journal: &mut Journal) -> Result<()> {
        let mut cpusets = Cpusets::default();
        cpusets.recover(journal);
        cpusets.reconcile(view, &Default::default(), &mut journal.controllers)
    }
}
