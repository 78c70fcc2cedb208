/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The giveway scheduler
 * =====================
 *
 * This sched_ext scheduler lets batch jobs use the CPU time that services leave, and takes a CPU
 * back as soon as a service wakes. It schedules every task that is not real-time. No decision waits
 * for the agent, which only supplies the topology and the cgroup labels. The kernel does not
 * enforce cpu.weight or cpu.max under sched_ext, so this scheduler does.
 *
 * Classes and tiers
 * -----------------
 *
 * A task's class is latency, normal or batch, and comes from its nearest labelled cgroup.
 * Unlabelled tasks and all kernel threads are normal. Latency and normal tasks form the online
 * tier, where they compete by weight alone. Batch tasks form the batch tier, which a CPU serves
 * only when it finds no online task. The exceptions are the turns described below.
 *
 * A task's class and share are cached, because computing them walks the cgroup hierarchy. The cache
 * is refreshed when it is next used after the task moves, a label changes or 8 ms pass.
 *
 * Domains and queues
 * ------------------
 *
 * A domain is a set of at most 64 CPUs that share a last-level cache, so that any subset of it fits
 * in one word. Each domain has five queues, each of which is a DSQ ordered by a key:
 *
 *   Queue          Holds                                Key
 *   online         online tasks that may run            virtual time
 *   batch          batch tasks that may run             virtual time
 *   throttled      tasks that are out of cpu.max        when to check them again
 *   overdue        tasks that have waited for 10 s      when they began to wait
 *   lock holders   tasks that block a lock or RCU       when they joined
 *
 * Each CPU also has its own online and batch queue for the tasks that are pinned to it, so that
 * other CPUs need not skip over them, and for those that it parks or hosts. Only a task whose
 * context could not be allocated uses the kernel's global DSQ. To search other domains, a CPU reads
 * a summary word with one bit for each, and tries its own NUMA node first. A CPU that may run none
 * of the tasks in a domain's queue, as with a backlog in a small cpuset, skips that queue until a
 * task that it may run arrives there.
 *
 * Wake-up and preemption
 * ----------------------
 *
 * A waking task that is not throttled takes the first of these that its affinity allows:
 *
 *   1. An idle CPU, in its previous domain if possible, and not a little one if there is a choice.
 *      A synchronous wake-up starts from the waker's domain, if that is in the same NUMA node.
 *   2. For an online task, a CPU that runs batch. The batch task is preempted at once. Both of
 *      these are tried in the task's NUMA node before either is tried in another.
 *   3. For an online task that has not had more than its share, a CPU of its previous domain that
 *      runs a hog, if the task ran briefly last time or has over twice the hog's share. A hog is an
 *      online task that has run for a whole slice since it woke, or that is SCHED_IDLE or below a
 *      cpu.idle that giveway did not set.
 *   4. A place in a queue. It then looks once more for a CPU as in 1 and 2, and kicks it. The queue
 *      is that of the waker's CPU if the wake-up is synchronous, and if the waker is no hog or its
 *      CPU already hosts such tasks.
 *
 * select_cpu claims the CPU, and enqueue inserts the task into that CPU's local DSQ with
 * SCX_ENQ_PREEMPT. The usual wake-up is that of an online task with no quota which gets an idle or
 * batch CPU and soon sleeps again. It has fast paths in enqueue, running and stopping. It finds its
 * CPU from a mask without a scan, and touches no shared queue and no group's load.
 *
 * A pinned task may also preempt the task that woke it, if that one would sleep at once anyway.
 *
 * The preempted batch task is parked in that CPU's own queue, and goes on when the online task
 * sleeps. It joins the domain's queue once it has run for a slice, or has been parked for one.
 *
 * A kernel that is not preemptible lets a batch task finish its system call first. A task that
 * repeatedly takes over 100 us to leave counts as slow, and so do its children. A waking task
 * prefers other batch CPUs. If only slow ones are left, it joins the queue and kicks up to three of
 * them, and the first to answer takes it.
 *
 * Claims and memory ordering
 * --------------------------
 *
 * Each domain has one mask for its idle CPUs, one for those that run batch and one for those that
 * run a hog. A CPU sets its own bit, and a waker claims the CPU by clearing that bit atomically.
 * Three races remain, and each has its own answer.
 *
 * A CPU may switch tasks after it was claimed. A claim is therefore only a hint, and enqueue checks
 * cpu_ctx.state again under that CPU's run-queue lock. This is why two wakers never preempt the
 * same victim. If the check fails, the task joins a queue.
 *
 * dispatch may drop the run-queue lock while it moves a task, and a preemption that arrived then
 * would be lost. It therefore marks its CPU as busy first.
 *
 * The kernel inserts a task only after enqueue returns, so enqueue may find no CPU just as a CPU
 * finds no task. To close that gap, enqueue increments the queue's count and then reads the masks,
 * while a CPU sets its bit and then reads the counts. Both writes are full barriers, so at least
 * one side sees the other. A CPU that goes idle or starts batch, and sees that a task may have just
 * arrived, dispatches again after 20 us. It does so at most twice in a row.
 *
 * Dispatch order
 * --------------
 *
 * A slice ends at the first tick after 3 ms. When a CPU needs a task, it first does any work that
 * was deferred to it, and then takes the first of these that exists:
 *
 *   1. A lock holder, if the CPU has lock budget left. The previous task comes first.
 *   2. An overdue task, if an overdue turn is due.
 *   3. A lock holder or else a batch task, if the floor is due.
 *   4. An online task.
 *   5. A lock holder or else a batch task, unless a service has reserved this core.
 *   6. Any overdue task.
 *
 * In steps 4 and 5, the lowest virtual time wins among the CPU's queue, the domain's queue and the
 * previous task. If none of them has a task of that tier, the CPU steals from another domain, and
 * then from the tasks that wait for their waker's CPU. At most every 12 ms it also compares one
 * other domain's queue, with a margin for the cost of migration, so that weights hold across
 * domains.
 *
 * Virtual time and weights
 * ------------------------
 *
 * A task's virtual time advances by its run time divided by its share. The share is a product over
 * the levels of the cgroup hierarchy: at each level, the weight of the task or of its ancestor is
 * divided by the total weight that competes there in the same tier. This one number covers
 * cpu.weight, nice, cpu.idle and SCHED_IDLE without a queue for each cgroup. The price is
 * precision. Loads are moving averages for the whole machine, so weights hold only roughly between
 * cgroups that are confined to different, overlapping sets of CPUs.
 *
 * A flat share that a task cannot use would go to the whole machine and not to its siblings. A
 * group that falls behind its own share therefore has its members' shares raised until it keeps up,
 * and one that gets ahead has them lowered.
 *
 * Each CPU has a virtual clock for each tier. A task's virtual time is clamped to a range around
 * that clock, so that sleeping earns no more credit than the clock gains in one slice.
 *
 * sched_yield gives the CPU to the next task if that is of the same cgroup, at the yielder's
 * expense. It gives nothing to another cgroup.
 *
 * cpu.max
 * -------
 *
 * A limited cgroup has a budget, which its descendants also draw on and which can save up to
 * cpu.max.burst. The budget is refilled on its first use in each period, so no group needs a timer.
 * A task that is out of budget waits in the throttled queue. When less than two slices of budget
 * are left, the CPU timer ends the slice. Several CPUs can spend the same remainder, and the
 * overrun is carried into the next period as debt. Limited tasks take the slow paths, and pay for a
 * walk over their ancestors at each check. A task that has been killed or is exiting is charged,
 * but never throttled.
 *
 * Turns: the floor and the starvation bound
 * -----------------------------------------
 *
 * Strict priority is not safe. A starved batch task may hold something that a service needs, and
 * the kernel ejects a scheduler that leaves any task waiting for 30 s. A turn is a short run that
 * is granted out of order, and that ordinary wake-ups do not preempt. Turns are the time that
 * online tasks give up, so each kind is bounded:
 *
 *   Turn          Length   Bound on each CPU
 *   floor         500 us   1% of its time
 *   overdue       100 us   one in 4 ms, until a wait reaches 18 s
 *   lock holder   500 us   2% of its time, of which 10 ms can be saved up
 *
 * The floor keeps batch moving. Any batch run time postpones it, and it is due at the latest when a
 * busy CPU has run no batch for 50 ms, or for longer after a floor turn that overran. An overdue
 * turn goes to any task that has waited for 10 s, whether its tier, its weight or its limit held it
 * back. Overdue turns can therefore take a cgroup past a very small cpu.max.
 *
 * Lock holders
 * ------------
 *
 * A tracepoint records the kernel lock that a task is about to sleep on. When an online task sleeps
 * on one, its CPU scans the batch and throttled queues, unless another online task is known to own
 * the lock. A batch task that owns the mutex or rwsem, or that waits for the same lock, moves to
 * the lock holders' queue. The scan visits the owner's domain and those in which batch has lately
 * waited for that lock, and its cost is charged to the same budget as the turns. If the waiter is
 * woken from a CPU that is in a lock holder's turn, it preempts the holder there.
 *
 * A task that a scan finds to have waited for over 100 ms inside an RCU read section gets the same
 * turns. Locks held in user space are not seen, and their holders rely on the floor.
 *
 * Timers
 * ------
 *
 * Each CPU has a one-shot timer. It ends turns, slices that are short of quota and slices on
 * nohz_full CPUs, and it triggers the retry after a possibly missed task. An ordinary slice on a
 * CPU with a tick arms no timer.
 *
 * Each domain has a timer that fires every 25 ms, or sooner if a throttled task is due. It requests
 * the release of throttled tasks, and a scan of the queues once a second or after a label or a
 * task's cgroup has changed. The scan finds the tasks that are overdue or in the wrong tier. The
 * timer only sets flags and kicks a CPU, and the next dispatch does the work. Interrupts are off
 * there, so one pass over a queue moves at most 64 tasks, and a long scan delays the next one.
 *
 * SMT
 * ---
 *
 * Within a domain, a waking task prefers a CPU whose whole core is idle. A task that keeps running
 * beside a busy sibling looks for an idle core every 16 to 32 ms, and moves there. A latency task
 * can reserve its core, and batch then stays off the other threads, except during turns. That costs
 * batch throughput, so the agent asks for it in a service's label, or for all with smt_exclusive.
 *
 * Files
 * -----
 *
 *   sched.bpf.c       the sched_ext callbacks
 *   state.bpf.h       the state of tasks, CPUs and domains, and the summaries
 *   claim.bpf.h       CPU states, claims, kicks and SMT
 *   preempt.bpf.h     finding the batch tasks that are slow to give way
 *   enqueue.bpf.h     whether a task takes its CPU or joins a queue
 *   affine.bpf.h      keeping a task on its waker's CPU when no CPU is free
 *   handoff.bpf.h     running a pinned task in its waker's place
 *   dispatch.bpf.h    choosing the next task, granting turns and starting a slice
 *   queue.bpf.h       which queue a task belongs in, and the scans that move it
 *   skip.bpf.h        skipping a queue that has nothing for this CPU
 *   task.bpf.h        refreshing a task's class and share, and charging its run time
 *   vtime.bpf.h       virtual time and the CPUs' clocks
 *   weight.bpf.h      group weights and loads
 *   deficit.bpf.h     keeping an unused share within its group
 *   bandwidth.bpf.h   cpu.max
 *   lock.bpf.h        finding lock holders
 *   timer.bpf.h       the CPU and domain timers
 *   cpufreq.bpf.h     the performance target for schedutil
 */
