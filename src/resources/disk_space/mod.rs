//! Disk space and inodes. A job that keeps filling a file system is frozen before the reserve is gone,
//! and scratch directories that have a project id get a quota.

mod collect;
pub mod config;
mod enforce;
pub mod metrics;
mod monitor;
pub mod policy;
mod quota;
mod shortage;
#[cfg(test)]
mod tests;

use anyhow::{Result, anyhow};
use giveway_api::Protection;
use tracing::warn;

use crate::engine::protection::{any_of, enabled, protection, unless};
use crate::engine::{Change, Host, Resource, Settings, Sources};
use crate::kernel::worker::{DISK_TIMEOUT, Periodic};
use crate::kernel::{Alarm, Journal, Probes, View};
use crate::model::{Failure, Plan, Snapshot, Step};
use crate::text::printable;
use collect::SpaceProbe;
use config::StorageConfig;
use enforce::Quotas;
use quota::Project;

const DISK_SPACE: &str = "disk_space";
const PROJECT_QUOTAS: &str = "project_quotas";

pub struct DiskSpace {
    alarm: Alarm,
    /// `None` while it is turned off.
    probe: Option<Result<SpaceProbe>>,
    protections: Periodic<Vec<Protection>>,
    quotas: Quotas,
    quota_error: Option<String>,
}

/// It waits for the file systems of the scratch directories.
pub fn protections(config: &StorageConfig) -> Vec<Protection> {
    let is_on = enabled(config.enabled, "storage.enabled");
    let describe = |path| match Project::of(path) {
        Ok(project) => Ok(format!("{} (project {})", printable(path), project.id)),
        Err(error) => Err(format!("not {error:#}")),
    };
    let quotas = is_on.clone().and(enabled(!config.scratch.is_empty(), "storage.scratch"));
    vec![
        protection(DISK_SPACE, is_on.map(|()| "local file systems that batch writes to".into())),
        protection(
            PROJECT_QUOTAS,
            quotas
                .and_then(|()| any_of(config.scratch.iter().map(|path| describe(path.as_path())))),
        ),
    ]
}

impl DiskSpace {
    /// It raises the alarm when a file system fills too fast for the next round to wait.
    pub fn new(config: &StorageConfig, alarm: Alarm) -> Result<DiskSpace> {
        let protections = Periodic::start("giveway-projects", protections(config))?;
        Ok(DiskSpace { alarm, probe: None, protections, quotas: Quotas::new()?, quota_error: None })
    }
}

impl Resource for DiskSpace {
    fn probe(&self) -> Vec<Protection> {
        let unless_failed = |known: Protection| {
            let error = self.quota_error.as_ref().filter(|_| known.name == PROJECT_QUOTAS);
            unless(known, error)
        };
        self.protections.get().into_iter().map(unless_failed).collect()
    }

    /// Loading a probe stalls the agent, so it is not put off until batch arrives and needs watching.
    fn configure(&mut self, config: &Settings, probes: &mut Probes) {
        let is_enabled = config.section::<StorageConfig>().enabled;
        self.protections.expire();
        if self.probe.is_some() != is_enabled {
            self.probe =
                is_enabled.then(|| SpaceProbe::attach(&probes.labels()?, self.alarm.clone()));
        }
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        let config = sources.config.section();
        self.protections.refresh(config, protections);
        let Some(probe) = &mut self.probe else { return };
        let probe = probe.as_mut().map_err(|error| anyhow!("{error:#}"));
        let reading = probe.and_then(|probe| {
            probe.has_newcomers |= sources.stats.is_none_or(|stats| stats.has_new_members());
            probe.read(config, sources.workloads, snapshot.is_brief())
        });
        snapshot.file_systems = snapshot.unless_missing(DISK_SPACE, reading).unwrap_or_default();
    }

    fn recover(&mut self, host: &mut Host) {
        let scratch = &host.config.section::<StorageConfig>().scratch;
        self.quotas
            .recover(host.view.mount.root(), scratch)
            .unwrap_or_else(|error| warn!("{error:#}"));
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let outcome =
            self.quotas.reconcile(host.view.mount.root(), &plan.limits.quotas, host.timeout);
        let failure = outcome
            .err()
            .map(|error| Failure::new(Step::Quota, &error.context("cannot set quotas")));
        self.quota_error = failure.as_ref().map(|failure| failure.cause.clone());
        Vec::from_iter(failure)
    }

    fn resync(&mut self, _: &mut Host, change: Change) {
        let Some(Ok(probe)) = &mut self.probe else { return };
        probe.has_newcomers |= match change {
            Change::Classes => true,
            Change::Arrivals(cgroups) => !cgroups.is_empty(),
            Change::Writes(_) | Change::Periodic => false,
        };
    }

    fn free_jobs(view: View, _: &mut Journal) -> Result<()> {
        let mut quotas = Quotas::new()?;
        quotas.recover(view.mount.root(), &[])?;
        quotas.reconcile(view.mount.root(), &Default::default(), DISK_TIMEOUT)
    }
}
