/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Enforces cpu.weight, nice and cpu.idle, which the kernel ignores under sched_ext.
 *
 * The hierarchy is flattened. Each group tracks its load, which is the total weight of the tasks
 * and child groups that compete inside it. At each level, the child on a task's path gets its
 * weight divided by that load. The product over all levels is the task's share of its tier.
 *
 * Settings are read from the kernel's own task_group. That needs no help from the agent and no
 * callback, which Linux 6.12 lacks for most of them.
 */
#pragma once

#include "class.bpf.h"
#include "state.bpf.h"

#define ROOT_GROUP 1
/* Weights are in the fair class's unit, in which cpu.weight 100 and nice 0 are 1024. */
#define SCALE_WEIGHT(cpu_weight) ((cpu_weight) * 1024 / 100)
#define IDLE_WEIGHT 3
#define WEIGHT_BITS 20
#define WEIGHT_MASK ((1 << WEIGHT_BITS) - 1)
#define INV_SHARE_ONE 1024ULL
#define INV_SHARE_MAX (INV_SHARE_ONE << 20)
/* Loads are averaged, so that one sibling's bursts do not make another's cost jump. */
#define LOAD_SAMPLE_NS (2 * MS)
#define LOAD_DECAY_NS (32 * MS)
/* A load of over this many times the average is a surge. */
#define LOAD_SURGE 4
#define BOOST_ONE 64
/* A boost lapses when no task of the group has had to wait for this long. */
#define BOOST_LIFETIME_NS (200 * MS)

/* See deficit.bpf.h. */
struct deficit {
	s64 ns;
	s64 shortfall_ns;
	u64 used_ns;
	/* At the last update: its own and its parent's used_ns, and the virtual and real time. */
	u64 seen_used_ns;
	u64 seen_parent_used_ns;
	u64 vtime;
	u64 updated_at;
	/* That of the group as a whole. */
	u64 inv_share;
	/* The factor on its members' shares, in units of BOOST_ONE. */
	u64 boost;
	/* Of the CPUs that have lately run a confined member, the one with the slowest clock. */
	u64 slowest_cpu_at;
	u32 slowest_cpu;
	/* The most CPUs that one of its held-back tasks could use, since the deficit began. */
	u32 nr_cpus;
};

struct group_ctx {
	/*
	 * For each tier, the load inside the group shifted left by WEIGHT_BITS, with the group's
	 * own weight in the low bits. One atomic add then reveals both whether the group has just
	 * started or stopped competing and what it weighs. That keeps the parent's load exact
	 * without a lock.
	 */
	s64 load[NR_TIERS];
	u64 average_load[NR_TIERS];
	u64 sampled_at[NR_TIERS];
	s64 budget_ns;
	u64 period_end;
	struct deficit deficit[NR_TIERS];
	bool load_surged[NR_TIERS];

	u64 serial __attribute__((aligned(64)));
	u64 cgroup_id;
	u64 quota_ns;
	u64 period_ns;
	u64 burst_ns;
	u64 throttled_at;
	u32 parent;
};

/* Indexed by css id, which the kernel keeps small and reuses only once a group is empty. */
ARRAY_MAP(sched_groups, struct group_ctx, CGROUP_SLOTS);

static __always_inline struct group_ctx *lookup_group(u32 index)
{
	return bpf_map_lookup_elem(&sched_groups, &index);
}

__noinline int is_within(u32 index, u32 ancestor)
{
	struct group_ctx *g;

	while (index > ROOT_GROUP && index != ancestor && (g = lookup_group(index)) && can_loop)
		index = g->parent;
	return index == ancestor;
}

__noinline int add_group_load(u32 index, enum tier tier, s64 change)
{
	struct group_ctx *g;

	while (index && change && (g = lookup_group(index)) && can_loop) {
		s64 before = __sync_fetch_and_add(AT(g->load, tier), change * (1 << WEIGHT_BITS));
		s64 load = before >> WEIGHT_BITS, weight = before & WEIGHT_MASK;

		change = load == 0 ? weight : load + change == 0 ? -weight : 0;
		index = g->parent;
	}
	return 0;
}

