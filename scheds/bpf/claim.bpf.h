/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finds a CPU for a task. Each CPU publishes its state as a bit in one of its domain's masks, and a
 * waker claims the CPU by clearing that bit atomically. The SMT rules are here too, because they
 * work on the same masks.
 *
 * A claim is only a hint, because the CPU may switch tasks before the claimant arrives. enqueue
 * makes the final decision from cpu_ctx.state, under that CPU's run-queue lock. Two wakers
 * therefore never preempt the same victim.
 */
#pragma once

#include "state.bpf.h"

/* How often, at most, a task on a shared core looks for an idle one. */
#define CORE_SCAN_INTERVAL_NS (16 * MS)

u64 domains_by_state[CPU_STATE_BUSY + 1] __attribute__((aligned(64)));

static __always_inline void set_cpu_state(struct cpu_ctx *c, enum cpu_state state)
{
	struct domain_ctx *d = cpu_domain_ctx(c);
	enum cpu_state old = c->published_state;

	c->state = state;
	if (state == CPU_STATE_BUSY && old == CPU_STATE_BUSY)
		return;
	if (old != state) {
		if (READ_ONCE(*AT(d->state_masks, old)) & c->bit)
			__sync_fetch_and_and(AT(d->state_masks, old), ~c->bit);
		c->published_state = state;
	}
	if (state != CPU_STATE_BUSY && !(READ_ONCE(*AT(d->state_masks, state)) & c->bit)) {
		/*
		 * Using the old value makes this a full barrier. may_have_missed_task() relies on
		 * that.
		 */
		u64 before = __sync_fetch_and_or(AT(d->state_masks, state), c->bit);

		if (!(before & c->bit))
			summary_set(AT(domains_by_state, state), c->domain);
	}
}

/* Whether a higher scheduling class has the CPU, which it may keep for a long time. */
static __always_inline bool rt_owns_cpu(struct task_struct *task_on_cpu)
{
	struct rq *rq = rq_of(task_on_cpu);

	return rq->rt.rt_queued || (rq->curr->prio < 0 && !rq->curr->__state);
}

/* Widens a domain's mask to every thread of the cores that it touches. */
static __always_inline u64 expand_to_cores(u64 mask)
{
	if (threads_per_core >= 2)
		mask |= (mask & 0x5555555555555555) << 1 | (mask >> 1 & 0x5555555555555555);
	if (threads_per_core >= 4)
		mask |= (mask & 0x3333333333333333) << 2 | (mask >> 2 & 0x3333333333333333);
	if (threads_per_core >= 8)
		mask |= (mask & 0x0f0f0f0f0f0f0f0f) << 4 | (mask >> 4 & 0x0f0f0f0f0f0f0f0f);
	return mask;
}

/* The CPUs of a domain that must not run batch. */
static __always_inline u64 batch_excluded_mask(struct domain_ctx *d)
{
	return smt_exclusive ? expand_to_cores(READ_ONCE(d->latency_mask)) : 0;
}

/* The CPUs of a domain whose whole core is idle. */
static __always_inline u64 idle_core_mask(u32 domain)
{
	u64 present = AT(domain_layouts, domain)->present;

	return present &
	       ~expand_to_cores(present &
				~READ_ONCE(AT(domains, domain)->state_masks[CPU_STATE_IDLE]));
}

/*
 * Whether the task cannot leave its CPU. The BPF prologue may add one to the current task's
 * migration_disabled, so that task counts as pinned only if the value is above one.
 */
static __always_inline bool is_pinned(struct task_struct *p)
{
	return p->nr_cpus_allowed == 1 ||
	       (p->migration_disabled && p->migration_disabled > (p == bpf_get_current_task_btf()));
}

/* Claims one of `candidates` in a domain, trying the CPU with the bit `from` first. */
__noinline s32 claim_cpu_in_mask(struct task_struct *p __arg_trusted, u32 domain,
				 enum cpu_state state, u64 candidates, u64 from)
{
	u64 *mask = AT(AT(domains, domain)->state_masks, state), best = ~0ULL;

	if (state == CPU_STATE_IDLE && threads_per_core > 1)
		best = idle_core_mask(domain);

	while ((candidates &= READ_ONCE(*mask)) && can_loop) {
		u64 pool = candidates & best ?: candidates;
		u64 bit = pool & -from ?: pool;
		s32 cpu;

		bit &= -bit;
		candidates &= ~bit;
		cpu = *AT(AT(domain_layouts, domain)->cpus, ctzll(bit));
		if (bpf_cpumask_test_cpu(cpu, p->cpus_ptr) &&
		    __sync_fetch_and_and(mask, ~bit) & bit)
			return cpu;
	}
	return -1;
}

static __always_inline u64 claimable_mask(struct domain_ctx *d, enum cpu_state state,
					  enum tier tier)
{
	return READ_ONCE(*AT(d->state_masks, state)) &
	       ~(tier == TIER_BATCH ? batch_excluded_mask(d) : 0);
}

/* This is not inlined, because inside the loop below it trips a verifier bug in Linux 6.18. */
__noinline s32 claim_cpu_in_domain(struct task_struct *p __arg_trusted, u32 domain,
				   enum cpu_state state, enum tier tier)
{
	struct domain_ctx *d = AT(domains, domain);
	u64 *summary = AT(domains_by_state, state);

