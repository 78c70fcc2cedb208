/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Running totals for each cgroup, which the reclaim and perf counter probes add to and the cgroup
 * iterator reads. They are in cgroup storage, so the kernel frees them with the cgroup.
 */
#pragma once

#include "base.bpf.h"

struct {
	__uint(type, BPF_MAP_TYPE_CGRP_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct cgroup_counters);
} cgstat_counters SEC(".maps");

/*
 * Returns NULL until the iterator has visited the cgroup. Only the iterator creates the storage, so
 * that nothing allocates during reclaim.
 */
static __always_inline struct cgroup_counters *current_cgroup_counters(void)
{
	struct task_struct *current = bpf_get_current_task_btf();

	return bpf_cgrp_storage_get(&cgstat_counters, current->cgroups->dfl_cgrp, 0, 0);
}
