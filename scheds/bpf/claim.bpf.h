/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finding a CPU for a task. Each CPU publishes what it offers in a mask of its domain, and a
 * waker claims it by clearing its bit atomically.
 *
 * A claim is a hint: the CPU may move on before the task arrives. enqueue settles the matter,
 * under that CPU's run-queue lock, from cpu_ctx.offer. That is why no victim is taken twice.
 */
#pragma once

#include "state.bpf.h"

/* How often, at most, a task on a shared core looks for an idle one. */
#define SEEK_CORE_NS (16 * MS)

u64 domains_offering[OFFER_NOTHING + 1] __attribute__((aligned(64)));

static __always_inline void publish(struct cpu_ctx *c, enum offer offer)
{
	struct domain_ctx *d = domain_of(c);
	enum offer old = c->published;

	c->offer = offer;
	if (offer == OFFER_NOTHING && old == OFFER_NOTHING)
		return;
	if (old != offer) {
		if (READ_ONCE(*AT(d->offers, old)) & c->bit)
			__sync_fetch_and_and(AT(d->offers, old), ~c->bit);
		c->published = offer;
	}
	if (offer != OFFER_NOTHING && !(READ_ONCE(*AT(d->offers, offer)) & c->bit)) {
		/* Using the old value makes this a full barrier, which may_have_missed() relies on.
		 */
		u64 before = __sync_fetch_and_or(AT(d->offers, offer), c->bit);

		if (!(before & c->bit))
			summary_set(AT(domains_offering, offer), c->domain);
	}
}

/* Another class has the CPU, and may keep it for long. */
static __always_inline bool taken_by_real_time(struct task_struct *any_task_there)
{
	struct rq *rq = rq_of(any_task_there);

	return rq->rt.rt_queued || (rq->curr->prio < 0 && !rq->curr->__state);
}

/* Widens a domain's mask to every thread of the cores that it touches. */
static __always_inline u64 whole_cores(u64 mask)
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
static __always_inline u64 closed_to_batch(struct domain_ctx *d)
{
	return smt_exclusive ? whole_cores(READ_ONCE(d->latency)) : 0;
}

/* The CPUs of a domain whose whole core is idle. */
static __always_inline u64 idle_cores(u32 domain)
{
	u64 present = AT(shapes, domain)->present;

	return present &
	       ~whole_cores(present & ~READ_ONCE(AT(domains, domain)->offers[OFFER_IDLE]));
}

/* The BPF prologue may raise the current task's count by one, so that one is not believed. */
static __always_inline bool is_pinned(struct task_struct *p)
{
	return p->nr_cpus_allowed == 1 ||
	       (p->migration_disabled && p->migration_disabled > (p == bpf_get_current_task_btf()));
}

/* Claims one of `candidates` in a domain, trying the CPU with the bit `from` first. */
__noinline s32 claim_in(struct task_struct *p __arg_trusted, u32 domain, enum offer offer,
			u64 candidates, u64 from)
{
	u64 *offers = AT(AT(domains, domain)->offers, offer), best = ~0ULL;

	if (offer == OFFER_IDLE && threads_per_core > 1)
		best = idle_cores(domain);

	while ((candidates &= READ_ONCE(*offers)) && can_loop) {
		u64 pool = candidates & best ?: candidates;
		u64 bit = pool & -from ?: pool;
		s32 cpu;

		bit &= -bit;
		candidates &= ~bit;
		cpu = *AT(AT(shapes, domain)->cpus, ctzll(bit));
		if (bpf_cpumask_test_cpu(cpu, p->cpus_ptr) &&
		    __sync_fetch_and_and(offers, ~bit) & bit)
			return cpu;
	}
	return -1;
}

static __always_inline u64 open_to(struct domain_ctx *d, enum offer offer, enum tier tier)
{
	return READ_ONCE(*AT(d->offers, offer)) & ~(tier == TIER_BATCH ? closed_to_batch(d) : 0);
}

/* A function of its own: inside the loop below, it trips a bug in the verifier of Linux 6.18. */
__noinline s32 claim_offered(struct task_struct *p __arg_trusted, u32 domain, enum offer offer,
			     enum tier tier)
{
	struct domain_ctx *d = AT(domains, domain);
	u64 *summary = AT(domains_offering, offer);

	if (!summary_confirm(summary, domain, READ_ONCE(*AT(d->offers, offer))))
		return -1;
	return claim_in(p, domain, offer, open_to(d, offer, tier), 1);
}

