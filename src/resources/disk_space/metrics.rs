//! The file systems that batch writes to.

use giveway_api::Status;
use giveway_common::metrics::Page;

use crate::engine::metrics::add_gauges;

/// Batch chooses where it writes, so this bounds the number of series.
const FILE_SYSTEMS_MAX: usize = 64;

pub fn add(page: &mut Page, status: &Status) {
    for system in status.resources.file_systems.iter().take(FILE_SYSTEMS_MAX) {
        add_gauges(
            page,
            &[("mountpoint", &system.path)],
            &[
                ("filesystem_available_bytes", "Space that is left.", Some(system.available_bytes)),
                (
                    "filesystem_available_inodes",
                    "Inodes that are left.",
                    Some(system.available_inodes),
                ),
                (
                    "filesystem_reserve_bytes",
                    "Space that batch must leave.",
                    Some(system.reserve_bytes),
                ),
                (
                    "filesystem_batch_bytes",
                    "Space that batch jobs have added.",
                    Some(system.batch_bytes),
                ),
            ],
        );
    }
}
