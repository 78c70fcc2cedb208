/* SPDX-License-Identifier: GPL-2.0-only */
/* The scheduler's state: for each task, each CPU and each domain. */
#pragma once

#include "base.bpf.h"

/* Slices end at the first tick after this. Anything shorter takes an alarm. */
#define SLICE_NS (3 * MS)

/* A CPU serves the batch tier only when it has nothing from the front tier. */
enum tier {
	TIER_ONLINE, /* latency and normal */
	TIER_BATCH,
	NR_TIERS,
};

/* What a CPU is doing, from the point of view of a task that wants it. */
enum cpu_state {
	CPU_STATE_IDLE,
	CPU_STATE_BATCH,
	/* A front task that has used a whole slice, or has asked to be last. */
	CPU_STATE_HOG,
	CPU_STATE_BUSY,
};

/* A short run that is granted out of order, and that nothing preempts. */
enum turn {
	TURN_NONE,
	TURN_FLOOR,
	TURN_OVERDUE,
	TURN_LOCK_HOLDER,
};

/* Each domain has one queue of each kind. A CPU has the first two, for pinned tasks. */
enum queue_kind {
	QUEUE_ONLINE = TIER_ONLINE,
	QUEUE_BATCH = TIER_BATCH,
	QUEUE_THROTTLED,
	QUEUE_OVERDUE,
	QUEUE_LOCK_HOLDERS,
	NR_QUEUE_KINDS,
	QUEUE_KIND_SLOTS = 8,
};

struct task_ctx {
	/* What the cached fields below were worked out from, and when. */
	u64 css_set;
	u64 task_group;
	u64 label_generation;
	u64 refreshed_at;

	enum qos_class class;
	enum tier tier;
	u32 group;
	u32 weight;
	/* Virtual time per unit of run time: 1 / its share of the tier, times COST_ONE. */
	u64 inv_share;
	bool has_quota;
	/* SCHED_IDLE, or under a cpu.idle that is not giveway's. */
	bool sched_idle;

	/* Whether the run before its last sleep was a whole slice or more. */
	bool was_hog;
	/* The queue whose count includes it, or 0. */
	u32 queue;
	/* The group, tier and weight under which it is counted as contending, or 0. */
	u64 load_entry;
	u64 vtime;
	/* The clock of the CPU that last queued it, as it was then. */
	u64 enqueue_clock;
	u64 waiting_since;
	/* sum_exec_runtime when it was last charged. */
	u64 charged_ns;
	/* Run time since its last sleep. */
	u64 since_wakeup_ns;
	/* Run time that cpu.max has yet to hear of. */
	u64 pending_quota_ns;
	/* The kernel lock it last had to wait for, and its bit in wanted_mask. */
	u64 blocked_on;
	u64 waiter_bit;
};

/* Changed only under this CPU's run-queue lock, except `waiting`. */
struct cpu_ctx {
	u32 id;
	u32 domain;
	u64 bit;
	enum cpu_state state;
	/* The domain's mask in which its bit may be set. */
	enum cpu_state published_state;
	/* What dispatch granted to the task about to start, and what the running one has. */
	enum turn next_turn;
	enum turn turn;
	u32 nr_queued[NR_TIERS];
	/* The virtual time being served here, in each tier. */
	u64 vtime_now[NR_TIERS];
	/* A task is in the kernel's own queue for this CPU, or dispatch is looking for one. */
	bool has_next_task;
	bool timer_armed;
	u8 nr_retries;
	bool yielded;
	bool need_holder_scan;
	bool runs_latency;
	u32 cpuperf;
	u64 next_floor_at;
	u64 next_overdue_at;
	u64 lock_budget_full_at;
	u64 next_balance_at;
	u64 next_core_scan_at;
	u32 last_balance_domain;
	/* Tasks looked at in the present sweep, and moved out of the present queue. */
	u32 nr_scanned;
	u32 nr_moved;
	u64 busy_ns;
	u64 busy_since;
	u64 latency_ran_at;
	u64 decisions[NR_DECISIONS];
} __attribute__((aligned(64)));

