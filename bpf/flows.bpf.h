/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Carries a packet's class between its socket and the link. On the link, a pod's packet has no
 * socket, and its addresses may have been translated or wrapped. Its flow's hash is still the same.
 */
#pragma once

#include "base.bpf.h"

extern void *bpf_cast_to_kern_ctx(void *context) __ksym;

#define FLOW_SLOTS 65536
#define CLASS_MASK 3U
/* A fourth class, for batch that cannot be counted on to send a lost packet again. */
#define BATCH_NOT_TCP 3U
#define UNHASHED_TIMEOUT_NS (1 * MS)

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
struct unhashed_packet {
	u64 packet;
	u64 expires_at;
	u64 class;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct unhashed_packet);
} last_hashless SEC(".maps");

static __always_inline void *lookup_singleton(void *map)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

static __always_inline u32 *flow_tag_slot(u32 hash, enum net_direction direction)
{
	struct flow_tags *table = lookup_singleton(&flows);

	if (!table)
		return NULL;
	return direction == NET_SENT ? AT(table->sent, hash >> 2) : AT(table->received, hash >> 2);
}

static __always_inline bool tag_matches(u32 tag, u32 hash)
{
	return !((tag ^ hash) & ~CLASS_MASK);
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

static __always_inline void tag_flow(struct __sk_buff *skb, enum net_direction direction, u32 class)
{
	u32 hash = skb->hash, new = (hash & ~CLASS_MASK) | class,
	    *tag = flow_tag_slot(hash, direction);
	struct unhashed_packet *last;

	if (hash) {
		if (tag && *tag != new && (class != CLASS_NORMAL || tag_matches(*tag, hash)))
			*tag = new;
		return;
	}
	last = direction == NET_SENT ? lookup_singleton(&last_hashless) : NULL;
	if (last)
		*last = (struct unhashed_packet){(u64)bpf_cast_to_kern_ctx(skb),
						 bpf_ktime_get_ns() + UNHASHED_TIMEOUT_NS, class};
}

static __always_inline u32 flow_class(struct __sk_buff *skb, u32 hash, enum net_direction direction)
{
	struct unhashed_packet *last =
		direction == NET_SENT ? lookup_singleton(&last_hashless) : NULL;
	u32 *tag = flow_tag_slot(hash, direction);

	if (hash && tag && tag_matches(*tag, hash))
		return *tag & CLASS_MASK;
	if (!last || last->packet != (u64)bpf_cast_to_kern_ctx(skb))
		return CLASS_NORMAL;
	/* The next packet is likely to have the same address. */
	last->packet = 0;
	return bpf_ktime_get_ns() < last->expires_at ? last->class : CLASS_NORMAL;
}
