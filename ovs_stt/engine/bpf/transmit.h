/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Turns the frame in hand into segments on work->path. */
#pragma once

#include "inner.h"
#include "outer.h"
#include "reshape.h"
#include "veth.h"

/* Keeps a segment within what the skb helpers handle, however large the link's MTU. */
#define MAX_SEGMENT_PAYLOAD 9216
#define MAX_SEGMENTS 160
/* What a device wants free in front of its link header. */
#define LINK_HEADROOM 16

INLINE __u32 segment_room(const struct work *work)
{
	return MIN(work->path.mtu - outer_ip_length(work) - TCP_LEN, MAX_SEGMENT_PAYLOAD);
}

/* The CPU's number fills the low bits, so CPUs share no counter and never repeat each other. */
INLINE __be32 next_frame_id(struct work *work)
{
	if (!work->next_frame_id) {
		work->next_frame_id = bpf_get_prandom_u32() << work->settings.cpu_bits;
		work->next_ip_id = bpf_get_prandom_u32();
	}
	work->next_frame_id += 1 << work->settings.cpu_bits;
	return bpf_htonl(work->next_frame_id | bpf_get_smp_processor_id());
}

INLINE void begin_frame(struct __sk_buff *skb, struct work *work, __u32 length)
{
	__u32 hash = bpf_get_hash_recalc(skb);

	frame_header(work)->key = work->tunnel.key;
	work->segment.source_port = bpf_htons(STT_FIRST_SOURCE_PORT | (hash ^ hash >> 16));
	work->segment.frame_id = next_frame_id(work);
	work->segment.frame_length = STT_LEN + length;
	work->segment.offset = 0;
	skb->mark = work->tunnel.ends.mark;
	/* The loopback device, unlike others, would keep the type that the tenant's frame had. */
	if (work->path.is_local)
		bpf_skb_change_type(skb, PACKET_HOST);
	count_sent(work->tunnel.slot, length);
}

/* The kernel's neighbour table supplies the link header, so the engine has none to keep fresh. */
INLINE int redirect_to_next_hop(__u32 ifindex, const union address *next_hop)
{
	struct bpf_redir_neigh neighbour = { .nh_family = AF_INET6 };

	if (is_ipv4(next_hop)) {
		neighbour.nh_family = AF_INET;
		neighbour.ipv4_nh = next_hop->words[3];
	} else {
		copy_ipv6(neighbour.ipv6_nh, next_hop);
	}
	return bpf_redirect_neigh(ifindex, &neighbour, sizeof(neighbour), 0);
}

/* A clone cannot be redirected to a neighbour. The exit device's program does that for it, at once. */
INLINE void send_clone(struct __sk_buff *skb, const struct work *work)
{
	skb->cb[0] = work->path.next_hop.words[0];
	skb->cb[1] = work->path.next_hop.words[1];
	skb->cb[2] = work->path.next_hop.words[2];
	skb->cb[3] = work->path.next_hop.words[3];
	skb->cb[4] = work->path.ifindex;
	bpf_clone_redirect(skb, work->settings.exit_ifindex, 0);
}

INLINE int forward_clone(struct __sk_buff *skb)
{
	union address next_hop = { .words = { skb->cb[0], skb->cb[1], skb->cb[2], skb->cb[3] } };

	return redirect_to_next_hop(skb->cb[4], &next_hop);
}

