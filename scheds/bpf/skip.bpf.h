/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A backlog in a small cpuset would make every other CPU scan it in vain, at each dispatch. A CPU
 * that has found nothing to run in a domain's queue therefore skips it, until a task that may run
 * on that CPU arrives there.
 */
#pragma once

#include "state.bpf.h"

/* How long a task may take to appear in a queue after it has been counted in nr_queued. */
#define ENQUEUE_WINDOW_NS (500 * US)

static __always_inline u64 *skipped_by_word(struct domain_ctx *d, enum tier tier, u32 word)
{
	return AT(*AT(d->skipped_by, tier), word);
}

static __always_inline bool may_have_task_for(struct domain_ctx *d, enum tier tier, u32 cpu)
{
	return READ_ONCE(*AT(d->nr_queued, tier)) &&
	       !(READ_ONCE(*skipped_by_word(d, tier, cpu / 64)) & 1ULL << cpu % 64);
}

static __always_inline bool recently_enqueued(struct domain_ctx *d, u64 now)
{
	return time_before(now, READ_ONCE(d->last_enqueue_at) + ENQUEUE_WINDOW_NS);
}

/*
 * A task that is on its way into the queue may have missed the new bit. But it stamps the domain
 * before it reads the bits, and this sets the bit before it reads the stamp.
 */
static __always_inline void start_skipping(struct domain_ctx *d, enum tier tier, u32 cpu, u64 now)
{
	u64 *word = skipped_by_word(d, tier, cpu / 64), bit = 1ULL << cpu % 64, before;

	if (recently_enqueued(d, now))
		return;
	before = __sync_fetch_and_or(word, bit);
	barrier_var(before);
	if (recently_enqueued(d, now))
		__sync_fetch_and_and(word, ~bit);
}

__noinline int stop_skipping(struct task_struct *p __arg_trusted, u32 domain, enum tier tier)
{
	for (u32 i = 0; i * 64 < nr_cpu_ids && i < MAX_CPUS / 64; i++) {
		u64 *word = skipped_by_word(AT(domains, domain), tier, i), allowed = 0;

		if (likely(!READ_ONCE(*word)))
			continue;
		bpf_probe_read_kernel(&allowed, sizeof(allowed), (u64 *)p->cpus_ptr + i);
		if (*word & allowed)
			__sync_fetch_and_and(word, ~allowed);
	}
	return 0;
}
