//! The `[controller]` table.

use std::path::PathBuf;

use serde::Deserialize;

use giveway_common::amount::Time;

use crate::kernel::perf::CounterKind;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ControllerConfig {
    pub dry_run: bool,
    pub state_dir: PathBuf,
    pub counters: CounterKind,
    /// Between steps against a job, while the harm lasts.
    pub step: Time,
    /// Between steps back, once it has ended.
    pub calm: Time,
    /// From asking for an eviction to killing the job.
    pub grace: Time,
}

impl Default for ControllerConfig {
    fn default() -> Self {
        ControllerConfig {
            dry_run: false,
            state_dir: "/var/lib/giveway".into(),
            counters: CounterKind::Auto,
            step: Time::of_seconds(3),
            calm: Time::of_seconds(10),
            grace: Time::of_seconds(30),
        }
    }
}