/* Sends a TCP GSO frame as one TSO packet. Only its headers are in the buffer. */
GLOBAL int transmit_tso(struct __sk_buff *skb, struct work *work)
{
	__u32 length = skb->len, mss = skb->gso_size, inner_headers, outer_headers, size, segments;
	struct stt_header *stt;

	if (!work)
		return TC_ACT_SHOT;
	stt = frame_header(work);
	stt->flags = STT_PARTIAL | STT_TCP | (work->inner.family == IPV4 ? STT_IPV4 : 0);
	stt->l4_offset = work->inner.l4;
	stt->mss = bpf_htons(mss);
	set_inner_length(work, FRAME, length);
	begin_frame(skb, work, length);
	work->segment.length = work->segment.frame_length;
	inner_headers = work->inner.headers_end;
	outer_headers = build_segment_headers(work, outer_tos(work));

	/* A segment no longer than the MSS can be delivered as one TCP packet. */
	size = MIN(mss, segment_room(work));
	if (swap_headers(skb, inner_headers, outer_headers + STT_LEN + inner_headers, outer_family(work), 0) ||
	    (size < mss && limit_gso_size(skb, size)) ||
	    store_behind_headers(skb, work, outer_headers, PAYLOAD, STT_LEN + inner_headers + BORROWED_PAYLOAD))
		return drop_sent(work->tunnel.slot, KERNEL_REFUSED);
	segments = (work->segment.length + size - 1) / size;
	work->next_ip_id += segments;
	count(TX_SEGMENTS, segments);
	count(TX_TSO_FRAMES, 1);
	if (last_segment_would_overtake(skb, work)) {
		send_clone(skb, work);
		return TC_ACT_STOLEN;
	}
	return redirect_to_next_hop(work->path.ifindex, &work->path.next_hop);
}

/* Whether the skb holds just the frame, which makes one segment, and has room for it as TCP's have. */
INLINE bool fits_in_front(struct __sk_buff *skb, const struct work *work, __u32 headers)
{
	return work->offload.state == CHECKSUM_PARTIAL && work->inner.protocol == IPPROTO_TCP &&
	       work->offload.headroom >= headers + STT_LEN + LINK_HEADROOM && !skb->vlan_present &&
	       skb->protocol == outer_family(work) && work->segment.length == work->segment.frame_length &&
	       STT_LEN + skb->len == work->segment.length;
}

INLINE int wrap_in_place(struct __sk_buff *skb, struct work *work, __u32 headers)
{
	__u32 length = work->segment.length;
	__u32 changed = skb->len < shortest_to_pull(skb, &work->offload) ? length :
									   STT_LEN + work->inner.headers_end;

	return grow_in_front(skb, work, headers + length) ||
	       store_behind_headers(skb, work, headers, PAYLOAD, changed);
}

/* Makes the skb the frame's next segment. */
INLINE int build_segment(struct __sk_buff *skb, struct work *work)
{
	__u32 headers, place, length;
	struct tcp_header *tcp;

	place = PAYLOAD + work->segment.offset;
	length = MIN(work->segment.frame_length - work->segment.offset, segment_room(work));
	work->segment.length = length;
	headers = build_segment_headers(work, outer_tos(work));
	tcp = outer_l4(work);
	tcp->checksum = ~fold(sum_words(tcp, TCP_LEN / 4) + (__u32)sum_buffer(work, place, length));
	work->segment.offset += length;
	work->next_ip_id++;
	count(TX_SEGMENTS, 1);
	if (fits_in_front(skb, work, headers))
		return wrap_in_place(skb, work, headers);
	return recycle(skb, work, outer_family(work), headers + length) ||
	       store_behind_headers(skb, work, headers, place, length);
}

GLOBAL int send_next_segment(struct __sk_buff *skb, struct work *work, __u32 as_clone)
{
	bool is_last;

	if (!work)
		return TC_ACT_SHOT;
	if (build_segment(skb, work))
		return drop_sent(work->tunnel.slot, KERNEL_REFUSED);
	is_last = work->segment.offset == work->segment.frame_length;
	if (is_last && !as_clone)
		return redirect_to_next_hop(work->path.ifindex, &work->path.next_hop);
	send_clone(skb, work);
	return is_last ? TC_ACT_STOLEN : GO_ON;
}

/* Sends the frame in the buffer, with every checksum finished: a NIC asked to finish the inner one
 * may fill in the outer one instead. The last segment is the skb itself, which keeps the sending
 * socket charged until the whole frame has left.
 */
GLOBAL int transmit_copy(struct __sk_buff *skb, struct work *work, __u32 length)
{
	__u32 as_clone;

	if (!work)
		return TC_ACT_SHOT;
	begin_frame(skb, work, length);
	as_clone = must_follow_as_clone(work, work->segment.frame_length > segment_room(work));
	for (int segments = 0; segments < MAX_SEGMENTS; segments++) {
		int verdict = send_next_segment(skb, work, as_clone);

		if (verdict != GO_ON)
			return verdict;
	}
	return drop_sent(work->tunnel.slot, TOO_BIG);
}
