//! Disk space and inodes.

mod collect;
mod enforce;
mod monitor;
pub mod policy;
mod shortage;

use anyhow::{Result, anyhow};
use libbpf_rs::MapHandle;
use tracing::warn;

use crate::config::{Config, StorageConfig};
use crate::engine::{Host, Resource};
use crate::host::protections::DISK_SPACE;
use crate::kernel::Alarm;
use crate::model::{Failure, Plan, Snapshot, Step};
use crate::workloads::WorkloadIndex;
use collect::SpaceProbe;
pub use enforce::Quotas;

pub struct DiskSpace {
    labels: MapHandle,
    alarm: Alarm,
    config: StorageConfig,
    /// `None` while it is turned off.
    probe: Option<Result<SpaceProbe>>,
    quotas: Quotas,
}

impl DiskSpace {
    /// Takes the map of classes.
    pub fn new(labels: MapHandle, alarm: Alarm) -> Result<DiskSpace> {
        Ok(DiskSpace {
            labels,
            alarm,
            config: StorageConfig::default(),
            probe: None,
            quotas: Quotas::new()?,
        })
    }
}

impl Resource for DiskSpace {
    /// Loading a probe stalls the agent, so it is not put off until batch arrives and needs watching.
    fn configure(&mut self, config: &Config) {
        self.config = config.storage.clone();
        if self.probe.is_some() != self.config.enabled {
            self.probe =
                self.config.enabled.then(|| SpaceProbe::attach(&self.labels, self.alarm.clone()));
        }
    }

    fn collect(&mut self, workloads: &WorkloadIndex, snapshot: &mut Snapshot) {
        let Some(probe) = &mut self.probe else { return };
        let probe = probe.as_mut().map_err(|error| anyhow!("{error:#}"));
        let reading =
            probe.and_then(|probe| probe.read(&self.config, workloads, snapshot.is_brief()));
        snapshot.file_systems = snapshot.unless_missing(DISK_SPACE, reading).unwrap_or_default();
    }

    fn recover(&mut self, host: &mut Host) {
        let recovered = self.quotas.recover(host.view.mount.root(), &host.config.storage.scratch);
        recovered.unwrap_or_else(|error| warn!("{error:#}"));
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let outcome =
            self.quotas.reconcile(host.view.mount.root(), &plan.limits.quotas, host.timeout);
        let error = outcome.err().map(|error| error.context("cannot set quotas"));
        Vec::from_iter(error.map(|error| Failure::new(Step::Quota, &error)))
    }
}
