/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The disk latency probe. It takes each completed bio from bios.bpf.h and records its times in
 * histograms, which are kept for each cgroup, disk and direction. Where IO is very frequent, they
 * are split into shards, so that the CPUs do not all contend for the same counters.
 */
#pragma once

#include "histogram.bpf.h"
#include "ancestors.bpf.h"

struct bio_submitter {
	u8 unused;
};

#include "bios.bpf.h"

/* An entry is split once it has had this many IOs within this time. */
#define BUSY_IOS 2048
#define BUSY_WITHIN_NS (100 * MS)
#define IO_SHARDS 16

HASH_MAP(disk_by_cgroup, struct io_key, struct io_stats, 4 * CGROUP_SLOTS);
static const struct io_stats zero_io_stats;

static __always_inline void on_bio_submit(struct bio_submitter *submitter, struct cgroup *owner)
{
	record_ancestors(owner);
}

static __always_inline struct io_stats *io_stats_of(struct io_key *key, u64 now)
{
	struct io_stats *first = lookup_or_add(&disk_by_cgroup, key, &zero_io_stats), *own;

	if (!first)
		return NULL;
	if (!first->is_busy) {
		if (__sync_fetch_and_add(&first->count, 1) % BUSY_IOS == 0) {
			first->is_busy = now - first->counted_at < BUSY_WITHIN_NS;
			first->counted_at = now;
		}
		return first;
	}
	key->shard = 1 + bpf_get_smp_processor_id() % IO_SHARDS;
	own = lookup_or_add(&disk_by_cgroup, key, &zero_io_stats);
	key->shard = 0;
	return own ?: first;
}

static __always_inline void on_bio_complete(struct completion_walk *walk, u32 bytes,
					    u64 submitted_at, u64 unthrottled_at)
{
	struct io_stats *stats = io_stats_of(&walk->key, walk->now);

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
