/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Reports each wait for a CPU or a disk that exceeds a threshold, together with what used that CPU
 * or disk just before. `giveway trace` loads this for as long as it runs.
 */
#include "base.bpf.h"

struct bio_submitter {
	struct history_entry entry;
};

#include "bios.bpf.h"

#define DISKS_MAX 1024

const volatile u64 threshold_ns = 1;
u64 dropped;

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 8 << 20);
} trace_events SEC(".maps");

struct trace_history {
	u64 count;
	struct history_entry entries[TRACE_HISTORY_LEN];
};

struct disk_name {
	char text[DISK_NAME_BYTES];
};

/* A task's run_delay when it last got a CPU. cpu.bpf.h says why that is needed. */
struct last_run_delay {
	u64 ns;
	bool seen;
};

HASH_MAP(trace_ignored, u64, u32, CGROUP_SLOTS);
ARRAY_MAP(trace_by_cpu, struct trace_history, MAX_CPUS);
HASH_MAP(trace_by_disk, struct disk_name, struct trace_history, DISKS_MAX);
TASK_MAP(trace_waiters, struct last_run_delay);
static const struct trace_history zero_history;

static __always_inline void fill_task_info(struct history_entry *entry, struct task_struct *task)
{
	entry->cgroup_id = task->cgroups->dfl_cgrp->kn->id;
	entry->pid = task->tgid;
	entry->tid = task->pid;
	bpf_probe_read_kernel(entry->command, COMMAND_BYTES, task->comm);
}

/* Returns NULL if the wait is too short, its cgroup is ignored or the ring buffer is full. */
static __always_inline struct traced_wait *reserve_event(u64 cgroup_id, u64 delay_ns,
							 struct trace_history *history)
{
	struct traced_wait *event;

	if (delay_ns < threshold_ns || bpf_map_lookup_elem(&trace_ignored, &cgroup_id))
		return NULL;
	event = bpf_ringbuf_reserve(&trace_events, sizeof(*event), 0);
	if (!event) {
		__sync_fetch_and_add(&dropped, 1);
		return NULL;
	}
	__builtin_memset(event, 0, offsetof(struct traced_wait, before));
	event->delay_ns = delay_ns;
	bpf_probe_read_kernel(event->before, sizeof(event->before), history->entries);
	return event;
}

/* The reader polls on a timer, because waking it would cause more waits to report. */
static __always_inline void submit_event(struct traced_wait *event)
{
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
}

SEC("tp_btf/sched_switch")
int BPF_PROG(trace_switch, bool preempt, struct task_struct *prev, struct task_struct *next)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct trace_history *history = bpf_map_lookup_elem(&trace_by_cpu, &cpu);
	u64 queued_at = next->sched_info.last_queued, now = bpf_ktime_get_ns(), wait_ns, total_ns;
	struct last_run_delay *last;
	struct traced_wait *event;
	struct history_entry *entry;

	if (!history)
		return 0;
	entry = AT(history->entries, history->count++);
	fill_task_info(entry, prev);
	entry->end_ns = now;
	if (!next->pid || !queued_at)
		return 0;

	wait_ns = time_delta(rq_of(next)->clock, queued_at);
	total_ns = next->sched_info.run_delay + wait_ns;
	last = bpf_task_storage_get(&trace_waiters, next, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (last) {
		if (last->seen)
			wait_ns = time_delta(total_ns, last->ns);
		last->ns = total_ns;
		last->seen = true;
	}
	event = reserve_event(next->cgroups->dfl_cgrp->kn->id, wait_ns, history);
	if (event) {
		fill_task_info(&event->waiter, next);
		event->waiter.end_ns = now;
		event->cpu = cpu;
		submit_event(event);
	}
	return 0;
}

static __always_inline void on_bio_submit(struct bio_submitter *submitter, struct cgroup *owner)
{
	fill_task_info(&submitter->entry, bpf_get_current_task_btf());
}

static __always_inline void on_bio_complete(struct completion_walk *walk, u32 bytes,
					    u64 submitted_at, u64 unthrottled_at)
{
	struct trace_history *history =
		lookup_or_add(&trace_by_disk, walk->key.device, &zero_history);
	struct history_entry *entry = &walk->submitter.entry;
	struct traced_wait *event;

	if (!history) {
		__sync_fetch_and_add(&dropped, 1);
		return;
	}
	entry->cgroup_id = walk->key.cgroup_id;
	entry->end_ns = walk->now;
	event = reserve_event(entry->cgroup_id, time_delta(walk->now, submitted_at), history);
	if (event) {
		event->waiter = *entry;
		event->queued_ns = walk->issued_at - submitted_at;
		event->disk = walk->key;
		event->bytes = bytes;
		submit_event(event);
	}
	*AT(history->entries, __sync_fetch_and_add(&history->count, 1)) = *entry;
}
