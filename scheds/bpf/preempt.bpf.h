/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finds the batch tasks that are slow to give up their CPU. Under preempt=none or voluntary, a task
 * inside a long system call runs on for milliseconds after it is told to leave. The delay is
 * measured and not inferred from the mode, which the agent cannot always read or change.
 */
#pragma once

#include "state.bpf.h"

/* A task in user space leaves in a few microseconds. */
#define SLOW_PREEMPTION_NS (100 * US)
/*
 * A slow preemption adds this to a task's slowness, and a quick one takes 1 away. It takes two
 * slow ones to make the task count as slow, since one may be the fault of a stalled waker.
 */
#define SLOWNESS_STEP 64
#define SLOWNESS_MAX (4 * SLOWNESS_STEP)
#define TIMED_ONE_IN 4

/*
 * The run queue's clock does not advance across a preemption, so this uses another. That one costs
 * more to read, so only some preemptions are timed.
 */
static __always_inline void start_preemption(struct cpu_ctx *c)
{
	if (c->runs_slow_batch || c->decisions[DECISION_PREEMPT_BATCH] % TIMED_ONE_IN == 0)
		c->preempted_at = bpf_ktime_get_ns();
}

static __always_inline void finish_preemption(struct task_ctx *t, struct cpu_ctx *c)
{
	u64 since = c->preempted_at;

	if (!since)
		return;
	if (time_delta(bpf_ktime_get_ns(), since) > SLOW_PREEMPTION_NS)
		t->slowness = MIN(t->slowness + SLOWNESS_STEP, SLOWNESS_MAX);
	else if (t->slowness)
		t->slowness--;
	c->preempted_at = 0;
}

/* Called when a batch task starts a slice. */
static __always_inline void publish_slowness(struct task_ctx *t, struct cpu_ctx *c)
{
	bool slow = t->slowness > SLOWNESS_STEP;

	c->preempted_at = 0;
	if (unlikely(slow != c->runs_slow_batch)) {
		c->runs_slow_batch = slow;
		__sync_fetch_and_xor(&cpu_domain_ctx(c)->slow_batch_mask, c->bit);
	}
}
