/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Per-task accounting. The first half computes and caches a task's class, its share and whether it
 * has a quota. The second half charges its run time to virtual time, cpu.max, the batch floor and
 * the lock budget.
 */
#pragma once

#include "bandwidth.bpf.h"
#include "deficit.bpf.h"
#include "preempt.bpf.h"
#include "vtime.bpf.h"

#define SCHED_IDLE 5
#define SIGNAL_GROUP_EXIT 4
/* A changed weight, limit or nice value is noticed within this. */
#define REFRESH_INTERVAL_NS (8 * MS)
/* Batch gets one part in FLOOR_RATIO of each CPU, whatever else wants it. */
#define FLOOR_RATIO 100
#define FLOOR_TURN_NS (500 * US)
#define FLOOR_PERIOD_NS (FLOOR_RATIO * FLOOR_TURN_NS)
/*
 * Lock holders get up to one part in LOCK_RATIO of each CPU. Unused budget accumulates for at most
 * LOCK_BUDGET_WINDOW_NS.
 */
#define LOCK_RATIO 50
#define LOCK_BUDGET_WINDOW_NS (500 * MS)

/* When a batch task was last refreshed, to the second. */
u64 batch_seen_at __attribute__((aligned(64)));

/* A walk from a task's group to the root. */
struct group_walk {
	struct task_group *group;
	/* The weight with which the child on the task's path competes inside `group`. */
	u64 weight;
	u64 inv_share;
	bool has_quota;
	bool sched_idle;
	bool has_surplus;
};

/* Brings one group up to date, and moves on to its parent. Returns false at the root. */
__noinline int group_walk_step(struct group_walk *walk, enum tier tier, u64 now)
{
	struct task_group *tg, *parent;
	struct group_ctx *g;

	if (!walk)
		return false;
	tg = bpf_core_cast(walk->group, struct task_group);
	parent = bpf_core_cast(tg->parent, struct task_group);
	if (!(g = lookup_group(tg->css.id))) {
		/* Unload, so that the fair class enforces the settings that cannot be tracked. */
		scx_bpf_exit(0, "more than %d cgroups use the CPU controller", MAX_CGROUPS);
		return false;
	}
	if (unlikely(g->serial != tg->css.serial_nr)) {
		g->parent = parent->css.id;
		g->cgroup_id = tg->css.cgroup->kn->id;
		g->quota_ns = 0;
		g->average_load[TIER_ONLINE] = g->average_load[TIER_BATCH] = 0;
		g->deficit[TIER_ONLINE].updated_at = g->deficit[TIER_BATCH].updated_at = 0;
		WRITE_ONCE(g->serial, tg->css.serial_nr);
	}
	walk->inv_share = member_inv_share(g, tier, walk->inv_share, walk->weight, now);
	walk->has_surplus |= group_boost(g, tier, now) < BOOST_ONE;
	if (!g->parent)
		return false;
	walk->weight = group_weight(tg, g->cgroup_id, &walk->sched_idle);
	set_group_weight(g, tier, walk->weight);
	walk->has_quota |= update_bandwidth(g, tg, now);
	walk->group = parent;
	return true;
}

static __always_inline void update_task_share(struct task_struct *p, struct task_ctx *t,
					      enum tier tier, u64 now)
{
	struct task_group *tg = bpf_core_cast(p->sched_task_group, struct task_group);
	struct group_walk walk = {.inv_share = INV_SHARE_ONE,
				  .sched_idle = p->policy == SCHED_IDLE};

	/* An autogroup is no cgroup, and its tasks belong to the root. */
	if (!tg->css.cgroup)
		tg = bpf_core_cast(tg->parent, struct task_group);
	walk.group = tg;
	walk.weight = walk.sched_idle ? IDLE_WEIGHT : SCALE_WEIGHT(p->scx.weight);
	t->group = tg->css.id;
	t->weight = walk.weight;
	while (group_walk_step(&walk, tier, now) && can_loop)
		;
	t->inv_share = walk.inv_share;
	t->has_quota = walk.has_quota;
	t->is_dying = p->flags & PF_EXITING || p->signal->flags & SIGNAL_GROUP_EXIT;
	t->sched_idle = walk.sched_idle;
	t->has_surplus = walk.has_surplus;
}

__noinline int refresh_task(struct task_struct *p __arg_trusted, struct task_ctx *t, u64 now)
{
	u64 generation = label_generation;
	struct label *label = is_kernel_thread(p) ? NULL : nearest_label(cgroup_of(p));
	enum qos_class class = label && !label->is_boosted ? label->class : CLASS_NORMAL;
	enum tier tier = class == CLASS_BATCH ? TIER_BATCH : TIER_ONLINE;

	if (!t)
		return 0;
	t->css_set = (u64)p->cgroups;
	t->task_group = (u64)p->sched_task_group;
	t->label_generation = generation;
	t->refreshed_at = now;
	t->class = class;
	t->tier = tier;
	t->wants_core = threads_per_core > 1 && label && class == CLASS_LATENCY &&
			(smt_exclusive || label->smt_exclusive);
	update_task_share(p, t, tier, now);
	if (t->load_entry != load_entry_of(t))
		remove_task_load(t);
	if (tier == TIER_BATCH && time_delta(now, batch_seen_at) > SECOND)
		batch_seen_at = now;
	return 0;
}