struct domain_ctx {
	/* For each offer, the CPUs that make it. Clearing a bit claims that CPU. */
	u64 state_masks[CPU_STATE_BUSY + 1];
	/* CPUs that run a latency task. Kept only if smt_exclusive. */
	u64 latency_mask;

	/* Tasks in each queue. Reading this is cheaper than asking the kernel. */
	u32 nr_queued[QUEUE_KIND_SLOTS] __attribute__((aligned(64)));
	u64 last_enqueue_at;
	/* Work that the heartbeat has found for the next CPU to dispatch. */
	u32 deferred_work;

	u64 unthrottle_at __attribute__((aligned(64)));
	u64 timer_expires_at;
	u64 last_scan_at;
	u64 next_scan_allowed_at;
	u64 scanned_changes;
} __attribute__((aligned(64)));

/*
 * Set by the agent before loading. These are not constants, so that the verifier takes the same
 * paths on every machine, and a kernel that accepts the scheduler in a test accepts it anywhere.
 */
u32 nr_cpu_ids SEC(".data");
u32 nr_online_cpus SEC(".data");
u32 nr_domains SEC(".data");
u32 threads_per_core SEC(".data");
bool smt_exclusive SEC(".data");
bool some_tickless SEC(".data");
const volatile struct cpu_place places[MAX_CPUS];
const volatile struct domain_shape shapes[MAX_DOMAINS];

struct cpu_ctx cpus[MAX_CPUS];
struct domain_ctx domains[MAX_DOMAINS];

TASK_MAP(sched_tasks, struct task_ctx);

static __always_inline struct task_ctx *create_task_ctx(struct task_struct *p)
{
	return bpf_task_storage_get(&sched_tasks, p, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
}

/* NULL while memory has been too short to create it. Such a task is served as normal. */
static __always_inline struct task_ctx *lookup_task_ctx(struct task_struct *p)
{
	return bpf_task_storage_get(&sched_tasks, p, 0, 0);
}

/* This is what scx_bpf_task_cpu() returns, without the cost of a call. */
static __always_inline struct cpu_ctx *task_cpu_ctx(struct task_struct *p)
{
	return AT(cpus, p->thread_info.cpu);
}

static __always_inline struct domain_ctx *cpu_domain_ctx(struct cpu_ctx *c)
{
	return AT(domains, c->domain);
}

static __always_inline void count_decision(struct cpu_ctx *c, enum decision decision)
{
	c->decisions[decision]++;
}

#define for_each_bit(index, mask)                                                                  \
	for (u64 __left = (mask); __left && can_loop && (index = ctzll(__left), true);             \
	     __left &= __left - 1)

/*
 * A summary has a bit for each domain that may have something (an idle CPU, a waiting task), so
 * that a search skips the others. It is shared by the whole machine, so it is written rarely: a
 * bit is set when it is found missing, and cleared by a searcher that finds nothing behind it.
 */
static __always_inline void summary_set(u64 *summary, u32 domain)
{
	if (nr_domains > 1 && !(READ_ONCE(*summary) & 1ULL << domain))
		__sync_fetch_and_or(summary, 1ULL << domain);
}

/* Evaluates `present`, and drops the domain from the summary if it is false. */
#define summary_test_or_clear(summary, domain, present)                                            \
	({                                                                                         \
		bool __present = (present);                                                        \
		if (!__present) {                                                                  \
			__sync_fetch_and_and(summary, ~(1ULL << (domain)));                        \
			if ((__present = (present)))                                               \
				summary_set(summary, domain);                                      \
		}                                                                                  \
		__present;                                                                         \
	})

/* The other domains in a summary. */
static __always_inline u64 summary_others(u64 *summary, u32 domain)
{
	return nr_domains > 1 ? READ_ONCE(*summary) & ~(1ULL << domain) : 0;
}

/* Takes a domain out of `candidates`: one in the same NUMA node while there is one. */
static __always_inline u32 pop_nearest_domain(u64 *candidates, u32 domain)
{
	u64 near = *candidates & AT(shapes, domain)->same_node ?: *candidates;
	/* Each domain starts with the one after it, so that they do not all pick the same. */
	u64 next = near & -(1ULL << domain) ?: near;

	next &= -next;
	*candidates &= ~next;
	return ctzll(next);
}
