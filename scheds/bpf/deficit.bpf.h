/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Keeps within a group the share that one of its members cannot use.
 *
 * Shares are flat, so by themselves they pass an unused share to the whole machine. A single thread
 * with a high weight, or a throttled cgroup, would then starve its siblings while their parent got
 * far less than its due. Each group therefore tracks its deficit: what its weight entitled it to
 * while one of its tasks was held back, less what it used. The shares of all its members are raised
 * by a factor that doubles with each unit of deficit, until the deficit stops growing.
 *
 * A surplus lowers them in the same way. A group gets one if its tasks sleep while they are ahead
 * of the clock, because they then work off their lead without counting in its load.
 *
 * A group can span CPUs whose clocks run at different rates. A fast clock may mean only that few
 * tasks want that CPU, and a boost that was earned there would let the members that are confined to
 * contended CPUs take those from everyone else. Such a group's deficit is therefore at most its
 * shortfall: what it lacks of its share of the real time that its parent has used. The shortfall is
 * too low if a sibling cannot use its own share, so it bounds no group whose members are all free.
 *
 * Virtual time also misses some of what a group is denied, as when its tasks crowd a domain with a
 * slow clock. A held-back task that may use every CPU could have made up the whole shortfall, so
 * its groups' deficits rise to at least that.
 */
#pragma once

#include "vtime.bpf.h"

/* Run time is added to the groups in batches of at least this, to spare their cache lines. */
#define DEFICIT_CHARGE_MIN_NS MS
#define DEFICIT_SAMPLE_NS (2 * MS)
/* The slack, which raises nothing, is this for each CPU that the group may use and one more. */
#define DEFICIT_SLACK_NS (8 * MS)
/* A unit is the slack, but at least this, or the noise in loads would make boosts overshoot. */
#define DEFICIT_UNIT_MIN_NS (40 * MS)
#define DEFICIT_UNITS_MAX 8
#define SURPLUS_UNITS_MAX 3
/* Each run on spare time takes away an eighth of a deficit. */
#define SPARE_DECAY_SHIFT 3
/* A task that has lately been out of quota is held back by that, and not by its share. */
#define THROTTLED_MEMORY_NS SECOND

struct ended_wait {
	u32 cpu;
	/* How many CPUs the task may use. */
	u32 nr_cpus;
	/* The task runs long before it is due, because others sleep. */
	bool on_spare_time;
};

/* Virtual times that differ by more than this are not from clocks that move together. */
static __always_inline u64 clock_gap_max(void)
{
	return HOG_CREDIT_SLICES * SLICE_NS * nr_online_cpus;
}

/* Whether a confined member has lately run on a CPU that is still busy, with a clock far behind. */
static __always_inline bool has_slower_cpu(struct deficit *d, struct cpu_ctx *c, enum tier tier,
					   u64 now)
{
	struct cpu_ctx *other = AT(cpus, d->slowest_cpu);

	return time_before(now, d->slowest_cpu_at + BOOST_LIFETIME_NS) &&
	       other->state > (tier == TIER_ONLINE ? CPU_STATE_BATCH : CPU_STATE_IDLE) &&
	       time_before(*AT(other->vtime_now, tier) + clock_gap_max(), *AT(c->vtime_now, tier));
}

__noinline int charge_deficits(u32 index, enum tier tier, u64 ran_ns, u32 cpu, bool is_confined)
{
	u64 now = scx_bpf_now();
	struct group_ctx *g;

	for (; index && (g = lookup_group(index)) && can_loop; index = g->parent) {
		struct deficit *d = AT(g->deficit, tier);

		__sync_fetch_and_add(&d->used_ns, ran_ns);
		if (is_confined && index > ROOT_GROUP &&
		    !has_slower_cpu(d, AT(cpus, cpu), tier, now)) {
			d->slowest_cpu = cpu;
			d->slowest_cpu_at = now;
		}
	}
	return 0;
}

/* Linear between the powers of two. */
static __always_inline u64 boost_for(s64 deficit_ns, u64 slack_ns, u64 unit_ns)
{
	u64 size_ns = deficit_ns < 0 ? -deficit_ns : deficit_ns;
	u64 doublings = time_delta(size_ns, slack_ns) * BOOST_ONE / unit_ns;
	u64 factor = (BOOST_ONE + doublings % BOOST_ONE) << doublings / BOOST_ONE;

	return deficit_ns < 0 ? BOOST_ONE * BOOST_ONE / factor : factor;
}

/* Returns how far a counter has grown since the last call. */
static __always_inline u64 growth_since(u64 *seen, u64 *counter)
{
	u64 value = READ_ONCE(*counter);

	return time_delta(value, __sync_lock_test_and_set(seen, value));
}

