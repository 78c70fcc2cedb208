/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Affine wake-ups. When no CPU is free, a task that is woken synchronously waits in its waker's own
 * queue. Through the domain's queue, nearly every such wake-up would be a migration, which takes
 * that queue's lock and two run-queue locks. If a hypervisor stalls a CPU that holds one of them,
 * the others spin.
 *
 * The CPU is then said to host the task. The task is not bound to it: a CPU that runs out of online
 * work steals the task, and a host that falls behind releases its tasks to the domain's queue.
 *
 * How long tasks run plays no part once a CPU is a host. Tasks that keep each other busy seldom
 * sleep, and time that a hypervisor steals counts as run time, so both would look like hogs.
 */
#pragma once

#include "queue.bpf.h"

#define HOSTED_MAX 4
/* A host may fall this many slices behind the other CPUs. A smaller lag is mostly chance. */
#define HOST_LAG_SLICES 32

/* Returns this CPU if its task is likely to sleep soon and leave it to the woken one, or -1. */
__noinline s32 select_affine_cpu(struct task_struct *p __arg_trusted, struct task_ctx *t,
				 u32 prev_cpu)
{
	struct cpu_ctx *c = AT(cpus, bpf_get_smp_processor_id());
	struct task_struct *current = bpf_get_current_task_btf();
	struct task_ctx *waker;

	if (!t || t->tier != TIER_ONLINE || t->sched_idle || c->state < CPU_STATE_HOG || c->turn ||
	    c->domain != AT(cpus, prev_cpu)->domain || c->nr_queued[TIER_ONLINE] >= HOSTED_MAX ||
	    !bpf_cpumask_test_cpu(c->id, p->cpus_ptr))
		return -1;
	/* In an interrupt, this is not the waker. It is still the task that must make room. */
	waker = lookup_task_ctx(current);
	if (!waker || waker->tier != TIER_ONLINE || rt_owns_cpu(current) ||
	    (!c->is_host && (c->state == CPU_STATE_HOG || waker->was_hog)))
		return -1;
	t->wakeup = WAKEUP_AFFINE;
	return c->id;
}

static __always_inline u64 online_clock_lag(struct cpu_ctx *c)
{
	return time_delta(READ_ONCE(max_vtime[TIER_ONLINE]), c->vtime_now[TIER_ONLINE]);
}

/*
 * Whether an online task waits in this CPU's own queue. Only an affine wake-up makes a CPU a host.
 * While it is one, it also keeps the other tasks whose last wake-up was synchronous.
 */
static __always_inline bool try_host(struct task_ctx *t, struct cpu_ctx *c, u64 flags)
{
	if (t->wakeup == WAKEUP_PLAIN || flags & SCX_ENQ_REENQ)
		return false;
	if (c->is_host)
		return c->nr_queued[TIER_ONLINE] < HOSTED_MAX;
	if (t->wakeup != WAKEUP_AFFINE || !(flags & SCX_ENQ_WAKEUP))
		return false;
	c->is_host = true;
	c->host_lag_max = online_clock_lag(c) + HOST_LAG_SLICES * SLICE_NS * nr_online_cpus;
	__sync_fetch_and_or(&cpu_domain_ctx(c)->hosting_mask, c->bit);
	return true;
}

/* This CPU has run out of online work, or its tasks are getting less than their share. */
static __always_inline void release_hosted(struct cpu_ctx *c, u64 now)
{
	c->is_host = false;
	__sync_fetch_and_and(&cpu_domain_ctx(c)->hosting_mask, ~c->bit);
	if (c->nr_queued[TIER_ONLINE])
		scan_queue(cpu_queue(c->id, TIER_ONLINE), SCAN_ALL, now);
}

/* Takes a task that another CPU of the domain hosts. Returns whether there was one. */
__noinline int steal_hosted(u32 cpu)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	u32 index;

	for_each_bit(index, READ_ONCE(cpu_domain_ctx(c)->hosting_mask) & ~c->bit) {
		u32 host = *AT(AT(domain_layouts, c->domain)->cpus, index);

		if (READ_ONCE(AT(cpus, host)->nr_queued[TIER_ONLINE]) &&
		    move_to_local(cpu_queue(host, TIER_ONLINE)))
			return true;
	}
	return false;
}
