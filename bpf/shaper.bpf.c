/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Holds batch to what online traffic leaves of a link, in both directions. Online packets are only
 * counted. There are two ways to hold batch back.
 *
 * In place, which is the default: a clock stands for the queue that batch would have at its
 * allowance. The longer that is, the more of its TCP segments are dropped, as RED would, and TCP
 * slows down before a real queue builds. No packet is changed, delayed or sent anywhere else, so it
 * suits every link.
 *
 * By pacing, on links that the config names: a batch packet takes a detour
 * through a veth pair of giveway's,
 * where fq holds it until its time, and then meets the link's own programs and qdiscs as usual:
 *
 *   link -> giveway0 (cuts it to the MTU) -> giveway1 (fq) -> giveway0 -> link
 *
 * A fast link skips the first step. Held back here, received packets make their senders slow down,
 * so the queue before the link empties too.
 */
#include "flows.bpf.h"

/* After this wait a packet is dropped. Small ones, mostly acknowledgements, get twice as long. */
#define BACKLOG_NS (20 * MS)
/* A far sender bursts in proportion to what waits here, and its bursts queue before the link. */
#define RECEIVED_BACKLOG_NS (3 * MS)
#define SMALL_BYTES 128
#define SAMPLE_NS (4 * MS)
/* In place, the chance of a drop starts at this backlog, and is a quarter at BACKLOG_NS. */
#define HARMLESS_BACKLOG_NS (500 * US)
/* A link is quiet when no service has used it for this long, and others use under 2%. */
#define QUIET_NS (5 * SECOND)
#define BUSY_PARTS 50
/* Batch gives up this many times what online traffic takes, which leaves room for that to grow. */
#define YIELD 2
/* The headers that each segment repeats, and Ethernet's own framing. */
#define HEADER_BYTES 66
#define FRAMING_BYTES 24

/* On the detour, tc_index has this mark, then the packet's locker, and then its lane. */
#define DETOUR 0xb000
#define DETOUR_MASK 0xf000
#define LANE_BITS 5
#define LANE_MASK ((1 << LANE_BITS) - 1)
#define LOCKERS 128

#define ETH_HLEN 14
#define PROTOCOL(number) __builtin_bswap16(number)
#define ETH_P_IP 0x0800
#define ETH_P_IPV6 0x86dd

/* One direction of a link. Rates are in bytes a second. */
struct lane {
	struct {
		u64 bytes;
		u64 service_packets;
		u64 unused[6];
	} online[NET_SHARDS];
	/* The rest is written for batch packets alone. */
	u64 batch_bytes;
	u64 held_bytes;
	u64 dropped;
	u64 allowance;
	u64 clock;
	u64 sampled_at;
	u64 sampled_bytes;
	u64 sampled_service_packets;
	u64 online_rate;
	u64 busy_until;
	u64 unused[6];
};

struct link_rule {
	u64 ifindex;
	u64 ceiling;
	u64 floor;
	/* The allowance while the link is quiet. It keeps a queue from building. 0 is no limit. */
	u64 quiet;
	u64 is_paced;
	u64 cuts_packets;
};

struct cap {
	u64 rate;
	u64 clock;
};

/* A veth clears these, and a host's own qdiscs and a CNI's limits go by them. */
struct locker {
	u64 until;
	u32 priority;
	u32 queue_mapping;
};

struct locker lockers[LOCKERS];
struct lane lanes[MAX_LINKS * NET_DIRECTIONS] __attribute__((aligned(64)));
struct link_rule rules[MAX_LINKS];
struct cap caps[MAX_CAPS];
u32 cutter_ifindex;
u32 queue_ifindex;
u32 has_caps;

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_PREFIXES);
	__type(key, struct prefix);
	__type(value, u32);
} cap_by_prefix SEC(".maps");

static __always_inline u64 bytes_on_wire(struct __sk_buff *skb)
{
	u64 segments = MAX(skb->gso_segs, 1);

	return skb->len + (segments - 1) * HEADER_BYTES + segments * FRAMING_BYTES;
}

