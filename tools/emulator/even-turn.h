/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Part of the lab's QEMU: see fetch-emulator. Each vCPU gets a turn of the same length. A turn that
 * ends early, in HLT or PAUSE, is charged in full.
 */
#include "system/cpus.h"

enum {
	EVEN_TURN = 2000
};

static int even_turn(CPUState *cpu)
{
	int64_t end = icount_get_raw() + EVEN_TURN, left = EVEN_TURN;
	int why = EXCP_INTERRUPT;

	/* Setting a timer kicks the vCPU out of its run, which must not cost it its turn. */
	while (left > 0 && why == EXCP_INTERRUPT && !cpu->stop && !cpu_thread_is_idle(cpu)) {
		icount_prepare_for_run(cpu, left);
		why = tcg_cpu_exec(cpu);
		icount_process_data(cpu);
		/* An arm64 vCPU queues even its own flush of the TLB, and must not run before it. */
		if (!cpu_work_list_empty(cpu)) {
			bql_lock();
			process_queued_cpu_work(cpu);
			bql_unlock();
		}
		left = end - icount_get_raw();
	}
	even_skip(left);
	return why;
}
