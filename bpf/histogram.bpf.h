/* SPDX-License-Identifier: GPL-2.0-only */
/* Recording into a histogram. src/sense/histogram.rs reads the same buckets. */
#pragma once

#include "base.bpf.h"

static __always_inline u64 bucket_of(u64 ns)
{
	u64 units = ns >> HIST_UNIT_SHIFT, doublings = 0;

	/* Shift until 8 to 15 units are left, by halving the range of the shift. */
#pragma unroll
	for (int step = 16; step; step /= 2) {
		if (units >= 1ULL << (HIST_SUB_BITS + step)) {
			units >>= step;
			doublings += step;
		}
	}
	return (doublings << HIST_SUB_BITS) + units;
}

static __always_inline void record(struct histogram *h, u64 ns)
{
	u64 bucket = bucket_of(ns);

	barrier_var(bucket);
	if (bucket >= HIST_BUCKETS)
		bucket = HIST_BUCKETS - 1;
	__sync_fetch_and_add(&h->buckets[bucket], 1);
	__sync_fetch_and_add(&h->total_ns, ns);
}
