//! The `[scheduler]` table.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SchedulerConfig {
    /// Keep batch off the other threads of a core that runs a latency task.
    pub smt_exclusive: bool,
}
