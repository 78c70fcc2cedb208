/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Measures each cgroup's run-queue delay under any scheduler, and how much of it was spent waiting
 * behind batch tasks.
 *
 * The kernel already records in sched_info when a task starts to wait, so wake-ups need no hook.
 * That timestamp restarts on migration, when the wait so far is added to run_delay. A whole wait is
 * therefore the growth of run_delay plus the time since the timestamp.
 */
#pragma once

#include "runq_counts.bpf.h"

/* A task as of the last time it got a CPU. */
struct task_wait_state {
	u64 run_delay_ns;
	u64 nvcsw;
	/* The part of the current wait that it spent behind batch on CPUs that it has left. */
	u64 behind_batch_ns;
	/* The run_delay up to which that part has been worked out. */
	u64 accounted_ns;
	/* The id of its cgroup, if that has an entry for each CPU. */
	u64 busy_cgroup;
	bool seen;
};

TASK_MAP(runq_waiters, struct task_wait_state);

#define BATCH_SPANS 8

/* When a CPU last ran batch. A wait across more spans than these understates batch's part. */
struct batch_history {
	/* The CPU's run queue. Reaching it from a task takes two more checked loads. */
	u64 rq;
	bool in_batch;
	u32 newest;
	struct {
		u64 start, end;
	} spans[BATCH_SPANS];
} __attribute__((aligned(64)));

ARRAY_MAP(batch_by_cpu, struct batch_history, MAX_CPUS);

static __always_inline u64 batch_time_between(struct batch_history *h, u64 from, u64 to)
{
	u64 sum = 0;

	for (u32 age = 0; age < BATCH_SPANS; age++) {
		typeof(&h->spans[0]) span = AT(h->spans, h->newest - age);
		u64 end = age == 0 && h->in_batch ? to : span->end;

		if (end <= from)
			break;
		sum += time_delta(end, MAX(span->start, from));
	}
	return sum;
}

static __always_inline void update_batch_history(struct batch_history *h, bool batch, u64 now)
{
	if (batch == h->in_batch)
		return;
	if (batch)
		AT(h->spans, ++h->newest)->start = now;
	else
		AT(h->spans, h->newest)->end = now;
	h->in_batch = batch;
}

SEC("tp_btf/sched_switch")
int BPF_PROG(runq_switch, bool preempt, struct task_struct *prev, struct task_struct *next)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct batch_history *history = bpf_map_lookup_elem(&batch_by_cpu, &cpu);
	u64 queued_at = next->sched_info.last_queued;
	u64 now, wait_ns, behind_ns, run_delay, nvcsw;
	struct runq_stats *stats;
	struct task_wait_state *w;
	struct runq_key key;

	if (!history)
		return 0;
	if (unlikely(!history->rq))
		history->rq = (u64)rq_of(next);
	/* The clock that sched_info uses. Reading it costs less than asking for the time. */
	now = bpf_core_cast((void *)history->rq, struct rq)->clock;
	if (!next->pid) {
		update_batch_history(history, false, now);
		return 0;
	}
	w = bpf_task_storage_get(&runq_waiters, next, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (unlikely(!w || !(stats = runq_stats_of(next, cpu, &w->busy_cgroup, &key)))) {
		__sync_fetch_and_add(&dropped_samples, 1);
		update_batch_history(history, false, now);
		return 0;
	}

	/* A task that was preempted on its way to sleep has no stamp, and no wait in schedstat. */
	if (likely(queued_at)) {
		wait_ns = time_delta(now, queued_at);
		behind_ns = batch_time_between(history, queued_at, now) + w->behind_batch_ns;
		run_delay = next->sched_info.run_delay + wait_ns;
		nvcsw = next->nvcsw;
		/* An old task's run_delay predates the probe; a new task's is all this wait. */
		if (likely(w->seen) || !next->sched_info.pcount)
			wait_ns = time_delta(run_delay, w->run_delay_ns);

		runq_record(stats, &key,
			    w->seen && nvcsw == w->nvcsw ? RUNQ_AFTER_PREEMPTION
							 : RUNQ_AFTER_WAKEUP,
			    wait_ns, MIN(behind_ns, wait_ns));
		w->run_delay_ns = run_delay;
		w->accounted_ns = run_delay;
		w->nvcsw = nvcsw;
		w->behind_batch_ns = 0;
		w->seen = true;
	}
	update_batch_history(history, stats->class == CLASS_BATCH && !is_kernel_thread(next), now);
	return 0;
}

/* When a waiting task migrates, adds up the time that it waited behind batch on the old CPU. */
SEC("tp_btf/sched_migrate_task")
int BPF_PROG(runq_migrate, struct task_struct *task)
{
	struct batch_history *history;
	struct task_wait_state *w;
	u64 now, run_delay;
	u32 cpu;

	/* The size of on_rq differs between kernels. */
	if (!BPF_CORE_READ_BITFIELD(task, on_rq))
		return 0;
	cpu = rq_of(task)->cpu;
	history = bpf_map_lookup_elem(&batch_by_cpu, &cpu);
	w = bpf_task_storage_get(&runq_waiters, task, 0, 0);
	if (!history || !w)
		return 0;
	now = rq_of(task)->clock;
	run_delay = task->sched_info.run_delay;
	w->behind_batch_ns +=
		batch_time_between(history, now - time_delta(run_delay, w->accounted_ns), now);
	w->accounted_ns = run_delay;
	return 0;
}
