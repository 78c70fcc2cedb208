/* SPDX-License-Identifier: GPL-2.0-only */
/* Choosing what a CPU runs next, and starting it. */
#pragma once

#include "queue.bpf.h"
#include "speed.bpf.h"

#define SHORTEST_TURN_NS (100 * US)
#define LOCK_TURN_NS (500 * US)
/* Overdue turns are spaced out, unless the watchdog is getting close. */
#define OVERDUE_SPACING_NS (4 * MS)
#define URGENT_NS (18 * SECOND)
/* How often a busy CPU compares its queue with another domain's. */
#define BALANCE_NS (12 * MS)
/* How long after being counted a task may still be on its way into a queue. */
#define IN_FLIGHT_NS (500 * US)
#define LOOK_AGAIN_NS (20 * US)
/* What keeps arriving may be for other CPUs only, so a CPU looks again only so often in a row. */
#define SECOND_LOOKS_MAX 2

static __always_inline bool just_arrived(struct domain_ctx *d, enum tier tier, u64 now)
{
	return READ_ONCE(*AT(d->waiting, tier)) && time_before(now, d->arrived_at + IN_FLIGHT_NS);
}

/*
 * Whether a CPU that has just published an offer may have missed a task. The kernel inserts a
 * task after enqueue returns, so enqueue can find no CPU just as this one finds no task. But
 * enqueue counts the task before it looks, and a CPU publishes before it calls this.
 */
static __always_inline bool may_have_missed(struct cpu_ctx *c, enum tier tier, u64 now)
{
	u32 domain;

	if (READ_ONCE(*AT(c->waiting, tier)) || just_arrived(domain_of(c), tier, now))
		return true;
	for_each_bit(domain, summary_others(AT(domains_waiting, tier), c->domain)) {
		if (just_arrived(AT(domains, domain), tier, now))
			return true;
	}
	return false;
}

static __always_inline bool look_again(struct cpu_ctx *c, bool for_batch_too, u64 now)
{
	bool again = c->second_looks < SECOND_LOOKS_MAX &&
		     (may_have_missed(c, TIER_FRONT, now) ||
		      (for_batch_too && may_have_missed(c, TIER_BATCH, now)));

	c->second_looks = again ? c->second_looks + 1 : 0;
	return again;
}

static __always_inline void go_idle(struct cpu_ctx *c, bool open_to_batch, u64 now)
{
	c->has_successor = false;
	c->alarm_set = false;
	/* From Linux 7.0, a CPU also dispatches between the slices of a real-time task. */
	if (taken_by_real_time(bpf_get_current_task_btf())) {
		publish(c, OFFER_NOTHING);
		return;
	}
	publish(c, OFFER_IDLE);
	if (open_to_batch)
		c->floor_at = now + FLOOR_PERIOD_NS;
	if (look_again(c, open_to_batch, now) || domain_of(c)->chores)
		set_alarm(c, LOOK_AGAIN_NS);
}

/* On a nohz_full CPU, no tick may come to end the slice. */
static __always_inline void time_slice(struct cpu_ctx *c)
{
	if (some_tickless && AT(places, c->id)->tickless)
		set_alarm(c, SLICE_NS);
}

/* Returns when the slice must end early, or 0. */
__noinline long short_slice(struct task_ctx *t, u32 cpu, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	s64 budget;

	if (!t)
		return 0;
	switch (c->turn) {
	case TURN_OVERDUE:
		count(c, DECIDED_OVERDUE_TURN);
		return SHORTEST_TURN_NS;
	case TURN_LOCK_HOLDER:
		count(c, DECIDED_LOCK_HOLDER_TURN);
		return LOCK_TURN_NS;
	case TURN_FLOOR:
		count(c, DECIDED_FLOOR_TURN);
		return FLOOR_TURN_NS;
	default:
		break;
	}
	if (t->tier == TIER_BATCH &&
	    (closed_to_batch(domain_of(c)) & c->bit || look_again(c, false, now)))
		return LOOK_AGAIN_NS;
	budget = budget_of(t, now);
	return budget < (s64)(2 * SLICE_NS) ? MAX(budget, (s64)SHORTEST_TURN_NS) : 0;
}

