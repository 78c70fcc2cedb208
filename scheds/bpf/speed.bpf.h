/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The clock speed to ask of schedutil, which sees no utilisation under sched_ext and would
 * otherwise stay at its maximum. Other governors ignore this.
 */
#pragma once

#include "state.bpf.h"

#define FULL_SPEED 1024
#define SPEED_WINDOW_NS (16 * MS)
/* A service's next request should not find the CPU slowed down. */
#define LATENCY_HOLD_NS (200 * MS)

static __always_inline void adjust_speed(struct cpu_ctx *c, struct task_ctx *t, u64 now)
{
	u64 elapsed = time_delta(now, c->busy_since), speed = c->speed;

	if (t->class == CLASS_LATENCY) {
		c->latency_ran_at = now;
		speed = FULL_SPEED;
	} else if (elapsed >= SPEED_WINDOW_NS) {
		/* A quarter above utilisation, as schedutil does for the fair class. */
		if (time_after(now, c->latency_ran_at + LATENCY_HOLD_NS))
			speed = MIN(c->busy_ns * (FULL_SPEED * 5 / 4) / elapsed, FULL_SPEED);
		c->busy_ns = 0;
		c->busy_since = now;
	}
	if (speed != c->speed) {
		c->speed = speed;
		scx_bpf_cpuperf_set(c->id, speed);
	}
}
