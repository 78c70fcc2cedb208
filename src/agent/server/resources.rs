//! The metrics of protections, links, file systems, NUMA nodes and the cache.

use giveway_api::Status;
use giveway_common::metrics::{Label, Page, Value, flag};

/// Batch chooses where it writes, so this bounds the number of series.
const FILE_SYSTEMS_MAX: usize = 64;

pub fn add(page: &mut Page, Status { protections, resources, .. }: &Status) {
    for known in protections {
        let labels = [("protection", known.name.as_str())];
        page.add(
            "protection_active",
            "Whether a protection is active.",
            &labels,
            flag(known.active),
        );
    }
    let mut gauge = |name, help, labels: &[Label], value: Option<u64>| {
        value
            .into_iter()
            .for_each(|value| page.add(name, help, labels, Value::Gauge(value as f64)));
    };
    for link in &resources.links {
        let labels = &[("link", link.name.as_str()), ("direction", link.direction.as_str())];
        gauge(
            "link_rate_bytes_per_second",
            "What a link can carry.",
            labels,
            Some(link.rate_bytes),
        );
        gauge(
            "link_online_bytes_per_second",
            "What it carries for others.",
            labels,
            Some(link.online_bytes),
        );
        gauge(
            "link_batch_bytes_per_second",
            "What it carries for batch.",
            labels,
            Some(link.batch_bytes),
        );
        gauge(
            "link_allowance_bytes_per_second",
            "What batch is held to.",
            labels,
            link.allowance_bytes,
        );
    }
    for system in resources.file_systems.iter().take(FILE_SYSTEMS_MAX) {
        let labels = &[("mountpoint", system.path.as_str())];
        gauge(
            "filesystem_available_bytes",
            "Room where batch writes.",
            labels,
            Some(system.available_bytes),
        );
        gauge(
            "filesystem_available_inodes",
            "Room for files there.",
            labels,
            Some(system.available_inodes),
        );
        gauge(
            "filesystem_reserve_bytes",
            "What batch must leave.",
            labels,
            Some(system.reserve_bytes),
        );
        gauge(
            "filesystem_batch_bytes",
            "What batch jobs have added.",
            labels,
            Some(system.batch_bytes),
        );
    }
    for node in &resources.nodes {
        let number = node.node.to_string();
        let labels = &[("numa_node", number.as_str())];
        gauge(
            "numa_available_bytes",
            "A node's free memory and cache.",
            labels,
            Some(node.available_bytes),
        );
        gauge("numa_batch_bytes", "What batch holds there.", labels, Some(node.batch_bytes));
        gauge(
            "numa_reclaimable_bytes",
            "What batch may hold there.",
            labels,
            Some(node.reclaimable_bytes),
        );
        gauge(
            "numa_spilled_bytes_per_second",
            "What it could not supply.",
            labels,
            Some(node.spilled_bytes),
        );
        gauge("numa_short", "Whether it is under its reserve.", labels, Some(node.is_short.into()));
    }
    if let Some(cache) = &resources.cache {
        gauge(
            "cache_batch_bytes",
            "What batch has in the last-level cache.",
            &[],
            cache.occupancy_bytes,
        );
        gauge(
            "memory_batch_bytes_per_second",
            "Batch's memory bandwidth.",
            &[],
            cache.bandwidth_bytes,
        );
    }
}
