/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Virtual time is run time divided by share. Within a tier, the lowest runs first.
 *
 * Each CPU has its own virtual clock for each tier, because CPUs that share no tasks, as with
 * cpusets, advance through virtual time at different rates. A clock never goes back, so the CPU
 * that queued a task always reaches that task's key. Clocks converge by jumping forward. A CPU
 * jumps only when no waiting task would lose its place: either it has nothing of that tier to run,
 * or everything that waits for it has a later key.
 */
#pragma once

#include "weight.bpf.h"

#define HOG_CREDIT_SLICES 8
/* No task's virtual time is legitimately this far ahead of a clock. */
#define VTIME_LEAD_MAX (1ULL << 46)

/* Roughly the highest vtime_now of any CPU. It is written about once a slice. */
u64 max_vtime[NR_TIERS] __attribute__((aligned(64)));

/* The virtual time that a slice costs a task. */
static __always_inline u64 slice_vtime(u64 inv_share)
{
	return SLICE_NS * inv_share / INV_SHARE_ONE;
}

/* How far a clock moves during one slice, when all CPUs that the task may use are busy. */
static __always_inline u64 vtime_per_slice(struct task_struct *p)
{
	return SLICE_NS * p->nr_cpus_allowed;
}

/*
 * How far a task's virtual time may lag behind a clock. A task that has not slept may lag further.
 * CPUs choose at the same tick, so one of them often picks a later task while this one is still on
 * its way to the queue.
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

/* Moves the CPU's clock up to max_vtime. The CPU must have nothing of this tier to run. */
static __always_inline void sync_cpu_vtime(struct cpu_ctx *c, enum tier tier)
{
	raise_vtime(AT(c->vtime_now, tier), READ_ONCE(*AT(max_vtime, tier)));
}

/*
 * Clamps a task's virtual time around the clock of the CPU that it arrives at. It keeps a bounded
 * credit, and at most a few of its own slices of debt.
 */
static __always_inline void clamp_task_vtime(struct task_struct *p, struct task_ctx *t,
					     struct cpu_ctx *c)
{
	u64 vtime_now = *AT(c->vtime_now, t->tier);
	u64 latest = vtime_now + vtime_per_slice(p) + 4 * slice_vtime(t->inv_share);

	raise_vtime(&t->vtime, vtime_now - max_vtime_credit(p, t));
	if (time_after(t->vtime, latest))
		t->vtime = latest;
	t->enqueue_clock = vtime_now;
}

/*
 * A waking task's virtual time as it would be on another CPU. The clock that it leaves may have
 * jumped far ahead, and that is no debt of the task's.
 */
static __always_inline u64 vtime_on(struct task_ctx *t, struct cpu_ctx *from, struct cpu_ctx *to)
{
	return t->vtime - time_delta(from->vtime_now[TIER_ONLINE], to->vtime_now[TIER_ONLINE]);
}

/*
 * Moves a throttled task's virtual time on with the clock. Otherwise the clock would pass all the
 * tasks that share a limit, and they would start each period as equals, whatever their weights.
 */
static __always_inline void keep_vtime_lag(struct task_ctx *t, struct cpu_ctx *c)
{
	u64 vtime_now = *AT(c->vtime_now, t->tier);

	t->vtime += vtime_now - t->enqueue_clock;
	t->enqueue_clock = vtime_now;
}

/* Advances the CPU's clock to a task that is starting a slice in virtual time order. */
static __always_inline void update_cpu_vtime(struct task_ctx *t, struct cpu_ctx *c, enum tier tier,
					     u64 credit)
{
	u64 *vtime_now = AT(c->vtime_now, tier), *global_max = AT(max_vtime, tier);

	/* The task lags too far, or slept so long that its time wrapped and seems to be ahead. */
	if (t->vtime - (*vtime_now - credit) > VTIME_LEAD_MAX)
		t->vtime = *vtime_now - credit;
	raise_vtime(vtime_now, t->vtime);
	if (unlikely(time_after(*vtime_now, READ_ONCE(*global_max) + SLICE_NS * nr_online_cpus)))
		WRITE_ONCE(*global_max, *vtime_now);
}

/*
 * Returns the virtual time used by a task's first run after waking, and advances the clock too.
 * Otherwise tasks that keep waking at the clock's value would hold it still.
 */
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
		/* Jitter, or threads that start together would keep running as one long convoy. */
		step = step / 2 + step / 256 * (bpf_get_prandom_u32() % 256);
	}
	t->vtime += step;
	t->since_wakeup_ns += ran;
}
