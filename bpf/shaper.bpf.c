/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Limits batch traffic, in both directions, to the bandwidth that online traffic leaves on a link.
 * That rate is batch's allowance. Online packets are only counted. There are two ways to enforce
 * the allowance.
 *
 * The default is early drop. A virtual clock tracks the backlog that batch would have if it were
 * sent at its allowance. As in RED, the longer that backlog, the more TCP segments are dropped, so
 * TCP slows down before a real queue builds. No packet is changed, delayed or redirected, so this
 * works on every link.
 *
 * Pacing is used on the links that the config names. A batch packet is redirected through giveway's
 * veth pair, where fq holds it until its send time. It then passes through the link's own programs
 * and qdiscs as usual:
 *
 *   link -> giveway0 (segments it to the MTU) -> giveway1 (fq) -> giveway0 -> link
 *
 * A fast link skips the segmentation. Delaying received packets makes their senders slow down, so
 * the queue upstream of the link drains too.
 */
#include "flows.bpf.h"

/* A packet that would wait longer is dropped. Small ones, mostly ACKs, may wait twice as long. */
#define MAX_BACKLOG_NS (20 * MS)
/*
 * A distant sender bursts in proportion to this backlog, and its bursts queue upstream of the link.
 */
#define MAX_RX_BACKLOG_NS (3 * MS)
#define SMALL_PACKET_BYTES 128
#define SAMPLE_INTERVAL_NS (4 * MS)
/*
 * With early drop, the chance of a drop starts at this backlog. It is a quarter at MAX_BACKLOG_NS.
 */
#define RED_MIN_BACKLOG_NS (500 * US)
/* A link is quiet when no service has used it for this long, and others use under 2%. */
#define QUIET_NS (5 * SECOND)
#define BUSY_DIVISOR 50
/* Batch gives up this many times what online traffic takes, which leaves room for that to grow. */
#define HEADROOM_FACTOR 2
/* The headers that each segment repeats, and Ethernet's own framing. */
#define HEADER_BYTES 66
#define FRAMING_BYTES 24

/* A redirected packet's tc_index holds this mark, its slot in saved_skb_meta, and its lane. */
#define REDIRECT_MARK 0xb000
#define REDIRECT_MARK_MASK 0xf000
#define LANE_BITS 5
#define LANE_MASK ((1 << LANE_BITS) - 1)
#define SKB_META_SLOTS 128

#define ETH_HLEN 14
#define PROTOCOL(proto) __builtin_bswap16(proto)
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
	u64 limited_bytes;
	u64 dropped;
	u64 allowance;
	u64 next_send_at;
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
	u64 needs_segmenting;
};

struct cap {
	u64 rate;
	u64 next_send_at;
};

/*
 * Fields to restore after the redirect. A veth clears them, but the host's own qdiscs and a CNI's
 * limits depend on them.
 */
struct skb_meta {
	u64 expires_at;
	u32 priority;
	u32 queue_mapping;
};

struct skb_meta saved_skb_meta[SKB_META_SLOTS];
struct lane lanes[MAX_LINKS * NET_DIRECTIONS] __attribute__((aligned(64)));
struct link_rule rules[MAX_LINKS];
struct cap caps[MAX_CAPS];
u32 segment_ifindex;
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

static __always_inline struct cap *lookup_cap(struct __sk_buff *skb, u32 index)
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

/*
 * Saves the packet's metadata and returns its slot. Packets with equal metadata share a slot. If
 * the slot is in use for other values, returns slot 0, which is always empty.
 */
static __always_inline u32 save_skb_meta(struct __sk_buff *skb, u64 now)
{
	u32 priority = skb->priority, queue_mapping = skb->queue_mapping;
	u32 slot = 1 + (priority * 31 + queue_mapping) % (SKB_META_SLOTS - 1);
	struct skb_meta *meta = AT(saved_skb_meta, slot);

	if (!(priority | queue_mapping) ||
	    (now < meta->expires_at &&
	     (meta->priority != priority || meta->queue_mapping != queue_mapping)))
		return 0;
	*meta = (struct skb_meta){now + 4 * MAX_BACKLOG_NS, priority, queue_mapping};
	return slot;
}

