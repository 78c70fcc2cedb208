//! The `[jobs]` table.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use giveway_common::amount::Size;
use serde::Deserialize;

use crate::jobs::nbd_export::NbdExport;

const RATE: u64 = 200 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobsConfig {
    /// The default is in `controller.state_dir`.
    pub checkpoint_dir: Option<PathBuf>,
    checkpoint_rate: Option<Size>,
    /// A server that gives each connection a blank volume.
    pub scratch: Option<NbdExport>,
}

impl JobsConfig {
    /// In bytes a second.
    pub fn checkpoint_rate(&self) -> u64 {
        self.checkpoint_rate.map_or(RATE, |size| size.out_of(u64::MAX))
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.checkpoint_dir.iter().all(|dir| dir.is_absolute()),
            "jobs.checkpoint_dir must be absolute"
        );
        let is_rate = matches!(self.checkpoint_rate, None | Some(Size::Bytes(1..)));
        ensure!(
            is_rate,
            r#"jobs.checkpoint_rate must be a size for each second, such as "200MiB""#
        );
        Ok(())
    }
}
