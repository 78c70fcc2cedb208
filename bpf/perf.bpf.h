/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Attributes each CPU's perf counters to cgroups, by reading them at context switches. The kernel's
 * own cgroup events would need descriptors for each cgroup on each CPU, and would reprogram the
 * hardware at each switch.
 */
#pragma once

#include "cgroup_counters.bpf.h"

/* A CPU's counters are side by side. */
struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(max_entries, NR_COUNTERS *MAX_CPUS);
	__type(key, u32);
	__type(value, u32);
} counter_events SEC(".maps");

struct counter_snapshot {
	struct bpf_perf_event_value values[NR_COUNTERS];
	/* The css_set of the task that ran after this snapshot. */
	u64 css_set;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct counter_snapshot);
} counter_last SEC(".maps");

/*
 * A task adds to its cgroup's totals, which all CPUs share, once it has counts for a millisecond or
 * has not done so for ten. A task that then sleeps keeps less than that millisecond back.
 */
#define PENDING_MAX_NS MS
#define FLUSH_INTERVAL_NS (10 * MS)

struct pending_counts {
	u64 counters[NR_COUNTERS];
	u64 counted_ns;
	u64 flushed_at;
};

TASK_MAP(counter_pending, struct pending_counts);

static __always_inline void flush_if_due(struct task_struct *task, struct pending_counts *pending)
{
	u64 now = rq_of(task)->clock;
	struct cgroup_counters *own;

	if (pending->counted_ns < PENDING_MAX_NS && now - pending->flushed_at < FLUSH_INTERVAL_NS &&
	    !(task->flags & PF_EXITING))
		return;
	if (!(own = current_cgroup_counters()))
		return;
	for (u32 i = 0; i < NR_COUNTERS; i++)
		__sync_fetch_and_add(&own->counters[i], pending->counters[i]);
	*pending = (struct pending_counts){.flushed_at = now};
}

/*
 * The agent also runs this on each CPU with no next task, to count a task that never switches out.
 */
SEC("raw_tp/sched_switch")
int BPF_PROG(counter_switch, bool preempt, struct task_struct *prev, struct task_struct *next)
{
	struct task_struct *current = bpf_get_current_task_btf();
	u32 zero = 0, first = bpf_get_smp_processor_id() * NR_COUNTERS;
	struct counter_snapshot *last = bpf_map_lookup_elem(&counter_last, &zero), now = {};
	struct pending_counts *pending;
	u64 current_css_set = (u64)current->cgroups;
	bool valid;

	now.css_set = (u64)BPF_CORE_READ(next, cgroups);
	if (!last || now.css_set == current_css_set)
		return 0;
	now.css_set = now.css_set ?: current_css_set;
	/* If the task has changed cgroups since the snapshot, the counts have no known owner. */
	valid = last->css_set == current_css_set;
	for (u32 i = 0; i < NR_COUNTERS; i++) {
		struct bpf_perf_event_value *value = &now.values[i], *before = &last->values[i];

		if (bpf_perf_event_read_value(&counter_events, first + i, value, sizeof(*value)))
			return 0;
		/*
		 * Skip an interval in which the counter was multiplexed, which would skew the
		 * ratios.
		 */
		valid &= before->enabled && value->enabled > before->enabled &&
			 value->enabled - before->enabled == value->running - before->running;
	}
	if (valid && (pending = bpf_task_storage_get(&counter_pending, current, 0,
						     BPF_LOCAL_STORAGE_GET_F_CREATE))) {
		for (u32 i = 0; i < NR_COUNTERS; i++)
			pending->counters[i] += now.values[i].counter - last->values[i].counter;
		pending->counted_ns += now.values[0].enabled - last->values[0].enabled;
		flush_if_due(current, pending);
	}
	*last = now;
	return 0;
}
