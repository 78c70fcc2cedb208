/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Tracks how many bytes and inodes each batch cgroup has added to each file system. Nothing here
 * runs on a write. A file is recorded when a batch task opens it for writing, and its size is read
 * in each of the agent's rounds until it is closed.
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

struct inode_usage {
	struct space_key owner;
	/* Its size when it was last read, and what its owner is charged for it. */
	u64 last_bytes;
	struct space_stats charged;
	/* A task that is not batch writes to it too, so its growth has no known owner. */
	bool is_shared;
};

/* Keyed by the inode's address. An entry is removed when the kernel frees the inode. */
HASH_MAP(tracked_inodes, u64, struct inode_usage, FILES_MAX);
HASH_MAP(open_files, u64, u32, OPEN_FILES_MAX);
HASH_MAP(space_by_cgroup, struct space_key, struct space_stats, CGROUP_SLOTS);

/* Reports the device of each new entry in space_by_cgroup, so that the agent watches it at once. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 64 << 10);
} space_new_devs SEC(".maps");

struct xfs_inode___local {
	u64 i_delayed_blks;
	u64 i_nblocks;
	struct inode i_vnode;
} __attribute__((preserve_access_index));

/* Above this many entries, a file is tracked only while it is open. Its charge stays afterwards. */
#define TRACKED_HIGH_WATERMARK (FILES_MAX - 2 * OPEN_FILES_MAX)
s64 nr_tracked_inodes;

const volatile u64 page_bytes = 4096;

/*
 * Whether the inode takes up space on a device or in tmpfs. Under overlayfs, the underlying file is
 * the one that counts.
 */
static __always_inline bool uses_fs_space(struct inode *inode)
{
	struct super_block *sb = inode->i_sb;

	return !(sb->s_flags & SB_NOUSER) &&
	       (sb->s_type->fs_flags & FS_REQUIRES_DEV || sb->s_magic == TMPFS_MAGIC);
}

/* Cached pages stand for blocks that are yet to be allocated. XFS keeps its count elsewhere. */
static __always_inline u64 inode_bytes(struct inode *inode)
{
	u64 size = inode->i_size, allocated = inode->i_blocks * SECTOR_BYTES;

	if (inode->i_sb->s_magic == XFS_SUPER_MAGIC) {
		struct xfs_inode___local *own = NULL;

		/* The XFS module was loaded after this program, so its types are unknown. */
		if (!bpf_core_field_exists(own->i_nblocks))
			return size;
		own = (void *)((u64)inode - bpf_core_field_offset(own->i_vnode));
		return (BPF_CORE_READ(own, i_nblocks) + BPF_CORE_READ(own, i_delayed_blks)) *
		       inode->i_sb->s_blocksize;
	}
	return MAX(allocated, MIN(size, allocated + inode->i_mapping->nrpages * page_bytes));
}

/* The agent removes the totals of a cgroup that has gone. */
static __always_inline void charge(struct inode_usage *usage, s64 bytes, s64 inodes)
{
	struct space_stats *total = bpf_map_lookup_elem(&space_by_cgroup, &usage->owner);

	usage->charged.bytes += bytes;
	usage->charged.inodes += inodes;
	if (total) {
		__sync_fetch_and_add(&total->bytes, bytes);
		__sync_fetch_and_add(&total->inodes, inodes);
	}
}

static __always_inline void update_unlinked(struct inode_usage *usage, bool is_unlinked)
{
	struct space_stats *total = bpf_map_lookup_elem(&space_by_cgroup, &usage->owner);
	u64 bytes = is_unlinked ? usage->charged.bytes : 0;
	u64 inodes = is_unlinked ? usage->charged.inodes : 0;

	if (total) {
		__sync_fetch_and_add(&total->unlinked_bytes, bytes - usage->charged.unlinked_bytes);
		__sync_fetch_and_add(&total->unlinked_inodes,
				     inodes - usage->charged.unlinked_inodes);
	}
	usage->charged.unlinked_bytes = bytes;
	usage->charged.unlinked_inodes = inodes;
}

static __always_inline struct inode_usage *track_inode(struct task_struct *task,
						       struct inode *inode, u64 last_bytes)
{
	struct cgroup *cgrp = cgroup_of(task);
	struct inode_usage new = {{cgrp->kn->id, inode->i_sb->s_dev}, last_bytes}, *usage;
	u64 key = (u64)inode;

	if (is_kernel_thread(task) || class_of(cgrp) != CLASS_BATCH)
		return NULL;
	if (!bpf_map_lookup_elem(&space_by_cgroup, &new.owner) &&
	    !bpf_map_update_elem(&space_by_cgroup, &new.owner, &new.charged, BPF_NOEXIST)) {
		__sync_fetch_and_add(&entries_added, 1);
		bpf_ringbuf_output(&space_new_devs, &new.owner.device, sizeof(u64), 0);
	}
	usage = bpf_map_lookup_elem(&tracked_inodes, &key);
	if (!usage && !bpf_map_update_elem(&tracked_inodes, &key, &new, BPF_NOEXIST))
		__sync_fetch_and_add(&nr_tracked_inodes, 1);
	usage = usage ?: bpf_map_lookup_elem(&tracked_inodes, &key);
	/* If the previous owner's cgroup is gone, further growth is charged to the new writer. */
	if (usage && !bpf_map_lookup_elem(&space_by_cgroup, &usage->owner))
		*usage = new;
	return usage;
}

