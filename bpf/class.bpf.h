/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Looks up a cgroup's class, for the probes and the scheduler alike. A cgroup has the class of its
 * own label or else that of its nearest labelled ancestor. With neither, it is normal.
 */
#pragma once

#include "base.bpf.h"

/* The agent mirrors attributes and config rules here. The probes and the scheduler share it. */
HASH_MAP(labels, u64, struct label, CGROUP_SLOTS);

/* The agent increments this after each change to `labels`, which invalidates every cached class. */
volatile u64 label_generation;

static __noinline struct label *nearest_label(struct cgroup *cgrp)
{
	while (cgrp && can_loop) {
		u64 id = cgrp->kn->id;
		struct label *label = bpf_map_lookup_elem(&labels, &id);

		if (label)
			return label;
		if (!cgrp->level)
			break;
		cgrp = bpf_core_cast(cgrp->self.parent, struct cgroup);
	}
	return NULL;
}

static __always_inline enum qos_class class_of(struct cgroup *cgrp)
{
	struct label *label = nearest_label(cgrp);

	return label ? label->class : CLASS_NORMAL;
}

static __always_inline enum qos_class io_class_of(struct cgroup *cgrp)
{
	struct label *label = nearest_label(cgrp);

	if (!label)
		return CLASS_NORMAL;
	return label->has_batch_io ? CLASS_BATCH : label->class;
}
