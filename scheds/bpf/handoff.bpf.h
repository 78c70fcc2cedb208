/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Hand-offs between two tasks of one cgroup that are pinned to one CPU. A client that sends a
 * request sleeps until the answer comes. If the server runs at once instead, the answer is there
 * before the client asks for it, which saves a sleep and a wake-up in each round.
 *
 * A waker that has more to send would lose by this, because it could no longer send in bulk. A task
 * therefore gets a few hand-offs only after its waker has been seen to sleep straight away.
 */
#pragma once

#include "task.bpf.h"

#define HANDOFF_SLEEP_NS (10 * US)
#define HANDOFFS_EARNED 32

/* Whether a task that has just woken, and would run next, should preempt its waker. */
static __always_inline bool try_hand_off(struct task_ctx *t, struct cpu_ctx *c)
{
	struct task_struct *current = bpf_get_current_task_btf();

	/* In an interrupt, this is not the waker. Another cgroup must not lose its CPU by that. */
	if (current->nr_cpus_allowed > 1 || task_cpu_ctx(current) != c || c->turn ||
	    (u64)current->sched_task_group != t->task_group)
		return false;
	if (t->waker != current->pid || !t->handoffs_left) {
		t->waker = current->pid;
		t->handoffs_left = 0;
		t->may_earn_handoffs = true;
		return false;
	}
	t->handoffs_left--;
	return c->hands_off = true;
}

/* Called when a task starts to run straight from its wake-up. */
static __always_inline void earn_handoffs(struct task_ctx *t)
{
	if (t->may_earn_handoffs && time_before(scx_bpf_now(), t->waiting_since + HANDOFF_SLEEP_NS))
		t->handoffs_left = HANDOFFS_EARNED;
	t->may_earn_handoffs = false;
}

/* Whether this is a waker that has just handed off its CPU. If so, that counts as its sleep. */
static __always_inline bool has_handed_off(struct task_struct *p, struct task_ctx *t,
					   struct cpu_ctx *c, u64 now)
{
	if (!c->hands_off || p != bpf_get_current_task_btf() || !fast_path_ok(t))
		return false;
	c->hands_off = false;
	t->since_wakeup_ns = 0;
	t->waiting_since = now;
	return true;
}
