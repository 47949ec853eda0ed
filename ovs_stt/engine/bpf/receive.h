/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Decides what becomes of a received segment. */
#pragma once

#include "admit.h"
#include "outer.h"
#include "pieces.h"
#include "probe.h"
#include "upcall.h"

/* A frame cut finer than this could need more spans than an entry has. */
#define MIN_BUFFERED_SEGMENT 512

/* Whether the frame header describes the inner headers as they are. */
INLINE bool offload_agrees(struct work *work)
{
	const struct stt_header *stt = frame_header(work);
	const struct inner *inner = &work->inner;

	return inner->protocol == (stt->flags & STT_TCP ? IPPROTO_TCP : IPPROTO_UDP) &&
	       inner->family == (stt->flags & STT_IPV4 ? IPV4 : IPV6) && inner->l4 == stt->l4_offset;
}

/* Reads the start of a frame from its first segment. Whatever is unusual is left to the daemon. */
GLOBAL int choose_mode(struct __sk_buff *skb, struct work *work)
{
	const struct tcp_header *tcp;
	const struct stt_header *stt;
	__u32 head, length;

	if (!work || work->segment.offset || work->segment.length < STT_LEN)
		return BY_DAEMON;
	stt = frame_header(work);
	head = MIN(work->segment.length, sizeof(struct frame_head));
	if (load_payload(skb, work, head) || stt->version)
		return BY_DAEMON;
	if (!(stt->flags & STT_PARTIAL))
		return BUFFERED;
	parse_inner(work, FRAME, head - STT_LEN);
	if (!offload_agrees(work))
		return BY_DAEMON;
	if (work->inner.protocol == IPPROTO_TCP && stt->mss) {
		tcp = inner_l4(work, FRAME);
		if (bpf_ntohs(stt->mss) < MIN_PIECE_MSS || tcp->flags & (TCP_SYN | TCP_RST | TCP_URG))
			return BY_DAEMON;
		return IN_PIECES;
	}
	length = length_by_ip_header(work, FRAME);
	if (length < work->inner.headers_end || STT_LEN + length > work->segment.frame_length)
		return BY_DAEMON;
	if (work->inner.protocol == IPPROTO_UDP &&
	    bpf_ntohs(((struct udphdr *)inner_l4(work, FRAME))->len) != length - work->inner.l4)
		return BY_DAEMON;
	return BUFFERED;
}

/* How to treat a frame whose first segment to arrive is this one. */
INLINE enum mode opening_mode(const struct segment *segment, enum mode mode)
{
	if (mode == IN_PIECES)
		return mode;
	if (segment->frame_length > MAX_BUFFERED)
		return BY_DAEMON;
	/* GRO may hold the start of a frame while it lets the end pass, so this order is ordinary. */
	if (segment->offset >= MIN_BUFFERED_SEGMENT && segment->offset + segment->length == segment->frame_length)
		return BUFFERED;
	return segment->length >= MIN_BUFFERED_SEGMENT ? mode : BY_DAEMON;
}

/* The whole frame is in the buffer. */
INLINE int deliver_frame(struct __sk_buff *skb, struct work *work)
{
	__u32 length;
	bool partial;

	length = work->segment.frame_length - STT_LEN;
	partial = frame_header(work)->flags & STT_PARTIAL;
	work->tunnel.key = frame_header(work)->key;
	if (!find_port(work))
		return drop_stray(work);
	if (partial || work->segment.congested)
		parse_inner(work, FRAME, length);
	if (work->segment.congested && mark_congestion(work, FRAME))
		return drop_received(work->port.tunnel.slot, CE_NOT_ECT);
	if (partial) {
		/* Senders disagree on the seed, so it is made anew. Padding is left behind. */
		length = length_by_ip_header(work, FRAME);
		set_inner_length(work, FRAME, length);
		finish_checksum(work, FRAME,
				(__u32)sum_buffer(work, FRAME + work->inner.l4, length - work->inner.l4));
	}
	return deliver_buffer(skb, work, length, partial);
}

/* Whether the frame came in one segment and can go on as it lies there. Its start is in the buffer. */
INLINE bool needs_no_change(struct __sk_buff *skb, struct work *work)
{
	const struct segment *segment = &work->segment;

	return !(frame_header(work)->flags & STT_PARTIAL) && !segment->collected && !segment->congested &&
	       !skb->gso_size && !skb->vlan_present && work->offload.state != CHECKSUM_COMPLETE &&
	       segment->packet_start == ETH_HLEN && segment->payload_start + segment->length == skb->len &&
	       segment->length >= STT_LEN + ETH_HLEN + ip_length_of(skb->protocol) &&
	       *(__be16 *)(work->buffer + FRAME + MAC_PAIR_LEN) == skb->protocol;
}

/* Takes the outer headers off. The rest of the frame is neither read nor moved. */
INLINE int deliver_in_place(struct __sk_buff *skb, struct work *work)
{
	work->tunnel.key = frame_header(work)->key;
	if (!find_port(work))
		return drop_stray(work);
	if (adjust_head(skb, -(work->segment.payload_start + STT_LEN)) || store(skb, 0, work, FRAME, ETH_HLEN) ||
	    restore_tag(skb, frame_header(work)))
		return drop_received(work->port.tunnel.slot, KERNEL_REFUSED);
	return deliver(skb, work, false);
}

