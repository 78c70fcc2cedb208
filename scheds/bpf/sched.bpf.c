/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The giveway scheduler: the callbacks that sched_ext calls. docs/scheduler.md has the design.
 *
 * A waking task takes an idle CPU or, unless it is batch, a CPU that runs batch. Otherwise it
 * waits in its domain's queue for its tier. A CPU serves the front tier first, then batch, each
 * in order of virtual time.
 */
#include "dispatch.bpf.h"
#include "enqueue.bpf.h"

UEI_DEFINE(uei);

s32 BPF_STRUCT_OPS(gw_select_cpu, struct task_struct *p, s32 prev_cpu, u64 wake_flags)
{
	struct cpu_ctx *prev = AT(cpus, prev_cpu), *here;
	struct task_ctx *t = lookup_task_ctx(p);
	u64 now = scx_bpf_now();
	s32 cpu;

	if (!t)
		return prev_cpu;
	refresh_task_if_stale(p, t, now);
	if (task_budget(t, now) <= 0)
		return prev_cpu;

	/* Running in the holder's place, it gets the lock before the holder can take it again. */
	if (unlikely(t->waiter_bit)) {
		here = AT(cpus, bpf_get_smp_processor_id());
		if (here->turn == TURN_LOCK_HOLDER && bpf_cpumask_test_cpu(here->id, p->cpus_ptr))
			return here->id;
	}
	cpu = claim_idle_or_batch_cpu(p, prev, t->tier, false);
	if (cpu < 0 && cpu_domain_ctx(prev)->state_masks[CPU_STATE_HOG]) {
		clamp_task_vtime(p, t, prev);
		if (may_preempt_hog(t, prev))
			cpu = claim_cpu(p, prev, CPU_STATE_HOG, TIER_ONLINE, false);
	}
	return cpu < 0 ? prev_cpu : cpu;
}

void BPF_STRUCT_OPS(gw_enqueue, struct task_struct *p, u64 flags)
{
	struct task_ctx *t = lookup_task_ctx(p);
	struct cpu_ctx *c = task_cpu_ctx(p);
	u64 now = scx_bpf_now();

	if (unlikely(!t) && !(t = create_task_ctx(p))) {
		scx_bpf_dsq_insert(p, SCX_DSQ_GLOBAL, SLICE_NS, flags);
		scx_bpf_kick_cpu(c->id, SCX_KICK_IDLE);
		return;
	}
	refresh_task_if_stale(p, t, now);
	if (likely(flags & SCX_ENQ_WAKEUP) && enqueue_fast(p, t, c, flags, now))
		return;
	enqueue_slow(p, t, flags, now);
}

/* The task whose slice has ended, if it can go on. */
static __always_inline struct task_ctx *runnable_prev_ctx(struct task_struct *prev,
							  struct cpu_ctx *c, u64 now)
{
	struct task_ctx *t;

	if (!prev || !(prev->scx.flags & SCX_TASK_QUEUED) || !(t = lookup_task_ctx(prev)))
		return NULL;
	charge_runtime(prev, t, c);
	refresh_task_if_stale(prev, t, now);
	if (task_budget(t, now) <= 0)
		return NULL;
	add_task_load(t);
	return t;
}

