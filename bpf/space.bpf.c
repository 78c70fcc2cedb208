/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * How much each batch cgroup has added to each file system. Nothing here runs on a write: a file is
 * noted when batch opens it for writing, and its size is read each round until it is closed.
 */
#include "class.bpf.h"

#define FILES_MAX (1 << 18)
#define OPEN_FILES_MAX (1 << 15)

#define FMODE_WRITE 0x2
#define S_IFMT 0170000
#define S_IFREG 0100000
#define FS_REQUIRES_DEV 1
#define SB_NOUSER (1U << 31)
#define TMPFS_MAGIC 0x01021994
#define XFS_SUPER_MAGIC 0x58465342
#define SECTOR_BYTES 512

struct claim {
	struct space_key owner;
	/* Its size when it was last read, and what its owner is charged for it. */
	u64 seen_bytes;
	struct space_stats charged;
	/* One that is not batch writes to it too, so nobody knows whose its growth is. */
	bool is_shared;
};

/* By the inode's address. An entry goes when the kernel frees the inode. */
HASH_MAP(claims, u64, struct claim, FILES_MAX);
HASH_MAP(open_files, u64, u32, OPEN_FILES_MAX);
HASH_MAP(space_by_cgroup, struct space_key, struct space_stats, CGROUP_SLOTS);

/* The device of each entry that is new in that map, so that the agent watches it at once. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 64 << 10);
} space_arrivals SEC(".maps");

struct xfs_inode___local {
	u64 i_delayed_blks;
	u64 i_nblocks;
	struct inode i_vnode;
} __attribute__((preserve_access_index));

/* Past this many, a file keeps its entry only while it is open, and then stays charged. */
#define CLAIMS_CROWDED (FILES_MAX - 2 * OPEN_FILES_MAX)
s64 claim_count;

const volatile u64 page_bytes = 4096;

/* Under overlayfs, it is the file below that counts. */
static __always_inline bool can_fill(struct inode *inode)
{
	struct super_block *sb = inode->i_sb;

	return !(sb->s_flags & SB_NOUSER) &&
	       (sb->s_type->fs_flags & FS_REQUIRES_DEV || sb->s_magic == TMPFS_MAGIC);
}

/* Cached pages stand for blocks that are yet to be allocated. XFS keeps its count elsewhere. */
static __always_inline u64 bytes_of(struct inode *inode)
{
	u64 size = inode->i_size, allocated = inode->i_blocks * SECTOR_BYTES;

	if (inode->i_sb->s_magic == XFS_SUPER_MAGIC) {
		struct xfs_inode___local *own = NULL;

		/* Its module was loaded after this program. */
		if (!bpf_core_field_exists(own->i_nblocks))
			return size;
		own = (void *)((u64)inode - bpf_core_field_offset(own->i_vnode));
		return (BPF_CORE_READ(own, i_nblocks) + BPF_CORE_READ(own, i_delayed_blks)) *
		       inode->i_sb->s_blocksize;
	}
	return MAX(allocated, MIN(size, allocated + inode->i_mapping->nrpages * page_bytes));
}

/* The agent removes the totals of a cgroup that has gone. */
static __always_inline void charge(struct claim *claim, s64 bytes, s64 inodes)
{
	struct space_stats *total = bpf_map_lookup_elem(&space_by_cgroup, &claim->owner);

	claim->charged.bytes += bytes;
	claim->charged.inodes += inodes;
	if (total) {
		__sync_fetch_and_add(&total->bytes, bytes);
		__sync_fetch_and_add(&total->inodes, inodes);
	}
}

static __always_inline void count_unlinked(struct claim *claim, bool is_unlinked)
{
	struct space_stats *total = bpf_map_lookup_elem(&space_by_cgroup, &claim->owner);
	u64 bytes = is_unlinked ? claim->charged.bytes : 0;
	u64 inodes = is_unlinked ? claim->charged.inodes : 0;

	if (total) {
		__sync_fetch_and_add(&total->unlinked_bytes, bytes - claim->charged.unlinked_bytes);
		__sync_fetch_and_add(&total->unlinked_inodes,
				     inodes - claim->charged.unlinked_inodes);
	}
	claim->charged.unlinked_bytes = bytes;
	claim->charged.unlinked_inodes = inodes;
}

