//! The limits that are not numbers in a cgroup's files: on links, the cache, and CPUs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_api::Class;
use giveway_common::fault::FaultLatch;
use tracing::warn;

use super::cache::{CacheGroup, threads_in};
use super::cpusets::Cpusets;
use super::shaper::{self, Shaper};
use crate::host::protections::{CACHE, EXCLUSIVE_CPUS, NETWORK, NUMA};
use crate::kernel::View;
use crate::kernel::controllers::Controllers;
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::model::snapshot::LinkTraffic;
use crate::model::{Limits, Migration, Shaping};
use crate::sense::Flows;

/// Loading the shaper is costly, and what stops it seldom passes.
const RETRY: Duration = Duration::from_secs(60);

pub struct Fences {
    flows: Option<Flows>,
    shaper: Option<Shaper>,
    /// When the shaper last failed to start.
    failed_at: Option<Instant>,
    has_detour: bool,
    cache: CacheGroup,
    pub cpusets: Cpusets,
    mover: Worker,
    /// By protection.
    troubles: BTreeMap<&'static str, FaultLatch>,
}

impl Fences {
    pub fn new() -> Result<Fences> {
        let tasks = [
            (NETWORK, "pace batch's traffic"),
            (CACHE, "use resctrl"),
            (EXCLUSIVE_CPUS, "keep batch off services' CPUs"),
            (NUMA, "move batch's memory"),
        ];
        Ok(Fences {
            flows: None,
            shaper: None,
            failed_at: None,
            has_detour: false,
            cache: CacheGroup::default(),
            cpusets: Cpusets::default(),
            mover: Worker::start("giveway-numa", 1, DISK_TIMEOUT)?,
            troubles: tasks.map(|(name, task)| (name, FaultLatch::new(task))).into(),
        })
    }

    /// The shaper starts again with these, as the old ones are no longer kept up.
    pub fn use_flows(&mut self, flows: Option<Flows>) {
        (self.flows, self.shaper, self.failed_at) = (flows, None, None);
    }

    /// Takes over what an agent that crashed has left outside the cgroups.
    pub fn recover(&mut self, view: View) {
        self.has_detour = true;
        self.cache.recover(view.mount.root()).unwrap_or_else(|error| warn!("{error:#}"));
    }

    /// Puts these in force, and undoes all others. Returns whether all of that could be done.
    pub fn reconcile(
        &mut self,
        view: View,
        limits: &Limits,
        controllers: &mut Controllers,
    ) -> bool {
        let batch_threads = || {
            let batch =
                view.tree.iter().filter(|node| view.classes.of(node.id).class == Class::Batch);
            batch
                .flat_map(|node| {
                    threads_in(&view.mount.dir(&node.path).path().join("cgroup.threads"))
                })
                .collect()
        };
        // A plan is from a snapshot, and a label may have changed since.
        let mut cpus = limits.cpus.clone();
        cpus.retain(|&id, _| view.classes.is_all_batch(view.tree, id));
        let outcomes = [
            (NETWORK, self.shape(limits.network.as_ref())),
            (
                CACHE,
                Some(self.cache.reconcile(view.mount.root(), limits.cache.as_ref(), batch_threads)),
            ),
            (EXCLUSIVE_CPUS, Some(self.cpusets.reconcile(view, &cpus, controllers))),
        ];
        let failures = outcomes
            .into_iter()
            .filter_map(|(name, outcome)| Some(self.troubles[name].check(outcome?)))
            .filter(Option::is_none);
        failures.count() == 0
    }

    /// `None` while it waits to try again.
    fn shape(&mut self, wanted: Option<&Shaping>) -> Option<Result<()>> {
        self.shaper.take_if(|shaper| wanted.is_none_or(|wanted| !shaper.suits(wanted)));
        let Some(wanted) = wanted else {
            let outcome = if self.has_detour { shaper::remove_leftovers() } else { Ok(()) };
            (self.has_detour, self.failed_at) = (outcome.is_err(), None);
            return Some(outcome);
        };
        if self.shaper.is_none() {
            if self.failed_at.is_some_and(|time| time.elapsed() < RETRY) {
                return None;
            }
            self.has_detour = true;
            let flows = self.flows.as_ref().context("traffic is not measured");
            match flows.and_then(|flows| Shaper::start(flows, wanted)) {
                Ok(shaper) => self.shaper = Some(shaper),
                Err(error) => {
                    self.failed_at = Some(Instant::now());
                    return Some(Err(error));
                }
            }
        }
        self.shaper.as_mut().map(|shaper| shaper.reconcile_classes(wanted))
    }

    pub fn migrate(&self, view: View, &Migration { job, from, to }: &Migration) {
        let dirs = Vec::from_iter(view.tree.subtree(job).map(|node| view.mount.dir(&node.path)));
        let trouble = self.troubles[NUMA].clone();
        self.mover.try_submit(move || _ = trouble.check(super::migrate::migrate(&dirs, from, to)));
    }

    pub fn take_lanes(&mut self) -> BTreeMap<String, [LinkTraffic; 2]> {
        self.shaper.as_mut().map(Shaper::take_lanes).unwrap_or_default()
    }

    /// By protection.
    pub fn problems(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.troubles.iter().filter_map(|(&name, trouble)| Some((name, trouble.text()?)))
    }
}