/* A task starts a slice: after a switch, or straight after its last one. */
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
	c->has_successor = false;
	c->alarm_set = false;
	if (turn <= TURN_FLOOR)
		serve_vtime(t, c, t->tier, credit_of(p, t));
	publish(c, turn			   ? OFFER_NOTHING
		   : t->tier == TIER_BATCH ? OFFER_BATCH
		   : is_hog(t)		   ? OFFER_HOG
					   : OFFER_NOTHING);
	set_runs_latency(c, t->class == CLASS_LATENCY);
	adjust_speed(c, t, now);
	if (unlikely(turn || t->limited || t->tier == TIER_BATCH) &&
	    (ends_after = short_slice(t, c->id, now)))
		set_alarm(c, ends_after);
	else
		time_slice(c);
}

/* What begin_slice comes to for a plain task that is no hog and has no turn. */
static __always_inline void begin_plain_slice(struct task_struct *p, struct task_ctx *t,
					      struct cpu_ctx *c)
{
	/* It has woken and come straight here, so the time at which it did is near enough. */
	u64 now = t->waiting_since;

	t->waiting_since = 0;
	c->turn = TURN_NONE;
	c->has_successor = false;
	c->alarm_set = false;
	serve_vtime(t, c, TIER_FRONT, slice_of_vtime(p));
	publish(c, OFFER_NOTHING);
	set_runs_latency(c, t->class == CLASS_LATENCY);
	adjust_speed(c, t, now);
	time_slice(c);
}

struct choice {
	u32 queue;
	u64 key;
	u64 keyed_at;
};

/* Prefers a queue if the first task in it that this CPU may run is `margin` ahead. */
__noinline int consider(struct choice *best, u32 queue, u64 margin, u32 cpu)
{
	struct task_struct *p;

	if (!best)
		return 0;
	bpf_for_each(scx_dsq, p, queue, 0) {
		u64 key = p->scx.dsq_vtime + margin;
		struct task_ctx *t;

		if (!bpf_cpumask_test_cpu(cpu, p->cpus_ptr))
			continue;
		if ((!best->queue || time_before(key, best->key)) && (t = ctx_of(p)))
			*best = (struct choice){queue, key, t->keyed_at};
		break;
	}
	return 0;
}

/* Whether a queue has tasks, once those at its head that have run out of budget are gone. */
static __always_inline bool has_tasks(u32 queue, u32 *length, u64 now)
{
	if (!READ_ONCE(*length))
		return false;
	if (unlikely(time_before(now, throttling_until)))
		sort_out(queue, HEAD_OF_QUEUE, now);
	return true;
}

static __always_inline bool take_from(u32 queue)
{
	return scx_bpf_dsq_move_to_local(queue, 0);
}

__noinline int steal(u32 cpu, enum tier tier, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	u64 *summary = AT(domains_waiting, tier), others = summary_others(summary, c->domain);

	while (others && can_loop) {
		u32 domain = take_nearest(&others, c->domain), queue = domain_queue(domain, tier);
		u32 *length = AT(AT(domains, domain)->waiting, tier);

		if (summary_confirm(summary, domain, READ_ONCE(*length)) &&
		    has_tasks(queue, length, now) && take_from(queue)) {
			count(c, DECIDED_STEAL);
			return true;
		}
	}
	return false;
}

/* Weights hold across domains because each CPU now and then serves another that lags. */
static __always_inline void consider_neighbour(struct choice *best, struct cpu_ctx *c,
					       enum tier tier, u64 now)
{
	u64 others = summary_others(AT(domains_waiting, tier), c->domain), margin;
	u32 domain;

	if (!others || time_before(now, c->balance_at))
		return;
	domain = ctzll(others & -(2ULL << c->balanced_with) ?: others);
	c->balanced_with = domain;
	c->balance_at = now + BALANCE_NS;
	/* Leaving a cache costs something, and leaving a NUMA node more. */
	margin = SLICE_NS * nr_online_cpus / 2;
	if (!(AT(shapes, c->domain)->same_node & 1ULL << domain))
		margin *= 2;
	if (has_tasks(domain_queue(domain, tier), AT(AT(domains, domain)->waiting, tier), now))
		consider(best, domain_queue(domain, tier), margin, c->id);
}

