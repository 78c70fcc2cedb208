//! The `[history]` table.

use anyhow::{Result, ensure};
use giveway_common::amount::Size;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HistoryConfig {
    /// With 0, none is written.
    pub days: u32,
    pub max_size: Size,
}

impl Default for HistoryConfig {
    fn default() -> Self {
        HistoryConfig { days: 7, max_size: Size::Bytes(1 << 30) }
    }
}

impl HistoryConfig {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.max_size.out_of(1 << 40) >= 1 << 20,
            "history.max_size must be at least 1MiB; `days = 0` turns the history off"
        );
        Ok(())
    }
}
