/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The types and constants that the probes and the scheduler share with the agent. The agent's Rust
 * bindings are generated from this file.
 */
#pragma once

#ifndef __VMLINUX_H__
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
#endif

enum limits {
	MAX_CPUS = 1024,
	MAX_CGROUPS = 10000,
	/* MAX_CGROUPS, and room for removed cgroups that the kernel has yet to free. */
	CGROUP_SLOTS = 16384,
	/* Counts of a removed cgroup go to its ancestors down to this depth. */
	MAX_ANCESTORS = 16,
	DISK_NAME_BYTES = 32,
	MAX_DOMAINS = 64,
	CPUS_PER_DOMAIN = 64,
};

enum qos_class {
	CLASS_NORMAL,
	CLASS_LATENCY,
	CLASS_BATCH,
};

/* Value of the `labels` map, whose key is a cgroup id. */
struct label {
	enum qos_class class;
	/*
	 * Setting cpu.idle erases cpu.weight. Where giveway set it, this is the weight that the
	 * cgroup had; elsewhere it is 0.
	 */
	u32 cpu_weight;
	/* Not 0 if batch must stay off the other threads of the cores that run this service. */
	u32 smt_exclusive;
	/* Not 0 if the scheduler is to treat this batch job as normal, so that it can shut down. */
	u32 is_boosted;
	/* Not 0 if its traffic is batch's, whatever its class. */
	u32 has_batch_io;
};

/* Ids of a cgroup's ancestors, from the root down. */
struct ancestor_ids {
	u64 ids[MAX_ANCESTORS];
};

/* Log-linear buckets: 8 for each power of two, in units of 256 ns, up to 69 s. */
enum histogram_shape {
	HIST_UNIT_SHIFT = 8,
	HIST_SUB_BITS = 3,
	HIST_BUCKETS = 208,
};

struct histogram {
	u64 total_ns;
	/* These wrap. The agent uses the difference between readings, at most 10 s apart. */
	u32 buckets[HIST_BUCKETS];
};

enum runq_kind {
	RUNQ_AFTER_WAKEUP,
	RUNQ_AFTER_PREEMPTION,
	NR_RUNQ_KINDS,
};

enum runq_shape {
	RUNQ_BUCKETS = NR_RUNQ_KINDS * HIST_BUCKETS,
	RUNQ_BUCKETS_PER_BIT = 8,
	/* From here on, the bits of runq_stats.changed say which queues the entry is in. */
	RUNQ_FIRST_QUEUE_BIT = 62,
	RUNQ_DRAIN_MAX = 128,
	/* It stands for the CPU in the key of an entry that all CPUs add to. */
	RUNQ_SHARED = MAX_CPUS,
};

enum runq_queue {
	RUNQ_OF_SERVICES,
	RUNQ_OF_OTHERS,
	NR_RUNQ_QUEUES,
};

/* Asks for the counts of so many entries from a queue. */
struct runq_request {
	enum runq_queue queue;
	u32 count;
};

struct runq_key {
	u64 cgroup_id;
	u64 cpu;
};

/* The waits of a cgroup's own tasks since the entry was last drained. */
struct runq_stats {
	u64 label_generation;
	enum qos_class class;
	u32 is_busy;
	/* A bit for each run of buckets that may hold anything. All others mean nothing. */
	u64 changed;
	u64 behind_batch_ns;
	u64 total_ns[NR_RUNQ_KINDS];
	/* The histogram of each kind, one after the other. */
	u32 buckets[RUNQ_BUCKETS];
};

enum io_direction {
	IO_READ,
	IO_WRITE,
	IO_WRITEBACK,
};

struct io_key {
	u64 cgroup_id;
	char device[DISK_NAME_BYTES];
	enum io_direction direction;
	/* It is 0, until the IO comes so fast that the CPUs are spread over several entries. */
	u32 shard;
};

struct io_stats {
	/* Only shard 0 uses these three, to find out whether others are needed. */
	u32 is_busy;
	u32 count;
	u64 counted_at;
	u64 bytes;
	struct histogram whole;
	struct histogram queued;
	struct histogram on_device;
	/* The total without any wait for io.max. Other cgroups' IO can lengthen only this part. */
	struct histogram contended;
};

enum counter {
	COUNTER_CYCLES,
	COUNTER_INSTRUCTIONS,
	COUNTER_CACHE_MISSES,
	NR_COUNTERS,
};