enum outcome {
	FOUND_NOTHING,
	FOUND_TASK,
	FOUND_INCUMBENT,
};

/* The lowest virtual time among the CPU's queue, the domain's and the task now running, if any. */
__noinline int pick_fairly(u32 cpu, enum tier tier, struct task_ctx *incumbent, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	u32 own = cpu_queue(cpu, tier), shared = domain_queue(c->domain, tier);
	bool in_own = has_tasks(own, AT(c->waiting, tier), now);
	bool in_shared = has_tasks(shared, AT(domain_of(c)->waiting, tier), now);
	struct choice best = {};

	if (in_own)
		consider(&best, own, 0, cpu);
	if (in_shared)
		consider(&best, shared, 0, cpu);
	if (best.queue || incumbent)
		consider_neighbour(&best, c, tier, now);

	if (incumbent && best.queue && !c->yielded) {
		raise_to(&incumbent->vtime,
			 best.keyed_at - HOG_CREDIT_SLICES * SLICE_NS * nr_online_cpus);
		if (time_before_eq(incumbent->vtime, best.key))
			return FOUND_INCUMBENT;
	}
	if ((best.queue && take_from(best.queue)) || (in_own && take_from(own)) ||
	    (in_shared && take_from(shared)))
		return FOUND_TASK;
	return incumbent ? FOUND_INCUMBENT : FOUND_NOTHING;
}

static __always_inline enum outcome pick(struct cpu_ctx *c, enum tier tier,
					 struct task_ctx *running, u64 now)
{
	struct task_ctx *incumbent = running && running->tier == tier ? running : NULL;
	u32 *in_own = AT(c->waiting, tier), *in_shared = AT(domain_of(c)->waiting, tier);
	u32 own = cpu_queue(c->id, tier), shared = domain_queue(c->domain, tier);
	bool others = summary_others(AT(domains_waiting, tier), c->domain);
	enum outcome outcome;

	/* With one candidate there is nothing to compare. */
	if (incumbent || (*in_own && *in_shared) || (others && time_after(now, c->balance_at)))
		outcome = pick_fairly(c->id, tier, incumbent, now);
	else
		outcome = (has_tasks(own, in_own, now) && take_from(own)) ||
			  (has_tasks(shared, in_shared, now) && take_from(shared));
	return outcome ?: others && steal(c->id, tier, now);
}

static __always_inline bool take_overdue(struct cpu_ctx *c, bool spaced, u64 now)
{
	u32 queue = domain_queue(c->domain, QUEUE_OVERDUE);
	struct choice oldest = {};

	if (!domain_of(c)->waiting[QUEUE_OVERDUE])
		return false;
	if (spaced && time_before(now, c->overdue_at)) {
		consider(&oldest, queue, 0, c->id);
		if (!oldest.queue || time_before(now, oldest.key + URGENT_NS))
			return false;
	}
	if (!take_from(queue))
		return false;
	c->overdue_at = now + OVERDUE_SPACING_NS;
	c->next_turn = TURN_OVERDUE;
	return true;
}

static __always_inline bool take_lock_holder(struct cpu_ctx *c)
{
	return domain_of(c)->waiting[QUEUE_LOCK_HOLDERS] &&
	       take_from(domain_queue(c->domain, QUEUE_LOCK_HOLDERS));
}

/* The three ways past the front tier. Returns whether one of them has filled the CPU. */
__noinline int grant_turn(u32 cpu, u64 now)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	struct domain_ctx *d = domain_of(c);

	if (has_lock_budget(c, now) && take_lock_holder(c)) {
		c->next_turn = TURN_LOCK_HOLDER;
		return true;
	}
	if (take_overdue(c, true, now))
		return true;
	if (time_before(now, c->floor_at))
		return false;
	if (take_lock_holder(c) || ((c->waiting[TIER_BATCH] || d->waiting[QUEUE_BATCH]) &&
				    pick_fairly(cpu, TIER_BATCH, NULL, now))) {
		c->next_turn = TURN_FLOOR;
		return true;
	}
	c->floor_at = now + FLOOR_PERIOD_NS;
	return false;
}
