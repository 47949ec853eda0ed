/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Tells the kinds of frame apart, and delivers those that are one packet. */
#pragma once

#include "receive/pieces.h"
#include "receive/slow_path.h"

/* A jumbo frame with its headers. The helpers cannot make an skb much longer, so the daemon has to. */
#define MAX_REBUILT_FRAME 9280

enum frame_kind {
	FINISHED,
	/* The TCP or UDP checksum is still to be finished. */
	UNFINISHED,
	/* The same for a packet within the tenant's own UDP tunnel. */
	UNFINISHED_NESTED,
	/* TCP with an MSS: it can be delivered in pieces. */
	DIVISIBLE,
	/* Left to the daemon, which finishes or refuses it. */
	UNUSUAL,
};

/* Reads the start of a frame from the segment at offset 0. */
GLOBAL int classify(struct __sk_buff *skb, struct scratch *scratch)
{
	const struct stt_header *stt;
	const struct tcp_header *tcp;
	const struct inner *inner;
	__u32 head, length;

	if (!scratch || scratch->segment.length < STT_LEN)
		return UNUSUAL;
	stt = frame_header(scratch);
	inner = &scratch->inner;
	head = MIN(scratch->segment.length, sizeof(struct frame_head));
	if (load_payload(skb, scratch, head) || stt->version)
		return UNUSUAL;
	if (!(stt->flags & STT_PARTIAL))
		return FINISHED;
	parse_inner(scratch, FRAME, head - STT_LEN);
	if (inner->protocol != (stt->flags & STT_TCP ? IPPROTO_TCP : IPPROTO_UDP) ||
	    inner->family != (stt->flags & STT_IPV4 ? IPV4 : IPV6))
		return UNUSUAL;
	if (inner->l4 != stt->l4_offset)
		return inner->protocol == IPPROTO_UDP && !stt->mss ? UNFINISHED_NESTED : UNUSUAL;
	if (inner->protocol == IPPROTO_TCP && stt->mss) {
		tcp = inner_l4(scratch, FRAME);
		if (bpf_ntohs(stt->mss) < MIN_PIECE_MSS || tcp->flags & (TCP_SYN | TCP_RST | TCP_URG))
			return UNUSUAL;
		return DIVISIBLE;
	}
	length = length_by_ip_header(scratch, FRAME);
	if (length < inner->headers_end || STT_LEN + length > scratch->segment.frame_length)
		return UNUSUAL;
	if (inner->protocol == IPPROTO_UDP &&
	    bpf_ntohs(((struct udphdr *)inner_l4(scratch, FRAME))->len) != length - inner->l4)
		return UNUSUAL;
	return UNFINISHED;
}

/* Points scratch->inner at a nested TCP or UDP header, if an IP header of `family` stands right before it,
 * and the checksum field holds the seed for exactly the rest of the frame.
 */
INLINE bool find_nested(struct scratch *scratch, __be16 family, __u32 length)
{
	__u32 l4 = frame_header(scratch)->l4_offset, l3 = l4 - ip_length_of(family);
	const __u8 *ip = buffer_at(scratch, FRAME + l3);
	__u8 protocol = ip[family == IPV4 ? __builtin_offsetof(struct iphdr, protocol) :
					    __builtin_offsetof(struct ipv6hdr, nexthdr)];

	if (l4 < scratch->inner.headers_end + ip_length_of(family) || (family == IPV4 ? ip[0] != 0x45 : ip[0] >> 4 != 6))
		return false;
	if ((protocol != IPPROTO_TCP && protocol != IPPROTO_UDP) ||
	    l4 + (protocol == IPPROTO_TCP ? TCP_LEN : UDP_LEN) > length)
		return false;
	scratch->inner.l4 = l4;
	scratch->inner.protocol = protocol;
	return *(__u16 *)buffer_at(scratch, FRAME + l4 + checksum_field(protocol)) ==
	       fold(pseudo_header_sum(ip, family == IPV4, protocol, length - l4));
}

/* Open vSwitch's module takes the flags from the outermost headers, and the L4 offset from the innermost. */
GLOBAL int find_nested_checksum(struct scratch *scratch, __u32 length)
{
	return scratch && (find_nested(scratch, IPV4, length) || find_nested(scratch, IPV6, length));
}

/* Delivers the frame from the buffer, with its congestion mark and checksum. */
INLINE int deliver_rebuilt(struct __sk_buff *skb, struct scratch *scratch, enum frame_kind kind)
{
	__u32 length = scratch->segment.frame_length - STT_LEN;

	if (load_payload(skb, scratch, scratch->segment.length))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	if (scratch->segment.congested) {
		parse_inner(scratch, FRAME, length);
		if (mark_congestion(scratch, FRAME))
			return drop_received(scratch->port.tunnel.slot, CE_NOT_ECT);
	}
	if (kind == UNFINISHED_NESTED && !find_nested_checksum(scratch, length))
		return drop_received(scratch->port.tunnel.slot, BAD_OFFLOAD);
	if (kind == UNFINISHED) {
		/* Senders disagree on the seed, so it is made anew. Padding is left behind. */
		length = length_by_ip_header(scratch, FRAME);
		set_inner_length(scratch, FRAME, length);
	}
	if (kind != FINISHED)
		finish_checksum(scratch, FRAME,
				(__u32)sum_buffer(scratch, FRAME + scratch->inner.l4, length - scratch->inner.l4));
	return deliver_buffer(skb, scratch, length, kind == UNFINISHED);
}

/* Whether a finished frame can go on as it lies in the skb. */
INLINE bool needs_no_change(struct __sk_buff *skb, struct scratch *scratch)
{
	const struct segment *segment = &scratch->segment;

	return !segment->collected && !segment->congested && !skb->gso_size && !skb->vlan_present &&
	       segment->packet_start == ETH_HLEN && segment->payload_start + segment->length == skb->len &&
	       segment->length >= STT_LEN + ETH_HLEN + ip_length_of(skb->protocol) &&
	       *(__be16 *)(scratch->buffer + FRAME + MAC_PAIR_LEN) == skb->protocol;
}

/* Takes the outer headers off. The rest of the frame is neither read nor moved, and a NIC's sum stays true. */
INLINE int deliver_in_place(struct __sk_buff *skb, struct scratch *scratch)
{
	if (adjust_head(skb, -(scratch->segment.payload_start + STT_LEN)) || store(skb, 0, scratch, FRAME, ETH_HLEN) ||
	    restore_tag(skb, frame_header(scratch)))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	if (frame_header(scratch)->flags & STT_VERIFIED)
		vouch_for_checksum(skb, scratch);
	return deliver(skb, scratch, false);
}

/* The frame came in one segment, or has been collected. Its start is in the buffer. */
INLINE int deliver_whole(struct __sk_buff *skb, struct scratch *scratch, enum frame_kind kind)
{
	if (frame_header(scratch)->version)
		return drop(BAD_VERSION);
	scratch->tunnel.key = frame_header(scratch)->key;
	if (!find_port(scratch))
		return drop_stray(scratch);
	if (kind == FINISHED && needs_no_change(skb, scratch))
		return deliver_in_place(skb, scratch);
	if (kind == UNUSUAL ||
	    (scratch->segment.length > MAX_REBUILT_FRAME && (skb->gso_size || scratch->segment.collected)))
		return pass_to_daemon(skb, scratch);
	return deliver_rebuilt(skb, scratch, kind);
}