/*
 * Samples the online rate and recomputes the allowance. If two CPUs do this at once, one of them
 * sees no traffic for that one sample.
 */
static __always_inline void update_allowance(struct lane *lane, struct link_rule *rule, u64 now)
{
	u64 since = lane->sampled_at, bytes = 0, packets = 0, rate, headroom;

	if (now < since + SAMPLE_INTERVAL_NS)
		return;
	lane->sampled_at = now;
	for (int i = 0; i < NET_SHARDS; i++) {
		bytes += lane->online[i].bytes;
		packets += lane->online[i].service_packets;
	}
	rate = (MAX(bytes, lane->sampled_bytes) - lane->sampled_bytes) / ((now - since) / MS) *
	       1000;
	/* The estimate rises quickly, and decays over about a tenth of a second. */
	if (rate > lane->online_rate)
		lane->online_rate += (rate - lane->online_rate) / 4;
	else
		lane->online_rate -= (lane->online_rate - rate) / 16;
	if (packets != lane->sampled_service_packets ||
	    lane->online_rate > rule->ceiling / BUSY_DIVISOR)
		lane->busy_until = now + QUIET_NS;
	lane->sampled_bytes = bytes;
	lane->sampled_service_packets = packets;
	headroom = MIN(HEADROOM_FACTOR * lane->online_rate, rule->ceiling);
	lane->allowance =
		now < lane->busy_until ? MAX(rule->ceiling - headroom, rule->floor) : rule->quiet;
}

/* While earlier packets are still queued, later ones must queue too or they would overtake. */
static __always_inline bool is_rate_limited(struct lane *lane, u64 now)
{
	return lane->allowance || now < lane->next_send_at;
}

/* Books the packet's time on the wire, and returns when it may be sent. */
static __always_inline u64 reserve_send_time(u64 *next_send_at, u64 now, u64 bytes, u64 rate)
{
	if (*next_send_at < now)
		*next_send_at = now;
	return __sync_fetch_and_add(next_send_at, bytes * SECOND / MAX(rate, 1));
}

static __always_inline int pace(struct __sk_buff *skb, u32 index, u64 now)
{
	u64 bytes = bytes_on_wire(skb), allowance = AT(lanes, index)->allowance, send_at;
	u64 backlog = (index & 1) == NET_SENT ? MAX_BACKLOG_NS : MAX_RX_BACKLOG_NS;
	u64 horizon = now + (skb->len <= SMALL_PACKET_BYTES ? 2 : 1) * backlog;
	struct lane *lane = AT(lanes, index);
	struct cap *cap = lookup_cap(skb, index);

	if (lane->next_send_at > horizon || (cap && cap->next_send_at > horizon)) {
		__sync_fetch_and_add(&lane->dropped, 1);
		return TCX_DROP;
	}
	/* Without a limit, it goes right after the queued packets, so the queue drains. */
	send_at = allowance ? reserve_send_time(&lane->next_send_at, now, bytes, allowance)
			    : MAX(now, lane->next_send_at);
	if (now < lane->busy_until)
		__sync_fetch_and_add(&lane->limited_bytes, bytes);
	if (cap) {
		u64 capped = reserve_send_time(&cap->next_send_at, now, bytes, cap->rate);

		send_at = MAX(send_at, capped);
	}
	if ((index & 1) == NET_SENT && skb->tstamp_type == BPF_SKB_CLOCK_MONOTONIC) {
		u64 own = skb->tstamp;

		send_at = MAX(send_at, own);
	}
	__sync_fetch_and_add(&lane->batch_bytes, bytes);
	bpf_skb_set_tstamp(skb, send_at, BPF_SKB_CLOCK_MONOTONIC);
	return bpf_redirect(queue_ifindex, 0);
}

/*
 * Only TCP is dropped, because only TCP is sure to retransmit. Other packets still add to the
 * backlog.
 */
