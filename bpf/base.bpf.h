/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Every BPF file of giveway includes this. It brings in the kernel's types and intf.h, and defines
 * time units, map declarations and a few accessors for tasks.
 */
#pragma once

#include <scx/common.bpf.h>
#include "intf.h"

#define US 1000ULL
#define MS (1000 * US)
#define SECOND (1000 * MS)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/*
 * A pointer to an element of an array whose length is a power of two. The index is masked so that
 * the verifier can see its bounds.
 */
#define AT(array, index)                                                                           \
	({                                                                                         \
		u64 __i = (index);                                                                 \
		if (!__builtin_constant_p(__i))                                                    \
			barrier_var(__i);                                                          \
		&(array)[__i & (sizeof(array) / sizeof((array)[0]) - 1)];                          \
	})

#define HASH_MAP(name, key_type, value_type, entries)                                              \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_HASH);                                                   \
		__uint(map_flags, BPF_F_NO_PREALLOC);                                              \
		__uint(max_entries, entries);                                                      \
		__type(key, key_type);                                                             \
		__type(value, value_type);                                                         \
	} name SEC(".maps")

#define ARRAY_MAP(name, value_type, entries)                                                       \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY);                                                  \
		__uint(max_entries, entries);                                                      \
		__type(key, u32);                                                                  \
		__type(value, value_type);                                                         \
	} name SEC(".maps")

#define TASK_MAP(name, value_type)                                                                 \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_TASK_STORAGE);                                           \
		__uint(map_flags, BPF_F_NO_PREALLOC);                                              \
		__type(key, int);                                                                  \
		__type(value, value_type);                                                         \
	} name SEC(".maps")

/* The entries added to the maps that the agent reads. It tells when to look for new keys. */
u64 entries_added;

/* Returns the entry, first adding `initial` if there is none. NULL if the map is full. */
static __always_inline void *lookup_or_add(void *map, const void *key, const void *initial)
{
	void *value = bpf_map_lookup_elem(map, key);

	if (likely(value))
		return value;
	if (!bpf_map_update_elem(map, key, initial, BPF_NOEXIST))
		__sync_fetch_and_add(&entries_added, 1);
	return bpf_map_lookup_elem(map, key);
}

static __always_inline struct rq *rq_of(const struct task_struct *p)
{
	return p->se.cfs_rq->rq;
}

/* Kernel threads do other tasks' work, so they are never batch, whatever cgroup they join. */
static __always_inline bool is_kernel_thread(const struct task_struct *p)
{
	return p->flags & PF_KTHREAD;
}

static __always_inline struct cgroup *cgroup_of(const struct task_struct *p)
{
	return bpf_core_cast(p->cgroups->dfl_cgrp, struct cgroup);
}

char LICENSE[] SEC("license") = "GPL";
