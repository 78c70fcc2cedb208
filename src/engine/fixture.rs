//! Runs one resource's policy and enforcement on the fake kernel, for tests.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{Controller, EnforcementLevel, Host, Policy, Settings};
use crate::kernel::Journal;
use crate::kernel::fake::FakeKernel;
use crate::model::snapshot::{Job, Pool, Service};
use crate::model::{Plan, Snapshot};
use crate::workloads::classify;

pub const SERVICE: &str = "/web";
pub const POOL: &str = "/jobs";
pub const JOB: &str = "/jobs/etl";

/// A host with one service, and one pool that has one job.
pub struct Fixture {
    pub kernel: FakeKernel,
    pub journal: Journal,
    pub level: EnforcementLevel,
    config: Settings,
    controller: Controller,
}

impl Fixture {
    pub fn new(policy: impl Policy + 'static) -> Fixture {
        let mut kernel = FakeKernel::with(&["/web latency", "/jobs batch", JOB]);
        kernel.classes = classify(&kernel.tree, &[]);
        let controller = Controller::new(Default::default(), vec![Box::new(policy)]);
        let (journal, config) = Default::default();
        Fixture { kernel, journal, level: EnforcementLevel::Full, config, controller }
    }

    /// Gives it a resource's section of the config, from the text inside that table.
    pub fn with_section<T: DeserializeOwned + Send + Sync + 'static>(
        mut self,
        text: &str,
    ) -> Fixture {
        self.config.sections.push(Arc::new(giveway_common::syntax::parse::<T>(text).unwrap()));
        self
    }

    /// Decides for some seconds, each with the snapshot that `measure` fills in. Returns the last plan.
    pub fn plan(&mut self, seconds: u32, measure: impl Fn(&mut Snapshot)) -> Plan {
        let [service, pool, job] = [SERVICE, POOL, JOB].map(|path| self.kernel.id(path));
        let mut snapshot = Snapshot {
            interval_ms: 1000,
            services: vec![Service { id: service, path: SERVICE.into(), ..Service::default() }],
            pools: vec![Pool { id: pool, path: POOL.into(), ..Pool::default() }],
            jobs: vec![Job { id: job, pool, path: JOB.into(), ..Job::default() }],
            ..Snapshot::default()
        };
        measure(&mut snapshot);
        (0..seconds).fold(Plan::default(), |_, _| self.controller.decide(&snapshot, &self.config))
    }

    /// Slow writes are waited for, as at a stop.
    pub fn host(&mut self) -> Host<'_> {
        let Fixture { kernel, journal, level, config, .. } = self;
        Host {
            config,
            view: kernel.view(),
            journal,
            level: *level,
            is_new_plan: true,
            timeout: Duration::from_secs(60),
        }
    }

    /// Forgets all that the agent knew, and finds what it has left.
    pub fn crash(&mut self) {
        self.journal = Journal::default();
        self.journal.recover(self.kernel.view());
    }
}