/* The frame came in one segment, or has been collected. */
INLINE int take_whole(struct __sk_buff *skb, struct work *work, enum mode mode)
{
	if (mode == IN_PIECES) {
		*stream_head(work) = *(struct frame_head *)frame_header(work);
		return DELIVER_PIECE;
	}
	if (frame_header(work)->version)
		return BAD_VERSION;
	/* GRO may have merged more than one packet can be cut down to. */
	if (mode == BY_DAEMON || (skb->gso_size && work->segment.length > MAX_BUFFERED))
		return PASS_TO_DAEMON;
	if (needs_no_change(skb, work))
		return DELIVER_IN_PLACE;
	return load_payload(skb, work, work->segment.length) ? KERNEL_REFUSED : DELIVER_FRAME;
}

/* Makes the skb the one segment that the collected frame could have been. */
INLINE int pack_collected(struct __sk_buff *skb, struct work *work)
{
	__u32 headers;

	work->path.source = work->tunnel.ends.remote;
	work->last.path_generation = 0;
	work->tunnel = (struct tunnel){ .ends = { .remote = work->tunnel.ends.local,
						  .dst_port = work->tunnel.ends.dst_port } };
	headers = build_segment_headers(work, work->segment.congested ? ECN_CE : 0);
	work->segment.packet_start = ETH_HLEN;
	return recycle(skb, work, outer_family(work), headers + work->segment.length) ||
	       store_behind_headers(skb, work, headers, PAYLOAD, work->segment.length);
}

GLOBAL int pass_to_daemon(struct __sk_buff *skb, struct work *work, __u32 segments)
{
	struct sender_key key;
	struct sender *sender;

	if (!work)
		return TC_ACT_SHOT;
	key = sender_key(work);
	sender = bpf_map_lookup_elem(&stt_senders, &key);
	if (!sender || !spend(&sender->slow_path, SLOW_SEGMENTS_PER_SECOND, SLOW_SEGMENT_BURST))
		return drop(SLOW_PATH_FULL);
	count(SLOW_PATH_SEGMENTS, segments);
	if (work->segment.collected && pack_collected(skb, work))
		return drop(KERNEL_REFUSED);
	return upcall(skb, work, SLOW_SEGMENT, work->segment.packet_start);
}

INLINE int take_segment(struct __sk_buff *skb, struct work *work)
{
	const struct segment *segment = &work->segment;
	__u32 segments = skb->gso_size ? (segment->length + skb->gso_size - 1) / skb->gso_size : 1;
	int outcome = COLLECTED;

	count(RX_SEGMENTS, segments);
	if (segment->length < segment->frame_length)
		outcome = reassemble(skb, work, opening_mode(segment, choose_mode(skb, work)));
	if (outcome == COLLECTED)
		outcome = take_whole(skb, work, choose_mode(skb, work));

	switch (outcome) {
	case DELIVER_PIECE:
		return deliver_piece(skb, work);
	case DELIVER_FRAME:
		return deliver_frame(skb, work);
	case DELIVER_IN_PLACE:
		return deliver_in_place(skb, work);
	case KEPT:
		return TC_ACT_STOLEN;
	case PASS_TO_DAEMON:
		return pass_to_daemon(skb, work, segments);
	default:
		return drop(outcome);
	}
}

INLINE int meet_sender(struct __sk_buff *skb, struct work *work)
{
	if (some_port_may_listen(work))
		return ask_daemon(skb, work, NEW_SENDER, work->segment.packet_start);
	if (!work->segment.offset && work->segment.length >= STT_LEN && !load_payload(skb, work, STT_LEN)) {
		work->tunnel.key = frame_header(work)->key;
		note_stray(&work->tunnel);
	}
	return drop(UNKNOWN_SENDER);
}

/* The outer headers are loaded, and name a TCP port of ours. `ifindex` is where the packet came in. */
GLOBAL int receive(struct __sk_buff *skb, struct work *work, __u32 ifindex)
{
	int reason;
	bool known;

	if (!work)
		return TC_ACT_SHOT;
	work->segment.ifindex = ifindex;
	reason = sender_verdict(work);
	known = reason != NO_VERDICT;
	if (!known && !is_for_this_host(work))
		return TC_ACT_UNSPEC;
	if (!known && !is_allowed(work))
		return drop(NOT_ALLOWED);
	if (known && reason)
		return drop(reason);
	reason = parse_segment(skb, work);
	if (reason == MALFORMED_SEGMENT && is_probe(skb, work))
		return known ? answer_probe(skb, work) : meet_sender(skb, work);
	if (reason)
		return drop(reason);
	/* The daemon only ever gets checked segments. */
	if (!work->retried && !checksum_is_good(skb, work))
		return drop(BAD_CHECKSUM);
	return known ? take_segment(skb, work) : meet_sender(skb, work);
}
