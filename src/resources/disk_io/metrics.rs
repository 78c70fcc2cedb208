//! Each cgroup's IO, by disk and direction.

use giveway_api::Status;
use giveway_common::metrics::{Page, Value, count, seconds};

use crate::engine::metrics::{histogram, labels_of};

pub fn add(page: &mut Page, status: &Status) {
    for cgroup in &status.cgroups {
        for io in &cgroup.io.devices {
            let labels =
                &labels_of(cgroup, &[("device", &io.device), ("direction", io.direction.name())]);
            let help = "Latency of disk IO, from submission to completion.";
            page.add("io_latency_seconds", help, labels, histogram(&io.all));
            let help = "Time that disk IO waited in the kernel before the device had it.";
            page.add(
                "io_queued_seconds",
                help,
                labels,
                Value::Counter(seconds(io.queued.total_ns)),
            );
            page.add("io_bytes", "Bytes read from or written to a disk.", labels, count(io.bytes));
        }
    }
}
