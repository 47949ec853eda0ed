/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Lets the real tunnel, the routing and netfilter build a frame's outer headers.
 *
 * eBPF cannot clear the UDP-tunnel GSO type of a wrapped packet before Linux 7.3. So a clone of the frame,
 * the scout, goes through the tunnel first, within this very call:
 *
 *   tunnel's egress    clones the frame, and notes the clone's address when it comes by
 *   underlay's egress  notes the scout's headers, and ends it
 *   tunnel's egress    sends the frame as STT
 *
 * A scout that is dropped, encrypted, queued or not wanted has taken the frame's place.
 */
#pragma once

#include "accelerator/lease.h"
#include "accelerator/send.h"
#include "common/ipsec.h"

/* A shorter frame saves less than its scout costs. */
#define BULK_BYTES 8192
/* For so long after a large frame the flow's small ones go as STT too, or they would overtake it. */
#define BULK_NS (1000 * MILLISECONDS)
/* STT costs each frame about as much as it saves on so many bytes. */
#define FRAME_COST 4096
/* A flow leaves STT once it has lost this much there, and returns once its large frames have made up for it. */
#define MOST_LOST (64 * FRAME_COST)
#define MOST_SAVED (4096 * FRAME_COST)
/* A scout that gets away has no socket, so nothing would slow its sender down. */
#define PAUSE_NS (1000 * MILLISECONDS)
#define FLOW_LABEL bpf_htonl(0xfffff)

enum step { IDLE, CLONING, WRAPPING, LET_GO, CAUGHT };

struct scout {
	/* Frames whose scout reached no underlay device as it was built. The daemon reads this. */
	__u64 missed;
	__u32 step;
	__u32 kind;
	__u64 address;
	__u32 length;
	__u32 gso_size;
	struct flow_key flow_key;
	struct departure departure;
};

PER_CPU_ARRAY(stta_scouts, struct scout, 1);
/* Apart from the receiver's, which can run while a scout is under way. */
ARRAY(stta_scratch, struct scratch, ONE_PER_CPU);

INLINE struct scratch *sending_scratch(void)
{
	return array_entry(&stta_scratch, bpf_get_smp_processor_id());
}

/* Ends a packet and reports success, so that no device counts an error. tcx has no "stolen". */
INLINE int consume(void)
{
	return bpf_redirect(0, 0);
}

/* Whether the frame at `place` has the original's headers. Another program may have changed them. */
GLOBAL int has_original_headers(struct scratch *scratch, __u32 place)
{
	const __u16 *original, *frame;

	if (!scratch)
		return false;
	original = (void *)scratch->buffer + ORIGINAL;
	frame = buffer_at(scratch, place);
	for (int i = 0; i < MAC_PAIR_LEN / 2; i++)
		if (frame[i] != original[i])
			return false;
	if (scratch->tag_protocol) {
		if (frame[MAC_PAIR_LEN / 2] != scratch->tag_protocol ||
		    frame[ETH_HLEN / 2] != bpf_htons(scratch->tag))
			return false;
		frame += VLAN_LEN / 2;
	}
	FOR_AT_MOST(word, (LONGEST_INNER_HEADERS - ETH_HLEN) / 4) {
		__u32 at = ETH_HLEN / 2 + 2 * word;

		if (2 * at >= scratch->inner.headers_end)
			break;
		if (*(const __u32 *)(frame + at) != *(const __u32 *)(original + at))
			return false;
	}
	return frame[MAC_PAIR_LEN / 2] == original[MAC_PAIR_LEN / 2];
}

/* Takes the addresses, TOS and TTL from the IP header in the buffer. Fails unless UDP follows it. */
INLINE bool read_outer_ip(const struct scratch *scratch, __be16 family, struct usage *usage)
{
	const struct ipv6hdr *ip6 = (void *)scratch->buffer + OUTER_IP;
	const struct iphdr *ip = (void *)ip6;

	if (family == IPV4) {
		set_ipv4(&usage->key.local, ip->saddr);
		set_ipv4(&usage->key.peer.remote, ip->daddr);
		usage->tos = ip->tos;
		usage->ttl = ip->ttl;
		return ip->protocol == IPPROTO_UDP && ip->ihl == 5 && !(ip->frag_off & IP_MORE_FRAGMENTS);
	}
	copy_ipv6(&usage->key.local, &ip6->saddr);
	copy_ipv6(&usage->key.peer.remote, &ip6->daddr);
	usage->tos = ipv6_traffic_class(ip6);
	usage->ttl = ip6->hop_limit;
	/* A flow label may pick a path that no question has taken. */
	return family == IPV6 && ip6->nexthdr == IPPROTO_UDP && !(*(__be32 *)ip6 & FLOW_LABEL);
}

