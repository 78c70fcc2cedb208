/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The queues, each of which is a DSQ ordered by a key. This file decides in which queue a task
 * belongs and counts the tasks in each. It also has the scans, which move a waiting task when it
 * becomes overdue, changes class, runs out of quota, gets quota back or holds an awaited lock.
 */
#pragma once

#include "claim.bpf.h"
#include "lock.bpf.h"
#include "timer.bpf.h"

/*
 * The kernel ejects a scheduler that leaves a task waiting for 30 s. A task that has waited this
 * long gets a very short turn, whether its tier, its weight or its limit held it back.
 */
#define OVERDUE_NS (10 * SECOND)
/* A throttled task is checked at least this often, in case its limit has been raised. */
#define THROTTLE_RECHECK_NS (100 * MS)
/*
 * After a scan, the next waits this long for each task seen. That keeps scanning to a few percent
 * of one CPU.
 */
#define SCAN_PAUSE_NS (20 * US)
/* Roughly what it costs to look at one queued task. */
#define SCAN_COST_NS 200

/* Interrupts are off during dispatch, so a scan leaves any further moves to the next dispatch. */
#define MOVES_MAX 64

/* A queue's id is its DSQ id. The id 0 means no queue. */
#define FIRST_DOMAIN_QUEUE QUEUE_KIND_SLOTS
#define FIRST_CPU_QUEUE (FIRST_DOMAIN_QUEUE + MAX_DOMAINS * QUEUE_KIND_SLOTS)

u64 domains_with_tasks[NR_TIERS] __attribute__((aligned(64)));

static __always_inline u32 domain_queue(u32 domain, u32 kind)
{
	return FIRST_DOMAIN_QUEUE + domain * QUEUE_KIND_SLOTS + kind;
}

static __always_inline u32 cpu_queue(u32 cpu, enum tier tier)
{
	return FIRST_CPU_QUEUE + cpu * QUEUE_KIND_SLOTS + tier;
}

static __always_inline enum queue_kind queue_kind_of(u32 queue)
{
	return queue % QUEUE_KIND_SLOTS;
}

static __always_inline u32 queue_domain(u32 queue)
{
	return (queue - FIRST_DOMAIN_QUEUE) / QUEUE_KIND_SLOTS;
}

static __always_inline u32 *queue_nr_queued(u32 queue)
{
	if (queue >= FIRST_CPU_QUEUE)
		return AT(AT(cpus, (queue - FIRST_CPU_QUEUE) / QUEUE_KIND_SLOTS)->nr_queued, queue);
	return AT(AT(domains, queue_domain(queue))->nr_queued, queue);
}

static __always_inline bool move_to_local(u32 queue)
{
	return scx_bpf_dsq_move_to_local(queue, 0);
}

static __always_inline void account_enqueue(struct task_struct *p, u32 queue, u64 now)
{
	bool is_shared = queue < FIRST_CPU_QUEUE && queue_kind_of(queue) <= QUEUE_BATCH;
	u32 before;

	if (is_shared)
		WRITE_ONCE(AT(domains, queue_domain(queue))->last_enqueue_at, now);
	/*
	 * Using the old value makes this a full barrier, so the count precedes the search for a
	 * CPU.
	 */
	before = __sync_fetch_and_add(queue_nr_queued(queue), 1);
	barrier_var(before);
	if (!is_shared)
		return;
	stop_skipping(p, queue_domain(queue), (enum tier)queue_kind_of(queue));
	if (!before)
		summary_set(AT(domains_with_tasks, queue), queue_domain(queue));
}

static __always_inline void account_dequeue(struct task_ctx *t)
{
	u32 queue;

	if (t->queue && (queue = __sync_lock_test_and_set(&t->queue, 0)))
		__sync_fetch_and_add(queue_nr_queued(queue), -1);
}

/*
 * A small delay that releases throttled tasks in order of virtual time. Without it, the tasks that
 * happened to come out first would take every CPU.
 */
static __always_inline u64 unthrottle_delay(struct task_struct *p, struct task_ctx *t,
					    struct cpu_ctx *c)
{
	return MIN(time_delta(t->vtime + max_vtime_credit(p, t), *AT(c->vtime_now, t->tier)) >> 14,
		   100 * US);
}

struct queue_target {
	u32 queue;
	u64 key;
};

/*
 * Returns the queue in which a task belongs. For the online and batch queues `key` is not set,
 * because they are ordered by t->vtime.
 */
static __always_inline struct queue_target select_queue(struct task_struct *p, struct task_ctx *t,
							struct cpu_ctx *c, bool pinned, u64 now)
{
	s64 budget;