static __always_inline struct cap *cap_of(struct __sk_buff *skb, u32 index)
{
	struct prefix key = {.bits = 128};
	u32 *found;

	if (!has_caps || (index & 1) != NET_SENT)
		return NULL;
	if (skb->protocol == PROTOCOL(ETH_P_IP)) {
		key.address[10] = key.address[11] = 0xff;
		bpf_skb_load_bytes(skb, ETH_HLEN + offsetof(struct iphdr, daddr), key.address + 12,
				   4);
	} else {
		bpf_skb_load_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, daddr), key.address,
				   16);
	}
	found = bpf_map_lookup_elem(&cap_by_prefix, &key);
	return found ? AT(caps, *found) : NULL;
}

/* Packets that are alike share one. Returns 0, which stays empty, if others have it. */
static __always_inline u32 check_in(struct __sk_buff *skb, u64 now)
{
	u32 priority = skb->priority, queue_mapping = skb->queue_mapping;
	u32 number = 1 + (priority * 31 + queue_mapping) % (LOCKERS - 1);
	struct locker *locker = AT(lockers, number);

	if (!(priority | queue_mapping) ||
	    (now < locker->until &&
	     (locker->priority != priority || locker->queue_mapping != queue_mapping)))
		return 0;
	*locker = (struct locker){now + 4 * BACKLOG_NS, priority, queue_mapping};
	return number;
}

/* Two CPUs may do this at once. One of them then sees no traffic, for one sample. */
static __always_inline void sample(struct lane *lane, struct link_rule *rule, u64 now)
{
	u64 since = lane->sampled_at, bytes = 0, packets = 0, rate, taken;

	if (now < since + SAMPLE_NS)
		return;
	lane->sampled_at = now;
	for (int i = 0; i < NET_SHARDS; i++) {
		bytes += lane->online[i].bytes;
		packets += lane->online[i].service_packets;
	}
	rate = (MAX(bytes, lane->sampled_bytes) - lane->sampled_bytes) / ((now - since) / MS) *
	       1000;
	/* It rises fast, and falls over about a tenth of a second. */
	if (rate > lane->online_rate)
		lane->online_rate += (rate - lane->online_rate) / 4;
	else
		lane->online_rate -= (lane->online_rate - rate) / 16;
	if (packets != lane->sampled_service_packets ||
	    lane->online_rate > rule->ceiling / BUSY_PARTS)
		lane->busy_until = now + QUIET_NS;
	lane->sampled_bytes = bytes;
	lane->sampled_service_packets = packets;
	taken = MIN(YIELD * lane->online_rate, rule->ceiling);
	lane->allowance =
		now < lane->busy_until ? MAX(rule->ceiling - taken, rule->floor) : rule->quiet;
}

/* While some are waiting, the rest must follow, or they would overtake. */
static __always_inline bool is_yielding(struct lane *lane, u64 now)
{
	return lane->allowance || now < lane->clock;
}

/* Returns when the packet may go. */
static __always_inline u64 reserve(u64 *clock, u64 now, u64 bytes, u64 rate)
{
	if (*clock < now)
		*clock = now;
	return __sync_fetch_and_add(clock, bytes * SECOND / MAX(rate, 1));
}

static __always_inline int pace(struct __sk_buff *skb, u32 index, u64 now)
{
	u64 bytes = bytes_on_wire(skb), allowance = AT(lanes, index)->allowance, due;
	u64 backlog = (index & 1) == NET_SENT ? BACKLOG_NS : RECEIVED_BACKLOG_NS;
	u64 horizon = now + (skb->len <= SMALL_BYTES ? 2 : 1) * backlog;
	struct lane *lane = AT(lanes, index);
	struct cap *cap = cap_of(skb, index);

	if (lane->clock > horizon || (cap && cap->clock > horizon)) {
		__sync_fetch_and_add(&lane->dropped, 1);
		return TCX_DROP;
	}
	/* With no allowance it follows those that still wait, so the queue comes to an end. */
	due = allowance ? reserve(&lane->clock, now, bytes, allowance) : MAX(now, lane->clock);
	if (now < lane->busy_until)
		__sync_fetch_and_add(&lane->held_bytes, bytes);
	if (cap) {
		u64 capped = reserve(&cap->clock, now, bytes, cap->rate);

		due = MAX(due, capped);
	}
	if ((index & 1) == NET_SENT && skb->tstamp_type == BPF_SKB_CLOCK_MONOTONIC) {
		u64 own = skb->tstamp;

		due = MAX(due, own);
	}
	__sync_fetch_and_add(&lane->batch_bytes, bytes);
	bpf_skb_set_tstamp(skb, due, BPF_SKB_CLOCK_MONOTONIC);
	return bpf_redirect(queue_ifindex, 0);
}