/* Says whether the packet is the frame in its tunnel's headers, and puts those in the buffer. */
GLOBAL int read_scout(struct __sk_buff *skb, struct scratch *scratch, struct scout *scout)
{
	__u32 front = ETH_HLEN + ip_length_of(skb->protocol), tag, headers;
	const struct udphdr *udp;
	struct lease_key *key;

	if (!scratch || !scout)
		return false;
	tag = scratch->tag_protocol ? VLAN_LEN : 0;
	headers = skb->len - front - tag - scout->length;
	udp = (void *)scratch->buffer + FRAME;
	key = &scout->departure.usage.key;
	if (headers > MAX_TUNNEL_HEADERS || skb->gso_size != scout->gso_size || skb->vlan_present ||
	    load(skb, 0, scratch, OUTER, front) || !read_outer_ip(scratch, skb->protocol, &scout->departure.usage) ||
	    load(skb, front, scratch, FRAME, headers + tag + scratch->inner.headers_end) ||
	    !headers || headers != tunnel_headers_length((void *)udp, scout->kind) ||
	    !has_original_headers(scratch, FRAME + headers))
		return false;
	scratch->tunnel_headers = headers;
	key->peer.udp_port = udp->dest;
	key->peer.kind = scout->kind;
	key->ifindex = skb->ifindex;
	key->has_udp_checksum = udp->check != 0;
	__builtin_memcpy(key->macs, scratch->buffer + OUTER, MAC_PAIR_LEN);
	return true;
}

INLINE void count_unsupported(const struct flow *flow)
{
	struct peer_traffic *traffic = flow ? traffic_of(&flow->peer) : NULL;

	if (traffic)
		traffic->unsupported++;
}

/* Says whether the frame can go as STT. If not, the scout goes on as the tunnel's packet. */
GLOBAL int plan_departure(struct __sk_buff *skb, struct scout *scout)
{
	struct scratch *scratch = sending_scratch();
	struct departure *departure;
	struct flow *flow;

	if (!scout || !scratch || !read_scout(skb, scratch, scout))
		return false;
	scout->step = LET_GO;
	flow = find_flow(scout->flow_key);
	/* A NIC that does the encryption is given the packet in clear text. */
	if (!flow || !ipsec_verdicts_hold(skb, scratch))
		return false;
	departure = &scout->departure;
	flow->peer = departure->usage.key.peer;
	departure->proved_size = use_lease(flow, &departure->usage, scout->flow_key.hash);
	if (!departure->proved_size)
		return false;
	if (!fits_segments(scratch, scout->length, scout->gso_size ?: departure->proved_size, skb->protocol) ||
	    scout->gso_size > departure->proved_size) {
		count_unsupported(flow);
		return false;
	}
	departure->mark = skb->mark;
	departure->priority = skb->priority;
	departure->tc_index = skb->tc_index;
	return true;
}

INLINE int catch_scout(struct __sk_buff *skb)
{
	struct scout *scout = array_entry(&stta_scouts, 0);

	/* A qdisc on the way can release an older packet meanwhile. */
	if (!scout || scout->step != WRAPPING || scout->address != (__u64)skb)
		return TC_ACT_UNSPEC;
	/* Only once, since a device below this one may have this program too. */
	scout->address = 0;
	if (!plan_departure(skb, scout))
		return TC_ACT_UNSPEC;
	scout->step = CAUGHT;
	return consume();
}

/* The programs at the underlay's egress have had their say on the scout. */
INLINE int skip_other_programs(struct __sk_buff *skb)
{
	struct scout *scout = array_entry(&stta_scouts, 0);

	if (!scout || scout->departure.segment_due_at != skb->ifindex)
		return TC_ACT_UNSPEC;
	scout->departure.segment_due_at = 0;
	return is_accelerated_segment(skb, ETH_HLEN) ? TC_ACT_OK : TC_ACT_UNSPEC;
}

/* Geneve has no offloads for a frame that it knows to be tagged. With the tag in its bytes, it passes for IP. */
INLINE long write_tag(struct __sk_buff *skb)
{
	__be16 front[MAC_PAIR_LEN / 2 + 2];

	front[MAC_PAIR_LEN / 2] = skb->vlan_proto;
	front[MAC_PAIR_LEN / 2 + 1] = bpf_htons(skb->vlan_tci);
	return bpf_skb_load_bytes(skb, 0, front, MAC_PAIR_LEN) || bpf_skb_vlan_pop(skb) ||
	       bpf_skb_change_head(skb, VLAN_LEN, 0) || bpf_skb_store_bytes(skb, 0, front, sizeof(front), 0);
}

