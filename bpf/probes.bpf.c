/* SPDX-License-Identifier: GPL-2.0-only */
/* The probes, as one object. They need no sched_ext. */
#include "runq.bpf.h"
#include "disk.bpf.h"
