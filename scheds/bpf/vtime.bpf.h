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
#define VTIME_LEAD_MAX (1ULL << 46)

/* Close to the furthest that any CPU's clock has got. Written about once a slice. */
u64 max_vtime[NR_TIERS] __attribute__((aligned(64)));

/* How far a clock moves during one slice, when all CPUs that the task may use are busy. */
static __always_inline u64 vtime_per_slice(struct task_struct *p)
{
	return SLICE_NS * p->nr_cpus_allowed;
}

/*
 * How far behind a clock a task may be. One that has not slept may be further: CPUs choose at the
 * same tick, so one of them often picks a later task while this one is on its way to the queue.
 */
static __always_inline u64 max_vtime_credit(struct task_struct *p, struct task_ctx *t)
{
	return vtime_per_slice(p) * (t->since_wakeup_ns ? HOG_CREDIT_SLICES : 1);
}

static __always_inline void raise_vtime(u64 *time, u64 earliest)
{
	if (time_before(*time, earliest))
		*time = earliest;
}

/* For a CPU that has nothing of this tier to run. */
static __always_inline void sync_cpu_vtime(struct cpu_ctx *c, enum tier tier)
{
	raise_vtime(AT(c->vtime_now, tier), READ_ONCE(*AT(max_vtime, tier)));
}

/* A task that comes to a CPU keeps a bounded credit, and a few of its own slices of debt. */
static __always_inline void clamp_task_vtime(struct task_struct *p, struct task_ctx *t,
					     struct cpu_ctx *c)
{
	u64 vtime_now = *AT(c->vtime_now, t->tier);
	u64 latest = vtime_now + vtime_per_slice(p) + 4 * SLICE_NS * t->inv_share / INV_SHARE_ONE;

	raise_vtime(&t->vtime, vtime_now - max_vtime_credit(p, t));
	if (time_after(t->vtime, latest))
		t->vtime = latest;
	t->enqueue_clock = vtime_now;
}

/* The task starts a slice in its proper order. */
static __always_inline void update_cpu_vtime(struct task_ctx *t, struct cpu_ctx *c, enum tier tier,
					     u64 credit)
{
	u64 *vtime_now = AT(c->vtime_now, tier), *global_max = AT(max_vtime, tier);

	/* Too far behind, or so far behind after a long sleep that it seems to be ahead. */
	if (t->vtime - (*vtime_now - credit) > VTIME_LEAD_MAX)
		t->vtime = *vtime_now - credit;
	raise_vtime(vtime_now, t->vtime);
	if (unlikely(time_after(*vtime_now, READ_ONCE(*global_max) + SLICE_NS * nr_online_cpus)))
		WRITE_ONCE(*global_max, *vtime_now);
}

/* Returns the virtual time used. Tasks that keep starting at the clock must not hold it still. */
static __always_inline u64 charge_wakeup_vtime(struct task_struct *p, struct task_ctx *t,
					       u64 *vtime_now, u64 ran)
{
	u64 step = ran * t->inv_share / INV_SHARE_ONE, max_step = ran * p->nr_cpus_allowed;

	*vtime_now += MIN(step, max_step);
	return step;
}

static __always_inline void charge_vtime(struct task_struct *p, struct task_ctx *t,
					 struct cpu_ctx *c, u64 ran)
{
	u64 step = t->since_wakeup_ns ? ran * t->inv_share / INV_SHARE_ONE
				      : charge_wakeup_vtime(p, t, AT(c->vtime_now, t->tier), ran);

	if (unlikely(t->since_wakeup_ns < SLICE_NS && t->since_wakeup_ns + ran >= SLICE_NS)) {
		/* Threads that start together would otherwise keep running as one long convoy. */
		step = step / 2 + step / 256 * (bpf_get_prandom_u32() % 256);
	}
	t->vtime += step;
	t->since_wakeup_ns += ran;
}