INLINE int release_scout(struct __sk_buff *skb, struct scout *scout)
{
	if (scout->kind == GENEVE && skb->vlan_present && write_tag(skb))
		return TC_ACT_SHOT;
	scout->address = (__u64)skb;
	scout->step = WRAPPING;
	return TC_ACT_UNSPEC;
}

INLINE void count_sent(const struct flow *flow, __u32 bytes, bool as_stt)
{
	struct peer_traffic *traffic = traffic_of(&flow->peer);

	if (traffic)
		add_to(as_stt ? &traffic->sent : &traffic->real, bytes);
}

INLINE int send_behind_scout(struct __sk_buff *skb, struct scratch *scratch, struct scout *scout, struct flow *flow,
			     __u64 now)
{
	int verdict;

	scout->length = skb->len;
	scout->gso_size = skb->gso_size;
	scout->step = CLONING;
	bpf_clone_redirect(skb, skb->ifindex, 0);
	if (scout->step == CAUGHT) {
		if (skb->len >= BULK_BYTES)
			flow->bulk_until = now + BULK_NS;
		count_sent(flow, skb->len, true);
		verdict = send(skb, scratch, &scout->departure, flow->slot % SOURCE_PORTS);
	} else {
		if (flow->paused_until <= now)
			flow->paused_until = now + PAUSE_NS;
		flow->bulk_until = 0;
		scout->missed += scout->step != LET_GO;
		count_sent(flow, skb->len, false);
		verdict = scout->step == CLONING ? TC_ACT_UNSPEC : consume();
	}
	scout->step = IDLE;
	return verdict;
}

/* Enters a frame in the flow's savings, and says whether the flow should be on STT. */
INLINE bool gains_by_stt(struct flow *flow, __u32 length, bool is_large, __u64 now)
{
	__s64 savings = flow->savings + length - FRAME_COST;

	flow->savings = MAX(MIN(savings, MOST_SAVED), -MOST_LOST);
	if (now >= flow->bulk_until)
		return is_large && savings >= 0;
	if (savings > -MOST_LOST)
		return true;
	/* Each change may reorder the flow, so the next must not come soon. */
	flow->bulk_until = 0;
	flow->paused_until = now + PAUSE_NS;
	return false;
}

/* For a large frame, and for any frame of a flow that has had one. */
GLOBAL int consider_frame(struct __sk_buff *skb, struct scout *scout, struct flow *flow)
{
	const struct daemon *daemon = array_entry(&stta_daemon, 0);
	bool is_large = skb->gso_size && skb->len >= BULK_BYTES;
	__u64 now = bpf_ktime_get_coarse_ns();
	struct scratch *scratch;

	if (!scout || !daemon || now > daemon->alive_until)
		return TC_ACT_UNSPEC;
	if (flow ? !gains_by_stt(flow, skb->len, is_large, now) : !is_large)
		return TC_ACT_UNSPEC;
	if (flow && now < flow->paused_until) {
		count_sent(flow, skb->len, false);
		return TC_ACT_UNSPEC;
	}
	scratch = prepare_scratch(skb, sending_scratch());
	if (!scratch || !can_describe(skb, scratch)) {
		count_unsupported(flow);
		return TC_ACT_UNSPEC;
	}
	if (!flow && !(flow = add_flow(scout->flow_key)))
		return TC_ACT_UNSPEC;
	if (skb->gso_size)
		flow->segment_size = skb->gso_size;
	return send_behind_scout(skb, scratch, scout, flow, now);
}

/* Every frame comes by here, so a small one of a quiet flow must leave soon. */
INLINE int into_tunnel(struct __sk_buff *skb, enum frame_kind kind)
{
	struct scout *scout = array_entry(&stta_scouts, 0);
	struct flow *flow;

	if (!scout)
		return TC_ACT_UNSPEC;
	if (scout->step != IDLE)
		return scout->step == CLONING ? release_scout(skb, scout) : TC_ACT_UNSPEC;
	/* The tunnel needs the hash for its source port, so this adds no work. */
	scout->flow_key = (struct flow_key){ skb->hash ?: bpf_get_hash_recalc(skb), skb->ifindex };
	flow = find_flow(scout->flow_key);
	if (!flow && skb->len < BULK_BYTES)
		return TC_ACT_UNSPEC;
	scout->kind = kind;
	return consider_frame(skb, scout, flow);
}
