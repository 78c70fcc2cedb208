//! The `[storage]` table.

use std::path::{Path, PathBuf};

use giveway_common::amount::{Percent, Size};
use serde::Deserialize;

use crate::model::Space;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StorageConfig {
    pub enabled: bool,
    reserve: Option<Size>,
    inode_reserve: Percent,
    /// Directories of batch's that have a project id.
    pub scratch: Vec<PathBuf>,
    /// Batch may fill what is mounted at or below these.
    pub ignore: Vec<PathBuf>,
}

impl Default for StorageConfig {
    fn default() -> Self {
        StorageConfig {
            enabled: true,
            reserve: None,
            inode_reserve: Percent(0.05),
            scratch: Vec::new(),
            ignore: Vec::new(),
        }
    }
}

impl StorageConfig {
    pub fn guards(&self, mount: &str) -> bool {
        self.enabled && !self.ignore.iter().any(|top| Path::new(mount).starts_with(top))
    }

    /// What batch must leave free. One size serves file systems of every size, so it is at most a quarter.
    pub fn reserves(&self, Space { bytes, inodes }: Space) -> Space {
        let reserve = self.reserve.map_or((bytes / 20).min(20 << 30), |size| size.out_of(bytes));
        Space {
            bytes: reserve.min(bytes / 4),
            inodes: Size::Part(self.inode_reserve.0).out_of(inodes).min(inodes / 4),
        }
    }
}
