/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Limits priority inversion on kernel locks. While an online task sleeps on a mutex or an rwsem,
 * the lock is listed in awaited_locks. A batch task that owns a listed lock, or that is itself
 * waiting for it, gets short turns ahead of the online tier.
 *
 * A batch task cannot obtain these turns by itself. They start only when an online task waits, they
 * end with that wait, and they are charged to a budget on each CPU. Locks held in user space
 * (futexes, flock) get no turns, and their holders rely on the floor.
 */
#pragma once

#include "task.bpf.h"

/* Flags of the contention_begin tracepoint. */
#define LCB_F_SPIN (1 << 0)
#define LCB_F_READ (1 << 1)
#define LCB_F_WRITE (1 << 2)
#define LCB_F_MUTEX (1 << 5)

/* A lock is identified by its address, with its kind in the low bits. */
#define LOCK_MUTEX 1
#define LOCK_RWSEM 2
#define LOCK_KIND 3ULL
#define OWNER_FLAGS 7ULL
#define RWSEM_READER_OWNED 1
#define TASK_UNINTERRUPTIBLE 2
#define TASK_NOLOAD 0x400
/* A batch task that is only waiting for a free CPU gets one sooner than this, and needs no turn. */
#define RCU_BOOST_DELAY_NS (100 * MS)
/* Longer than any runnable task goes without being refreshed. */
#define BATCH_SEEN_TIMEOUT_NS (30 * SECOND)

u64 lock_waiter_mask __attribute__((aligned(64)));
u64 awaited_locks[64];

/* When and where batch tasks that had waited for a lock have joined a queue. */
struct batch_waits {
	u64 last_at;
	u64 domains;
};

/* By a hash of the lock. */
struct batch_waits batch_waits[1024];

static __always_inline struct batch_waits *batch_waits_for(u64 lock)
{
	return AT(batch_waits, lock * 0x61c8864680b583ebULL >> 54);
}

static __always_inline u64 domains_with_batch_waits(struct batch_waits *waits, u64 now)
{
	return time_delta(now, waits->last_at) < BATCH_SEEN_TIMEOUT_NS ? waits->domains : 0;
}

/* If two CPUs race here, one's domain is left out until its next wait. */
static __always_inline void record_batch_wait(u64 lock, u32 domain, u64 now)
{
	struct batch_waits *waits = batch_waits_for(lock);

	waits->domains = domains_with_batch_waits(waits, now) | 1ULL << domain;
	waits->last_at = now;
}

/*
 * Records the lock that the current task is about to wait for. contention_end is not hooked,
 * because it fires inside every contended spinlock and would lengthen the critical section.
 */
SEC("tp_btf/contention_begin")
int BPF_PROG(lock_wait, void *lock, unsigned int flags)
{
	struct task_ctx *t;

	if (flags & LCB_F_SPIN || !(t = lookup_task_ctx(bpf_get_current_task_btf())))
		return 0;
	t->blocked_on = (u64)lock;
	if (flags == LCB_F_MUTEX)
		t->blocked_on |= LOCK_MUTEX;
	else if (flags == LCB_F_READ || flags == LCB_F_WRITE)
		t->blocked_on |= LOCK_RWSEM;
	return 0;
}

/*
 * Returns the owner's address and flags. Of several readers, only the last to arrive is known.
 * Returns 0 if the lock is free, or is neither a mutex nor an rwsem.
 */
static __always_inline u64 read_lock_owner(u64 lock)
{
	void *address = (void *)(lock & ~LOCK_KIND);
	u64 word = 0;

	if (lock & LOCK_MUTEX)
		bpf_core_read(&word, sizeof(word), &((struct mutex *)address)->owner);
	else if (lock & LOCK_RWSEM)
		bpf_core_read(&word, sizeof(word), &((struct rw_semaphore *)address)->owner);
	return word;
}

__noinline int blocks_online_task(struct task_struct *p __arg_trusted, u64 awaited)
{
	u32 index;

	for_each_bit(index, READ_ONCE(lock_waiter_mask)) {
		u64 lock = *AT(awaited_locks, index);

		if (lock == awaited || (read_lock_owner(lock) & ~OWNER_FLAGS) == (u64)p)
			return true;
	}
	return false;
}

static __always_inline bool is_lock_holder(struct task_struct *p, struct task_ctx *t)
{
	return t->tier == TIER_BATCH && READ_ONCE(lock_waiter_mask) &&
	       blocks_online_task(p, t->blocked_on);
}

/*
 * Whether the task was preempted in an RCU read section a while ago. No grace period can end until
 * it runs again.
 */
static __always_inline bool blocks_rcu(struct task_struct *p, struct task_ctx *t, u64 now)
{
	return bpf_core_field_exists(p->rcu_blocked_node) &&
	       time_after(now, t->waiting_since + RCU_BOOST_DELAY_NS) && p->rcu_blocked_node;
}

/*
 * Lists the lock as awaited, and returns the waiter's bit. Returns 0 if the host has run no batch
 * lately, or if other waiters have taken all 64 bits.
 */
__noinline long add_lock_waiter(u64 lock, u32 cpu)
{
	u64 word, free = ~READ_ONCE(lock_waiter_mask), bit = free & -free, now = scx_bpf_now();
	struct task_struct *owner;

	if (!batch_seen_at || time_delta(now, batch_seen_at) > BATCH_SEEN_TIMEOUT_NS)
		return 0;
	if (!bit || __sync_fetch_and_or(&lock_waiter_mask, bit) & bit)
		return 0;
	*AT(awaited_locks, ctzll(bit)) = lock;

	word = read_lock_owner(lock);
	owner = bpf_core_cast((void *)(word & ~OWNER_FLAGS), struct task_struct);
	if (word & ~OWNER_FLAGS && class_of(cgroup_of(owner)) == CLASS_BATCH)
		AT(cpus, cpu)->holder_domains |= 1ULL << task_cpu_ctx(owner)->domain;
	else if (word & ~OWNER_FLAGS && !(word & RWSEM_READER_OWNED))
		return bit;
	/* A batch task that was woken for this lock may own it without being named in it. */
	AT(cpus, cpu)->holder_domains |= domains_with_batch_waits(batch_waits_for(lock), now);
	return bit;
}

/* Called when a task that has waited for a lock leaves the CPU. */
static __always_inline void update_lock_wait(struct task_struct *p, struct task_ctx *t,
					     struct cpu_ctx *c, bool runnable)
{
	/*
	 * No event reports that the task got the lock, so any stop that does not look like a lock
	 * wait clears the record.
	 */
	if (runnable ||
	    (p->__state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) != TASK_UNINTERRUPTIBLE ||
	    BPF_CORE_READ_BITFIELD_PROBED(p, in_iowait))
		t->blocked_on = 0;
	else if (t->tier == TIER_ONLINE && !t->waiter_bit)
		t->waiter_bit = add_lock_waiter(t->blocked_on, c->id);
}

static __always_inline void remove_lock_waiter(struct task_ctx *t)
{
	if (unlikely(t->waiter_bit)) {
		__sync_fetch_and_and(&lock_waiter_mask, ~t->waiter_bit);
		t->waiter_bit = 0;
	}
}