#include "dispatch.bpf.h"
#include "enqueue.bpf.h"

UEI_DEFINE(uei);

s32 BPF_STRUCT_OPS(gw_select_cpu, struct task_struct *p, s32 prev_cpu, u64 wake_flags)
{
	struct cpu_ctx *prev = AT(cpus, prev_cpu), *near = prev, *here;
	struct task_ctx *t = lookup_task_ctx(p);
	u64 now = scx_bpf_now();
	s32 cpu;

	if (!t)
		return prev_cpu;
	t->wakeup = WAKEUP_PLAIN;
	refresh_task_if_stale(p, t, now);
	if (task_budget(t, now) <= 0)
		return prev_cpu;

	/*
	 * A lock waiter woken during a holder's turn takes over that CPU. It then gets the lock
	 * before the holder can take it again.
	 */
	if (unlikely(t->waiter_bit)) {
		here = AT(cpus, bpf_get_smp_processor_id());
		if (here->turn == TURN_LOCK_HOLDER && bpf_cpumask_test_cpu(here->id, p->cpus_ptr))
			return here->id;
	}
	if (nr_domains > 1 && wake_flags & SCX_WAKE_SYNC)
		near = sync_wakeup_target(prev, t->tier);
	cpu = claim_idle_or_batch_cpu(p, near, t->tier, false);
	if (likely(cpu >= 0))
		return cpu;
	if (wake_flags & SCX_WAKE_SYNC)
		t->wakeup = WAKEUP_SYNC;
	/* Staying put is better than preempting a hog. If the task must move anyway, it is not. */
	if (t->wakeup && prev_cpu == bpf_get_smp_processor_id())
		cpu = select_affine_cpu(p, t, prev_cpu, now);
	if (cpu < 0 && cpu_domain_ctx(prev)->state_masks[CPU_STATE_HOG]) {
		clamp_task_vtime(p, t, prev);
		cpu = claim_hog_cpu(p, t, prev_cpu);
	}
	if (cpu < 0 && t->wakeup && prev_cpu != bpf_get_smp_processor_id())
		cpu = select_affine_cpu(p, t, prev_cpu, now);
	if (cpu < 0)
		return prev_cpu;
	t->vtime = vtime_on(t, prev, AT(cpus, cpu));
	return cpu;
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
	if (t->tier == TIER_BATCH && !flags && try_park(p, t, c, now))
		return;
	if (!flags && has_handed_off(p, t, c, now))
		insert_local(p, c, 0);
	else
		enqueue_slow(p, t, flags, now);
}

