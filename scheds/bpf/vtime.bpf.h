/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Virtual time: run time divided by share. The lowest runs first.
 *
 * Each CPU has its own clock for each tier, because CPUs that share no tasks (cpusets) serve
 * virtual time at different rates. Clocks never go back, so the CPU that keyed a task always gets
 * to it. They come together by jumping ahead, which a CPU does only when no task's place is lost
 * by it: when it has nothing of that tier to run, or when all that waits for it is from further on.
 */
#pragma once

#include "weight.bpf.h"

#define HOG_CREDIT_SLICES 8
/* More than any task's debt. */
#define LEAD_MAX (1ULL << 46)

/* Close to the furthest that any CPU's clock has got. Written about once a slice. */
u64 leading_clock[NR_TIERS] __attribute__((aligned(64)));

/* How far a clock moves during one slice, when all CPUs that the task may use are busy. */
static __always_inline u64 slice_of_vtime(struct task_struct *p)
{
	return SLICE_NS * p->nr_cpus_allowed;
}

/*
 * How far behind a clock a task may be. One that has not slept may be further: CPUs choose at the
 * same tick, so one of them often picks a later task while this one is on its way to the queue.
 */
static __always_inline u64 credit_of(struct task_struct *p, struct task_ctx *t)
{
	return slice_of_vtime(p) * (t->burst_ns ? HOG_CREDIT_SLICES : 1);
}

static __always_inline void raise_to(u64 *time, u64 earliest)
{
	if (time_before(*time, earliest))
		*time = earliest;
}

/* For a CPU that has nothing of this tier to run. */
static __always_inline void catch_up(struct cpu_ctx *c, enum tier tier)
{
	raise_to(AT(c->clock, tier), READ_ONCE(*AT(leading_clock, tier)));
}

/* A task that comes to a CPU keeps a bounded credit, and a few of its own slices of debt. */
static __always_inline void align_vtime(struct task_struct *p, struct task_ctx *t,
					struct cpu_ctx *c)
{
	u64 clock = *AT(c->clock, t->tier);
	u64 latest = clock + slice_of_vtime(p) + 4 * SLICE_NS * t->cost / COST_ONE;

	raise_to(&t->vtime, clock - credit_of(p, t));
	if (time_after(t->vtime, latest))
		t->vtime = latest;
	t->keyed_at = clock;
}

/* The task starts a slice in its proper order. */
static __always_inline void serve_vtime(struct task_ctx *t, struct cpu_ctx *c, enum tier tier,
					u64 credit)
{
	u64 *clock = AT(c->clock, tier), *leading = AT(leading_clock, tier);

	/* Too far behind, or so far behind after a long sleep that it seems to be ahead. */
	if (t->vtime - (*clock - credit) > LEAD_MAX)
		t->vtime = *clock - credit;
	raise_to(clock, t->vtime);
	if (unlikely(time_after(*clock, READ_ONCE(*leading) + SLICE_NS * nr_online_cpus)))
		WRITE_ONCE(*leading, *clock);
}

/* Returns the virtual time used. Tasks that keep starting at the clock must not hold it still. */
static __always_inline u64 serve_newcomer(struct task_struct *p, struct task_ctx *t, u64 *clock,
					  u64 ran)
{
	u64 step = ran * t->cost / COST_ONE, fastest = ran * p->nr_cpus_allowed;

	*clock += MIN(step, fastest);
	return step;
}

static __always_inline void advance_vtime(struct task_struct *p, struct task_ctx *t,
					  struct cpu_ctx *c, u64 ran)
{
	u64 step = t->burst_ns ? ran * t->cost / COST_ONE
			       : serve_newcomer(p, t, AT(c->clock, t->tier), ran);

	if (unlikely(t->burst_ns < SLICE_NS && t->burst_ns + ran >= SLICE_NS)) {
		/* Threads that start together would otherwise keep running as one long convoy. */
		step = step / 2 + step / 256 * (bpf_get_prandom_u32() % 256);
	}
	t->vtime += step;
	t->burst_ns += ran;
}