/* Totals for a cgroup's own tasks. */
struct cgroup_counters {
	u64 reclaim_stall_ns;
	u64 counters[NR_COUNTERS];
};

enum cgstat_flag {
	CGSTAT_HAS_MEMORY = 1 << 0,
	CGSTAT_HAS_PRESSURE = 1 << 1,
	/* It has tasks, or a descendant does. */
	CGSTAT_POPULATED = 1 << 2,
	/* It has processes of its own. */
	CGSTAT_HAS_PROCS = 1 << 3,
	CGSTAT_THREADED = 1 << 4,
};

/* One cgroup. CPU time, memory and pressure include its descendants'. */
struct cgstat_row {
	u64 id;
	u64 flags;
	u64 cpu_ns;
	u64 memory_bytes;
	/* As the fair class counts them. */
	u64 throttled_periods;
	/* Time in which some task waited for a CPU, memory and IO, as of pressure_at. */
	u64 pressure_ns[3];
	u64 pressure_at;
	struct cgroup_counters own;
};

enum network_limits {
	MAX_LINKS = 16,
	MAX_CAPS = 16,
	MAX_PREFIXES = 4096,
	/* Counts that every packet touches are spread over this many cache lines. */
	NET_SHARDS = 8,
};

enum net_direction {
	NET_SENT,
	NET_RECEIVED,
	NET_DIRECTIONS,
};

struct net_shard {
	u64 label_generation;
	u64 class;
	u64 bytes[NET_DIRECTIONS];
	u64 retransmits;
	u64 unused[3];
};

/* The traffic of a cgroup's own sockets. */
struct net_stats {
	struct net_shard shards[NET_SHARDS];
};

/* An IPv4 address is mapped into IPv6. */
struct prefix {
	u32 bits;
	u8 address[16];
};

struct space_key {
	u64 cgroup_id;
	/* In the kernel's own form, with 20 bits for the minor number. */
	u64 device;
};

/* What a batch cgroup's own tasks have added to a file system. Each is signed. */
struct space_stats {
	u64 bytes;
	u64 inodes;
	/* The part of that which is in files that are deleted and still open. */
	u64 unlinked_bytes;
	u64 unlinked_inodes;
};

/* A task of one cgroup wants a file lock that another cgroup holds. */
struct lock_edge {
	u64 waiter;
	u64 holder;
};

enum trace_shape {
	TRACE_HISTORY_LEN = 16,
	COMMAND_BYTES = 16,
};

/* One run on a CPU, or one IO. The task's fields are empty if the task is not known. */
struct history_entry {
	u64 cgroup_id;
	u64 end_ns;
	u32 pid;
	u32 tid;
	char command[COMMAND_BYTES];
};

/* One wait: for a disk if `disk` names one, and otherwise for a CPU. */
struct traced_wait {
	struct history_entry waiter;
	u64 delay_ns;
	u64 queued_ns;
	struct io_key disk;
	u32 bytes;
	u32 cpu;
	/* The most recent runs on that CPU or IOs on that disk, in no particular order. */
	struct history_entry before[TRACE_HISTORY_LEN];
};

/* The counters that cpu.stat would show for cpu.max under the fair class. */
struct throttle_stats {
	u64 periods;
	u64 throttled_periods;
	u64 throttled_ns;
};

/* The scheduler's decisions, counted on each CPU. */
enum decision {
	DECISION_IDLE_CPU,
	DECISION_PREEMPT_BATCH,
	DECISION_PREEMPT_HOG,
	DECISION_KICK_BATCH,
	DECISION_QUEUE,
	DECISION_STEAL,
	DECISION_THROTTLE,
	DECISION_FLOOR_TURN,
	DECISION_OVERDUE_TURN,
	DECISION_LOCK_HOLDER_TURN,
	NR_DECISIONS,
};

/* Where a CPU sits. The scheduler's masks have a bit for each CPU of a domain. */
struct cpu_location {
	u64 bit;
	/* The bits of its core, its own included. */
	u64 core;
	u32 domain;
	/* It is listed in nohz_full=. */
	u8 tickless;
};

/* CPUs that share a last-level cache, and so share queues. */
struct domain_layout {
	/* A bit for each domain in the same NUMA node. */
	u64 same_node;
	/* Bits that stand for a CPU. Each core starts at a multiple of threads_per_core. */
	u64 present;
	/* The CPUs that are much slower than the machine's fastest. */
	u64 little;
	u16 cpus[CPUS_PER_DOMAIN];
};