/* Charges the task whose slice has ended, and returns its context if it may keep running. */
static __always_inline struct task_ctx *runnable_prev_ctx(struct task_struct *prev,
							  struct cpu_ctx *c, u64 now)
{
	struct task_ctx *t;

	if (!prev || !(prev->scx.flags & SCX_TASK_QUEUED) || !(t = lookup_task_ctx(prev)))
		return NULL;
	charge_runtime(prev, t, c);
	refresh_task_if_stale(prev, t, now);
	if (task_budget(t, now) <= 0) {
		request_throttle_scan(c, t->tier, now);
		return NULL;
	}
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

	/*
	 * Moving tasks drops the run-queue lock, and a preemption that arrived then would be lost.
	 * The CPU therefore counts as busy until it has chosen.
	 */
	c->state = CPU_STATE_BUSY;
	c->turn = TURN_NONE;
	c->next_turn = TURN_NONE;
	c->has_next_task = true;
	c->may_park = false;
	c->resumes_parked = false;
	c->prev_slept = !t;
	if (unlikely(d->deferred_work))
		run_deferred_work(cpu, now);
	if (unlikely(c->holder_domains))
		scan_for_lock_holder(cpu, now);
	if (unlikely(c->hosting_since) && has_hosted_enough(c, now))
		release_hosted(c, now);

