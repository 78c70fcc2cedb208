//! Batch's use of the last-level cache and of memory bandwidth.

use giveway_api::Status;
use giveway_common::metrics::Page;

use crate::engine::metrics::add_gauges;

pub fn add(page: &mut Page, status: &Status) {
    let Some(cache) = &status.resources.cache else { return };
    add_gauges(
        page,
        &[],
        &[
            ("cache_batch_bytes", "What batch has in the last-level cache.", cache.occupancy_bytes),
            ("memory_batch_bytes_per_second", "Batch's memory bandwidth.", cache.bandwidth_bytes),
        ],
    );
}
