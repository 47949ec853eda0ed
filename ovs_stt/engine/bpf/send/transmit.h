/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Turns the frame in hand into segments on scratch->path. */
#pragma once

#include "common/inner.h"
#include "common/outer.h"
#include "common/reshape.h"
#include "ports/counters.h"
#include "send/veth.h"

/* Keeps a segment within what the skb helpers handle, however large the link's MTU. */
#define MAX_SEGMENT_PAYLOAD 9216
#define MAX_SEGMENTS 160

INLINE __u32 segment_room(const struct scratch *scratch)
{
	return MIN(scratch->path.mtu - outer_ip_length(scratch) - TCP_LEN, MAX_SEGMENT_PAYLOAD);
}

INLINE void begin_frame(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	frame_header(scratch)->key = scratch->tunnel.key;
	scratch->segment.frame_id = next_frame_id(scratch);
	scratch->segment.frame_length = STT_LEN + length;
	scratch->segment.offset = 0;
	skb->mark = scratch->tunnel.ends.mark;
	/* The loopback device, unlike others, would keep the type that the tenant's frame had. */
	if (scratch->path.is_local)
		bpf_skb_change_type(skb, PACKET_HOST);
	count_sent(scratch->tunnel.slot, length);
	count_for_peer(&scratch->tunnel.ends.remote, true, length);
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
INLINE void send_clone(struct __sk_buff *skb, const struct scratch *scratch)
{
	skb->cb[0] = scratch->path.next_hop.words[0];
	skb->cb[1] = scratch->path.next_hop.words[1];
	skb->cb[2] = scratch->path.next_hop.words[2];
	skb->cb[3] = scratch->path.next_hop.words[3];
	skb->cb[4] = scratch->path.ifindex;
	bpf_clone_redirect(skb, scratch->settings.exit_ifindex, 0);
}

INLINE int forward_clone(struct __sk_buff *skb)
{
	union address next_hop = { .words = { skb->cb[0], skb->cb[1], skb->cb[2], skb->cb[3] } };

	return redirect_to_next_hop(skb->cb[4], &next_hop);
}

/* A userspace switch sends to all its ports on one packet socket. Frames that wait for a dead next hop stay
 * charged to it, until it is full and every port stalls. A clone has no socket.
 */
INLINE bool would_block_switch(struct __sk_buff *skb, const struct scratch *scratch)
{
	const struct bpf_sock *socket;

	if (!scratch->lacks_neighbour)
		return false;
	socket = skb->sk;
	return socket && socket->family == AF_PACKET;
}

/* Sends a TCP GSO frame as one TSO packet. Only its headers are in the buffer. */
GLOBAL int transmit_tso(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 length = skb->len, mss = skb->gso_size, inner_headers, outer_headers, size, segments;
	struct stt_header *stt;

	if (!scratch)
		return TC_ACT_SHOT;
	stt = frame_header(scratch);
	stt->flags = STT_PARTIAL | STT_TCP | (scratch->inner.family == IPV4 ? STT_IPV4 : 0);
	stt->l4_offset = scratch->inner.l4;
	stt->mss = bpf_htons(mss);
	set_inner_length(scratch, FRAME, length);
	begin_frame(skb, scratch, length);
	scratch->segment.length = scratch->segment.frame_length;
	inner_headers = scratch->inner.headers_end;
	outer_headers = build_segment_headers(scratch, outer_tos(scratch));

	/* A segment no longer than the MSS can be delivered as one TCP packet. */
	size = MIN(mss, segment_room(scratch));
	if (swap_headers(skb, inner_headers, outer_headers + STT_LEN + inner_headers, outer_family(scratch), 0) ||
	    (size < mss ? limit_gso_size(skb, size) : keep_segmentable(skb, outer_headers)) ||
	    store_behind_headers(skb, scratch, outer_headers, PAYLOAD, STT_LEN + inner_headers + BORROWED_PAYLOAD))
		return drop_sent(scratch->tunnel.slot, KERNEL_REFUSED);
	segments = (scratch->segment.length + size - 1) / size;
	scratch->next_ip_id += segments;
	count(TX_SEGMENTS, segments);
	count(TX_TSO_FRAMES, 1);
	if (last_segment_would_overtake(skb, scratch) || would_block_switch(skb, scratch)) {
		send_clone(skb, scratch);
		return TC_ACT_STOLEN;
	}
	return redirect_to_next_hop(scratch->path.ifindex, &scratch->path.next_hop);
}

/* Whether the skb holds just the frame, which makes one segment. Its payload can then stay where it is. */
INLINE bool can_wrap_in_place(struct __sk_buff *skb, const struct scratch *scratch, __u32 length)
{
	return (scratch->offload.state == CHECKSUM_PARTIAL || scratch->offload.state == CHECKSUM_NONE) &&
	       !skb->vlan_present && skb->protocol == outer_family(scratch) && !scratch->frame_start &&
	       skb->len == length && STT_LEN + length <= segment_room(scratch);
}

INLINE int wrap_in_place(struct __sk_buff *skb, struct scratch *scratch, __u32 headers)
{
	__u32 length = scratch->segment.length, changed = STT_LEN + ETH_HLEN;

	if (scratch->offload.state == CHECKSUM_PARTIAL) {
		/* Ending the offload spoils the frame's start, and the checksum itself is new. */
		changed = MAX(changed + scratch->offload.start + 1, STT_LEN + scratch->inner.headers_end);
		if (skb->len < shortest_to_pull(skb, &scratch->offload))
			changed = length;
		if (grow_in_front(skb, scratch, headers + length))
			return -1;
	} else if (adjust_head(skb, headers + STT_LEN)) {
		return -1;
	}
	return store_behind_headers(skb, scratch, headers, PAYLOAD, changed);
}

/* Makes the skb the frame's next segment. `l4_sum` is as for `transmit_copy`. */
INLINE int build_segment(struct __sk_buff *skb, struct scratch *scratch, __u32 l4_sum)
{
	__u32 headers, place, length;
	struct tcp_header *tcp;

	place = PAYLOAD + scratch->segment.offset;
	length = MIN(scratch->segment.frame_length - scratch->segment.offset, segment_room(scratch));
	scratch->segment.length = length;
	headers = build_segment_headers(scratch, outer_tos(scratch));
	tcp = outer_l4(scratch);
	tcp->checksum = ~fold(sum_words(tcp, TCP_LEN / 4) + l4_sum +
			      (__u32)sum_buffer(scratch, place, l4_sum ? STT_LEN + scratch->inner.l4 : length));
	scratch->segment.offset += length;
	scratch->next_ip_id++;
	count(TX_SEGMENTS, 1);
	if (can_wrap_in_place(skb, scratch, scratch->segment.frame_length - STT_LEN))
		return wrap_in_place(skb, scratch, headers);
	return reset_skb(skb, scratch, outer_family(scratch), headers + length) ||
	       store_behind_headers(skb, scratch, headers, place, length);
}

GLOBAL int send_next_segment(struct __sk_buff *skb, struct scratch *scratch, __u32 as_clone, __u32 l4_sum)
{
	bool is_last;

	if (!scratch)
		return TC_ACT_SHOT;
	if (build_segment(skb, scratch, l4_sum))
		return drop_sent(scratch->tunnel.slot, KERNEL_REFUSED);
	is_last = scratch->segment.offset == scratch->segment.frame_length;
	if (is_last && !as_clone)
		return redirect_to_next_hop(scratch->path.ifindex, &scratch->path.next_hop);
	send_clone(skb, scratch);
	return is_last ? TC_ACT_STOLEN : GO_ON;
}

/* Sends the frame in the buffer, with every checksum finished: a NIC asked to finish the inner one
 * may fill in the outer one instead. The last segment is the skb itself, which keeps the sending
 * socket charged until the whole frame has left.
 *
 * `l4_sum` is the frame's sum from its TCP or UDP header on, or 0 if that is not known.
 */
GLOBAL int transmit_copy(struct __sk_buff *skb, struct scratch *scratch, __u32 length, __u32 l4_sum)
{
	__u32 as_clone;
	bool is_split;

	if (!scratch)
		return TC_ACT_SHOT;
	begin_frame(skb, scratch, length);
	is_split = scratch->segment.frame_length > segment_room(scratch);
	as_clone = must_follow_as_clone(scratch, is_split) || would_block_switch(skb, scratch);
	if (is_split)
		l4_sum = 0;
	for (int segments = 0; segments < MAX_SEGMENTS; segments++) {
		int verdict = send_next_segment(skb, scratch, as_clone, l4_sum);

		if (verdict != GO_ON)
			return verdict;
	}
	return drop_sent(scratch->tunnel.slot, TOO_BIG);
}
