//! The `[scheduler]` table.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SchedulerConfig {
    /// Keep batch off the other threads of a core that runs a latency task.
    pub smt_exclusive: bool,
    /// Do that for each service that a trial shows to need it.
    pub smt_auto: bool,
    /// Switch the kernel to `preempt=full`, once the host has a batch cgroup.
    pub kernel_preemption: bool,
}

impl Default for SchedulerConfig {
    fn default() -> Self {
        SchedulerConfig { smt_exclusive: false, smt_auto: true, kernel_preemption: true }
    }
}
