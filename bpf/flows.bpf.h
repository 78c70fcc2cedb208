/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Carries a packet's class between its socket and the link. On the link, a pod's packet has no
 * socket, and its addresses may have been translated or wrapped. Its flow's hash is still the same.
 */
#pragma once

#include "base.bpf.h"

extern void *bpf_cast_to_kern_ctx(void *context) __ksym;

#define FLOW_SLOTS 65536
#define CLASS_BITS 3U
/* A fourth class, for batch that cannot be counted on to send a lost packet again. */
#define BATCH_NOT_TCP 3U
#define HASHLESS_LIFETIME_NS (1 * MS)

/*
 * Each tag is a hash whose low bits are a class. A flow that has lost its slot to another counts
 * as normal, so a collision can let batch through and cannot hold a service back.
 */
struct flow_tags {
	u32 sent[FLOW_SLOTS];
	u32 received[FLOW_SLOTS];
};

ARRAY_MAP(flows, struct flow_tags, 1);

/* The last packet that a CPU sent with no hash, as an unconnected UDP socket's are. */
struct hashless {
	u64 packet;
	u64 until;
	u64 class;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct hashless);
} last_hashless SEC(".maps");

static __always_inline void *only_entry(void *map)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

static __always_inline u32 *tag_of(u32 hash, enum net_direction direction)
{
	struct flow_tags *table = only_entry(&flows);

	if (!table)
		return NULL;
	return direction == NET_SENT ? AT(table->sent, hash >> 2) : AT(table->received, hash >> 2);
}

static __always_inline bool is_tag_of(u32 tag, u32 hash)
{
	return !((tag ^ hash) & ~CLASS_BITS);
}

/*
 * IPsec, MPTCP and a bridge's firewall hang state on a packet, which a detour would lose. All that
 * one IPsec tunnel brings also has one hash. Such packets count as normal.
 */
static __always_inline bool has_extensions(struct __sk_buff *skb)
{
	struct sk_buff *packet = bpf_cast_to_kern_ctx(skb);

	return bpf_core_field_exists(packet->active_extensions) && packet->active_extensions;
}

static __always_inline void note_flow(struct __sk_buff *skb, enum net_direction direction,
				      u32 class)
{
	u32 hash = skb->hash, new = (hash & ~CLASS_BITS) | class, *tag = tag_of(hash, direction);
	struct hashless *last;

	if (hash) {
		if (tag && *tag != new && (class != CLASS_NORMAL || is_tag_of(*tag, hash)))
			*tag = new;
		return;
	}
	last = direction == NET_SENT ? only_entry(&last_hashless) : NULL;
	if (last)
		*last = (struct hashless){(u64)bpf_cast_to_kern_ctx(skb),
					  bpf_ktime_get_ns() + HASHLESS_LIFETIME_NS, class};
}

static __always_inline u32 class_of_flow(struct __sk_buff *skb, u32 hash,
					 enum net_direction direction)
{
	struct hashless *last = direction == NET_SENT ? only_entry(&last_hashless) : NULL;
	u32 *tag = tag_of(hash, direction);

	if (hash && tag && is_tag_of(*tag, hash))
		return *tag & CLASS_BITS;
	if (!last || last->packet != (u64)bpf_cast_to_kern_ctx(skb))
		return CLASS_NORMAL;
	/* The next packet is likely to have the same address. */
	last->packet = 0;
	return bpf_ktime_get_ns() < last->until ? last->class : CLASS_NORMAL;
}