	if (unlikely(time_after(now, t->waiting_since + OVERDUE_NS)))
		return (struct queue_target){domain_queue(c->domain, QUEUE_OVERDUE),
					     t->waiting_since};
	if (unlikely(is_lock_holder(p, t) || blocks_rcu(p, t, now)) && has_lock_budget(c, now))
		return (struct queue_target){domain_queue(c->domain, QUEUE_LOCK_HOLDERS), now};
	if (unlikely((budget = task_budget(t, now)) <= 0)) {
		t->throttled_at = now;
		return (struct queue_target){domain_queue(c->domain, QUEUE_THROTTLED),
					     now + MIN((u64)-budget, THROTTLE_RECHECK_NS) +
						     unthrottle_delay(p, t, c)};
	}
	return (struct queue_target){pinned ? cpu_queue(c->id, t->tier)
					    : domain_queue(c->domain, t->tier)};
}

/*
 * Makes sure that a task in the throttled, overdue or lock holders' queue will be served, by arming
 * the domain timer for the first and by kicking a CPU for the other two.
 */
__noinline int kick_or_arm_timer(struct task_struct *p __arg_trusted, u32 queue, u64 key, u64 now)
{
	struct cpu_ctx *c = task_cpu_ctx(p);

	if (queue_kind_of(queue) == QUEUE_THROTTLED) {
		schedule_unthrottle(queue_domain(queue), key, now);
	} else {
		s32 cpu = claim_cpu(p, c, CPU_STATE_IDLE, TIER_ONLINE, is_pinned(p), ~0ULL);

		/* A lock holder cannot wait for a slice to end. */
		if (cpu < 0 && queue_kind_of(queue) == QUEUE_LOCK_HOLDERS &&
		    p != bpf_get_current_task_btf())
			cpu = c->id;
		if (cpu >= 0)
			scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
	return 0;
}

/*
 * Kicks a CPU for the first task in the domain's online queue. The CPU that was kicked for it
 * earlier may have taken a different task, or been lost to a real-time task. In the first case, the
 * CPU that was kicked for that different task serves this one, unless affinity forbids it.
 * `only_if_affine` restricts the kick to that exception.
 */
static __always_inline void kick_cpu_for_queue_head(struct cpu_ctx *c, bool only_if_affine)
{
	struct domain_ctx *d = cpu_domain_ctx(c);
	struct task_struct *p;

	if (!d->nr_queued[QUEUE_ONLINE] ||
	    !(d->state_masks[CPU_STATE_IDLE] | d->state_masks[CPU_STATE_BATCH]))
		return;
	bpf_for_each(scx_dsq, p, domain_queue(c->domain, QUEUE_ONLINE), 0) {
		if (!only_if_affine || p->nr_cpus_allowed < nr_online_cpus)
			kick_one_cpu(p, TIER_ONLINE);
		break;
	}
}

/* Computes where a queued task belongs now. Returns false if it should stay where it is. */
__noinline int needs_requeue(struct task_struct *p __arg_trusted, struct task_ctx *t, u32 queue,
			     u64 now, struct queue_target *target)
{
	struct cpu_ctx *c = task_cpu_ctx(p);

	if (!t || !target)
		return false;
	if (queue_kind_of(queue) == QUEUE_THROTTLED || moved_or_relabelled(p, t))
		refresh_task_if_stale(p, t, now);
	if (queue_kind_of(queue) == QUEUE_THROTTLED)
		keep_vtime_lag(t, c);
	*target = select_queue(p, t, c, is_pinned(p), now);
	/*
	 * When the lock budget is spent, lock holders stay here and are first in line for the
	 * floor.
	 */
	if (queue_kind_of(queue) == QUEUE_LOCK_HOLDERS)
		return queue_kind_of(target->queue) == QUEUE_OVERDUE;
	if (target->queue == queue)
		return queue_kind_of(queue) == QUEUE_THROTTLED && p->scx.dsq_vtime <= now;
	if (queue_kind_of(target->queue) <= QUEUE_BATCH) {
		clamp_task_vtime(p, t, c);
		add_task_load(t);
		target->key = t->vtime;
	}
	return true;
}

enum scan_scope {
	SCAN_ALL,
	/* Up to the first task that stays in its tier and that this CPU may run. */
	SCAN_HEAD,
	/* Up to the first key that is in the future. */
	SCAN_EXPIRED,
};

/* Moves the tasks that no longer belong in a queue. Only dispatch may call this. */
__noinline int scan_queue(u32 queue, enum scan_scope scope, u64 now)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct task_struct *p;

	AT(cpus, cpu)->nr_moved = 0;
	bpf_for_each(scx_dsq, p, queue, 0) {
		struct task_ctx *t = lookup_task_ctx(p);
		struct queue_target target = {};

		if (scope == SCAN_EXPIRED && p->scx.dsq_vtime > now) {
			schedule_unthrottle(queue_domain(queue), p->scx.dsq_vtime, now);
			break;
		}
		AT(cpus, cpu)->nr_scanned++;
		if (!t || !needs_requeue(p, t, queue, now, &target) ||
		    (scope == SCAN_HEAD && queue_kind_of(target.queue) == queue_kind_of(queue))) {
			if (scope == SCAN_HEAD && bpf_cpumask_test_cpu(cpu, p->cpus_ptr))
				break;
			continue;
		}
		if (++AT(cpus, cpu)->nr_moved > MOVES_MAX) {
			if (scope != SCAN_HEAD)
				__sync_fetch_and_or(&cpu_domain_ctx(AT(cpus, cpu))->deferred_work,
						    scope == SCAN_ALL ? WORK_SCAN_QUEUES
								      : WORK_UNTHROTTLE);
			break;
		}
		scx_bpf_dsq_move_set_vtime(BPF_FOR_EACH_ITER, target.key);
		if (!scx_bpf_dsq_move_vtime(BPF_FOR_EACH_ITER, p, target.queue, 0))
			continue;
		/* If this fails, another CPU has already taken the task from its new queue. */
		if (__sync_val_compare_and_swap(&t->queue, queue, target.queue) != queue)
			continue;
		account_enqueue(p, target.queue, now);
		__sync_fetch_and_add(queue_nr_queued(queue), -1);
		if (queue_kind_of(target.queue) <= QUEUE_BATCH) {
			kick_one_cpu(p, t->tier);
			continue;
		}
		if (queue_kind_of(target.queue) == QUEUE_THROTTLED) {
			clamp_task_vtime(p, t, task_cpu_ctx(p));
			remove_task_load(t);
		}
		kick_or_arm_timer(p, target.queue, target.key, now);
	}
	return 0;
}

