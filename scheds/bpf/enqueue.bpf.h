/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The body of ops.enqueue. The kernel holds the run-queue lock of the task's CPU, so this is where
 * it is decided whether the task takes that CPU at once or joins a queue. There is a fast path for
 * the usual wake-up, and a slow path that handles every case.
 */
#pragma once

#include "affine.bpf.h"
#include "handoff.bpf.h"

/* Takes this CPU for the task if it may run at once. The CPU's run-queue lock is held. */
static __always_inline bool try_take_cpu(struct task_struct *p, struct task_ctx *t,
					 struct cpu_ctx *c)
{
	if (c->state != CPU_STATE_BUSY && unlikely(rt_owns_cpu(p))) {
		set_cpu_state(c, CPU_STATE_BUSY);
		return false;
	}
	if (c->state == CPU_STATE_IDLE) {
		if (t->tier == TIER_BATCH && batch_excluded_mask(cpu_domain_ctx(c)) & c->bit)
			return false;
		count_decision(c, DECISION_IDLE_CPU);
	} else if (t->tier == TIER_BATCH) {
		return false;
	} else if (c->state == CPU_STATE_BATCH) {
		/* A local DSQ would bind the task to this CPU. Any CPU can serve a queue. */
		if (unlikely(c->runs_slow_batch) && !is_pinned(p))
			return false;
		start_preemption(c);
		c->may_park = true;
		count_decision(c, DECISION_PREEMPT_BATCH);
	} else if (t->waiter_bit && c->turn == TURN_LOCK_HOLDER) {
		count_decision(c, DECISION_PREEMPT_BATCH);
	} else if (c->state == CPU_STATE_HOG && may_preempt_hog(t, t->vtime, c)) {
		add_task_load(t);
		count_decision(c, DECISION_PREEMPT_HOG);
	} else {
		return false;
	}
	c->turn = TURN_NONE;
	set_cpu_state(c, CPU_STATE_BUSY);
	return true;
}

/*
 * Whether a pinned task that has just woken would be this CPU's next choice anyway. If so, the task
 * skips the queue and the CPU skips dispatch. A task that can migrate never does this, because
 * another CPU may become free sooner.
 */
static __always_inline bool would_run_next(struct task_ctx *t, struct cpu_ctx *c, u64 now)
{
	struct domain_ctx *d = cpu_domain_ctx(c);

	return !(c->has_next_task | c->nr_queued[TIER_ONLINE] | d->nr_queued[QUEUE_ONLINE] |
		 d->nr_queued[QUEUE_OVERDUE] | d->nr_queued[QUEUE_LOCK_HOLDERS] | d->deferred_work |
		 t->was_hog | t->sched_idle) &&
	       time_before(now, c->next_floor_at);
}

static __always_inline void insert_local(struct task_struct *p, struct cpu_ctx *c, u64 flags)
{
	c->has_next_task = true;
	scx_bpf_dsq_insert(p, SCX_DSQ_LOCAL, SLICE_NS, flags);
}

/* The fast path for a task that has just woken. Returns false if it does not apply. */
static __always_inline bool enqueue_fast(struct task_struct *p, struct task_ctx *t,
					 struct cpu_ctx *c, u64 flags, u64 now)
{
	if (unlikely(!fast_path_ok(t)))
		return false;
	if (c->state <= CPU_STATE_BATCH && try_take_cpu(p, t, c)) {
		sync_cpu_vtime(c, TIER_ONLINE);
		flags |= SCX_ENQ_PREEMPT;
	} else if (c->state != CPU_STATE_BUSY || p->nr_cpus_allowed > 1 ||
		   !would_run_next(t, c, now)) {
		return false;
	} else if (try_hand_off(t, c)) {
		flags |= SCX_ENQ_PREEMPT;
	}
	/* No task of its tier waits for this CPU, so its virtual time needs no clamping. */
	t->waiting_since = now;
	insert_local(p, c, flags);
	return true;
}

/*
 * The fast path for a batch task that has just been preempted. It is parked in this CPU's own
 * queue, and goes on with its slice when the online task sleeps. That saves a migration and two
 * visits to the shared queue. Other batch must be waiting there, so that no CPU idles meanwhile.
 */
