/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The parts of ops.dispatch and ops.running. They choose the next task within a tier, steal from
 * other domains and grant turns. They also start a slice, which means publishing the CPU's new
 * state and arming its timer if the slice must end early.
 */
#pragma once

#include "queue.bpf.h"
#include "cpufreq.bpf.h"

#define MIN_SLICE_NS (100 * US)
#define LOCK_TURN_NS (500 * US)
/* Overdue turns on a CPU are this far apart, until a wait gets close to the watchdog's limit. */
#define OVERDUE_SPACING_NS (4 * MS)
#define OVERDUE_URGENT_NS (18 * SECOND)
/* How often a busy CPU compares its queue with another domain's. */
#define BALANCE_INTERVAL_NS (12 * MS)
#define RETRY_DELAY_NS (20 * US)
/* The tasks that keep arriving may all be bound to other CPUs, so retries in a row are limited. */
#define RETRIES_MAX 2

static __always_inline bool may_be_arriving(struct domain_ctx *d, enum tier tier, u32 cpu, u64 now)
{
	return may_have_task_for(d, tier, cpu) && recently_enqueued(d, now);
}

/*
 * Whether a CPU that has just published its state may have missed a task. The kernel inserts a task
 * only after enqueue returns, so enqueue can find no CPU at the same moment as this CPU finds no
 * task. However, enqueue counts the task before it looks for a CPU, and a CPU publishes its state
 * before it calls this. At least one of the two therefore sees the other.
 */
static __always_inline bool may_have_missed_task(struct cpu_ctx *c, enum tier tier, u64 now)
{
	u32 domain;

	if (READ_ONCE(*AT(c->nr_queued, tier)) ||
	    may_be_arriving(cpu_domain_ctx(c), tier, c->id, now))
		return true;
	for_each_bit(domain, summary_others(AT(domains_with_tasks, tier), c->domain)) {
		if (may_be_arriving(AT(domains, domain), tier, c->id, now))
			return true;
	}
	return false;
}

static __always_inline bool should_retry_dispatch(struct cpu_ctx *c, bool include_batch, u64 now)
{
	bool retry = c->nr_retries < RETRIES_MAX &&
		     (may_have_missed_task(c, TIER_ONLINE, now) ||
		      (include_batch && may_have_missed_task(c, TIER_BATCH, now)));

	c->nr_retries = retry ? c->nr_retries + 1 : 0;
	return retry;
}

static __always_inline void prepare_idle(struct cpu_ctx *c, bool batch_allowed, u64 now)
{
	c->has_next_task = false;
	c->timer_armed = false;
	/* From Linux 7.0, a CPU also dispatches between the slices of a real-time task. */
	if (rt_owns_cpu(bpf_get_current_task_btf())) {
		set_cpu_state(c, CPU_STATE_BUSY);
		return;
	}
	set_cpu_state(c, CPU_STATE_IDLE);
	if (batch_allowed)
		c->next_floor_at = now + FLOOR_PERIOD_NS;
	if (should_retry_dispatch(c, batch_allowed, now) || cpu_domain_ctx(c)->deferred_work)
		arm_cpu_timer(c, RETRY_DELAY_NS);
}

/* On a nohz_full CPU, no tick may come to end the slice. */
static __always_inline void arm_nohz_timer(struct cpu_ctx *c)
{
	if (has_nohz_full && AT(cpu_locations, c->id)->tickless)
		arm_cpu_timer(c, SLICE_NS);
}

/* Returns the length of the slice if it must end early, or 0 for a normal slice. */
__noinline long short_slice_ns(struct task_ctx *t, u32 cpu, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	s64 budget;

	if (!t)
		return 0;
	switch (c->turn) {
	case TURN_OVERDUE:
		count_decision(c, DECISION_OVERDUE_TURN);
		return MIN_SLICE_NS;
	case TURN_LOCK_HOLDER:
		count_decision(c, DECISION_LOCK_HOLDER_TURN);
		return LOCK_TURN_NS;
	case TURN_FLOOR:
		count_decision(c, DECISION_FLOOR_TURN);
		return FLOOR_TURN_NS;
	default:
		break;
	}
	if (t->tier == TIER_BATCH && (batch_excluded_mask(cpu_domain_ctx(c)) & c->bit ||
				      should_retry_dispatch(c, false, now)))
		return RETRY_DELAY_NS;
	budget = task_budget(t, now);
	return budget < (s64)(2 * SLICE_NS) ? MAX(budget, (s64)MIN_SLICE_NS) : 0;
}

