/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finds which cgroup is waiting for a file lock that another cgroup holds. It covers flock, POSIX
 * and open-file-description locks.
 *
 * A lock belongs to an open file, and the process that took it may have exited. Each file is
 * therefore recorded with the cgroup that last locked it. Waits are recorded too. They are matched
 * to holders only when the agent asks, because a lock can change hands without waking every waiter.
 */
#include "base.bpf.h"

#define HOLDERS_MAX 32768
#define WAITS_MAX 1024
#define LOCKS_PER_FILE_MAX 64
/*
 * A task whose non-blocking request failed is likely to retry, and counts as waiting for this long.
 */
#define RETRY_WINDOW_NS (2 * SECOND)

#define F_UNLCK 2
#define FILE_LOCK_DEFERRED 1

struct file_lock_wait {
	u64 cgroup_id;
	u64 file;
	u64 inode;
	/* The request, which lives while its task is blocked. It is 0 after a failed try-lock. */
	u64 request;
	u64 failed_at;
	s64 start, end;
	bool is_flock;
};

/* Cgroup ids, by the file's address. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, HOLDERS_MAX);
	__type(key, u64);
	__type(value, u64);
} lock_holders SEC(".maps");

/* By thread id. */
HASH_MAP(lock_waits, u64, struct file_lock_wait, WAITS_MAX);
/* Whether that may hold anything. If not, the agent spares itself the walk. */
u32 has_waits;
/* What `lock_match` has found. The agent empties it. */
HASH_MAP(lock_edges, struct lock_edge, u32, WAITS_MAX);

static __always_inline void record_holder(u64 file, u64 cgroup_id)
{
	u64 *known = bpf_map_lookup_elem(&lock_holders, &file);

	if (!known || *known != cgroup_id)
		bpf_map_update_elem(&lock_holders, &file, &cgroup_id, BPF_ANY);
}

static __always_inline int on_lock_request(struct inode *inode, struct file_lock *request, int ret,
					   bool is_flock)
{
	u64 thread = (u32)bpf_get_current_pid_tgid();
	struct file_lock_wait wait = {};

	if (!request)
		return 0;
	wait.cgroup_id = bpf_get_current_cgroup_id();
	wait.file = (u64)BPF_CORE_READ(request, c.flc_file);
	if (ret != FILE_LOCK_DEFERRED && ret != -EAGAIN) {
		struct file_lock_wait *ended = bpf_map_lookup_elem(&lock_waits, &thread);

		if (ret || BPF_CORE_READ(request, c.flc_type) == F_UNLCK)
			return 0;
		record_holder(wait.file, wait.cgroup_id);
		if (ended && ended->request)
			bpf_map_delete_elem(&lock_waits, &thread);
		return 0;
	}
	wait.inode = (u64)inode;
	wait.request = ret == FILE_LOCK_DEFERRED ? (u64)request : 0;
	wait.failed_at = bpf_ktime_get_ns();
	wait.start = BPF_CORE_READ(request, fl_start);
	wait.end = BPF_CORE_READ(request, fl_end);
	wait.is_flock = is_flock;
	bpf_map_update_elem(&lock_waits, &thread, &wait, BPF_ANY);
	WRITE_ONCE(has_waits, true);
	return 0;
}

SEC("tp_btf/flock_lock_inode")
int BPF_PROG(lock_flock, struct inode *inode, struct file_lock *request, int ret)
{
	return on_lock_request(inode, request, ret, true);
}

SEC("tp_btf/posix_lock_inode")
int BPF_PROG(lock_posix, struct inode *inode, struct file_lock *request, int ret)
{
	return on_lock_request(inode, request, ret, false);
}

/* For locks that were taken before the agent started, or before their process was moved. */
SEC("iter/task_file")
int lock_search(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;

	if (task && file && BPF_CORE_READ(file, f_inode, i_flctx))
		record_holder((u64)file, cgroup_of(task)->kn->id);
	return 0;
}

/* A signal ends a wait without any tracepoint, after which the request's memory may be reused. */
static __always_inline bool is_still_waiting(struct file_lock_wait *wait)
{
	struct file_lock *request = (void *)wait->request;

	if (!request)
		return bpf_ktime_get_ns() < wait->failed_at + RETRY_WINDOW_NS;
	return BPF_CORE_READ(request, c.flc_blocker) &&
	       (u64)BPF_CORE_READ(request, c.flc_file) == wait->file;
}

/*
 * Records an edge from the waiter to each holder of an overlapping lock. The list is read without
 * locking, so a concurrent change can give a wrong answer until the next call.
 */
static long match_holders(struct bpf_map *map, u64 *thread, struct file_lock_wait *wait,
			  void *unused)
{
	struct inode *inode = (void *)wait->inode;
	struct file_lock_context *locks = BPF_CORE_READ(inode, i_flctx);
	struct list_head *head = wait->is_flock ? &locks->flc_flock : &locks->flc_posix,
			 *pos = head;
	u32 zero = 0;

	if (!is_still_waiting(wait)) {
		bpf_map_delete_elem(&lock_waits, thread);
		return 0;
	}
	WRITE_ONCE(has_waits, true);
	for (int i = 0; i < LOCKS_PER_FILE_MAX; i++) {
		struct lock_edge edge = {.waiter = wait->cgroup_id};
		struct file_lock *lock;
		u64 file, *holder;

		pos = BPF_CORE_READ(pos, next);
		if (!pos || pos == head)
			break;
		lock = (void *)pos - bpf_core_field_offset(struct file_lock, c.flc_list);
		if (BPF_CORE_READ(lock, fl_start) > wait->end ||
		    BPF_CORE_READ(lock, fl_end) < wait->start)
			continue;
		file = (u64)BPF_CORE_READ(lock, c.flc_file);
		holder = bpf_map_lookup_elem(&lock_holders, &file);
		edge.holder = holder ? *holder : 0;
		if (edge.holder && edge.holder != edge.waiter)
			bpf_map_update_elem(&lock_edges, &edge, &zero, BPF_ANY);
	}
	return 0;
}

SEC("syscall")
int lock_match(void *ctx)
{
	if (__sync_lock_test_and_set(&has_waits, false))
		bpf_for_each_map_elem(&lock_waits, match_holders, NULL, 0);
	return 0;
}
