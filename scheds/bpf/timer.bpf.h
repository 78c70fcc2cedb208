/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The two kinds of timer. Each CPU has a one-shot timer that ends a slice early or retries a
 * dispatch. Each domain has a periodic timer that notices when its queues need a scan. Neither
 * moves a task: they only set flags and kick a CPU, and dispatch does the work.
 */
#pragma once

#include "class.bpf.h"
#include "state.bpf.h"

#define DOMAIN_TIMER_NS (25 * MS)
#define SCAN_INTERVAL_NS SECOND
#define NEVER (~0ULL)

enum deferred_work_flag {
	/* Examine every queued task, because it may be overdue or have changed class. */
	WORK_SCAN_QUEUES = 1 << 0,
	/* Release the throttled tasks whose period has ended. */
	WORK_UNTHROTTLE = 1 << 1,
};

struct timer {
	struct bpf_timer timer;
};

/* The CPU timers and the domain timers. The agent sets the size of both maps. */
ARRAY_MAP(sched_cpu_timer, struct timer, 1);
ARRAY_MAP(sched_dom_timer, struct timer, 1);

/*
 * Counts moves between cgroups. sched_ext reports a move only if it changes the task's CPU
 * controller group, but any move can change the task's class.
 */
u64 cgroup_moves;

SEC("tp_btf/cgroup_attach_task")
int BPF_PROG(task_moved)
{
	__sync_fetch_and_add(&cgroup_moves, 1);
	return 0;
}

static int cpu_timer_fn(void *map, u32 *cpu, struct timer *timer)
{
	if (AT(cpus, *cpu)->timer_armed)
		scx_bpf_kick_cpu(*cpu, SCX_KICK_PREEMPT);
	return 0;
}

/* Makes the CPU dispatch after `ns`, unless it has switched tasks by then. */
static __always_inline void arm_cpu_timer(struct cpu_ctx *c, u64 ns)
{
	u32 cpu = c->id;
	struct timer *timer = bpf_map_lookup_elem(&sched_cpu_timer, &cpu);

	c->timer_armed = true;
	if (timer)
		bpf_timer_start(&timer->timer, ns, BPF_F_TIMER_CPU_PIN);
}

static int domain_timer_fn(void *map, u32 *domain, struct timer *timer)
{
	struct domain_ctx *d = AT(domains, *domain);
	u64 now = scx_bpf_now(), changes = label_generation + cgroup_moves, spare, next;
	u32 deferred_work = 0, index;

	/*
	 * On the first run, kick the CPUs that were already idle so that they publish their state.
	 */
	if (!d->timer_expires_at) {
		for_each_bit(index, AT(domain_layouts, *domain)->present)
			scx_bpf_kick_cpu(*AT(AT(domain_layouts, *domain)->cpus, index),
					 SCX_KICK_IDLE);
	}
	if (now >= d->next_scan_allowed_at &&
	    (changes != d->scanned_changes || now >= d->last_scan_at + SCAN_INTERVAL_NS)) {
		d->scanned_changes = changes;
		d->last_scan_at = now;
		deferred_work |= WORK_SCAN_QUEUES;
	}
	/* A CPU that was stalled at the wrong moment may be skipping a task that it can run. */
	for (u32 i = 0; i * 64 < nr_cpu_ids && i < MAX_CPUS / 64; i++) {
		*AT(d->skipped_by[TIER_ONLINE], i) = 0;
		*AT(d->skipped_by[TIER_BATCH], i) = 0;
	}
	/* The second condition recovers an unthrottle time that was lost in a race. */
	if (now >= d->unthrottle_at || (d->unthrottle_at == NEVER && d->nr_queued[QUEUE_THROTTLED]))
		deferred_work |= WORK_UNTHROTTLE;
	if (deferred_work)
		__sync_fetch_and_or(&d->deferred_work, deferred_work);

	/*
	 * A CPU that runs an online task dispatches within a slice anyway. A task can be queued
	 * beside a spare CPU if a hypervisor stalled its waker between the kick and the insertion.
	 */
	spare = d->state_masks[CPU_STATE_IDLE] ?: d->state_masks[CPU_STATE_BATCH];
	if ((d->deferred_work || d->nr_queued[QUEUE_ONLINE]) && spare)
		scx_bpf_kick_cpu(*AT(AT(domain_layouts, *domain)->cpus, ctzll(spare)),
				 SCX_KICK_PREEMPT);

	next = d->unthrottle_at > now ? MIN(d->unthrottle_at - now, DOMAIN_TIMER_NS)
				      : DOMAIN_TIMER_NS;
	d->timer_expires_at = now + next;
	bpf_timer_start(&timer->timer, next, 0);
	return 0;
}

/*
 * Makes the domain timer fire no later than `when`. If two CPUs race here, the release is late by
 * one timer interval or one cpu.max period.
 */
static __always_inline void schedule_unthrottle(u32 domain, u64 when, u64 now)
{
	struct domain_ctx *d = AT(domains, domain);
	struct timer *timer;

	if (when < d->unthrottle_at)
		d->unthrottle_at = when;
	if (when < d->timer_expires_at &&
	    (timer = bpf_map_lookup_elem(&sched_dom_timer, &domain))) {
		d->timer_expires_at = when;
		bpf_timer_start(&timer->timer, time_delta(when, now), 0);
	}
}

static __always_inline int init_timer(void *map, u32 key, void *callback, bool start)
{
	struct timer *timer = bpf_map_lookup_elem(map, &key);

	if (!timer)
		return -ENOENT;
	return bpf_timer_init(&timer->timer, map, CLOCK_MONOTONIC)
		       ?: bpf_timer_set_callback(&timer->timer, callback)
		       ?: start ? bpf_timer_start(&timer->timer, DOMAIN_TIMER_NS, 0) : 0;
}
