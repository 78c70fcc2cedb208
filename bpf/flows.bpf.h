/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Carries a packet's class from its socket to the network interface. At the interface, a pod's
 * packet has no socket, and its addresses may have been translated or encapsulated. Its flow hash
 * is still the same, so the class is stored under that hash.
 */
#pragma once

#include "base.bpf.h"

extern void *bpf_cast_to_kern_ctx(void *context) __ksym;

#define FLOW_SLOTS 65536
#define CLASS_MASK 3U
/* A fourth class, for batch traffic that cannot be relied on to retransmit a lost packet. */
#define BATCH_NOT_TCP 3U
#define UNHASHED_TIMEOUT_NS (1 * MS)

/*
 * Each tag is a flow hash with a class in its low bits. A flow that has lost its slot to another
 * counts as normal. A collision can therefore let batch through, but cannot slow a service.
 */
struct flow_tags {
	u32 sent[FLOW_SLOTS];
	u32 received[FLOW_SLOTS];
};

ARRAY_MAP(flows, struct flow_tags, 1);

/* The last packet that a CPU sent without a hash, as unconnected UDP sockets do. */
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
} last_unhashed SEC(".maps");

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
 * IPsec, MPTCP and a bridge's firewall attach skb extensions, which a redirect would lose. All
 * traffic from one IPsec tunnel also shares one hash. Such packets count as normal.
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
	last = direction == NET_SENT ? lookup_singleton(&last_unhashed) : NULL;
	if (last)
		*last = (struct unhashed_packet){(u64)bpf_cast_to_kern_ctx(skb),
						 bpf_ktime_get_ns() + UNHASHED_TIMEOUT_NS, class};
}

static __always_inline u32 flow_class(struct __sk_buff *skb, u32 hash, enum net_direction direction)
{
	struct unhashed_packet *last =
		direction == NET_SENT ? lookup_singleton(&last_unhashed) : NULL;
	u32 *tag = flow_tag_slot(hash, direction);

	if (hash && tag && tag_matches(*tag, hash))
		return *tag & CLASS_MASK;
	if (!last || last->packet != (u64)bpf_cast_to_kern_ctx(skb))
		return CLASS_NORMAL;
	/* Forget it, because the next sk_buff is likely to be allocated at the same address. */
	last->packet = 0;
	return bpf_ktime_get_ns() < last->expires_at ? last->class : CLASS_NORMAL;
}