static __always_inline void scan_tier(u32 domain, enum tier tier, u64 now)
{
	u32 index;

	if (*AT(AT(domains, domain)->nr_queued, tier))
		scan_queue(domain_queue(domain, tier), SCAN_ALL, now);
	for_each_bit(index, AT(domain_layouts, domain)->present) {
		u32 queue = cpu_queue(*AT(AT(domain_layouts, domain)->cpus, index), tier);

		if (*queue_nr_queued(queue))
			scan_queue(queue, SCAN_ALL, now);
	}
}

/*
 * Called when a running task is out of budget. The queued tasks that share its limit must be set
 * aside now. If they waited on, the clock would reach them and wipe out the differences among them.
 */
static __always_inline void request_throttle_scan(struct cpu_ctx *c, enum tier tier, u64 now)
{
	struct domain_ctx *d = cpu_domain_ctx(c);

	if ((*AT(c->nr_queued, tier) || *AT(d->nr_queued, tier)) && now >= d->next_scan_allowed_at)
		__sync_fetch_and_or(&d->deferred_work, WORK_SCAN_QUEUES);
}

__noinline int run_deferred_work(u32 cpu, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	struct domain_ctx *d = cpu_domain_ctx(c);
	u32 deferred_work = __sync_lock_test_and_set(&d->deferred_work, 0);

	if (deferred_work) {
		d->unthrottle_at = NEVER;
		scan_queue(domain_queue(c->domain, QUEUE_THROTTLED), SCAN_EXPIRED, now);
	}
	if (deferred_work & WORK_SCAN_QUEUES) {
		c->nr_scanned = 0;
		scan_tier(c->domain, TIER_ONLINE, now);
		scan_tier(c->domain, TIER_BATCH, now);
		if (d->nr_queued[QUEUE_LOCK_HOLDERS])
			scan_queue(domain_queue(c->domain, QUEUE_LOCK_HOLDERS), SCAN_ALL, now);
		d->next_scan_allowed_at =
			now + MIN(c->nr_scanned * SCAN_PAUSE_NS, SCAN_INTERVAL_NS);
	}
	return 0;
}

/*
 * Scans the batch and throttled queues for the holder of a lock on which an online task has just
 * gone to sleep. The cost of the scan is charged to this CPU's lock budget.
 */
__noinline int scan_for_lock_holder(u32 cpu, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	u64 among = c->holder_domains;
	u32 domain;

	c->holder_domains = 0;
	bpf_for(domain, 0, nr_domains) {
		if (!(among & 1ULL << domain) || !has_lock_budget(c, now))
			continue;
		c->nr_scanned = 0;
		scan_tier(domain, TIER_BATCH, now);
		if (AT(domains, domain)->nr_queued[QUEUE_THROTTLED])
			scan_queue(domain_queue(domain, QUEUE_THROTTLED), SCAN_ALL, now);
		spend_lock_budget(c, c->nr_scanned * SCAN_COST_NS, now);
	}
	return 0;
}