void BPF_STRUCT_OPS(gw_dispatch, s32 cpu, struct task_struct *prev)
{
	struct cpu_ctx *c = AT(cpus, cpu);
	struct domain_ctx *d = cpu_domain_ctx(c);
	u64 now = scx_bpf_now();
	struct task_ctx *t = runnable_prev_ctx(prev, c, now);
	enum pick_result result = PICK_NONE;
	bool batch_allowed;

	/* Moving tasks drops the run-queue lock, and a preemption that came then would be lost. */
	c->state = CPU_STATE_BUSY;
	c->turn = TURN_NONE;
	c->next_turn = TURN_NONE;
	c->has_next_task = true;
	if (unlikely(d->deferred_work))
		run_deferred_work(cpu, now);
	if (unlikely(c->need_holder_scan))
		scan_for_lock_holder(cpu, now);

	if (unlikely(t && is_lock_holder(prev, t) && has_lock_budget(c, now))) {
		c->next_turn = TURN_LOCK_HOLDER;
		result = PICK_PREV;
	} else if (unlikely(d->nr_queued[QUEUE_LOCK_HOLDERS] || d->nr_queued[QUEUE_OVERDUE] ||
			    time_after(now, c->next_floor_at))) {
		result = dispatch_turn(cpu, now) ? PICK_QUEUED : PICK_NONE;
	}
	result = result ?: pick_task(c, TIER_ONLINE, t, now);
	if (result == PICK_QUEUED && d->nr_queued[QUEUE_ONLINE] > 1)
		kick_cpu_for_queue_head(c, true);
	if (!result) {
		set_runs_latency(c, false);
		batch_allowed = !(batch_excluded_mask(d) & c->bit);
		if (batch_allowed)
			result = dispatch_lock_holder(c) ? PICK_QUEUED
							 : pick_task(c, TIER_BATCH, t, now);
		if (!result && !dispatch_overdue(c, false, now))
			prepare_idle(c, batch_allowed, now);
	}
	c->yielded = false;
	if (result != PICK_PREV || !t)
		return;
	if (threads_per_core > 1 && !c->next_turn && should_move_to_idle_core(prev, c, now)) {
		/* Without a slice it comes to enqueue, which sends it to the idle core. */
		set_runs_latency(c, false);
		prepare_idle(c, false, now);
	} else {
		scx_bpf_task_set_slice(prev, SLICE_NS);
		begin_slice(prev, t, c, now);
	}
}

/* The long paths of running and stopping are functions, so that the short ones need no stack. */
__noinline int running_slow(struct task_struct *p __arg_trusted, struct task_ctx *t)
{
	u64 now = scx_bpf_now();

	if (!t) {
		set_cpu_state(task_cpu_ctx(p), CPU_STATE_BUSY);
		return 0;
	}
	t->waiting_since = 0;
	account_dequeue(t);
	/* Its share may have changed while it waited. */
	refresh_task_if_stale(p, t, now);
	begin_slice(p, t, task_cpu_ctx(p), now);
	return 0;
}

void BPF_STRUCT_OPS(gw_running, struct task_struct *p)
{
	struct cpu_ctx *c = task_cpu_ctx(p);
	struct task_ctx *t = lookup_task_ctx(p);

	if (likely(t)) {
		t->charged_ns = p->se.sum_exec_runtime;
		if (likely(fast_path_ok(t) && t->waiting_since &&
			   !(c->next_turn | t->since_wakeup_ns | t->sched_idle))) {
			begin_slice_fast(p, t, c);
			return;
		}
	}
	running_slow(p, t);
}

__noinline int stopping_slow(struct task_struct *p __arg_trusted, struct task_ctx *t, bool runnable)
{
	struct cpu_ctx *c = task_cpu_ctx(p);

	if (!t)
		return 0;
	charge_runtime(p, t, c);
	if (unlikely(t->blocked_on))
		update_lock_wait(p, t, c, runnable);
	if (!runnable) {
		if (t->pending_quota_ns && p->flags & PF_EXITING)
			charge_quota(t->group, __sync_lock_test_and_set(&t->pending_quota_ns, 0),
				     scx_bpf_now());
		remove_task_load(t);
		t->was_hog = t->since_wakeup_ns >= SLICE_NS;
		t->since_wakeup_ns = 0;
	}
	return 0;
}

void BPF_STRUCT_OPS(gw_stopping, struct task_struct *p, bool runnable)
{
	struct cpu_ctx *c = task_cpu_ctx(p);
	struct task_ctx *t = lookup_task_ctx(p);

	if (unlikely(runnable || !t || !charge_runtime_fast(p, t, c)))
		stopping_slow(p, t, runnable);
}

bool BPF_STRUCT_OPS(gw_yield, struct task_struct *from, struct task_struct *to)
{
	if (!to) {
		task_cpu_ctx(from)->yielded = true;
		scx_bpf_task_set_slice(from, 0);
	}
	return false;
}

/* Also the only word that a real-time task has taken an idle CPU. */
void BPF_STRUCT_OPS(gw_update_idle, s32 cpu, bool idle)
{
	struct cpu_ctx *c = AT(cpus, cpu);

	if (idle != (c->state == CPU_STATE_IDLE))
		set_cpu_state(c, idle ? CPU_STATE_IDLE : CPU_STATE_BUSY);
}

/* A real-time task has taken the CPU. What was about to run here finds another. */
void BPF_STRUCT_OPS(gw_cpu_release, s32 cpu, struct scx_cpu_release_args *args)
{
	struct cpu_ctx *c = AT(cpus, cpu);

	c->turn = TURN_NONE;
	c->next_turn = TURN_NONE;
	set_cpu_state(c, CPU_STATE_BUSY);
	set_runs_latency(c, false);
	scx_bpf_reenqueue_local();
	/* It may have been summoned, and will not come now. */
	kick_cpu_for_queue_head(c, false);
}