static __always_inline void untrack_inode(u64 *key)
{
	if (!bpf_map_delete_elem(&tracked_inodes, key))
		__sync_fetch_and_add(&nr_tracked_inodes, -1);
}

/*
 * A file that was already open, and only once, may be a descriptor that the task has passed to a
 * job, such as its stdout. So that does not make it shared.
 */
static __always_inline void track_open_file(struct task_struct *task, struct file *file,
					    bool is_new)
{
	struct inode *inode = bpf_core_cast(file->f_inode, struct inode);
	u64 key = (u64)inode;
	struct inode_usage *usage;
	u32 zero = 0;

	if (!(file->f_mode & FMODE_WRITE) || (inode->i_mode & S_IFMT) != S_IFREG ||
	    !uses_fs_space(inode))
		return;
	usage = track_inode(task, inode, inode_bytes(inode));
	if (!usage) {
		if (is_new || inode->i_writecount.counter > 1)
			usage = bpf_map_lookup_elem(&tracked_inodes, &key);
		if (usage)
			usage->is_shared = true;
		return;
	}
	if (bpf_map_lookup_elem(&open_files, &key))
		return;
	/* No batch task had it open, so growth since the last reading is not this task's. */
	usage->last_bytes = inode_bytes(inode);
	if (usage->owner.cgroup_id != cgroup_of(task)->kn->id) {
		charge(usage, -usage->charged.bytes, -usage->charged.inodes);
		usage->owner.cgroup_id = cgroup_of(task)->kn->id;
	}
	/* Others had it open before batch added anything to it. */
	usage->is_shared = inode->i_writecount.counter > 1 && usage->last_bytes &&
			   !usage->charged.bytes && !usage->charged.inodes;
	bpf_map_update_elem(&open_files, &key, &zero, BPF_NOEXIST);
}

SEC("fexit/do_dentry_open")
int BPF_PROG(space_opened, struct file *file)
{
	track_open_file(bpf_get_current_task_btf(), file, true);
	return 0;
}

/* For files that were opened before their task was batch, or before the agent started. */
SEC("iter/task_file")
int space_search(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;

	if (task && file)
		track_open_file(task, file, false);
	return 0;
}

SEC("fentry/inode_init_owner")
int BPF_PROG(space_created, struct mnt_idmap *idmap, struct inode *inode)
{
	struct inode_usage *usage =
		uses_fs_space(inode) ? track_inode(bpf_get_current_task_btf(), inode, 0) : NULL;
	u64 key = (u64)inode;

	if (!usage)
		return 0;
	charge(usage, 0, 1);
	if (nr_tracked_inodes > TRACKED_HIGH_WATERMARK)
		untrack_inode(&key);
	return 0;
}

/* A file that is only evicted from the inode cache, and not deleted, stays charged. */
SEC("fentry/__destroy_inode")
int BPF_PROG(space_freed, struct inode *inode)
{
	u64 key = (u64)inode;
	struct inode_usage *usage =
		uses_fs_space(inode) ? bpf_map_lookup_elem(&tracked_inodes, &key) : NULL;

	if (!usage)
		return 0;
	if (usage->charged.unlinked_bytes || usage->charged.unlinked_inodes)
		update_unlinked(usage, false);
	if (!inode->i_nlink)
		charge(usage, -usage->charged.bytes, -usage->charged.inodes);
	untrack_inode(&key);
	bpf_map_delete_elem(&open_files, &key);
	return 0;
}

static long update_file_usage(struct bpf_map *map, u64 *key, u32 *zero, void *unused)
{
	struct inode *inode = bpf_core_cast((void *)*key, struct inode);
	struct inode_usage *usage = bpf_map_lookup_elem(&tracked_inodes, key);
	u64 bytes = inode_bytes(inode);
	s64 growth;

	if (usage) {
		growth = bytes - usage->last_bytes;
		usage->last_bytes = bytes;
		if (growth < 0 || !usage->is_shared)
			charge(usage, MAX(growth, -(s64)usage->charged.bytes), 0);
		if (!inode->i_nlink || usage->charged.unlinked_bytes)
			update_unlinked(usage, !inode->i_nlink);
	}
	if (usage && inode->i_writecount.counter > 0)
		return 0;
	if (nr_tracked_inodes > TRACKED_HIGH_WATERMARK)
		untrack_inode(key);
	bpf_map_delete_elem(&open_files, key);
	return 0;
}

SEC("syscall")
int space_measure(void *ctx)
{
	if (nr_tracked_inodes)
		bpf_for_each_map_elem(&open_files, update_file_usage, NULL, 0);
	return 0;
}
