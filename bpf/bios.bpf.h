/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Times each bio from submission to issue, which is its time in the queue, and from there to
 * completion, which is its time on the device. Counting bios keeps the figures the same whether or
 * not requests are merged.
 *
 * A write that needs the disk's cache flushed is timed until the flush is done. A flush with no
 * data, such as fsync sends, counts as a synchronous write of zero bytes.
 *
 * Only the lowest layer is counted, so that IO through device mapper or md is counted once.
 *
 * A file that includes this must define `struct bio_submitter` before the include, and the two
 * on_bio_ hooks after it.
 */
#pragma once

#include "base.bpf.h"

#define IN_FLIGHT_MAX 32768
#define BIOS_PER_REQUEST_MAX 4096
#define REQ_OP_MASK 0xff
#define RQF_FLUSH_SEQ (1 << 1)

struct bio_start {
	u64 at;
	/* When io.max let it through. */
	u64 unthrottled_at;
	u64 owner_id;
	/* It was recorded on entering io.max, and has not reached the queue yet. */
	bool before_queue;
	/* Written, and waiting for the flush that follows. */
	u32 unflushed_bytes;
	struct bio_submitter submitter;
};

struct completion_walk {
	struct io_key key;
	struct bio *bio;
	u64 issued_at, now;
	u32 bytes_left;
	/* The request completes again, with no bytes, once its flush is done. */
	bool awaits_flush;
	struct bio_submitter submitter;
};

static __always_inline void on_bio_submit(struct bio_submitter *submitter, struct cgroup *owner);
static __always_inline void on_bio_complete(struct completion_walk *walk, u32 bytes,
					    u64 submitted_at, u64 unthrottled_at);

/* Keyed by address. Both are LRU, because a bio can end without completing a request. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, IN_FLIGHT_MAX);
	__type(key, u64);
	__type(value, struct bio_start);
} disk_submitted SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, IN_FLIGHT_MAX);
	__type(key, u64);
	__type(value, u64);
} disk_issued SEC(".maps");

/*
 * The cgroup that the kernel charges: the nearest one with the io controller. For writeback, that
 * is the inode's cgroup.
 */
static __always_inline struct cgroup *charged_cgroup(struct bio *bio)
{
	if (!bpf_core_field_exists(bio->bi_blkg) || !bio->bi_blkg)
		return NULL;
	return bpf_core_cast(bio->bi_blkg->blkcg->css.cgroup, struct cgroup);
}

/*
 * Prefers the submitter's own cgroup, which is more exact, if the IO is charged to the submitter.
 */
static __always_inline struct cgroup *bio_owner(struct bio *bio)
{
	struct task_struct *current = bpf_get_current_task_btf();
	struct cgroup *charged = charged_cgroup(bio), *own = cgroup_of(current);
	struct cgroup_subsys_state *own_css = NULL;
	u32 io = bpf_core_enum_value(enum cgroup_subsys_id, io_cgrp_id);

	if (!charged)
		return own;
	bpf_probe_read_kernel(&own_css, sizeof(own_css), &current->cgroups->subsys[0] + io);
	if (!is_kernel_thread(current) && (u64)own_css == (u64)bio->bi_blkg->blkcg)
		return own;
	return charged;
}

static __always_inline void record_bio_start(struct bio *bio, bool before_queue)
{
	struct bio_start bio_start = {};
	struct cgroup *owner;
	u64 key = (u64)bio;

	if (!bio->bi_bdev->bd_disk->queue->mq_ops)
		return;
	owner = bio_owner(bio);
	on_bio_submit(&bio_start.submitter, owner);
	bio_start.at = bio_start.unthrottled_at = bpf_ktime_get_ns();
	bio_start.owner_id = owner->kn->id;
	bio_start.before_queue = before_queue;
	bpf_map_update_elem(&disk_submitted, &key, &bio_start, BPF_ANY);
}

/* The wait for io.max comes before any tracepoint. This hook is optional. */
SEC("?fentry/__blk_throtl_bio")
int BPF_PROG(disk_throttle, struct bio *bio)
{
	u64 key = (u64)bio;

	/* The remainder of a split bio passes here again, and keeps its first start time. */
	if (bio->__bi_remaining.counter <= 1 || !bpf_map_lookup_elem(&disk_submitted, &key))
		record_bio_start(bio, true);
	return 0;
}