/* An error here would fail the user's fork, so a task may go without a context. */
s32 BPF_STRUCT_OPS_SLEEPABLE(gw_init_task, struct task_struct *p, struct scx_init_task_args *args)
{
	create_task_ctx(p);
	return 0;
}

void BPF_STRUCT_OPS(gw_enable, struct task_struct *p)
{
	struct task_ctx *t = lookup_task_ctx(p);

	if (!t)
		return;
	refresh_task(p, t, scx_bpf_now());
	/* No credit, or forking would be a way to get ahead. */
	t->vtime = *AT(task_cpu_ctx(p)->vtime_now, t->tier);
}

/* The task has exited, or has become real-time. */
void BPF_STRUCT_OPS(gw_disable, struct task_struct *p)
{
	struct task_ctx *t = lookup_task_ctx(p);

	if (!t)
		return;
	account_dequeue(t);
	remove_task_load(t);
	remove_lock_waiter(t);
	t->waiting_since = 0;
	/* It becomes real-time as it runs, under its CPU's run-queue lock. No release will follow.
	 */
	if (rq_of(p)->curr == p && !(p->flags & PF_EXITING)) {
		set_cpu_state(task_cpu_ctx(p), CPU_STATE_BUSY);
		set_runs_latency(task_cpu_ctx(p), false);
	}
}

s32 BPF_STRUCT_OPS_SLEEPABLE(gw_init)
{
	s32 error;
	u32 i, kind;

	bpf_for(i, 0, nr_cpu_ids) {
		struct cpu_ctx *c = AT(cpus, i);

		c->id = i;
		c->domain = AT(places, i)->domain;
		c->bit = AT(places, i)->bit;
		c->state = CPU_STATE_BUSY;
		c->published_state = CPU_STATE_BUSY;
		c->cpuperf = CPUPERF_MAX;
		error = scx_bpf_create_dsq(cpu_queue(i, TIER_ONLINE), -1)
				?: scx_bpf_create_dsq(cpu_queue(i, TIER_BATCH), -1)
				?: init_timer(&sched_alarms, i, cpu_timer_fn, false);
		if (error)
			return error;
	}
	bpf_for(i, 0, nr_domains) {
		AT(domains, i)->unthrottle_at = NEVER;
		bpf_for(kind, 0, NR_QUEUE_KINDS) {
			if ((error = scx_bpf_create_dsq(domain_queue(i, kind), -1)))
				return error;
		}
		if ((error = init_timer(&sched_heartbeat, i, domain_timer_fn, true)))
			return error;
	}
	return 0;
}

/*
 * The kernel would unload the scheduler only after an RCU grace period, during which the departing
 * CPU no longer dispatches. A pinned task that was preempted in a read section would stall it.
 */
SEC("tp_btf/cpuhp_enter")
int BPF_PROG(cpu_departs, unsigned int cpu, int target, int step)
{
	if (step == bpf_core_enum_value(enum cpuhp_state, CPUHP_AP_ACTIVE) && target < step)
		scx_bpf_exit(SCX_ECODE_ACT_RESTART | SCX_ECODE_RSN_HOTPLUG, "CPU %u goes offline",
			     cpu);
	return 0;
}

void BPF_STRUCT_OPS(gw_exit, struct scx_exit_info *info)
{
	UEI_RECORD(uei, info);
}

/*
 * Without hotplug callbacks, the kernel unloads the scheduler when a CPU comes or goes, and the
 * agent loads it again for the new topology. The agent also sets the flags, which differ by kernel.
 */
SCX_OPS_DEFINE(giveway, .select_cpu = (void *)gw_select_cpu, .enqueue = (void *)gw_enqueue,
	       .dispatch = (void *)gw_dispatch, .running = (void *)gw_running,
	       .stopping = (void *)gw_stopping, .yield = (void *)gw_yield,
	       .update_idle = (void *)gw_update_idle, .cpu_release = (void *)gw_cpu_release,
	       .init_task = (void *)gw_init_task, .enable = (void *)gw_enable,
	       .disable = (void *)gw_disable, .init = (void *)gw_init, .exit = (void *)gw_exit,
	       .name = "giveway");