static __always_inline bool moved_or_relabelled(struct task_struct *p, struct task_ctx *t)
{
	return t->css_set != (u64)p->cgroups || t->task_group != (u64)p->sched_task_group ||
	       t->label_generation != label_generation;
}

static __always_inline void refresh_task_if_stale(struct task_struct *p, struct task_ctx *t,
						  u64 now)
{
	if (unlikely(time_after(now, t->refreshed_at + REFRESH_INTERVAL_NS) ||
		     moved_or_relabelled(p, t)))
		refresh_task(p, t, now);
}

static __always_inline void spend_lock_budget(struct cpu_ctx *c, u64 ns, u64 now)
{
	c->lock_budget_full_at = MAX(c->lock_budget_full_at, now) + ns * LOCK_RATIO;
}

static __always_inline bool has_lock_budget(struct cpu_ctx *c, u64 now)
{
	return c->lock_budget_full_at < now + LOCK_BUDGET_WINDOW_NS;
}

static __always_inline void charge_runtime(struct task_struct *p, struct task_ctx *t,
					   struct cpu_ctx *c)
{
	u64 total = p->se.sum_exec_runtime, ran = total - t->charged_ns, now;

	t->charged_ns = total;
	charge_vtime(p, t, c, ran);
	c->busy_ns += ran;
	if ((t->pending_deficit_ns += ran) >= DEFICIT_CHARGE_MIN_NS || p->flags & PF_EXITING) {
		charge_deficits(t->group, t->tier, t->pending_deficit_ns, c->id,
				p->nr_cpus_allowed < nr_online_cpus);
		t->pending_deficit_ns = 0;
	}
	if (likely(t->tier == TIER_ONLINE && !t->has_quota))
		return;

	now = scx_bpf_now();
	if (t->tier == TIER_BATCH) {
		finish_preemption(t, c);
		/*
		 * Running batch postpones the floor. A floor turn that overran, for example in a
		 * long system call, postpones it in proportion, by up to a second.
		 */
		c->next_floor_at = MIN(MAX(c->next_floor_at, now - ran) + ran * FLOOR_RATIO,
				       now + (c->turn == TURN_FLOOR ? SECOND : FLOOR_PERIOD_NS));
	}
	if (c->turn == TURN_LOCK_HOLDER)
		spend_lock_budget(c, ran, now);
	if (t->has_quota && (t->pending_quota_ns += ran) >= QUOTA_CHARGE_MIN_NS) {
		charge_quota(t->group, t->pending_quota_ns, now);
		t->pending_quota_ns = 0;
	}
}

/* The fast path for a brief run that ends in sleep. Returns false if it does not apply. */
static __always_inline bool charge_runtime_fast(struct task_struct *p, struct task_ctx *t,
						struct cpu_ctx *c)
{
	u64 ran = p->se.sum_exec_runtime - t->charged_ns;

	if (t->tier | t->has_quota | t->blocked_on | t->load_entry | t->since_wakeup_ns ||
	    ran >= SLICE_NS)
		return false;
	t->charged_ns += ran;
	t->was_hog = false;
	c->busy_ns += ran;
	t->vtime += charge_wakeup_vtime(p, t, &c->vtime_now[TIER_ONLINE], ran);
	return true;
}

/*
 * The fast paths apply to the usual case: an online task that has no quota, is in no queue and is
 * not waiting for a lock.
 */
static __always_inline bool fast_path_ok(struct task_ctx *t)
{
	return !(t->tier | t->has_quota | t->queue | t->waiter_bit);
}

static __always_inline bool is_hog(struct task_ctx *t)
{
	return t->since_wakeup_ns >= SLICE_NS || t->sched_idle;
}

/*
 * A hog yields to an online task that has just woken, ran briefly last time, and has not had more
 * than its share. It also yields to one that would end a whole slice before the hog has ended half
 * of its own, in virtual time.
 */
static __always_inline bool may_preempt_hog(struct task_ctx *t, u64 vtime, struct cpu_ctx *c)
{
	u64 vtime_now = c->vtime_now[TIER_ONLINE];

	if (t->tier != TIER_ONLINE || t->since_wakeup_ns || t->sched_idle)
		return false;
	if (!t->was_hog && time_before_eq(vtime, vtime_now))
		return true;
	return 2 * t->inv_share < c->hog_inv_share &&
	       time_before(vtime + slice_vtime(t->inv_share),
			   vtime_now + slice_vtime(c->hog_inv_share) / 2);
}