/* Starts a slice, either after a context switch or straight after the task's previous slice. */
static __always_inline void begin_slice(struct task_struct *p, struct task_ctx *t,
					struct cpu_ctx *c, u64 now)
{
	enum turn turn = c->next_turn;
	u64 ends_after;

	/* A change of affinity or policy restarts a task, and must not lengthen its turn. */
	if (unlikely(c->turn && !turn && t->tier == TIER_BATCH))
		return;
	c->turn = turn;
	c->next_turn = TURN_NONE;
	c->has_next_task = false;
	c->timer_armed = false;
	if (t->tier == TIER_BATCH)
		publish_slowness(t, c);
	else if (is_hog(t))
		c->hog_inv_share = t->inv_share;
	if (turn <= TURN_FLOOR && !c->resumes_parked)
		update_cpu_vtime(t, c, t->tier, max_vtime_credit(p, t));
	c->may_park = false;
	c->hands_off = false;
	c->resumes_parked = false;
	set_cpu_state(c, turn			 ? CPU_STATE_BUSY
			 : t->tier == TIER_BATCH ? CPU_STATE_BATCH
			 : is_hog(t)		 ? CPU_STATE_HOG
						 : CPU_STATE_BUSY);
	set_reserves_core(c, t->wants_core);
	update_cpuperf(c, t, now);
	if (unlikely(turn || t->has_quota || t->tier == TIER_BATCH) &&
	    (ends_after = short_slice_ns(t, c->id, now)))
		arm_cpu_timer(c, ends_after);
	else
		arm_nohz_timer(c);
}

/*
 * The fast path of begin_slice(), for a task that passes fast_path_ok(), is no hog and has no turn.
 */
static __always_inline void begin_slice_fast(struct task_struct *p, struct task_ctx *t,
					     struct cpu_ctx *c)
{
	/* The task came straight from its wake-up, so that time is close enough to now. */
	u64 now = t->waiting_since;

	t->waiting_since = 0;
	c->turn = TURN_NONE;
	c->has_next_task = false;
	c->timer_armed = false;
	c->may_park = false;
	c->hands_off = false;
	update_cpu_vtime(t, c, TIER_ONLINE, vtime_per_slice(p));
	set_cpu_state(c, CPU_STATE_BUSY);
	set_reserves_core(c, t->wants_core);
	update_cpuperf(c, t, now);
	arm_nohz_timer(c);
}

struct candidate {
	u32 queue;
	u64 key;
	u64 enqueue_clock;
	/* The previous task keeps the CPU if its virtual time is no later than this. */
	u64 keep_until;
};

/*
 * Looks at the first task in the queue that this CPU may run. The queue becomes the best candidate
 * if that task's key, plus `margin`, is lower than the best so far.
 *
 * If the previous task would only take a hog's place at the head of the queue, it may run on for a
 * while. CPUs choose at the same tick, so after a swap the others would see neither task, and would
 * run later ones instead.
 */
__noinline int peek_queue(struct candidate *best, u32 queue, u64 margin, u32 cpu)
{
	struct task_struct *p;
	u64 leeway = 0;

	if (!best)
		return 0;
	bpf_for_each(scx_dsq, p, queue, 0) {
		u64 key = p->scx.dsq_vtime + margin;
		struct task_ctx *t;

		if (!bpf_cpumask_test_cpu(cpu, p->cpus_ptr))
			continue;
		if (leeway) {
			best->keep_until += MIN(time_delta(key, best->key), leeway);
			break;
		}
		if ((best->queue && !time_before(key, best->key)) || !(t = lookup_task_ctx(p)))
			break;
		*best = (struct candidate){queue, key, t->enqueue_clock, key};
		leeway = (vtime_per_slice(p) - SLICE_NS) * HOG_CREDIT_SLICES / 2;
		if (!leeway || !is_hog(t))
			break;
	}
	return 0;
}

/*
 * While any group is throttled, moves tasks that are out of budget away from a queue's head. That
 * may leave the queue empty. A scan takes most of the BPF stack, so only shallow callers may do it.
 */