__noinline int update_deficit(u32 index, struct task_ctx *t, struct ended_wait *wait, u64 now)
{
	struct group_ctx *g = lookup_group(index), *parent;
	u64 weight, used_ns, due_ns, wait_ns, updated_at, gap_ns, advance;
	s64 slack_ns, unit_ns, most_ns, gain_ns;
	struct deficit *d, *above;

	if (!t || !wait || !g || !(parent = lookup_group(g->parent)))
		return 0;
	d = AT(g->deficit, t->tier);
	above = AT(parent->deficit, t->tier);
	updated_at = READ_ONCE(d->updated_at);
	advance = time_delta(t->vtime, READ_ONCE(d->vtime));
	/* How long after the group's last wait had ended this one began. */
	gap_ns = time_delta(t->waiting_since, updated_at);
	if (gap_ns <= BOOST_LIFETIME_NS &&
	    (!advance ||
	     (!wait->on_spare_time && time_before(now, updated_at + DEFICIT_SAMPLE_NS))))
		return g->parent;
	/* CPUs choose at the same tick, and only one of them may account for the interval. */
	if (__sync_val_compare_and_swap(&d->updated_at, updated_at, now) != updated_at)
		return g->parent;
	d->vtime = t->vtime;
	if (gap_ns > BOOST_LIFETIME_NS)
		d->ns = d->shortfall_ns = d->nr_cpus = 0;

	d->nr_cpus = MAX(d->nr_cpus, wait->nr_cpus);
	slack_ns = DEFICIT_SLACK_NS * (d->nr_cpus + 1ULL);
	unit_ns = MAX(slack_ns, (s64)DEFICIT_UNIT_MIN_NS);
	most_ns = DEFICIT_UNITS_MAX * unit_ns;
	wait_ns = time_delta(now, t->waiting_since);
	weight = MAX(*AT(g->load, t->tier) & WEIGHT_MASK, 1);
	d->inv_share =
		member_inv_share(parent, t->tier, above->inv_share ?: INV_SHARE_ONE, weight, now);
	used_ns = growth_since(&d->seen_used_ns, &d->used_ns);
	due_ns = growth_since(&d->seen_parent_used_ns, &above->used_ns) * weight;
	due_ns /= MAX(average_load(parent, t->tier, now), weight);
	gain_ns = MIN(advance, 1ULL << 50) * INV_SHARE_ONE / d->inv_share - used_ns;
	if (gap_ns > LOAD_DECAY_NS) {
		/* It slept or had no rival, and the average loads have forgotten that time. */
		due_ns = used_ns;
		gain_ns = 0;
	} else if (gap_ns > 2 * SLICE_NS) {
		/* It may have slept until this wait began, and is due nothing for that time. */
		due_ns = MIN(due_ns, used_ns + wait_ns);
	}
	d->shortfall_ns = MAX(MIN(d->shortfall_ns + (s64)(due_ns - used_ns), most_ns), 0);

	/* What it used before this wait may have been spare, and is then no surplus. */
	gain_ns = MAX(gain_ns, -(s64)((wait_ns + 2 * SLICE_NS) * nr_online_cpus));
	if (wait->on_spare_time)
		gain_ns = -(MAX(d->ns, 0) >> SPARE_DECAY_SHIFT);
	if (wait->nr_cpus == nr_online_cpus && d->shortfall_ns > unit_ns)
		gain_ns = MAX(gain_ns, d->shortfall_ns - d->ns);
	/* The group could not have used much more than the time for which its task waited. */
	gain_ns = MIN(gain_ns, (s64)(wait_ns + 2 * SLICE_NS));
	if (has_slower_cpu(d, AT(cpus, wait->cpu), t->tier, now))
		most_ns = d->shortfall_ns;
	d->ns = MAX(MIN(d->ns + gain_ns, most_ns), -SURPLUS_UNITS_MAX * unit_ns);
	d->boost = boost_for(d->ns, slack_ns, unit_ns);
	return g->parent;
}

/* Called when a task gets a CPU after a wait in a queue. */
static __always_inline void update_deficits(struct task_struct *p, struct task_ctx *t,
					    struct cpu_ctx *c, u64 now)
{
	u64 soon = *AT(c->vtime_now, t->tier) + HOG_CREDIT_SLICES * vtime_per_slice(p);
	struct ended_wait wait = {
		.cpu = c->id,
		.nr_cpus = MIN(p->nr_cpus_allowed, nr_online_cpus),
		/* The clock will jump to such a task, and that is no share that was denied. */
		.on_spare_time = c->prev_slept && time_after(t->vtime, soon),
	};

	/* A task that was not ahead of the clock has waited for a CPU, and not for its share. */
	if (!time_after(t->vtime, t->enqueue_clock) ||
	    (t->throttled_at && time_before(now, t->throttled_at + THROTTLED_MEMORY_NS)))
		return;
	for (u32 index = t->group; index > ROOT_GROUP && can_loop;) {
		/* Time that one of its own members has left is not spare. It is the group's due. */
		wait.on_spare_time = wait.on_spare_time && !is_within(c->prev_group, index);
		index = update_deficit(index, t, &wait, now);
	}
}
