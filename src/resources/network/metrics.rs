//! The traffic of each network interface, and of each cgroup.

use giveway_api::Status;
use giveway_common::metrics::{Page, count};

use crate::engine::metrics::{add_gauges, labels_of};

pub fn add(page: &mut Page, status: &Status) {
    for link in &status.resources.links {
        add_gauges(
            page,
            &[("link", &link.name), ("direction", &link.direction)],
            &[
                ("link_rate_bytes_per_second", "The interface's speed.", Some(link.rate_bytes)),
                (
                    "link_online_bytes_per_second",
                    "Traffic that is not batch's.",
                    Some(link.online_bytes),
                ),
                ("link_batch_bytes_per_second", "Batch's traffic.", Some(link.batch_bytes)),
                ("link_allowance_bytes_per_second", "The limit on batch.", link.allowance_bytes),
            ],
        );
    }
    for cgroup in &status.cgroups {
        let traffic = &cgroup.network;
        for (direction, bytes) in
            [("sent", traffic.sent_bytes), ("received", traffic.received_bytes)]
        {
            let labels = labels_of(cgroup, &[("direction", direction)]);
            page.add("network_bytes", "Traffic, without loopback.", &labels, count(bytes));
        }
        let labels = labels_of(cgroup, &[]);
        page.add(
            "network_retransmits",
            "TCP retransmissions.",
            &labels,
            count(traffic.retransmits),
        );
    }
}
