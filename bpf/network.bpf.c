/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Counts each cgroup's traffic and retransmits, in any network namespace, and tags each flow with
 * its class for the shaper. It lets every packet pass.
 */
#include "class.bpf.h"
#include "flows.bpf.h"
#include "ancestors.bpf.h"

#define LOOPBACK_IFINDEX 1
#define PASS 1
#define PACKET_BROADCAST 1
#define PACKET_MULTICAST 2

HASH_MAP(net_by_cgroup, u64, struct net_stats, CGROUP_SLOTS);

static const struct net_stats zero_net_stats;

/* A socket stays with the cgroup that made it, and an accepted one with its listener's. */
static __always_inline struct net_shard *socket_shard(struct sock *sk)
{
	struct cgroup *cgrp = bpf_core_cast(sk->sk_cgrp_data.cgroup, struct cgroup);
	u64 id = cgrp->kn->id, generation = label_generation;
	struct net_stats *stats;
	struct net_shard *shard;

	stats = id ? lookup_or_add(&net_by_cgroup, &id, &zero_net_stats) : NULL;
	if (!stats)
		return NULL;
	shard = AT(stats->shards, bpf_get_smp_processor_id());
	if (unlikely(shard->label_generation != generation)) {
		record_ancestors(cgrp);
		shard->class = io_class_of(cgrp);
		shard->label_generation = generation;
	}
	return shard;
}

/*
 * Whether a service may receive this packet too, or others with the same hash. A fragment's hash,
 * for example, does not cover the ports.
 */
static __always_inline bool may_be_shared(struct __sk_buff *skb)
{
	struct sk_buff *packet = bpf_cast_to_kern_ctx(skb);
	u32 type = skb->pkt_type;

	return type == PACKET_BROADCAST || type == PACKET_MULTICAST ||
	       !BPF_CORE_READ_BITFIELD(packet, l4_hash);
}

static __always_inline int account_packet(struct __sk_buff *skb, enum net_direction direction)
{
	struct sk_buff *packet = bpf_cast_to_kern_ctx(skb);
	struct sock *sk = bpf_core_cast(packet->sk, struct sock);
	struct net_shard *shard;
	enum qos_class class;

	if (skb->ifindex == LOOPBACK_IFINDEX)
		return PASS;
	shard = socket_shard(sk);
	if (!shard)
		return PASS;
	__sync_fetch_and_add(&shard->bytes[direction], skb->len);
	class = has_extensions(skb) ? CLASS_NORMAL : shard->class & CLASS_MASK;
	if (class != CLASS_BATCH)
		tag_flow(skb, direction, class);
	else if (direction == NET_SENT || !may_be_shared(skb))
		tag_flow(skb, direction, sk->sk_protocol == IPPROTO_TCP ? class : BATCH_NOT_TCP);
	return PASS;
}

SEC("cgroup_skb/egress")
int traffic_sent(struct __sk_buff *skb)
{
	return account_packet(skb, NET_SENT);
}

SEC("cgroup_skb/ingress")
int traffic_received(struct __sk_buff *skb)
{
	return account_packet(skb, NET_RECEIVED);
}

SEC("tp_btf/tcp_retransmit_skb")
int BPF_PROG(traffic_resent, struct sock *sk)
{
	struct net_shard *shard = socket_shard(bpf_core_cast(sk, struct sock));

	if (shard)
		__sync_fetch_and_add(&shard->retransmits, 1);
	return 0;
}
