/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Records durations in the log-linear histograms that intf.h defines. The agent decodes the same
 * buckets, so the two must change together.
 */
#pragma once

#include "base.bpf.h"

static __always_inline void shift_if_above(u64 *units, u64 *exponent, int step)
{
	if (*units >= 1ULL << (HIST_SUB_BITS + step)) {
		*units >>= step;
		*exponent += step;
	}
}

/* Finds, by binary search, the shift that leaves 8 to 15 units. */
static __always_inline u64 histogram_bucket(u64 ns)
{
	u64 units = ns >> HIST_UNIT_SHIFT, exponent = 0;

	/* Most waits are short, and skip these steps. */
	if (units >= 1ULL << (HIST_SUB_BITS + 4)) {
		shift_if_above(&units, &exponent, 16);
		shift_if_above(&units, &exponent, 8);
		shift_if_above(&units, &exponent, 4);
	}
	shift_if_above(&units, &exponent, 2);
	shift_if_above(&units, &exponent, 1);
	units += exponent << HIST_SUB_BITS;
	barrier_var(units);
	return MIN(units, HIST_BUCKETS - 1);
}

static __always_inline void histogram_record(struct histogram *h, u64 ns)
{
	__sync_fetch_and_add(&h->buckets[histogram_bucket(ns)], 1);
	__sync_fetch_and_add(&h->total_ns, ns);
}
