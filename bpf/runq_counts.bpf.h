/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Holds each cgroup's run-queue delays until the agent drains them.
 *
 * A cgroup starts with one entry, which all CPUs add to. Once it is seen to switch often, each CPU
 * gets an entry of its own for it, so that the CPUs do not contend for the counters.
 *
 * An entry notes which parts of its histograms have changed, and joins a queue at its first change.
 * The agent's work thus grows with what has changed, and not with the size of the maps. Services
 * have their own queue, because only their waits are needed each second.
 */
#pragma once

#include "class.bpf.h"
#include "histogram.bpf.h"
#include "ancestors.bpf.h"

/* A cgroup is busy once a bucket holds this many waits between two drains. */
#define BUSY_WAITS 4096
/* The bit of runq_stats.changed that says that the entry is in a queue. */
#define IN_QUEUE(queue) (1ULL << RUNQ_FIRST_QUEUE_BIT << (queue))

HASH_MAP(runq_by_cgroup, u64, struct runq_stats, CGROUP_SLOTS);
HASH_MAP(runq_by_cpu, struct runq_key, struct runq_stats, CGROUP_SLOTS);
static const struct runq_stats zero_runq_stats;

struct {
	__uint(type, BPF_MAP_TYPE_QUEUE);
	__uint(max_entries, 2 * CGROUP_SLOTS);
	__type(value, struct runq_key);
} runq_services SEC(".maps"), runq_others SEC(".maps");

/* How many keys have ever been put in each queue. */
u64 runq_changes[NR_RUNQ_QUEUES];
/* What the last runq_drain has taken from the entries. */
u64 runq_drained_ids[RUNQ_DRAIN_MAX];
struct runq_stats runq_drained[RUNQ_DRAIN_MAX];

static __always_inline void *queue_map(enum runq_queue queue)
{
	return queue == RUNQ_OF_SERVICES ? (void *)&runq_services : &runq_others;
}

/*
 * Returns the entry that this CPU is to add to, and fills in its key. `busy_cgroup` is the task's
 * note of whether its cgroup is busy, which spares it the shared entry.
 */
static __always_inline struct runq_stats *runq_stats_of(struct task_struct *p, u32 cpu,
							u64 *busy_cgroup, struct runq_key *key)
{
	u64 generation = label_generation;
	struct runq_stats *stats = NULL;

	*key = (struct runq_key){p->cgroups->dfl_cgrp->kn->id, cpu};
	if (*busy_cgroup == key->cgroup_id)
		stats = lookup_or_add(&runq_by_cpu, key, &zero_runq_stats);
	if (!stats) {
		key->cpu = RUNQ_SHARED;
		if (!(stats = lookup_or_add(&runq_by_cgroup, &key->cgroup_id, &zero_runq_stats)))
			return NULL;
		/* If there was no room for this CPU's entry, it is tried again only much later. */
		if (unlikely(*busy_cgroup == key->cgroup_id))
			stats->is_busy = false;
		*busy_cgroup = stats->is_busy ? key->cgroup_id : 0;
	}
	if (unlikely(stats->label_generation != generation)) {
		record_ancestors(cgroup_of(p));
		stats->class = class_of(cgroup_of(p));
		stats->label_generation = generation;
	}
	return stats;
}

static __always_inline void runq_record(struct runq_stats *stats, struct runq_key *key,
					enum runq_kind kind, u64 wait_ns, u64 behind_batch_ns)
{
	u64 bucket = kind * HIST_BUCKETS + histogram_bucket(wait_ns);
	enum runq_queue queue = stats->class == CLASS_LATENCY ? RUNQ_OF_SERVICES : RUNQ_OF_OTHERS;
	u64 bits = 1ULL << bucket / RUNQ_BUCKETS_PER_BIT | IN_QUEUE(queue);

	if (behind_batch_ns)
		__sync_fetch_and_add(&stats->behind_batch_ns, behind_batch_ns);
	__sync_fetch_and_add(&stats->total_ns[kind], wait_ns);
	/* Using the old value makes this a full barrier, so a drain cannot miss the count. */
	if (unlikely(__sync_fetch_and_add(&stats->buckets[bucket], 1) == BUSY_WAITS))
		stats->is_busy = true;
	if (likely(!(bits & ~READ_ONCE(stats->changed))) ||
	    __sync_fetch_and_or(&stats->changed, bits) & IN_QUEUE(queue))
		return;
	if (bpf_map_push_elem(queue_map(queue), key, 0))
		__sync_fetch_and_and(&stats->changed, ~IN_QUEUE(queue));
	else
		__sync_fetch_and_add(AT(runq_changes, queue), 1);
}

/* Returns whether it has taken a key from the queue. */
__noinline int drain_entry(enum runq_queue queue, u32 index)
{
	struct runq_stats *out = AT(runq_drained, index), *stats;
	struct runq_key key = {};
	u64 changed;

	out->changed = 0;
	if (bpf_map_pop_elem(queue_map(queue), &key))
		return false;
	stats = key.cpu == RUNQ_SHARED ? bpf_map_lookup_elem(&runq_by_cgroup, &key.cgroup_id)
				       : bpf_map_lookup_elem(&runq_by_cpu, &key);
	if (!stats)
		return true;
	*AT(runq_drained_ids, index) = key.cgroup_id;
	out->class = stats->class;
	out->changed = changed = __sync_lock_test_and_set(&stats->changed, 0);
	out->behind_batch_ns = __sync_lock_test_and_set(&stats->behind_batch_ns, 0);
	for (int kind = 0; kind < NR_RUNQ_KINDS; kind++)
		out->total_ns[kind] = __sync_lock_test_and_set(&stats->total_ns[kind], 0);
	for (changed %= IN_QUEUE(0); changed && can_loop; changed &= changed - 1) {
		u64 first = ctzll(changed) * RUNQ_BUCKETS_PER_BIT;

		barrier_var(first);
		if (first > RUNQ_BUCKETS - RUNQ_BUCKETS_PER_BIT)
			break;
#pragma unroll
		for (int i = 0; i < RUNQ_BUCKETS_PER_BIT; i++)
			out->buckets[first + i] =
				__sync_lock_test_and_set(&stats->buckets[first + i], 0);
	}
	return true;
}

/* Returns how many keys it has taken from the queue. */
SEC("syscall")
int runq_drain(struct runq_request *request)
{
	u32 index;

	bpf_for(index, 0, request->count) {
		if (!drain_entry(request->queue, index))
			return index;
	}
	return request->count;
}