	if (!summary_test_or_clear(summary, domain, READ_ONCE(*AT(d->state_masks, state))))
		return -1;
	return claim_cpu_in_mask(p, domain, state, claimable_mask(d, state, tier), 1);
}

__noinline s32 claim_remote_cpu(struct task_struct *p __arg_trusted, u32 home, enum cpu_state state,
				enum tier tier)
{
	u64 others = summary_others(AT(domains_by_state, state), home);
	s32 cpu = -1;

	while (cpu < 0 && others && can_loop)
		cpu = claim_cpu_in_domain(p, pop_nearest_domain(&others, home), state, tier);
	return cpu;
}

/*
 * Claims the CPU nearest to `near` that is in this state and that the task may use, or returns -1.
 */
static __always_inline s32 claim_cpu(struct task_struct *p, struct cpu_ctx *near,
				     enum cpu_state state, enum tier tier, bool pinned)
{
	u64 candidates =
		claimable_mask(cpu_domain_ctx(near), state, tier) & (pinned ? near->bit : ~0ULL);
	s32 cpu =
		candidates ? claim_cpu_in_mask(p, near->domain, state, candidates, near->bit) : -1;

	/* Preempting a hog does not gain enough to justify leaving the cache. */
	if (cpu < 0 && !pinned && state != CPU_STATE_HOG &&
	    summary_others(AT(domains_by_state, state), near->domain))
		cpu = claim_remote_cpu(p, near->domain, state, tier);
	return cpu;
}

/* The nearest domain with an idle core that the task may use, or -1. */
__noinline s32 find_idle_core_domain(struct task_struct *p __arg_trusted, u32 home)
{
	u64 others = summary_others(&domains_by_state[CPU_STATE_IDLE], home);
	u32 domain = home, index;

	while (can_loop) {
		for_each_bit(index, idle_core_mask(domain)) {
			if (bpf_cpumask_test_cpu(*AT(AT(domain_layouts, domain)->cpus, index),
						 p->cpus_ptr))
				return domain;
		}
		if (!others)
			break;
		domain = pop_nearest_domain(&others, home);
	}
	return -1;
}

/* Whether a running task shares its core with a busy sibling while a whole core is idle. */
static __always_inline bool should_move_to_idle_core(struct task_struct *p, struct cpu_ctx *c,
						     u64 now)
{
	u64 siblings = AT(cpu_locations, c->id)->core & ~c->bit;

	if (!(siblings & ~READ_ONCE(cpu_domain_ctx(c)->state_masks[CPU_STATE_IDLE])) ||
	    time_before(now, c->next_core_scan_at))
		return false;
	/* The jitter makes siblings check at different times. Otherwise both would leave. */
	c->next_core_scan_at =
		now + CORE_SCAN_INTERVAL_NS + bpf_get_prandom_u32() % CORE_SCAN_INTERVAL_NS;
	return !is_pinned(p) && find_idle_core_domain(p, c->domain) >= 0;
}

static __always_inline s32 claim_idle_core(struct task_struct *p, struct cpu_ctx *near)
{
	s32 domain = find_idle_core_domain(p, near->domain);

	return domain < 0 ? -1
			  : claim_cpu_in_mask(p, domain, CPU_STATE_IDLE, idle_core_mask(domain),
					      near->bit);
}

/* Claims an idle CPU. If there is none, an online task claims a CPU that runs batch. */
static __always_inline s32 claim_idle_or_batch_cpu(struct task_struct *p, struct cpu_ctx *near,
						   enum tier tier, bool pinned)
{
	s32 cpu = claim_cpu(p, near, CPU_STATE_IDLE, tier, pinned);

	return cpu < 0 && tier == TIER_ONLINE ? claim_cpu(p, near, CPU_STATE_BATCH, tier, pinned)
					      : cpu;
}

/* Claims a CPU for a task that is in a queue, and kicks it so that it dispatches. */
static __always_inline void kick_cpu(struct task_struct *p, struct cpu_ctx *near, enum tier tier,
				     bool pinned)
{
	s32 cpu = claim_idle_or_batch_cpu(p, near, tier, pinned);

	if (cpu >= 0)
		scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
}

/*
 * With smt_exclusive, records whether this CPU runs a latency task. It kicks the siblings so that
 * they stop running batch, or so that they take it up again.
 */
static __always_inline void set_runs_latency(struct cpu_ctx *c, bool latency)
{
	struct domain_ctx *d = cpu_domain_ctx(c);
	u64 siblings, before;
	u32 index;

	if (!smt_exclusive || latency == c->runs_latency)
		return;
	c->runs_latency = latency;
	before = __sync_fetch_and_xor(&d->latency_mask, c->bit);
	siblings = AT(cpu_locations, c->id)->core & ~c->bit & ~before;
	siblings &= READ_ONCE(d->state_masks[latency ? CPU_STATE_BATCH : CPU_STATE_IDLE]);
	for_each_bit(index, siblings) {
		u32 cpu = *AT(AT(domain_layouts, c->domain)->cpus, index);

		if (latency || d->nr_queued[QUEUE_BATCH] || AT(cpus, cpu)->nr_queued[TIER_BATCH])
			scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
}
