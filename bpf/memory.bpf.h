/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Measures the time that each cgroup's tasks spend in direct reclaim because the host is short of
 * memory. Reclaim against a cgroup's own limit has other tracepoints, and is not counted.
 */
#pragma once

#include "cgroup_counters.bpf.h"

#define RECLAIMERS_MAX 4096

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, RECLAIMERS_MAX);
	__type(key, u64);
	__type(value, u64);
} reclaim_start SEC(".maps");

SEC("tp_btf/mm_vmscan_direct_reclaim_begin")
int BPF_PROG(reclaim_begin)
{
	u64 task = bpf_get_current_pid_tgid(), now = bpf_ktime_get_ns();

	bpf_map_update_elem(&reclaim_start, &task, &now, BPF_ANY);
	return 0;
}

SEC("tp_btf/mm_vmscan_direct_reclaim_end")
int BPF_PROG(reclaim_end)
{
	u64 task = bpf_get_current_pid_tgid(), *start = bpf_map_lookup_elem(&reclaim_start, &task);
	struct cgroup_counters *own = current_cgroup_counters();

	if (!start)
		return 0;
	if (own)
		__sync_fetch_and_add(&own->reclaim_stall_ns, bpf_ktime_get_ns() - *start);
	bpf_map_delete_elem(&reclaim_start, &task);
	return 0;
}
