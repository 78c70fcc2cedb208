/* SPDX-License-Identifier: GPL-2.0-only */
/* Builds the run-queue and disk latency probes as one object. They do not need sched_ext. */
#include "cpu.bpf.h"
#include "disk_io.bpf.h"