/* Only TCP is dropped, because only TCP is sure to send again. The rest still moves the clock. */
static __always_inline int drop_early(struct __sk_buff *skb, struct lane *lane, bool is_tcp,
				      u64 now)
{
	u64 bytes = bytes_on_wire(skb), allowance = lane->allowance;
	u64 backlog = MAX(lane->clock, now) - now;

	if (allowance && is_tcp && skb->len > SMALL_BYTES &&
	    backlog > HARMLESS_BACKLOG_NS + bpf_get_prandom_u32() % (4 * BACKLOG_NS)) {
		__sync_fetch_and_add(&lane->dropped, 1);
		return TCX_DROP;
	}
	if (allowance && backlog < BACKLOG_NS)
		reserve(&lane->clock, now, bytes, allowance);
	if (now < lane->busy_until)
		__sync_fetch_and_add(&lane->held_bytes, bytes);
	__sync_fetch_and_add(&lane->batch_bytes, bytes);
	return TCX_NEXT;
}

static __always_inline int divert(struct __sk_buff *skb, u32 hash, enum net_direction direction)
{
	u32 ifindex = skb->ifindex, link = 0, index;
	bool is_ip = skb->protocol == PROTOCOL(ETH_P_IP) || skb->protocol == PROTOCOL(ETH_P_IPV6);
	u32 class;
	struct link_rule *rule;
	struct lane *lane;
	u64 now;

	if ((skb->tc_index & DETOUR_MASK) == DETOUR) {
		struct locker *locker = AT(lockers, skb->tc_index >> LANE_BITS);

		if (direction == NET_SENT) {
			skb->priority = locker->priority;
			skb->queue_mapping = locker->queue_mapping;
		}
		skb->tc_index = 0;
		return TCX_NEXT;
	}
	while (rules[link].ifindex != ifindex)
		if (++link == MAX_LINKS)
			return TCX_NEXT;
	index = link * NET_DIRECTIONS + direction;
	rule = AT(rules, link);
	lane = AT(lanes, index);
	class = is_ip && !has_extensions(skb) ? class_of_flow(skb, hash, direction) : CLASS_NORMAL;
	if (class != CLASS_BATCH && class != BATCH_NOT_TCP) {
		typeof(&lane->online[0]) online = AT(lane->online, bpf_get_smp_processor_id());

		__sync_fetch_and_add(&online->bytes, bytes_on_wire(skb));
		online->service_packets += class == CLASS_LATENCY;
		return TCX_NEXT;
	}

	now = bpf_ktime_get_ns();
	sample(lane, rule, now);
	if (!rule->is_paced)
		return drop_early(skb, lane, class == CLASS_BATCH, now);
	if (!is_yielding(lane, now) && !cap_of(skb, index)) {
		__sync_fetch_and_add(&lane->batch_bytes, bytes_on_wire(skb));
		return TCX_NEXT;
	}
	skb->tc_index =
		DETOUR | (direction == NET_SENT ? check_in(skb, now) << LANE_BITS : 0) | index;
	return rule->cuts_packets ? bpf_redirect(cutter_ifindex, 0) : pace(skb, index, now);
}

SEC("tcx/egress")
int shape_sent(struct __sk_buff *skb)
{
	return divert(skb, skb->hash, NET_SENT);
}

SEC("tcx/ingress")
int shape_received(struct __sk_buff *skb)
{
	return divert(skb, bpf_get_hash_recalc(skb), NET_RECEIVED);
}

/* On both ends of the pair. Nothing else has any business there. */
SEC("tcx/ingress")
int shape_detour(struct __sk_buff *skb)
{
	u32 tag = skb->tc_index, index = tag & LANE_MASK;

	if ((tag & DETOUR_MASK) != DETOUR)
		return TCX_DROP;
	if (skb->ifindex == queue_ifindex)
		return pace(skb, index, bpf_ktime_get_ns());
	return bpf_redirect(AT(rules, index / NET_DIRECTIONS)->ifindex,
			    (index & 1) == NET_RECEIVED ? BPF_F_INGRESS : 0);
}