SEC("tp_btf/block_bio_queue")
int BPF_PROG(disk_submit, struct bio *bio)
{
	u64 key = (u64)bio;
	struct bio_start *existing = bpf_map_lookup_elem(&disk_submitted, &key);

	if (existing && existing->before_queue) {
		existing->before_queue = false;
		existing->unthrottled_at = bpf_ktime_get_ns();
	} else {
		record_bio_start(bio, false);
	}
	return 0;
}

SEC("tp_btf/block_rq_issue")
int BPF_PROG(disk_issue, struct request *rq)
{
	u64 key = (u64)rq, now = bpf_ktime_get_ns();
	u64 *issued = bpf_map_lookup_elem(&disk_issued, &key);

	/* A device reuses a fixed set of requests, so their entries stay. */
	if (issued)
		*issued = now;
	else
		bpf_map_update_elem(&disk_issued, &key, &now, BPF_ANY);
	return 0;
}

static __always_inline bool bio_direction(struct bio *bio, enum io_direction *direction)
{
	u32 sync = 1 << bpf_core_enum_value(enum req_flag_bits, __REQ_SYNC);

	switch (bio->bi_opf & REQ_OP_MASK) {
	case REQ_OP_READ:
		*direction = IO_READ;
		return true;
	case REQ_OP_WRITE:
		*direction = bio->bi_opf & sync ? IO_WRITE : IO_WRITEBACK;
		return true;
	default:
		return false;
	}
}

static long complete_bio(u32 index, struct completion_walk *walk)
{
	struct bio *bio = bpf_core_cast(walk->bio, struct bio);
	u64 address = (u64)walk->bio, parent = (u64)bio->bi_private, submitted_at = walk->issued_at;
	u64 unthrottled_at = walk->issued_at;
	u32 bytes = bio->bi_iter.bi_size;
	struct bio_start *bio_start;
	struct cgroup *charged;

	/* After a partial completion, the rest of this bio is reported again. */
	if (!address || bytes > walk->bytes_left)
		return 1;
	walk->bytes_left -= bytes;
	walk->bio = bio->bi_next;

	/* A piece split from a bio has no start time of its own, but points to that bio. */
	bio_start = bpf_map_lookup_elem(&disk_submitted, &address)
			    ?: bpf_map_lookup_elem(&disk_submitted, &parent);
	if (bio_start && walk->awaits_flush) {
		bio_start->unflushed_bytes = bytes;
		return 0;
	}
	if (bio_start && !bytes) {
		bytes = bio_start->unflushed_bytes;
		/* An empty flush is never issued. The disk gets one flush on behalf of several. */
		if (!bytes)
			walk->issued_at = bio_start->unthrottled_at;
	}
	if (bio_start) {
		submitted_at = MIN(bio_start->at, walk->issued_at);
		/* A split bio's record may describe a later piece that io.max still holds. */
		if (!bio_start->before_queue)
			unthrottled_at = MIN(bio_start->unthrottled_at, walk->issued_at);
		walk->key.cgroup_id = bio_start->owner_id;
		walk->submitter = bio_start->submitter;
		bpf_map_delete_elem(&disk_submitted, &address);
	} else if ((charged = charged_cgroup(bio))) {
		walk->key.cgroup_id = charged->kn->id;
		walk->submitter = (struct bio_submitter){};
	} else {
		return 0;
	}
	if ((bytes || bio_start) && bio_direction(bio, &walk->key.direction))
		on_bio_complete(walk, bytes, submitted_at, unthrottled_at);
	return 0;
}

SEC("tp_btf/block_rq_complete")
int BPF_PROG(disk_complete, struct request *rq, blk_status_t error, unsigned int bytes)
{
	struct completion_walk walk = {};
	u64 key = (u64)rq, *issued = bpf_map_lookup_elem(&disk_issued, &key);
	const char *name = walk.key.device;

	if ((!issued && bytes) || !rq->bio || !rq->q->disk)
		return 0;
	bpf_probe_read_kernel_str(walk.key.device, DISK_NAME_BYTES, rq->q->disk->disk_name);
	/* Multipath passes whole requests down, and they complete below as well. */
	if (name[0] == 'd' && name[1] == 'm' && name[2] == '-')
		return 0;
	walk.bio = rq->bio;
	walk.bytes_left = bytes;
	walk.awaits_flush = rq->rq_flags & RQF_FLUSH_SEQ;
	walk.now = bpf_ktime_get_ns();
	walk.issued_at = issued ? *issued : walk.now;
	bpf_loop(BIOS_PER_REQUEST_MAX, complete_bio, &walk, 0);
	return 0;
}