/* If another CPU gets in between, the next refresh tries again. */
static __always_inline void set_group_weight(struct group_ctx *g, enum tier tier, s64 weight)
{
	s64 *load = AT(g->load, tier), before = READ_ONCE(*load), old = before & WEIGHT_MASK;

	if (unlikely(old != weight) &&
	    __sync_val_compare_and_swap(load, before, before - old + weight) == before &&
	    before >> WEIGHT_BITS)
		add_group_load(g->parent, tier, weight - old);
}

/* This rounds the gap and not the average, so that a steady load is reached exactly. */
static __always_inline u64 blend_load(u64 average, u64 load, u64 elapsed)
{
	bool rising = load > average;
	u64 gap = rising ? load - average : average - load;

	gap = gap * (LOAD_DECAY_NS - MIN(elapsed, LOAD_DECAY_NS / 4)) / LOAD_DECAY_NS;
	return rising ? load - gap : load + gap;
}

/*
 * Returns the moving average of the load. Only a load above zero is sampled, so that a throttled
 * group resumes with the average that it had.
 */
static __always_inline u64 average_load(struct group_ctx *g, enum tier tier, u64 now)
{
	u64 elapsed = time_delta(now, *AT(g->sampled_at, tier)),
	    *average = AT(g->average_load, tier);
	s64 load;

	if (elapsed >= LOAD_SAMPLE_NS &&
	    (load = READ_ONCE(*AT(g->load, tier)) >> WEIGHT_BITS) > 0) {
		bool *surged = AT(g->load_surged, tier), surges = load > LOAD_SURGE * *average;

		/*
		 * When many tasks arrive at once, the average jumps straight to the new load. It
		 * waits for a second sample, because a kernel worker at nice -20 outweighs them all
		 * for an instant.
		 */
		if (surges && (*surged || elapsed >= LOAD_DECAY_NS))
			*average = load;
		else
			*average = blend_load(*average, surges ? 2 * *average : load, elapsed);
		*surged = surges && *average != load;
		*AT(g->sampled_at, tier) = now;
	}
	return *average;
}

static __always_inline u64 group_boost(struct group_ctx *g, enum tier tier, u64 now)
{
	struct deficit *d = AT(g->deficit, tier);

	return d->boost && time_before(now, d->updated_at + BOOST_LIFETIME_NS) ? d->boost
									       : BOOST_ONE;
}

/* Scales an inverse share by one level of the hierarchy: that of a member with this weight. */
static __always_inline u64 member_inv_share(struct group_ctx *g, enum tier tier, u64 inv_share,
					    u64 weight, u64 now)
{
	u64 load = average_load(g, tier, now);

	inv_share = inv_share * MAX(load, weight) / weight * BOOST_ONE / group_boost(g, tier, now);
	return MIN(MAX(inv_share, 1), INV_SHARE_MAX);
}

/*
 * Returns the group's weight. Sets *sched_idle if cpu.idle was set by someone other than giveway.
 */
static __always_inline u32 group_weight(struct task_group *tg, u64 cgroup_id, bool *sched_idle)
{
	struct label *label;

	if (likely(tg->idle <= 0))
		return MIN(MAX(tg->shares >> 10, 1), WEIGHT_MASK);
	label = bpf_map_lookup_elem(&labels, &cgroup_id);
	if (label && label->cpu_weight)
		return SCALE_WEIGHT(label->cpu_weight) & WEIGHT_MASK;
	*sched_idle = true;
	return IDLE_WEIGHT;
}

/*
 * A task is counted in its groups' loads only once it has had to compete for a CPU. A task that
 * wakes on a free CPU and soon sleeps again therefore never writes to these shared counters.
 */
static __always_inline u64 load_entry_of(struct task_ctx *t)
{
	return (u64)t->group << 32 | (u64)t->tier << 31 | t->weight;
}

static __always_inline void add_task_load(struct task_ctx *t)
{
	u64 entry = load_entry_of(t);

	if (!t->load_entry && !__sync_val_compare_and_swap(&t->load_entry, 0, entry))
		add_group_load(entry >> 32, entry >> 31 & 1, entry & WEIGHT_MASK);
}

static __always_inline void remove_task_load(struct task_ctx *t)
{
	u64 entry;

	if (t->load_entry && (entry = __sync_lock_test_and_set(&t->load_entry, 0)))
		add_group_load(entry >> 32, entry >> 31 & 1, -(s64)(entry & WEIGHT_MASK));
}
