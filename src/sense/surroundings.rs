//! The part of a snapshot that is about links, the cache and NUMA nodes.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use giveway_api::Protection;
use giveway_common::lock;

use super::{Sources, exclusive, numa, traffic};
use crate::config::Config;
use crate::host::protections::{CACHE, NETWORK, Survey};
use crate::host::resctrl;
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::model::snapshot::{Cache, Link};
use crate::model::{IdMap, Snapshot};
use crate::workloads::WorkloadIndex;

const SURVEY_PERIOD: Duration = Duration::from_secs(5);

pub struct Surroundings {
    survey: Arc<Mutex<Survey>>,
    surveyed_at: Option<Instant>,
    /// Asking a driver for its speed can wait on a lock of the whole network stack.
    surveyor: Worker,
    nodes: numa::Nodes,
    cpus_for_batch: Option<Vec<usize>>,
    /// What the kernel had counted at the last snapshot.
    traffic: IdMap<traffic::Totals>,
    bandwidth_bytes: Option<u64>,
    /// The kernel has counts of cgroups that are not in the tree.
    pub saw_strangers: bool,
}

impl Surroundings {
    pub fn new(config: &Config) -> Result<Surroundings> {
        Ok(Surroundings {
            survey: Arc::new(Survey::take(config).into()),
            surveyed_at: None,
            surveyor: Worker::start("giveway-survey", 1, DISK_TIMEOUT)?,
            nodes: numa::Nodes::default(),
            cpus_for_batch: None,
            traffic: IdMap::default(),
            bandwidth_bytes: None,
            saw_strangers: false,
        })
    }

    fn survey(&self) -> Survey {
        lock(&self.survey).clone()
    }

    pub fn protections(&self) -> Vec<Protection> {
        self.survey().protections
    }

    pub fn survey_again(&mut self) {
        self.surveyed_at = None;
    }

    pub fn add_to(
        &mut self,
        snapshot: &mut Snapshot,
        cpus: &[usize],
        workloads: &WorkloadIndex,
        sources: &Sources,
    ) {
        let config = sources.config;
        if self.surveyed_at.is_none_or(|time| time.elapsed() >= SURVEY_PERIOD) {
            let (slot, config) = (Arc::clone(&self.survey), config.clone());
            self.surveyor.try_submit(move || {
                let survey = Survey::take(&config);
                *lock(&slot) = survey;
            });
            (self.surveyed_at, self.cpus_for_batch) =
                (Some(Instant::now()), exclusive::cpus_for_batch(cpus, workloads, sources));
        }
        let network = self.add_network(snapshot, workloads, sources);
        snapshot.unless_missing(NETWORK, network);

        let has_cache = config.cache.enabled
            && self.protections().iter().any(|known| known.name == CACHE && known.active);
        snapshot.cache = has_cache.then(|| {
            let total = resctrl::monitored(&config.cache.path, "mbm_total_bytes");
            let before = std::mem::replace(&mut self.bandwidth_bytes, total);
            Cache {
                occupancy_bytes: resctrl::monitored(&config.cache.path, "llc_occupancy"),
                moved_bytes: total.zip(before).and_then(|(now, before)| now.checked_sub(before)),
            }
        });
        snapshot.cpus_for_batch.clone_from(&self.cpus_for_batch);
        snapshot.nodes = self.nodes.read(workloads, sources);
        let (total, lending) =
            (snapshot.nodes.iter().map(|node| node.total).sum(), &config.lending);
        if config.numa.migrate
            && snapshot
                .nodes
                .iter()
                .any(|node| node.available < node.share_of(lending.memory_reserve(total), total))
        {
            snapshot
                .jobs
                .iter_mut()
                .for_each(|job| job.movable_bytes = numa::movable(job, sources));
        }
    }

    fn add_network(
        &mut self,
        snapshot: &mut Snapshot,
        workloads: &WorkloadIndex,
        sources: &Sources,
    ) -> Result<()> {
        if !sources.config.network.enabled {
            return Ok(());
        }
        let mut gains: IdMap<[u64; 2]> = IdMap::default();
        self.traffic.retain(|&id, _| workloads.owner(id).job.is_some());
        sources.probes.for_each_traffic(|&id, stats| {
            self.saw_strangers |= !workloads.owners.contains_key(&id);
            let Some(job) = workloads.owner(id).job else { return };
            let now = traffic::totals(stats);
            let before = self.traffic.insert(id, now).unwrap_or_default();
            gains
                .entry(job)
                .or_default()
                .iter_mut()
                .enumerate()
                .for_each(|(way, sum)| *sum += now[way].saturating_sub(before[way]));
        })?;
        snapshot
            .jobs
            .iter_mut()
            .for_each(|job| job.network_bytes = gains.remove(&job.id).unwrap_or_default());
        let links = self.survey().links.into_iter().filter_map(|link| {
            Some(Link {
                rate_bytes: link.rate.ok()?,
                is_paced: link.is_paced,
                lanes: sources.lanes.get(&link.name).cloned().unwrap_or_default(),
                name: link.name,
            })
        });
        snapshot.links = links.collect();
        Ok(())
    }
}
