/* SPDX-License-Identifier: GPL-2.0-only */
/* Totals that live and die with their cgroup. */
#pragma once

#include "base.bpf.h"

struct {
	__uint(type, BPF_MAP_TYPE_CGRP_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct tally);
} census_tallies SEC(".maps");

/* NULL until the census has met the cgroup, so that nothing allocates in reclaim or in a switch. */
static __always_inline struct tally *current_cgroup_counters(void)
{
	struct task_struct *current = bpf_get_current_task_btf();

	return bpf_cgrp_storage_get(&census_tallies, current->cgroups->dfl_cgrp, 0, 0);
}
