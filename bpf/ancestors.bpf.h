/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Records the ancestors of each measured cgroup. A cgroup can be created and removed between two of
 * the agent's readings, and its counts must still be added to its ancestors.
 */
#pragma once

#include "base.bpf.h"

HASH_MAP(ancestors, u64, struct ancestor_ids, CGROUP_SLOTS);

/* Samples lost because a map was full or memory was short. */
u64 dropped_samples;

static __noinline void record_ancestors(struct cgroup *cgrp)
{
	u64 id = cgrp->kn->id;
	struct ancestor_ids path = {};

	if (bpf_map_lookup_elem(&ancestors, &id))
		return;
	while (cgrp && cgrp->level && can_loop) {
		u32 level = cgrp->level - 1;

		cgrp = bpf_core_cast(cgrp->self.parent, struct cgroup);
		if (level < MAX_ANCESTORS)
			*AT(path.ids, level) = cgrp->kn->id;
	}
	bpf_map_update_elem(&ancestors, &id, &path, BPF_NOEXIST);
}
