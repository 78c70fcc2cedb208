//! What resctrl has measured of batch.

use std::path::Path;

use super::resctrl::monitored;
use crate::model::snapshot::Cache;

#[derive(Default)]
pub struct Collector {
    /// All that batch had moved to and from memory at the last snapshot.
    total_bytes: Option<u64>,
}

impl Collector {
    pub fn read(&mut self, resctrl: &Path) -> Cache {
        let total = monitored(resctrl, "mbm_total_bytes");
        let before = std::mem::replace(&mut self.total_bytes, total);
        Cache {
            occupancy_bytes: monitored(resctrl, "llc_occupancy"),
            moved_bytes: total.zip(before).and_then(|(now, before)| now.checked_sub(before)),
        }
    }
}