static __always_inline void prepare_queue(u32 queue, u64 now)
{
	if (unlikely(time_before(now, throttling_until)) && READ_ONCE(*queue_nr_queued(queue)))
		scan_queue(queue, SCAN_HEAD, now);
}

static __always_inline void prepare_queues(struct cpu_ctx *c, enum tier tier, u64 now)
{
	if (likely(!time_before(now, throttling_until)))
		return;
	prepare_queue(cpu_queue(c->id, tier), now);
	if (may_have_task_for(cpu_domain_ctx(c), tier, c->id))
		prepare_queue(domain_queue(c->domain, tier), now);
}

__noinline int take_from_domain(u32 domain, enum tier tier, u32 cpu, u64 now)
{
	if (move_to_local(domain_queue(domain, tier)))
		return true;
	start_skipping(AT(domains, domain), tier, cpu, now);
	return false;
}

/* This is not inlined, because inside the loop below it trips a verifier bug in Linux 6.18. */
__noinline int steal_from_domain(u32 domain, enum tier tier, u32 cpu, u64 now)
{
	struct domain_ctx *d = AT(domains, domain);

	if (!summary_test_or_clear(AT(domains_with_tasks, tier), domain,
				   READ_ONCE(*AT(d->nr_queued, tier))) ||
	    !may_have_task_for(d, tier, cpu))
		return false;
	prepare_queue(domain_queue(domain, tier), now);
	return take_from_domain(domain, tier, cpu, now);
}

static __always_inline bool steal_task(struct cpu_ctx *c, enum tier tier, u64 now)
{
	u64 others = summary_others(AT(domains_with_tasks, tier), c->domain);

	while (others && can_loop) {
		if (steal_from_domain(pop_nearest_domain(&others, c->domain), tier, c->id, now)) {
			count_decision(c, DECISION_STEAL);
			return true;
		}
	}
	return false;
}

/* If a pinned task has joined it in the queue, the two compete by virtual time. */
static __always_inline bool resume_parked(struct cpu_ctx *c)
{
	if (!c->parked_at || c->nr_queued[TIER_BATCH] != 1)
		return false;
	c->parked_at = 0;
	return c->resumes_parked = move_to_local(cpu_queue(c->id, TIER_BATCH));
}

/* This CPU cannot go back to its parked task soon, so the task joins the domain's queue. */
static __always_inline void release_parked(struct cpu_ctx *c, u64 now)
{
	c->parked_at = 0;
	scan_queue(cpu_queue(c->id, TIER_BATCH), SCAN_ALL, now);
}

/*
 * From time to time, makes another domain's queue a candidate too. Serving a domain whose virtual
 * time lags is what makes weights hold across domains.
 */
static __always_inline void peek_remote_domain(struct candidate *best, struct cpu_ctx *c,
					       enum tier tier, u64 now)
{
	u64 others = summary_others(AT(domains_with_tasks, tier), c->domain), margin;
	u32 domain;

	if (!others || time_before(now, c->next_balance_at))
		return;
	domain = ctzll(others & -(2ULL << c->last_balance_domain) ?: others);
	c->last_balance_domain = domain;
	c->next_balance_at = now + BALANCE_INTERVAL_NS;
	/* The margin stands for the cost of leaving a cache, and doubles across NUMA nodes. */
	margin = SLICE_NS * nr_online_cpus / 2;
	if (!(AT(domain_layouts, c->domain)->same_node & 1ULL << domain))
		margin *= 2;
	if (may_have_task_for(AT(domains, domain), tier, c->id))
		peek_queue(best, domain_queue(domain, tier), margin, c->id);
}

enum pick_result {
	PICK_NONE,
	PICK_QUEUED,
	PICK_PREV,
};

/*
 * Serves a yield. If the next task in the queue is of the same cgroup, the yielder pays for that
 * task's next slice, and this returns true. Other cgroups gain nothing, as in the fair class.
 */
__noinline int lend_slice(struct task_ctx *yielder, u32 queue, u32 cpu)
{
	struct task_struct *p;
	struct task_ctx *t = NULL;

	bpf_for_each(scx_dsq, p, queue, 0) {
		if (bpf_cpumask_test_cpu(cpu, p->cpus_ptr)) {
			t = lookup_task_ctx(p);
			break;
		}
	}
	if (!yielder || !t || t->group != yielder->group)
		return false;
	yielder->vtime += slice_vtime(yielder->inv_share);
	t->vtime -= slice_vtime(t->inv_share);
	return true;
}

