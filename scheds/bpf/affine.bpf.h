/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Affine wake-ups. When no CPU is free, a task that is woken synchronously waits in its waker's own
 * queue. Through the domain's queue, nearly every such wake-up would be a migration, which takes
 * that queue's lock and two run-queue locks. If a hypervisor stalls a CPU that holds one of them,
 * the others spin.
 *
 * The CPU is then said to host the task. The task is not bound to it: a CPU that runs out of online
 * work steals the task, and the host releases its tasks to the domain's queue from time to time.
 *
 * A waker that is a hog cannot make its CPU a host, but on a host it counts as any other waker.
 * Tasks that keep each other busy often look like hogs: they seldom sleep, and time that a
 * hypervisor steals counts as run time.
 */
#pragma once

#include "queue.bpf.h"

#define HOSTED_MAX 4
/* A host releases its tasks at least this often, so that weights hold across CPUs. */
#define HOSTING_NS (500 * MS)
/* It does so sooner if it has seen no affine wake-up for this long. */
#define HOSTING_QUIET_NS (50 * MS)

/* Returns this CPU if the woken task should wait for it, or -1. */
__noinline s32 select_affine_cpu(struct task_struct *p __arg_trusted, struct task_ctx *t,
				 u32 prev_cpu, u64 now)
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
	if (!waker || waker->tier != TIER_ONLINE || rt_owns_cpu(current))
		return -1;
	if ((c->state == CPU_STATE_HOG || waker->was_hog) && !c->hosting_since)
		return -1;
	c->affine_wakeup_at = now;
	t->wakeup = WAKEUP_AFFINE;
	return c->id;
}

/*
 * Whether an online task waits in this CPU's own queue. Only an affine wake-up makes a CPU a host.
 * While it is one, it also keeps the other tasks whose last wake-up was synchronous.
 */
static __always_inline bool try_host(struct task_struct *p, struct task_ctx *t, struct cpu_ctx *c,
				     u64 flags, u64 now)
{
	if (t->wakeup == WAKEUP_PLAIN || flags & SCX_ENQ_REENQ)
		return false;
	if (c->hosting_since)
		return c->nr_queued[TIER_ONLINE] < HOSTED_MAX && !rt_owns_cpu(p);
	if (t->wakeup != WAKEUP_AFFINE || !(flags & SCX_ENQ_WAKEUP))
		return false;
	c->hosting_since = now;
	__sync_fetch_and_or(&cpu_domain_ctx(c)->hosting_mask, c->bit);
	return true;
}

static __always_inline bool has_hosted_enough(struct cpu_ctx *c, u64 now)
{
	return time_after(now, c->hosting_since + HOSTING_NS) ||
	       time_after(now, c->affine_wakeup_at + HOSTING_QUIET_NS);
}

/* This CPU has run out of online work, or has hosted for long enough. */
static __always_inline void release_hosted(struct cpu_ctx *c, u64 now)
{
	c->hosting_since = 0;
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
