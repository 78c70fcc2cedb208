/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Priority inversion. While a front task sleeps on a kernel lock, that lock is "wanted", and a
 * batch task that owns it or is next in line for it gets short turns ahead of the front tier.
 *
 * Batch cannot ask for this: it takes a front task's wait, it ends with that wait, and it draws
 * on a budget for each CPU. Locks held in user space (futexes, flock) are left to the floor.
 */
#pragma once

#include "task.bpf.h"

/* Flags of the contention_begin tracepoint. */
#define LCB_F_SPIN (1 << 0)
#define LCB_F_READ (1 << 1)
#define LCB_F_WRITE (1 << 2)
#define LCB_F_MUTEX (1 << 5)

/* A lock is named by its address, with its kind in the low bits. */
#define LOCK_MUTEX 1
#define LOCK_RWSEM 2
#define LOCK_KIND 3ULL
#define OWNER_FLAGS 7ULL
#define RWSEM_READER_OWNED 1
#define TASK_UNINTERRUPTIBLE 2
#define TASK_NOLOAD 0x400
/* Batch that merely waits for a spare CPU gets one sooner than this, and needs no turn. */
#define RCU_BOOST_DELAY_NS (100 * MS)
/* Longer than any runnable task goes without being refreshed. */
#define BATCH_SEEN_TIMEOUT_NS (30 * SECOND)

u64 lock_waiter_mask __attribute__((aligned(64)));
u64 awaited_locks[64];

/* Not contention_end too: that fires inside every contended spinlock, and would lengthen it. */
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

/* The owner's address and flags; of readers, the last to come. 0 if free or of another kind. */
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

/* It was preempted in an RCU read section a while ago. No grace period ends until it runs. */
static __always_inline bool blocks_rcu(struct task_struct *p, struct task_ctx *t, u64 now)
{
	return bpf_core_field_exists(p->rcu_blocked_node) &&
	       time_after(now, t->waiting_since + RCU_BOOST_DELAY_NS) && p->rcu_blocked_node;
}

/* Returns the lock's bit, or 0 if no batch runs here or 64 other waiters have taken them all. */
__noinline long add_lock_waiter(u64 lock, u32 cpu)
{
	u64 word, free = ~READ_ONCE(lock_waiter_mask), bit = free & -free;
	struct task_struct *owner;

	if (!batch_seen_at || time_delta(scx_bpf_now(), batch_seen_at) > BATCH_SEEN_TIMEOUT_NS)
		return 0;
	if (!bit || __sync_fetch_and_or(&lock_waiter_mask, bit) & bit)
		return 0;
	*AT(awaited_locks, ctzll(bit)) = lock;

	/* The queues need searching unless the lock is plainly with a front task. */
	word = read_lock_owner(lock);
	owner = bpf_core_cast((void *)(word & ~OWNER_FLAGS), struct task_struct);
	if (!(word & ~OWNER_FLAGS) || word & RWSEM_READER_OWNED ||
	    class_of(cgroup_of(owner)) == CLASS_BATCH)
		AT(cpus, cpu)->need_holder_scan = true;
	return bit;
}

/* Called when a task that has waited for a lock leaves the CPU. */
static __always_inline void update_lock_wait(struct task_struct *p, struct task_ctx *t,
					     struct cpu_ctx *c, bool runnable)
{
	/* Nothing says when it got the lock, so any other kind of sleep must. */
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