	if (unlikely(t && is_lock_holder(prev, t) && has_lock_budget(c, now))) {
		c->next_turn = TURN_LOCK_HOLDER;
		result = PICK_PREV;
	} else if (unlikely(d->nr_queued[QUEUE_LOCK_HOLDERS] || d->nr_queued[QUEUE_OVERDUE] ||
			    time_after(now, c->next_floor_at))) {
		result = dispatch_turn(cpu, now) ? PICK_QUEUED : PICK_NONE;
	}
	result = result ?: pick_task(c, TIER_ONLINE, t, now);
	if (!result && d->hosting_mask && steal_hosted(cpu))
		result = PICK_QUEUED;
	if (result == PICK_QUEUED && d->nr_queued[QUEUE_ONLINE] > 1)
		kick_cpu_for_queue_head(c, true);
	if (!result) {
		if (unlikely(c->hosting_since))
			release_hosted(c, now);
		set_reserves_core(c, false);
		batch_allowed = !(batch_excluded_mask(d) & c->bit);
		if (batch_allowed)
			result = dispatch_lock_holder(c) || resume_parked(c)
					 ? PICK_QUEUED
					 : pick_task(c, TIER_BATCH, t, now);
		if (!result && !dispatch_overdue(c, false, now))
			prepare_idle(c, batch_allowed, now);
	}
	if (unlikely(c->parked_at) && (!result || time_after(now, c->parked_at + SLICE_NS)))
		release_parked(c, now);
	c->yielded = false;
	if (result != PICK_PREV || !t)
		return;
	if (threads_per_core > 1 && !c->next_turn && should_move_to_idle_core(prev, c, now)) {
		/* With no new slice the task goes to enqueue, which sends it to the idle core. */
		set_reserves_core(c, false);
		prepare_idle(c, false, now);
	} else {
		scx_bpf_task_set_slice(prev, SLICE_NS);
		begin_slice(prev, t, c, now);
	}
}

