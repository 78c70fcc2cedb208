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

#include "skip.bpf.h"
#include "task.bpf.h"

/* How often, at most, a task on a shared core looks for an idle one. */
#define CORE_SCAN_INTERVAL_NS (16 * MS)
/* How many CPUs are kicked for one task, if each runs batch that is slow to give way. */
#define KICKS_MAX 3
/* How many hogs a waking task compares itself with. */
#define HOGS_TRIED_MAX 4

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
	u64 reserving = READ_ONCE(d->reserving_mask);

	return reserving ? expand_to_cores(reserving) : 0;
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
 * Whether the task cannot leave its CPU. The BPF prologue adds one to the current task's
 * migration_disabled, except from Linux 6.18 on a kernel without PREEMPT_RCU.
 */
static __always_inline bool is_pinned(struct task_struct *p)
{
	bool prologue_pins = bpf_core_field_exists(p->rcu_blocked_node) ||
			     LINUX_KERNEL_VERSION < KERNEL_VERSION(6, 18, 0);

	return p->nr_cpus_allowed == 1 ||
	       (p->migration_disabled &&
		p->migration_disabled > (prologue_pins && p == bpf_get_current_task_btf()));
}

/* Claims one of `candidates` in a domain, trying the CPU with the bit `from` first. */
__noinline s32 claim_cpu_in_mask(struct task_struct *p __arg_trusted, u32 domain,
				 enum cpu_state state, u64 candidates, u64 from)
{
	u64 *mask = AT(AT(domains, domain)->state_masks, state), best = ~0ULL;

	if (state == CPU_STATE_IDLE && threads_per_core > 1)
		best = idle_core_mask(domain);
	else if (state == CPU_STATE_BATCH)
		best = ~AT(domains, domain)->slow_batch_mask;
	best = candidates & best & ~AT(domain_layouts, domain)->little ?: best;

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
				enum tier tier, u64 among)
{
	u64 others = summary_others(AT(domains_by_state, state), home) & among;
	s32 cpu = -1;

	while (cpu < 0 && others && can_loop)
		cpu = claim_cpu_in_domain(p, pop_nearest_domain(&others, home), state, tier);
	return cpu;
}

/*
 * Claims the CPU nearest to `near` that is in this state and that the task may use, or returns -1.
 * Beyond the domain of `near`, it looks only in those of the mask `among`.
 */
static __always_inline s32 claim_cpu(struct task_struct *p, struct cpu_ctx *near,
				     enum cpu_state state, enum tier tier, bool pinned, u64 among)
{
	u64 candidates =
		claimable_mask(cpu_domain_ctx(near), state, tier) & (pinned ? near->bit : ~0ULL);
	s32 cpu =
		candidates ? claim_cpu_in_mask(p, near->domain, state, candidates, near->bit) : -1;

	if (cpu < 0 && !pinned && summary_others(AT(domains_by_state, state), near->domain) & among)
		cpu = claim_remote_cpu(p, near->domain, state, tier, among);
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

/*
 * Claims an idle CPU. If there is none, an online task claims a CPU that runs batch. It tries both
 * in its own NUMA node before it leaves its memory behind, since the batch task can move instead.
 */
static __always_inline s32 claim_idle_or_batch_cpu(struct task_struct *p, struct cpu_ctx *near,
						   enum tier tier, bool pinned)
{
	u64 node = AT(domain_layouts, near->domain)->same_node;
	s32 cpu = claim_cpu(p, near, CPU_STATE_IDLE, tier, pinned, node);