/* Picks the lowest virtual time among the CPU's queue, the domain's queue and the previous task. */
__noinline int pick_min_vtime(u32 cpu, enum tier tier, struct task_ctx *prev_ctx, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	u32 own = cpu_queue(cpu, tier), shared = domain_queue(c->domain, tier);
	bool in_own = READ_ONCE(*AT(c->nr_queued, tier));
	bool in_shared = may_have_task_for(cpu_domain_ctx(c), tier, cpu);
	struct candidate best = {};

	if (in_own)
		peek_queue(&best, own, 0, cpu);
	if (in_shared)
		peek_queue(&best, shared, 0, cpu);
	if (best.queue || prev_ctx)
		peek_remote_domain(&best, c, tier, now);

	if (prev_ctx && best.queue) {
		raise_vtime(&prev_ctx->vtime, best.enqueue_clock - clock_gap_max());
		if (time_before_eq(prev_ctx->vtime, best.keep_until) &&
		    !(c->yielded && lend_slice(prev_ctx, best.queue, cpu)))
			return PICK_PREV;
	}
	if ((best.queue && move_to_local(best.queue)) || (in_own && move_to_local(own)) ||
	    (in_shared && take_from_domain(c->domain, tier, cpu, now)))
		return PICK_QUEUED;
	return prev_ctx ? PICK_PREV : PICK_NONE;
}

static __always_inline enum pick_result pick_task(struct cpu_ctx *c, enum tier tier,
						  struct task_ctx *running, u64 now)
{
	struct task_ctx *prev_ctx = running && running->tier == tier ? running : NULL;
	bool in_own = READ_ONCE(*AT(c->nr_queued, tier));
	bool in_shared = may_have_task_for(cpu_domain_ctx(c), tier, c->id);
	bool others = summary_others(AT(domains_with_tasks, tier), c->domain);
	enum pick_result result;

	if (in_own || in_shared)
		prepare_queues(c, tier, now);
	/* With one candidate there is nothing to compare. */
	if (prev_ctx || (in_own && in_shared) || (others && time_after(now, c->next_balance_at)))
		result = pick_min_vtime(c->id, tier, prev_ctx, now);
	else if (in_own)
		result = move_to_local(cpu_queue(c->id, tier));
	else
		result = in_shared && take_from_domain(c->domain, tier, c->id, now);
	return result ?: others && steal_task(c, tier, now);
}

static __always_inline bool dispatch_overdue(struct cpu_ctx *c, bool rate_limited, u64 now)
{
	u32 queue = domain_queue(c->domain, QUEUE_OVERDUE);
	struct candidate oldest = {};

	if (!cpu_domain_ctx(c)->nr_queued[QUEUE_OVERDUE])
		return false;
	if (rate_limited && time_before(now, c->next_overdue_at)) {
		peek_queue(&oldest, queue, 0, c->id);
		if (!oldest.queue || time_before(now, oldest.key + OVERDUE_URGENT_NS))
			return false;
	}
	if (!move_to_local(queue))
		return false;
	c->next_overdue_at = now + OVERDUE_SPACING_NS;
	c->next_turn = TURN_OVERDUE;
	return true;
}

static __always_inline bool dispatch_lock_holder(struct cpu_ctx *c)
{
	return cpu_domain_ctx(c)->nr_queued[QUEUE_LOCK_HOLDERS] &&
	       move_to_local(domain_queue(c->domain, QUEUE_LOCK_HOLDERS));
}

/*
 * Tries the three kinds of turn that go ahead of the online tier. Returns whether it found a task.
 */
__noinline int dispatch_turn(u32 cpu, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);

	if (has_lock_budget(c, now) && dispatch_lock_holder(c)) {
		c->next_turn = TURN_LOCK_HOLDER;
		return true;
	}
	if (dispatch_overdue(c, true, now))
		return true;
	if (time_before(now, c->next_floor_at))
		return false;
	prepare_queues(c, TIER_BATCH, now);
	if (dispatch_lock_holder(c) || pick_min_vtime(cpu, TIER_BATCH, NULL, now)) {
		c->next_turn = TURN_FLOOR;
		return true;
	}
	c->next_floor_at = now + FLOOR_PERIOD_NS;
	return false;
}
