//! The `[numa]` table.

use giveway_common::amount::choose;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NumaConfig {
    pub migrate: bool,
    pub avoid: Avoid,
}

impl Default for NumaConfig {
    fn default() -> Self {
        NumaConfig { migrate: true, avoid: Avoid::Nothing }
    }
}

/// What batch is kept off, of what a service has to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Avoid {
    Nothing,
    Cpus,
    Nodes,
}

impl TryFrom<String> for Avoid {
    type Error = String;

    fn try_from(text: String) -> Result<Avoid, String> {
        choose(
            &text,
            &[("nothing", Avoid::Nothing), ("cpus", Avoid::Cpus), ("nodes", Avoid::Nodes)],
        )
    }
}