static __always_inline struct claim *stake(struct task_struct *task, struct inode *inode,
					   u64 seen_bytes)
{
	struct cgroup *cgrp = cgroup_of(task);
	struct claim new = {{cgrp->kn->id, inode->i_sb->s_dev}, seen_bytes}, *claim;
	u64 key = (u64)inode;

	if (is_kernel_thread(task) || class_of(cgrp) != CLASS_BATCH)
		return NULL;
	if (!bpf_map_lookup_elem(&space_by_cgroup, &new.owner) &&
	    !bpf_map_update_elem(&space_by_cgroup, &new.owner, &new.charged, BPF_NOEXIST))
		bpf_ringbuf_output(&space_arrivals, &new.owner.device, sizeof(u64), 0);
	claim = bpf_map_lookup_elem(&claims, &key);
	if (!claim && !bpf_map_update_elem(&claims, &key, &new, BPF_NOEXIST))
		__sync_fetch_and_add(&claim_count, 1);
	claim = claim ?: bpf_map_lookup_elem(&claims, &key);
	/* Further growth is the new writer's, once the old one has gone. */
	if (claim && !bpf_map_lookup_elem(&space_by_cgroup, &claim->owner))
		*claim = new;
	return claim;
}

static __always_inline void drop_claim(u64 *key)
{
	if (!bpf_map_delete_elem(&claims, key))
		__sync_fetch_and_add(&claim_count, -1);
}

static __always_inline void watch(struct task_struct *task, struct file *file)
{
	struct inode *inode = bpf_core_cast(file->f_inode, struct inode);
	u64 key = (u64)inode;
	struct claim *claim;
	u32 nothing = 0;

	if (!(file->f_mode & FMODE_WRITE) || (inode->i_mode & S_IFMT) != S_IFREG ||
	    !can_fill(inode))
		return;
	claim = stake(task, inode, bytes_of(inode));
	if (!claim) {
		claim = inode->i_writecount.counter > 1 ? bpf_map_lookup_elem(&claims, &key) : NULL;
		if (claim)
			claim->is_shared = true;
		return;
	}
	if (bpf_map_lookup_elem(&open_files, &key))
		return;
	/* Batch has not had it open, so what was added meanwhile is not this task's. */
	claim->seen_bytes = bytes_of(inode);
	if (claim->owner.cgroup_id != cgroup_of(task)->kn->id) {
		charge(claim, -claim->charged.bytes, -claim->charged.inodes);
		claim->owner.cgroup_id = cgroup_of(task)->kn->id;
	}
	/* Others had it open before batch added anything to it. */
	claim->is_shared = inode->i_writecount.counter > 1 && claim->seen_bytes &&
			   !claim->charged.bytes && !claim->charged.inodes;
	bpf_map_update_elem(&open_files, &key, &nothing, BPF_NOEXIST);
}

SEC("fexit/do_dentry_open")
int BPF_PROG(space_opened, struct file *file)
{
	watch(bpf_get_current_task_btf(), file);
	return 0;
}

/* For files that were opened before their task was batch, or before the agent started. */
SEC("iter/task_file")
int space_search(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;

	if (task && file)
		watch(task, file);
	return 0;
}

SEC("fentry/inode_init_owner")
int BPF_PROG(space_created, struct mnt_idmap *idmap, struct inode *inode)
{
	struct claim *claim = can_fill(inode) ? stake(bpf_get_current_task_btf(), inode, 0) : NULL;
	u64 key = (u64)inode;

	if (!claim)
		return 0;
	charge(claim, 0, 1);
	if (claim_count > CLAIMS_CROWDED)
		drop_claim(&key);
	return 0;
}

/* A file that has only left the cache stays charged. */
SEC("fentry/__destroy_inode")
int BPF_PROG(space_freed, struct inode *inode)
{
	u64 key = (u64)inode;
	struct claim *claim = can_fill(inode) ? bpf_map_lookup_elem(&claims, &key) : NULL;

	if (!claim)
		return 0;
	if (claim->charged.unlinked_bytes || claim->charged.unlinked_inodes)
		count_unlinked(claim, false);
	if (!inode->i_nlink)
		charge(claim, -claim->charged.bytes, -claim->charged.inodes);
	drop_claim(&key);
	bpf_map_delete_elem(&open_files, &key);
	return 0;
}

static long measure(struct bpf_map *map, u64 *key, u32 *nothing, void *unused)
{
	struct inode *inode = bpf_core_cast((void *)*key, struct inode);
	struct claim *claim = bpf_map_lookup_elem(&claims, key);
	u64 bytes = bytes_of(inode);
	s64 growth;

	if (claim) {
		growth = bytes - claim->seen_bytes;
		claim->seen_bytes = bytes;
		if (growth < 0 || !claim->is_shared)
			charge(claim, MAX(growth, -(s64)claim->charged.bytes), 0);
		if (!inode->i_nlink || claim->charged.unlinked_bytes)
			count_unlinked(claim, !inode->i_nlink);
	}
	if (claim && inode->i_writecount.counter > 0)
		return 0;
	if (claim_count > CLAIMS_CROWDED)
		drop_claim(key);
	bpf_map_delete_elem(&open_files, key);
	return 0;
}

SEC("syscall")
int space_measure(void *ctx)
{
	bpf_for_each_map_elem(&open_files, measure, NULL, 0);
	return 0;
}
