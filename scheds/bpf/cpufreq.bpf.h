/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Gives schedutil a performance target for each CPU. schedutil sees no utilisation under sched_ext,
 * and would otherwise stay at its maximum. ondemand and conservative ignore the target,
 * but they sample the load only when it is sent.
 */
#pragma once

#include "state.bpf.h"

#define CPUPERF_MAX 1024
#define CPUPERF_WINDOW_NS (16 * MS)
/* A CPU stays at full speed this long after a latency task, ready for the next request. */
#define LATENCY_BOOST_NS (200 * MS)

static __always_inline void update_cpuperf(struct cpu_ctx *c, struct task_ctx *t, u64 now)
{
	u64 elapsed = time_delta(now, c->busy_since), cpuperf = CPUPERF_MAX;

	if (t->class == CLASS_LATENCY)
		c->latency_ran_at = now;
	if (elapsed >= CPUPERF_WINDOW_NS) {
		/* A quarter above utilisation, as schedutil does for the fair class. */
		if (time_after(now, c->latency_ran_at + LATENCY_BOOST_NS))
			cpuperf = MIN(c->busy_ns * (CPUPERF_MAX * 5 / 4) / elapsed, CPUPERF_MAX);
		c->busy_ns = 0;
		c->busy_since = now;
	} else if (t->class != CLASS_LATENCY || c->cpuperf == CPUPERF_MAX) {
		return;
	}
	/* It is sent in each window, because a governor's rate limit may drop it. */
	c->cpuperf = cpuperf;
	scx_bpf_cpuperf_set(c->id, cpuperf);
}