static __always_inline bool try_park(struct task_struct *p, struct task_ctx *t, struct cpu_ctx *c,
				     u64 now)
{
	struct domain_ctx *d = cpu_domain_ctx(c);

	if (!c->may_park || !d->nr_queued[QUEUE_BATCH] ||
	    p->se.sum_exec_runtime >= t->may_park_until_ns ||
	    t->has_quota | t->queue | t->blocked_on | c->nr_queued[TIER_BATCH] |
		    d->state_masks[CPU_STATE_IDLE] | lock_waiter_mask)
		return false;
	c->may_park = false;
	c->parked_at = t->waiting_since = now;
	/* It is not held back by its share. */
	t->enqueue_clock = t->vtime;
	t->queue = cpu_queue(c->id, TIER_BATCH);
	__sync_fetch_and_add(&c->nr_queued[TIER_BATCH], 1);
	scx_bpf_dsq_insert_vtime(p, t->queue, SLICE_NS, t->vtime, 0);
	return true;
}

__noinline int enqueue_slow(struct task_struct *p __arg_trusted, struct task_ctx *t, u64 flags,
			    u64 now)
{
	struct cpu_ctx *c = task_cpu_ctx(p);
	bool pinned = is_pinned(p), may_run, placed = false;
	struct queue_target target;
	s32 idle_core_cpu = -1;

	if (!t)
		return 0;
	account_dequeue(t);
	if (flags & SCX_ENQ_WAKEUP &&
	    c->state <= (t->tier == TIER_ONLINE ? CPU_STATE_BATCH : CPU_STATE_IDLE))
		sync_cpu_vtime(c, t->tier);
	clamp_task_vtime(p, t, c);
	if (!t->waiting_since)
		t->waiting_since = now;
	target = select_queue(p, t, c, pinned, now);
	may_run = queue_kind_of(target.queue) <= QUEUE_BATCH;

	/* With these flags, the CPU has just been taken from this task. */
	if (may_run && !(flags & (SCX_ENQ_LAST | SCX_ENQ_REENQ)))
		placed = try_take_cpu(p, t, c);
	remove_lock_waiter(t);
	if (placed) {
		insert_local(p, c, flags | SCX_ENQ_PREEMPT);
		return 0;
	}
	/* select_cpu may have claimed this CPU. The task is not taking it, so restore its bit. */
	if (c->state != CPU_STATE_BUSY)
		set_cpu_state(c, c->state);
	if (threads_per_core > 1 && flags & SCX_ENQ_LAST && may_run && !pinned &&
	    (idle_core_cpu = claim_idle_core(p, c)) >= 0)
		target.queue = domain_queue(AT(cpus, idle_core_cpu)->domain, t->tier);
	else if (target.queue == domain_queue(c->domain, QUEUE_ONLINE) &&
		 try_host(p, t, c, flags, now))
		target.queue = cpu_queue(c->id, TIER_ONLINE);

	if (unlikely(t->blocked_on) && t->tier == TIER_BATCH)
		record_batch_wait(t->blocked_on, c->domain, now);
	t->may_park_until_ns = p->se.sum_exec_runtime + SLICE_NS;
	t->queue = target.queue;
	account_enqueue(p, target.queue, now);
	if (likely(may_run)) {
		if (t->tier == TIER_ONLINE && c->state == CPU_STATE_BATCH && c->runs_slow_batch)
			count_decision(c, DECISION_KICK_BATCH);
		else
			count_decision(c, DECISION_QUEUE);
		add_task_load(t);
		scx_bpf_dsq_insert_vtime(p, target.queue, SLICE_NS, t->vtime, flags);
		if (idle_core_cpu >= 0)
			scx_bpf_kick_cpu(idle_core_cpu, SCX_KICK_PREEMPT);
		else if (may_have_spare_cpu(c))
			kick_cpus(p, t->tier);
		return 0;
	}
	if (queue_kind_of(target.queue) == QUEUE_THROTTLED) {
		count_decision(c, DECISION_THROTTLE);
		remove_task_load(t);
	}
	scx_bpf_dsq_insert_vtime(p, target.queue, SLICE_NS, target.key, flags);
	return kick_or_arm_timer(p, target.queue, target.key, now);
}
