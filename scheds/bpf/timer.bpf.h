/* SPDX-License-Identifier: GPL-2.0-only */
/* Timers: an alarm for each CPU, and a heartbeat for each domain. They only make CPUs dispatch. */
#pragma once

#include "class.bpf.h"
#include "state.bpf.h"

#define HEARTBEAT_NS (25 * MS)
#define SWEEP_NS SECOND
#define NEVER (~0ULL)

enum chore {
	/* Look at every queued task: it may be overdue, or have changed class. */
	CHORE_SWEEP = 1 << 0,
	/* Let out the throttled tasks whose period has ended. */
	CHORE_RELEASE = 1 << 1,
};

struct timer {
	struct bpf_timer timer;
};

/* The agent sizes both. */
ARRAY_MAP(sched_alarms, struct timer, 1);
ARRAY_MAP(sched_heartbeat, struct timer, 1);

/* Moving a task between cgroups tells the scheduler nothing unless its CPU controller changes. */
u64 cgroup_moves;

SEC("tp_btf/cgroup_attach_task")
int BPF_PROG(task_moved)
{
	__sync_fetch_and_add(&cgroup_moves, 1);
	return 0;
}

static int alarm_rings(void *map, u32 *cpu, struct timer *timer)
{
	if (AT(cpus, *cpu)->alarm_set)
		scx_bpf_kick_cpu(*cpu, SCX_KICK_PREEMPT);
	return 0;
}

/* Makes the CPU dispatch after `ns`, unless it has switched tasks by then. */
static __always_inline void set_alarm(struct cpu_ctx *c, u64 ns)
{
	u32 cpu = c->id;
	struct timer *alarm = bpf_map_lookup_elem(&sched_alarms, &cpu);

	c->alarm_set = true;
	if (alarm)
		bpf_timer_start(&alarm->timer, ns, BPF_F_TIMER_CPU_PIN);
}

static int heart_beats(void *map, u32 *domain, struct timer *timer)
{
	struct domain_ctx *d = AT(domains, *domain);
	u64 now = scx_bpf_now(), changes = label_generation + cgroup_moves, spare, next;
	u32 chores = 0, index;

	/* CPUs that were idle before the scheduler loaded have yet to say so. */
	if (!d->heartbeat_at) {
		for_each_bit(index, AT(shapes, *domain)->present)
			scx_bpf_kick_cpu(*AT(AT(shapes, *domain)->cpus, index), SCX_KICK_IDLE);
	}
	if (now >= d->may_sweep_at &&
	    (changes != d->swept_changes || now >= d->swept_at + SWEEP_NS)) {
		d->swept_changes = changes;
		d->swept_at = now;
		chores |= CHORE_SWEEP;
	}
	/* The second case is a release time that was lost in a race. */
	if (now >= d->release_at || (d->release_at == NEVER && d->waiting[QUEUE_THROTTLED]))
		chores |= CHORE_RELEASE;
	if (chores)
		__sync_fetch_and_or(&d->chores, chores);

	/* A CPU that runs a front task dispatches within a slice anyway. */
	spare = d->offers[OFFER_IDLE] ?: d->offers[OFFER_BATCH];
	if (d->chores && spare)
		scx_bpf_kick_cpu(*AT(AT(shapes, *domain)->cpus, ctzll(spare)), SCX_KICK_PREEMPT);

	next = d->release_at > now ? MIN(d->release_at - now, HEARTBEAT_NS) : HEARTBEAT_NS;
	d->heartbeat_at = now + next;
	bpf_timer_start(&timer->timer, next, 0);
	return 0;
}

/* A lost race between two CPUs here delays the release by a heartbeat or a period. */
static __always_inline void release_by(u32 domain, u64 when, u64 now)
{
	struct domain_ctx *d = AT(domains, domain);
	struct timer *heartbeat;

	if (when < d->release_at)
		d->release_at = when;
	if (when < d->heartbeat_at &&
	    (heartbeat = bpf_map_lookup_elem(&sched_heartbeat, &domain))) {
		d->heartbeat_at = when;
		bpf_timer_start(&heartbeat->timer, time_delta(when, now), 0);
	}
}

static __always_inline int init_timer(void *map, u32 key, void *callback, bool start)
{
	struct timer *timer = bpf_map_lookup_elem(map, &key);

	if (!timer)
		return -ENOENT;
	return bpf_timer_init(&timer->timer, map, CLOCK_MONOTONIC)
		       ?: bpf_timer_set_callback(&timer->timer, callback)
		       ?: start ? bpf_timer_start(&timer->timer, HEARTBEAT_NS, 0) : 0;
}
