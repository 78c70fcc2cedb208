/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Enforces cpu.max and cpu.max.burst, which the kernel ignores under sched_ext. A limited group has
 * a budget, which is charged with its own run time and that of its descendants. The budget is
 * refilled the first time it is used in each period. An overrun is carried forward as debt, so the
 * limit holds on average even where a tick is too coarse.
 */
#pragma once

#include "weight.bpf.h"

#define NO_QUOTA (~0ULL)
/* Run time is charged in batches of at least this, to spare the group's cache line. */
#define QUOTA_CHARGE_MIN_NS (50 * US)
/* Ordinary overruns stay below this. Any more debt comes from overdue turns, and is forgiven. */
#define DEBT_PER_CPU_MAX_NS (20 * MS)

HASH_MAP(sched_throttles, u64, struct throttle_stats, CGROUP_SLOTS);

/* Until this time some group is out of budget, so a queue may hold tasks that must not run. */
u64 throttling_until __attribute__((aligned(64)));

static __always_inline struct throttle_stats *throttle_stats_of(struct group_ctx *g)
{
	struct throttle_stats none = {};

	return lookup_or_add(&sched_throttles, &g->cgroup_id, &none);
}

/*
 * Copies the group's limit from the kernel, and returns whether it has one. As in the fair class, a
 * changed limit starts a new period.
 */
static __always_inline bool update_bandwidth(struct group_ctx *g, struct task_group *tg, u64 now)
{
	u64 quota = NO_QUOTA, period;

	if (bpf_core_field_exists(tg->cfs_bandwidth.quota))
		quota = tg->cfs_bandwidth.quota;
	if (likely(quota == NO_QUOTA)) {
		if (g->quota_ns)
			g->quota_ns = 0;
		return false;
	}
	period = tg->cfs_bandwidth.period;
	if (quota != g->quota_ns || period != g->period_ns ||
	    tg->cfs_bandwidth.burst != g->burst_ns) {
		g->period_ns = period;
		g->burst_ns = tg->cfs_bandwidth.burst;
		g->period_end = now + period;
		g->budget_ns = quota;
		g->throttled_at = 0;
		g->quota_ns = quota;
	}
	return true;
}

static __always_inline void refill_budget(struct group_ctx *g, u64 now)
{
	u64 end = READ_ONCE(g->period_end), periods, throttled_at;
	s64 budget, max_budget = g->quota_ns + g->burst_ns,
		    min_budget = -(nr_online_cpus * DEBT_PER_CPU_MAX_NS);
	struct throttle_stats *stats;

	if (likely(time_before(now, end)))
		return;
	periods = (now - end) / g->period_ns + 1;
	if (__sync_val_compare_and_swap(&g->period_end, end, end + periods * g->period_ns) != end)
		return;
	budget = READ_ONCE(g->budget_ns);
	__sync_fetch_and_add(&g->budget_ns, MIN(MAX(budget, min_budget) +
							(s64)(MIN(periods, 1 << 16) * g->quota_ns),
						max_budget) -
						    budget);

	throttled_at = __sync_lock_test_and_set(&g->throttled_at, 0);
	if (!(stats = throttle_stats_of(g)))
		return;
	stats->periods++;
	if (throttled_at) {
		stats->throttled_periods++;
		stats->throttled_ns += time_delta(end, throttled_at);
	}
}

/*
 * Charges `ran_ns` to the group and to each of its ancestors that has a limit, and returns the
 * smallest budget left. If a budget is used up, returns the time until its refill, negated.
 */
__noinline s64 charge_quota(u32 index, u64 ran_ns, u64 now)
{
	s64 left = SECOND;
	struct group_ctx *g;

	for (; index && (g = lookup_group(index)) && can_loop; index = g->parent) {
		s64 budget;

		if (!g->quota_ns)
			continue;
		if (ran_ns)
			__sync_fetch_and_add(&g->budget_ns, -ran_ns);
		refill_budget(g, now);
		budget = READ_ONCE(g->budget_ns);
		if (budget <= 0) {
			budget = -time_delta(g->period_end, now);
			if (!g->throttled_at)
				g->throttled_at = now;
			if (time_after(g->period_end, throttling_until))
				throttling_until = g->period_end;
		}
		left = MIN(left, budget);
	}
	return left;
}

/* A dying task has no limit, because until it is gone it holds its memory, files and locks. */
static __always_inline s64 task_budget(struct task_ctx *t, u64 now)
{
	return t->has_quota && !t->is_dying ? charge_quota(t->group, 0, now) : (s64)SECOND;
}