__noinline s32 claim_elsewhere(struct task_struct *p __arg_trusted, u32 home, enum offer offer,
			       enum tier tier)
{
	u64 others = summary_others(AT(domains_offering, offer), home);
	s32 cpu = -1;

	while (cpu < 0 && others && can_loop)
		cpu = claim_offered(p, take_nearest(&others, home), offer, tier);
	return cpu;
}

/* Claims the CPU nearest to `near` that makes this offer and that the task may use. */
static __always_inline s32 claim(struct task_struct *p, struct cpu_ctx *near, enum offer offer,
				 enum tier tier, bool pinned)
{
	u64 candidates = open_to(domain_of(near), offer, tier) & (pinned ? near->bit : ~0ULL);
	s32 cpu = candidates ? claim_in(p, near->domain, offer, candidates, near->bit) : -1;

	/* Displacing a hog is not worth leaving the cache for. */
	if (cpu < 0 && !pinned && offer != OFFER_HOG &&
	    summary_others(AT(domains_offering, offer), near->domain))
		cpu = claim_elsewhere(p, near->domain, offer, tier);
	return cpu;
}

/* The nearest domain with an idle core that the task may use, or -1. */
__noinline s32 domain_with_idle_core(struct task_struct *p __arg_trusted, u32 home)
{
	u64 others = summary_others(&domains_offering[OFFER_IDLE], home);
	u32 domain = home, index;

	while (can_loop) {
		for_each_bit(index, idle_cores(domain)) {
			if (bpf_cpumask_test_cpu(*AT(AT(shapes, domain)->cpus, index), p->cpus_ptr))
				return domain;
		}
		if (!others)
			break;
		domain = take_nearest(&others, home);
	}
	return -1;
}

/* Whether a task that keeps running shares its core while it could have one to itself. */
static __always_inline bool is_crowded(struct task_struct *p, struct cpu_ctx *c, u64 now)
{
	u64 siblings = AT(places, c->id)->core & ~c->bit;

	if (!(siblings & ~READ_ONCE(domain_of(c)->offers[OFFER_IDLE])) ||
	    time_before(now, c->seek_core_at))
		return false;
	/* Siblings look at different times, or both would leave. */
	c->seek_core_at = now + SEEK_CORE_NS + bpf_get_prandom_u32() % SEEK_CORE_NS;
	return !is_pinned(p) && domain_with_idle_core(p, c->domain) >= 0;
}

static __always_inline s32 claim_idle_core(struct task_struct *p, struct cpu_ctx *near)
{
	s32 domain = domain_with_idle_core(p, near->domain);

	return domain < 0 ? -1 : claim_in(p, domain, OFFER_IDLE, idle_cores(domain), near->bit);
}

/* An idle CPU; or else, for a front task, one that runs batch. */
static __always_inline s32 claim_spare(struct task_struct *p, struct cpu_ctx *near, enum tier tier,
				       bool pinned)
{
	s32 cpu = claim(p, near, OFFER_IDLE, tier, pinned);

	return cpu < 0 && tier == TIER_FRONT ? claim(p, near, OFFER_BATCH, tier, pinned) : cpu;
}

/* Makes a spare CPU come for a task that is in a queue. */
static __always_inline void summon(struct task_struct *p, struct cpu_ctx *near, enum tier tier,
				   bool pinned)
{
	s32 cpu = claim_spare(p, near, tier, pinned);

	if (cpu >= 0)
		scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
}

/* With smt_exclusive: clears batch off this core, or lets it back. */
static __always_inline void set_runs_latency(struct cpu_ctx *c, bool latency)
{
	struct domain_ctx *d = domain_of(c);
	u64 siblings, before;
	u32 index;

	if (!smt_exclusive || latency == c->runs_latency)
		return;
	c->runs_latency = latency;
	before = __sync_fetch_and_xor(&d->latency, c->bit);
	siblings = AT(places, c->id)->core & ~c->bit & ~before;
	siblings &= READ_ONCE(d->offers[latency ? OFFER_BATCH : OFFER_IDLE]);
	for_each_bit(index, siblings) {
		u32 cpu = *AT(AT(shapes, c->domain)->cpus, index);

		if (latency || d->waiting[QUEUE_BATCH] || AT(cpus, cpu)->waiting[TIER_BATCH])
			scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
}
