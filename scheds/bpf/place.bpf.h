/* SPDX-License-Identifier: GPL-2.0-only */
/* A task that wants a CPU takes the one that it has come to, or joins a queue. */
#pragma once

#include "queue.bpf.h"

/* Whether the task may have this CPU at once. The CPU's run-queue lock is held. */
static __always_inline bool takes_cpu(struct task_struct *p, struct task_ctx *t, struct cpu_ctx *c)
{
	if (c->offer != OFFER_NOTHING && unlikely(taken_by_real_time(p))) {
		publish(c, OFFER_NOTHING);
		return false;
	}
	if (c->offer == OFFER_IDLE) {
		if (t->tier == TIER_BATCH && closed_to_batch(domain_of(c)) & c->bit)
			return false;
		count(c, DECIDED_IDLE_CPU);
	} else if (t->tier == TIER_BATCH) {
		return false;
	} else if (c->offer == OFFER_BATCH || (t->wanted_bit && c->turn == TURN_LOCK_HOLDER)) {
		count(c, DECIDED_PREEMPT_BATCH);
	} else if (c->offer == OFFER_HOG && may_displace_hog(t, c)) {
		start_contending(t);
		count(c, DECIDED_PREEMPT_HOG);
	} else {
		return false;
	}
	c->turn = TURN_NONE;
	publish(c, OFFER_NOTHING);
	return true;
}

/*
 * Whether a pinned task that has just woken would be this CPU's next choice anyway. It then skips
 * the queue, and the CPU skips dispatch. A free task never does: another CPU may be spare sooner.
 */
static __always_inline bool is_next_anyway(struct task_ctx *t, struct cpu_ctx *c, u64 now)
{
	struct domain_ctx *d = domain_of(c);

	return !(c->has_successor | c->waiting[TIER_FRONT] | d->waiting[QUEUE_FRONT] |
		 d->waiting[QUEUE_OVERDUE] | d->waiting[QUEUE_LOCK_HOLDERS] | d->chores |
		 t->was_hog | t->meek) &&
	       time_before(now, c->floor_at);
}

static __always_inline void run_here(struct task_struct *p, struct cpu_ctx *c, u64 flags)
{
	c->has_successor = true;
	scx_bpf_dsq_insert(p, SCX_DSQ_LOCAL, SLICE_NS, flags);
}

/* The short path for a task that has just woken. Returns false if it does not apply. */
static __always_inline bool place_plainly(struct task_struct *p, struct task_ctx *t,
					  struct cpu_ctx *c, u64 flags, u64 now)
{
	if (unlikely(!is_plain(t)))
		return false;
	if (c->offer <= OFFER_BATCH && takes_cpu(p, t, c)) {
		catch_up(c, TIER_FRONT);
		flags |= SCX_ENQ_PREEMPT;
	} else if (c->offer != OFFER_NOTHING || p->nr_cpus_allowed > 1 ||
		   !is_next_anyway(t, c, now)) {
		return false;
	}
	/* Nothing of its tier waits for this CPU, so its virtual time needs no aligning. */
	t->waiting_since = now;
	run_here(p, c, flags);
	return true;
}

__noinline int place(struct task_struct *p __arg_trusted, struct task_ctx *t, u64 flags, u64 now)
{
	struct cpu_ctx *c = cpu_of(p);
	bool pinned = is_pinned(p), may_run, placed = false;
	struct route route;
	s32 roomier = -1;

	if (!t)
		return 0;
	leave_queue(t);
	if (flags & SCX_ENQ_WAKEUP &&
	    c->offer <= (t->tier == TIER_FRONT ? OFFER_BATCH : OFFER_IDLE))
		catch_up(c, t->tier);
	align_vtime(p, t, c);
	if (!t->waiting_since)
		t->waiting_since = now;
	route = route_of(p, t, c, pinned, now);
	may_run = kind_of(route.queue) <= QUEUE_BATCH;

	/* With these flags, the CPU has just been taken from this task. */
	if (may_run && !(flags & (SCX_ENQ_LAST | SCX_ENQ_REENQ)))
		placed = takes_cpu(p, t, c);
	stop_wanting_lock(t);
	if (placed) {
		run_here(p, c, flags | SCX_ENQ_PREEMPT);
		return 0;
	}
	/* select_cpu may have claimed this CPU, and it goes unused. */
	if (c->offer != OFFER_NOTHING)
		publish(c, c->offer);
	if (threads_per_core > 1 && flags & SCX_ENQ_LAST && may_run && !pinned &&
	    (roomier = claim_idle_core(p, c)) >= 0)
		route.queue = domain_queue(AT(cpus, roomier)->domain, t->tier);

	t->queue = route.queue;
	count_in(route.queue, now);
	if (likely(may_run)) {
		count(c, DECIDED_QUEUE);
		start_contending(t);
		scx_bpf_dsq_insert_vtime(p, route.queue, SLICE_NS, t->vtime, flags);
		if (roomier >= 0)
			scx_bpf_kick_cpu(roomier, SCX_KICK_PREEMPT);
		else
			summon(p, c, t->tier, pinned);
		return 0;
	}
	if (kind_of(route.queue) == QUEUE_THROTTLED) {
		count(c, DECIDED_THROTTLE);
		stop_contending(t);
	}
	scx_bpf_dsq_insert_vtime(p, route.queue, SLICE_NS, route.key, flags);
	return set_aside(p, route.queue, route.key, now);
}