/* The slow paths of running and stopping are not inlined, so that the fast paths need no stack. */
__noinline int running_slow(struct task_struct *p __arg_trusted, struct task_ctx *t)
{
	u64 now = scx_bpf_now();

	if (!t) {
		set_cpu_state(task_cpu_ctx(p), CPU_STATE_BUSY);
		return 0;
	}
	if (t->queue && !task_cpu_ctx(p)->next_turn)
		update_deficits(p, t, task_cpu_ctx(p), now);
	t->waiting_since = 0;
	t->may_earn_handoffs = false;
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
			earn_handoffs(t);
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

	if (likely(t))
		c->prev_group = t->group;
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

/* This is also the only notice that a real-time task has taken an idle CPU. */
void BPF_STRUCT_OPS(gw_update_idle, s32 cpu, bool idle)
{
	struct cpu_ctx *c = AT(cpus, cpu);

	if (idle != (c->state == CPU_STATE_IDLE))
		set_cpu_state(c, idle ? CPU_STATE_IDLE : CPU_STATE_BUSY);
}

/* A real-time task has taken the CPU. The tasks that were about to run here are enqueued again. */
void BPF_STRUCT_OPS(gw_cpu_release, s32 cpu, struct scx_cpu_release_args *args)
{
	struct cpu_ctx *c = AT(cpus, cpu);

	c->turn = TURN_NONE;
	c->next_turn = TURN_NONE;
	set_cpu_state(c, CPU_STATE_BUSY);
	set_reserves_core(c, false);
	c->may_park = false;
	if (c->parked_at || (c->hosting_since && c->nr_queued[TIER_ONLINE]))
		__sync_fetch_and_or(&cpu_domain_ctx(c)->deferred_work, WORK_SCAN_QUEUES);
	scx_bpf_reenqueue_local();
	/* This CPU may have been kicked for a queued task, which it cannot serve now. */
	kick_cpu_for_queue_head(c, false);
}

/* An error here would fail the user's fork, so a task may go without a context. */
s32 BPF_STRUCT_OPS_SLEEPABLE(gw_init_task, struct task_struct *p, struct scx_init_task_args *args)
{
	struct task_ctx *t = create_task_ctx(p), *parent;

	/* A short-lived child would be gone before it was found to be slow. */
	if (t && args->fork && (parent = lookup_task_ctx(bpf_get_current_task_btf())))
		t->slowness = parent->slowness;
	return 0;
}

void BPF_STRUCT_OPS(gw_enable, struct task_struct *p)
{
	struct task_ctx *t = lookup_task_ctx(p);

	if (!t)
		return;
	refresh_task(p, t, scx_bpf_now());
	/* A new task starts with no credit. Otherwise forking would be a way to get ahead. */
	t->vtime = *AT(task_cpu_ctx(p)->vtime_now, t->tier);
	/* It may exit before it has paid for its first slice. */
	if (t->has_surplus)
		t->vtime += slice_vtime(t->inv_share);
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
	/*
	 * A running task that becomes real-time keeps its CPU, and no cpu_release follows. That
	 * CPU's run-queue lock is held here.
	 */
	if (rq_of(p)->curr == p && !(p->flags & PF_EXITING)) {
		set_cpu_state(task_cpu_ctx(p), CPU_STATE_BUSY);
		set_reserves_core(task_cpu_ctx(p), false);
	}
}

s32 BPF_STRUCT_OPS_SLEEPABLE(gw_init)
{
	s32 error;
	u32 i, kind;

	bpf_for(i, 0, nr_cpu_ids) {
		struct cpu_ctx *c = AT(cpus, i);

		c->id = i;
		c->domain = AT(cpu_locations, i)->domain;
		c->bit = AT(cpu_locations, i)->bit;
		c->state = CPU_STATE_BUSY;
		c->published_state = CPU_STATE_BUSY;
		c->cpuperf = CPUPERF_MAX;
		error = scx_bpf_create_dsq(cpu_queue(i, TIER_ONLINE), -1)
				?: scx_bpf_create_dsq(cpu_queue(i, TIER_BATCH), -1)
				?: init_timer(&sched_cpu_timer, i, cpu_timer_fn, false);
		if (error)
			return error;
	}
	bpf_for(i, 0, nr_domains) {
		AT(domains, i)->unthrottle_at = NEVER;
		bpf_for(kind, 0, NR_QUEUE_KINDS) {
			if ((error = scx_bpf_create_dsq(domain_queue(i, kind), -1)))
				return error;
		}
		if ((error = init_timer(&sched_dom_timer, i, domain_timer_fn, true)))
			return error;
	}
	return 0;
}

/*
 * Unloads the scheduler as soon as a CPU starts to go offline. The kernel would do so only after an
 * RCU grace period, during which that CPU no longer dispatches. A pinned task that was preempted in
 * a read section would then stall the grace period.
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