static __always_inline int drop_early(struct __sk_buff *skb, struct lane *lane, bool is_tcp,
				      u64 now)
{
	u64 bytes = bytes_on_wire(skb), allowance = lane->allowance;
	u64 backlog = MAX(lane->next_send_at, now) - now;

	if (allowance && is_tcp && skb->len > SMALL_PACKET_BYTES &&
	    backlog > RED_MIN_BACKLOG_NS + bpf_get_prandom_u32() % (4 * MAX_BACKLOG_NS)) {
		__sync_fetch_and_add(&lane->dropped, 1);
		return TCX_DROP;
	}
	if (allowance && backlog < MAX_BACKLOG_NS)
		reserve_send_time(&lane->next_send_at, now, bytes, allowance);
	if (now < lane->busy_until)
		__sync_fetch_and_add(&lane->limited_bytes, bytes);
	__sync_fetch_and_add(&lane->batch_bytes, bytes);
	return TCX_NEXT;
}

static __always_inline int shape_packet(struct __sk_buff *skb, u32 hash,
					enum net_direction direction)
{
	u32 ifindex = skb->ifindex, link = 0, index;
	bool is_ip = skb->protocol == PROTOCOL(ETH_P_IP) || skb->protocol == PROTOCOL(ETH_P_IPV6);
	u32 class;
	struct link_rule *rule;
	struct lane *lane;
	u64 now;

	if ((skb->tc_index & REDIRECT_MARK_MASK) == REDIRECT_MARK) {
		struct skb_meta *meta = AT(saved_skb_meta, skb->tc_index >> LANE_BITS);

		if (direction == NET_SENT) {
			skb->priority = meta->priority;
			skb->queue_mapping = meta->queue_mapping;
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
	class = is_ip && !has_extensions(skb) ? flow_class(skb, hash, direction) : CLASS_NORMAL;
	if (class != CLASS_BATCH && class != BATCH_NOT_TCP) {
		typeof(&lane->online[0]) online = AT(lane->online, bpf_get_smp_processor_id());

		__sync_fetch_and_add(&online->bytes, bytes_on_wire(skb));
		online->service_packets += class == CLASS_LATENCY;
		return TCX_NEXT;
	}

	now = bpf_ktime_get_ns();
	update_allowance(lane, rule, now);
	if (!rule->is_paced)
		return drop_early(skb, lane, class == CLASS_BATCH, now);
	if (!is_rate_limited(lane, now) && !lookup_cap(skb, index)) {
		__sync_fetch_and_add(&lane->batch_bytes, bytes_on_wire(skb));
		return TCX_NEXT;
	}
	skb->tc_index = REDIRECT_MARK |
			(direction == NET_SENT ? save_skb_meta(skb, now) << LANE_BITS : 0) | index;
	return rule->needs_segmenting ? bpf_redirect(segment_ifindex, 0) : pace(skb, index, now);
}

SEC("tcx/egress")
int shape_sent(struct __sk_buff *skb)
{
	return shape_packet(skb, skb->hash, NET_SENT);
}

SEC("tcx/ingress")
int shape_received(struct __sk_buff *skb)
{
	return shape_packet(skb, bpf_get_hash_recalc(skb), NET_RECEIVED);
}

/* Runs on both ends of the veth pair, and drops any packet that the shaper did not redirect. */
SEC("tcx/ingress")
int shape_paced(struct __sk_buff *skb)
{
	u32 tag = skb->tc_index, index = tag & LANE_MASK;

	if ((tag & REDIRECT_MARK_MASK) != REDIRECT_MARK)
		return TCX_DROP;
	/* The next device would take the veth's queue for one of its own, and may have fewer. */
	skb->queue_mapping = 0;
	if (skb->ifindex == queue_ifindex)
		return pace(skb, index, bpf_ktime_get_ns());
	return bpf_redirect(AT(rules, index / NET_DIRECTIONS)->ifindex,
			    (index & 1) == NET_RECEIVED ? BPF_F_INGRESS : 0);
}
