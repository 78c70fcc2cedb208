//! Each NUMA node's memory.

use giveway_api::Status;
use giveway_common::metrics::Page;

use crate::engine::metrics::add_gauges;

pub fn add(page: &mut Page, status: &Status) {
    for node in &status.resources.nodes {
        let spilled = "Memory that was wanted on the node and came from another.";
        add_gauges(
            page,
            &[("numa_node", &node.node.to_string())],
            &[
                (
                    "numa_available_bytes",
                    "The node's free memory and cache.",
                    Some(node.available_bytes),
                ),
                ("numa_batch_bytes", "Memory that batch has on the node.", Some(node.batch_bytes)),
                (
                    "numa_reclaimable_bytes",
                    "Memory that batch may have.",
                    Some(node.reclaimable_bytes),
                ),
                ("numa_spilled_bytes_per_second", spilled, Some(node.spilled_bytes)),
                (
                    "numa_short",
                    "Whether the node is under its reserve.",
                    Some(node.is_short.into()),
                ),
            ],
        );
    }
}
