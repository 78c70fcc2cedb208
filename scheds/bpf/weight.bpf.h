/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * cpu.weight, nice and cpu.idle.
 *
 * The hierarchy is flattened. Each group knows the weight that contends inside it, so a task's
 * share of its tier is the product, up the hierarchy, of its branch's weight over that load. Its
 * virtual time advances by run time over share, and the lowest virtual time runs first.
 *
 * Settings are read from the kernel's own task_group. That needs no callback, which 6.12 lacks
 * for most of them, and no help from the agent.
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

struct group_ctx {
	/*
	 * For each tier: the contending weight inside, shifted left, beside the group's own. One
	 * atomic add then tells both whether the group has just started or stopped contending and
	 * what it weighs, which keeps its parent's load exact without a lock.
	 */
	s64 load[NR_TIERS];
	u64 average_load[NR_TIERS];
	u64 sampled_at[NR_TIERS];
	s64 budget_ns;
	u64 period_end;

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

/* The load while there is any, so that a throttled group wakes up to the one that it had. */
static __always_inline u64 average_load(struct group_ctx *g, enum tier tier, u64 now)
{
	u64 elapsed = time_delta(now, *AT(g->sampled_at, tier)),
	    *average = AT(g->average_load, tier);
	s64 load;

	if (elapsed >= LOAD_SAMPLE_NS &&
	    (load = READ_ONCE(*AT(g->load, tier)) >> WEIGHT_BITS) > 0) {
		bool rising = load > *average;
		/* The gap is what is rounded, so that a steady load is reached exactly. */
		u64 gap = rising ? load - *average : *average - load;

		gap = gap * (LOAD_DECAY_NS - MIN(elapsed, LOAD_DECAY_NS / 4)) / LOAD_DECAY_NS;
		/* A crowd that has just arrived is charged as one at once. */
		*average = load > 4 * *average ? load : rising ? load - gap : load + gap;
		*AT(g->sampled_at, tier) = now;
	}
	return *average;
}

/* Returns the group's weight, and sets *meek if someone other than giveway made it idle. */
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
 * A task is counted in its groups' loads only once it has had to compete. One that wakes on a
 * spare CPU and soon sleeps again writes to nothing that other CPUs share.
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
