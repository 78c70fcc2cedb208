/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The scheduler's state for each task, each CPU and each domain, and the topology that the agent
 * fills in before loading. The end of the file has the summaries, which let a search across domains
 * skip those that have nothing to give.
 */
#pragma once

#include "base.bpf.h"

/* A slice ends at the first tick after this much run time. A shorter one needs the CPU timer. */
#define SLICE_NS (3 * MS)

/* A CPU serves the batch tier only when it has nothing from the online tier. */
enum tier {
	TIER_ONLINE, /* latency and normal */
	TIER_BATCH,
	NR_TIERS,
};

/* What a CPU is running, as far as it matters to a task that wants the CPU. */
enum cpu_state {
	CPU_STATE_IDLE,
	CPU_STATE_BATCH,
	/* An online task that has run for a whole slice since it woke, or that is sched_idle. */
	CPU_STATE_HOG,
	CPU_STATE_BUSY,
};

/* A turn is a short run granted out of the usual order. A CPU counts as busy during one. */
enum turn {
	TURN_NONE,
	TURN_FLOOR,
	TURN_OVERDUE,
	TURN_LOCK_HOLDER,
};

/* Each domain has one queue of each kind. A CPU has its own of the first two. */
enum queue_kind {
	QUEUE_ONLINE = TIER_ONLINE,
	QUEUE_BATCH = TIER_BATCH,
	QUEUE_THROTTLED,
	QUEUE_OVERDUE,
	QUEUE_LOCK_HOLDERS,
	NR_QUEUE_KINDS,
	QUEUE_KIND_SLOTS = 8,
};

/* How a task last woke. See affine.bpf.h. */
enum wakeup {
	WAKEUP_PLAIN,
	/* Its waker had passed it data, and no CPU was idle or ran batch. */
	WAKEUP_SYNC,
	/* It was also sent to its waker's CPU. */
	WAKEUP_AFFINE,
};

struct task_ctx {
	/* What the cached fields below were computed from, and when. */
	u64 css_set;
	u64 task_group;
	u64 label_generation;
	u64 refreshed_at;

	enum qos_class class;
	enum tier tier;
	u32 group;
	u32 weight;
	/* Virtual time per unit of run time: INV_SHARE_ONE divided by its share of the tier. */
	u64 inv_share;
	/* Batch must stay off the other threads of its core. */
	bool wants_core;
	bool has_quota;
	/* It has been killed or is exiting. Its run time is still charged, but never withheld. */
	bool is_dying;
	/* The task is SCHED_IDLE, or is below a cpu.idle that giveway did not set. */
	bool sched_idle;
	/* One of its groups has lately had more than its share. */
	bool has_surplus;

	/* Whether the run before its last sleep was a whole slice or more. */
	bool was_hog;
	/* See handoff.bpf.h. */
	bool may_earn_handoffs;
	u8 handoffs_left;
	s32 waker;
	enum wakeup wakeup;
	/* The queue whose nr_queued includes this task, or 0. */
	u32 queue;
	/* The group, tier and weight with which it is counted in the group loads, or 0. */
	u64 load_entry;
	u64 vtime;
	/* The vtime_now of the CPU that last queued it, at that moment. */
	u64 enqueue_clock;
	u64 waiting_since;
	/* sum_exec_runtime when it was last charged. */
	u64 charged_ns;
	/* Run time since its last sleep. */
	u64 since_wakeup_ns;
	/* Run time that has not yet been charged to cpu.max, and to its groups' deficits. */
	u64 pending_quota_ns;
	u64 pending_deficit_ns;
	/* When it was last found to be out of quota. */
	u64 throttled_at;
	/* A preempted batch task may be parked until sum_exec_runtime reaches this. */
	u64 may_park_until_ns;
	/* The kernel lock that it last had to wait for, and its bit in lock_waiter_mask. */
	u64 blocked_on;
	u64 waiter_bit;
	/* How often a batch task has lately been slow to give up its CPU. See preempt.bpf.h. */
	u32 slowness;
};

/*
 * Changed only under this CPU's run-queue lock, except for nr_queued, preempted_at and
 * affine_wakeup_at.
 */