	if (cpu < 0 && tier == TIER_ONLINE)
		cpu = claim_cpu(p, near, CPU_STATE_BATCH, tier, pinned, node);
	if (cpu >= 0 || pinned || nr_domains == 1)
		return cpu;
	cpu = claim_remote_cpu(p, near->domain, CPU_STATE_IDLE, tier, ~node);
	if (cpu < 0 && tier == TIER_ONLINE)
		cpu = claim_remote_cpu(p, near->domain, CPU_STATE_BATCH, tier, ~node);
	return cpu;
}

/* Preempting a hog gains too little to justify leaving the cache, so this stays in one domain. */
__noinline s32 claim_hog_cpu(struct task_struct *p __arg_trusted, struct task_ctx *t, u32 prev_cpu)
{
	struct cpu_ctx *prev = AT(cpus, prev_cpu);
	u64 hogs = READ_ONCE(cpu_domain_ctx(prev)->state_masks[CPU_STATE_HOG]), yielding = 0;

	for (int i = 0; t && hogs && i < HOGS_TRIED_MAX; i++) {
		u32 index = ctzll(hogs & -prev->bit ?: hogs);
		struct cpu_ctx *c = AT(cpus, *AT(AT(domain_layouts, prev->domain)->cpus, index));

		hogs &= ~(1ULL << index);
		if (may_preempt_hog(t, vtime_on(t, prev, c), c))
			yielding |= 1ULL << index;
	}
	if (!yielding)
		return -1;
	/* The task's affinity may leave only the hogs that it has not been compared with. */
	return claim_cpu_in_mask(p, prev->domain, CPU_STATE_HOG, yielding | hogs, prev->bit);
}

/*
 * Where to start the search for a task whose waker has just passed it data and will now sleep. The
 * task follows the data to the waker's cache, if that has a CPU to spare and is in the same node.
 */
static __always_inline struct cpu_ctx *sync_wakeup_target(struct cpu_ctx *prev, enum tier tier)
{
	struct cpu_ctx *waker = AT(cpus, bpf_get_smp_processor_id());
	u64 other_caches = AT(domain_layouts, prev->domain)->same_node & ~(1ULL << prev->domain);

	return other_caches & 1ULL << waker->domain &&
			       claimable_mask(cpu_domain_ctx(waker), CPU_STATE_IDLE, tier)
		       ? waker
		       : prev;
}

/* Kicks a CPU for a task that is in a queue. Returns whether that CPU may be slow to answer. */
__noinline int kick_one_cpu(struct task_struct *p __arg_trusted, enum tier tier)
{
	s32 cpu = claim_idle_or_batch_cpu(p, task_cpu_ctx(p), tier, is_pinned(p));
	struct cpu_ctx *c = AT(cpus, cpu);
	bool runs_batch = c->state == CPU_STATE_BATCH;

	if (cpu < 0)
		return false;
	/* That CPU may have started to skip the queue while this one was stalled. */
	stop_skipping(p, task_cpu_ctx(p)->domain, tier);
	if (runs_batch)
		start_preemption(c);
	scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	return runs_batch && c->runs_slow_batch;
}

/* A quick test, which spares a busy machine the search for a CPU to kick. */
static __always_inline bool may_have_spare_cpu(struct cpu_ctx *c)
{
	u64 *masks = cpu_domain_ctx(c)->state_masks;

	return READ_ONCE(masks[CPU_STATE_IDLE]) | READ_ONCE(masks[CPU_STATE_BATCH]) |
	       READ_ONCE(domains_by_state[CPU_STATE_IDLE]) |
	       READ_ONCE(domains_by_state[CPU_STATE_BATCH]);
}

/* The first CPU to answer takes the task, and the others go back to their batch. */
static __always_inline void kick_cpus(struct task_struct *p, enum tier tier)
{
	for (int i = 0; i < KICKS_MAX && kick_one_cpu(p, tier); i++)
		;
}

/*
 * Records whether this CPU's task wants the whole core. It kicks the siblings so that they stop
 * running batch, or so that they take it up again.
 */
static __always_inline void set_reserves_core(struct cpu_ctx *c, bool reserves)
{
	struct domain_ctx *d = cpu_domain_ctx(c);
	u64 siblings, before;
	u32 index;

	if (reserves == c->reserves_core)
		return;
	c->reserves_core = reserves;
	before = __sync_fetch_and_xor(&d->reserving_mask, c->bit);
	siblings = AT(cpu_locations, c->id)->core & ~c->bit & ~before;
	siblings &= READ_ONCE(d->state_masks[reserves ? CPU_STATE_BATCH : CPU_STATE_IDLE]);
	for_each_bit(index, siblings) {
		u32 cpu = *AT(AT(domain_layouts, c->domain)->cpus, index);

		if (reserves || d->nr_queued[QUEUE_BATCH] || AT(cpus, cpu)->nr_queued[TIER_BATCH])
			scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
}
