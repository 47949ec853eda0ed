/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Delivers a piece of a TCP frame to its port. */
#pragma once

#include "reassembly/piece.h"
#include "receive/deliver.h"

/* CHECKSUM_COMPLETE cannot be cleared on a GSO packet. This gives it the sum that a good checksum would. */
INLINE void set_complete_sum(struct __sk_buff *skb, struct scratch *scratch)
{
	const __u16 *seed = inner_l4(scratch, stream_frame(scratch)) + checksum_field(IPPROTO_TCP);
	__u64 ip_sum = scratch->inner.family == IPV6 ? sum_words(inner_l3(scratch, stream_frame(scratch)), IPV6_LEN / 4) : 0;

	bpf_csum_update(skb, fold(ip_sum + (__u16)~*seed + (__u32)~bpf_csum_update(skb, 0)));
}

/* The payload stays where it is, and its checksum is left to whoever segments it. */
INLINE int deliver_gso(struct __sk_buff *skb, struct scratch *scratch, const struct piece *piece)
{
	if (make_gso_packet(skb, scratch, piece) || restore_tag(skb, &stream_head(scratch)->stt))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	if (scratch->offload.state == CHECKSUM_COMPLETE)
		set_complete_sum(skb, scratch);
	else
		vouch_for_checksum(skb, scratch);
	return deliver(skb, scratch, false);
}

/* Makes the skb the piece's next packet, from the payload in the buffer. */
INLINE int build_packet(struct __sk_buff *skb, struct scratch *scratch, struct piece *piece)
{
	__u32 headers = scratch->inner.headers_end, place = piece->place, length = take_packet(scratch, piece);

	if (reset_skb(skb, scratch, scratch->inner.family, headers + length) ||
	    store(skb, 0, scratch, stream_frame(scratch), headers) || store(skb, headers, scratch, place, length) ||
	    restore_tag(skb, &stream_head(scratch)->stt))
		return -1;
	vouch_for_checksum(skb, scratch);
	return 0;
}

GLOBAL int deliver_next_copy(struct __sk_buff *skb, struct scratch *scratch, struct piece *piece)
{
	if (!scratch || !piece)
		return TC_ACT_SHOT;
	if (build_packet(skb, scratch, piece))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	if (!piece->length && !take_early_span(scratch, piece))
		return deliver(skb, scratch, false);
	deliver(skb, scratch, true);
	return GO_ON;
}

INLINE int deliver_copies(struct __sk_buff *skb, struct scratch *scratch, struct piece *piece)
{
	FOR_AT_MOST(packets, MAX_PACKETS) {
		int verdict = deliver_next_copy(skb, scratch, piece);

		if (verdict != GO_ON)
			return verdict;
	}
	return drop(TOO_BIG);
}

/* A sender's MSS can be too large for the port: Open vSwitch before 3.3 takes no account of TCP
 * options when it makes one up.
 */
INLINE __u32 usable_mss(struct scratch *scratch)
{
	__u32 mss = bpf_ntohs(stream_head(scratch)->stt.mss), headers = scratch->inner.headers_end - ETH_HLEN;

	return scratch->port.mtu >= headers + MIN_PIECE_MSS ? MIN(mss, scratch->port.mtu - headers) : mss;
}

/* The frame's headers are at STREAM_HEAD. */
GLOBAL int deliver_piece(struct __sk_buff *skb, struct scratch *scratch)
{
	const struct segment *segment;
	struct piece piece = {};

	if (!scratch)
		return TC_ACT_SHOT;
	segment = &scratch->segment;
	scratch->tunnel.key = stream_head(scratch)->stt.key;
	if (!find_port(scratch))
		return drop_stray(scratch);
	parse_inner(scratch, stream_frame(scratch), sizeof(stream_head(scratch)->inner));
	if (segment->congested && mark_congestion(scratch, stream_frame(scratch)))
		return drop_received(scratch->port.tunnel.slot, CE_NOT_ECT);

	if (!begin_piece(scratch, &piece, usable_mss(scratch)))
		return TC_ACT_STOLEN;
	if (can_stay_gso(skb, scratch, &piece))
		return deliver_gso(skb, scratch, &piece);
	if (load_payload(skb, scratch, segment->length))
		return drop(KERNEL_REFUSED);
	return deliver_copies(skb, scratch, &piece);
}