struct cpu_ctx {
	u32 id;
	u32 domain;
	u64 bit;
	enum cpu_state state;
	/* The state in whose mask this CPU's bit may be set. */
	enum cpu_state published_state;
	/* The turn that dispatch granted to the next task, and that of the running task. */
	enum turn next_turn;
	enum turn turn;
	u32 nr_queued[NR_TIERS];
	/* This CPU's virtual clock for each tier. */
	u64 vtime_now[NR_TIERS];
	/* A task has joined this CPU's local DSQ since its last switch, or dispatch seeks one. */
	bool has_next_task;
	bool timer_armed;
	u8 nr_retries;
	bool yielded;
	/* At its last dispatch, the previous task could not go on. */
	bool prev_slept;
	bool reserves_core;
	bool runs_slow_batch;
	/* An online task is about to take it from a batch task. */
	bool may_park;
	/* Its task is about to be preempted by one that it has woken. */
	bool hands_off;
	/* Its next task is the one that was parked. */
	bool resumes_parked;
	u32 cpuperf;
	/* That of the task that last left it. */
	u32 prev_group;
	/* When its batch task was told to leave, or 0. Any CPU may write this. */
	u64 preempted_at;
	/* When a preempted batch task was put in this CPU's own queue, or 0. */
	u64 parked_at;
	/* When it began to host tasks that can migrate, or 0. */
	u64 hosting_since;
	u64 affine_wakeup_at;
	/* The domains in which the next dispatch must look for a lock holder. */
	u64 holder_domains;
	/* That of the last hog that it has run. */
	u64 hog_inv_share;
	u64 next_floor_at;
	u64 next_overdue_at;
	u64 lock_budget_full_at;
	u64 next_balance_at;
	u64 next_core_scan_at;
	u32 last_balance_domain;
	/* Tasks examined in the current scan, and tasks moved out of the current queue. */
	u32 nr_scanned;
	u32 nr_moved;
	u64 busy_ns;
	u64 busy_since;
	u64 latency_ran_at;
	u64 decisions[NR_DECISIONS];
} __attribute__((aligned(64)));

struct domain_ctx {
	/* For each state, the CPUs that are in it. Clearing a bit claims that CPU. */
	u64 state_masks[CPU_STATE_BUSY + 1];
	/* The CPUs whose task wants a whole core. */
	u64 reserving_mask;
	/* The CPUs whose latest batch task is slow to give way. */
	u64 slow_batch_mask;
	/* The CPUs whose own online queue may hold a task that can migrate. */
	u64 hosting_mask;

	/* Tasks in each queue. Reading this is cheaper than asking the kernel. */
	u32 nr_queued[QUEUE_KIND_SLOTS] __attribute__((aligned(64)));
	u64 last_enqueue_at;
	/* Flags for the work that the next CPU to dispatch in this domain must do. */
	u32 deferred_work;

	/* The CPUs of the whole machine that may run none of the tasks in a tier's queue. */
	u64 skipped_by[NR_TIERS][MAX_CPUS / 64] __attribute__((aligned(64)));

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
bool has_nohz_full SEC(".data");
const volatile struct cpu_location cpu_locations[MAX_CPUS];
const volatile struct domain_layout domain_layouts[MAX_DOMAINS];

struct cpu_ctx cpus[MAX_CPUS];
struct domain_ctx domains[MAX_DOMAINS];

TASK_MAP(sched_tasks, struct task_ctx);

static __always_inline struct task_ctx *create_task_ctx(struct task_struct *p)
{
	return bpf_task_storage_get(&sched_tasks, p, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
}

/* Returns NULL if there was no memory for a context. Such a task is served as normal. */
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
 * A summary is a word with a bit for each domain that may have something, such as an idle CPU or a
 * queued task. A search skips the other domains. The whole machine shares the word, so it is
 * written rarely: a bit is set only if it is missing, and is cleared only by a searcher that finds
 * nothing in that domain.
 */
static __always_inline void summary_set(u64 *summary, u32 domain)
{
	if (nr_domains > 1 && !(READ_ONCE(*summary) & 1ULL << domain))
		__sync_fetch_and_or(summary, 1ULL << domain);
}

/*
 * Returns `present`. If that is false, clears the domain's bit and then tests again, so that a CPU
 * that made it true in the meantime does not lose the bit.
 */
#define summary_test_or_clear(summary, domain, present)                                            \
	({                                                                                         \
		bool __present = (present);                                                        \
		if (!__present) {                                                                  \
			/* Using the old value makes this a full barrier on arm64 too. */          \
			u64 __before = __sync_fetch_and_and(summary, ~(1ULL << (domain)));         \
			barrier_var(__before);                                                     \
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

/* Removes one domain from `candidates` and returns it, preferring the same NUMA node. */
static __always_inline u32 pop_nearest_domain(u64 *candidates, u32 domain)
{
	u64 near = *candidates & AT(domain_layouts, domain)->same_node ?: *candidates;
	/* Each domain starts from its own successor, so that they do not all pick the same one. */
	u64 next = near & -(1ULL << domain) ?: near;

	next &= -next;
	*candidates &= ~next;
	return ctzll(next);
}
