/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The disk latency probe. It takes each completed bio from bios.bpf.h and records its times in
 * histograms, which are kept for each cgroup, disk and direction.
 */
#pragma once

#include "histogram.bpf.h"
#include "ancestors.bpf.h"

struct bio_submitter {
	u8 unused;
};

#include "bios.bpf.h"

HASH_MAP(disk_by_cgroup, struct io_key, struct io_stats, 4 * CGROUP_SLOTS);
static const struct io_stats zero_io_stats;

static __always_inline void on_bio_submit(struct bio_submitter *submitter, struct cgroup *owner)
{
	record_ancestors(owner);
}

static __always_inline void on_bio_complete(struct completion_walk *walk, u32 bytes,
					    u64 submitted_at, u64 unthrottled_at)
{
	struct io_stats *stats = lookup_or_add(&disk_by_cgroup, &walk->key, &zero_io_stats);

	if (!stats) {
		__sync_fetch_and_add(&dropped_samples, 1);
		return;
	}
	__sync_fetch_and_add(&stats->bytes, bytes);
	histogram_record(&stats->whole, time_delta(walk->now, submitted_at));
	histogram_record(&stats->queued, walk->issued_at - submitted_at);
	histogram_record(&stats->on_device, time_delta(walk->now, walk->issued_at));
	histogram_record(&stats->contended, time_delta(walk->now, unthrottled_at));
}
