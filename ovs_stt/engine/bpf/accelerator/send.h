/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Sends a tenant's TCP frame as STT, behind the headers that the real tunnel has built for it. */
#pragma once

#include "accelerator/tables.h"
#include "common/inner.h"
#include "common/outer.h"
#include "common/reshape.h"

#define MAX_SEGMENTS 64
/* Where the frame's own headers wait in the buffer, until the tunnel's are known. */
#define ORIGINAL (STREAM_HEAD + STT_LEN)
#define LONGEST_INNER_HEADERS (ETH_HLEN + IPV6_LEN + 60)
/* The least that the receiver takes. */
#define SMALLEST_MSS 128

/* How the tunnel's packet was about to leave. Its UDP and tunnel headers are at FRAME in the buffer. */
struct departure {
	struct usage usage;
	__u32 proved_size;
	__u32 mark;
	__u32 priority;
	__u32 tc_index;
	/* The device whose egress one of our segments reaches next, or 0. */
	__u32 segment_due_at;
};

INLINE bool has_good_checksums(struct __sk_buff *skb, struct scratch *scratch)
{
	const struct inner *inner = &scratch->inner;
	__u32 length = skb->len - inner->l4;

	return (inner->family == IPV6 || sum_ipv4_header(scratch, ORIGINAL + ETH_HLEN) == 0xffff) &&
	       !load(skb, inner->l4, scratch, FRAME, length) &&
	       fold(pseudo_header_sum(inner_l3(scratch, ORIGINAL), inner->family == IPV4, IPPROTO_TCP, length) +
		    (__u32)sum_buffer(scratch, FRAME, length)) == 0xffff;
}

/* Parses the frame, and says whether the receiver would make the same TCP packets of it as the kernel. */
GLOBAL int can_describe(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 head = MIN(skb->len, LONGEST_INNER_HEADERS);
	const struct tcp_header *tcp;
	const struct inner *inner;

	if (!scratch || load(skb, 0, scratch, ORIGINAL, head))
		return false;
	parse_inner(scratch, ORIGINAL, head);
	inner = &scratch->inner;
	tcp = inner_l4(scratch, ORIGINAL);
	if (inner->protocol != IPPROTO_TCP || inner->family != skb->protocol ||
	    tcp->flags & (TCP_SYN | TCP_RST | TCP_URG))
		return false;
	/* The receiver depends on GRO to find the TCP header, and that stops at IPv4 options. */
	if (inner->l4 != ETH_HLEN + ip_length_of(inner->family))
		return false;
	if (skb->gso_size ? skb->gso_size < SMALLEST_MSS || skb->len <= inner->headers_end + skb->gso_size :
			    skb->len != length_by_ip_header(scratch, ORIGINAL))
		return false;
	if (scratch->offload.state == CHECKSUM_PARTIAL)
		return scratch->offload.start == inner->l4 && scratch->offload.field == checksum_field(IPPROTO_TCP);
	/* The receiver makes the checksums anew, which must not mend a damaged packet. */
	return !skb->gso_size && has_good_checksums(skb, scratch);
}

/* Writes the link, IP and TCP headers of scratch->segment, and returns their length. */
INLINE __u32 build_headers(struct scratch *scratch, const struct departure *departure)
{
	__u32 length = build_segment_headers(scratch, departure->usage.tos);
	struct tcp_header *tcp = outer_l4(scratch);

	__builtin_memcpy(scratch->buffer + OUTER, departure->usage.key.macs, MAC_PAIR_LEN);
	tcp->window = ACCELERATOR_WINDOW;
	return length;
}

INLINE int send_tso(struct __sk_buff *skb, struct scratch *scratch, struct departure *departure)
{
	__u32 inner = scratch->inner.headers_end, front = frame_offset(scratch) + inner, outer, segments;

	scratch->segment.length = scratch->segment.frame_length;
	outer = build_headers(scratch, departure);
	if (swap_headers(skb, inner, outer + front, outer_family(scratch), 0) || keep_segmentable(skb, outer) ||
	    store_behind_headers(skb, scratch, outer, PAYLOAD, front + BORROWED_PAYLOAD))
		return drop(KERNEL_REFUSED);
	segments = (scratch->segment.length + skb->gso_size - 1) / MAX(skb->gso_size, 1);
	scratch->next_ip_id += segments;
	departure->segment_due_at = departure->usage.key.ifindex;
	return bpf_redirect(departure->usage.key.ifindex, 0);
}

/* The last segment is the skb itself, which keeps the sending socket charged until the frame has left. */
GLOBAL int send_next_copy(struct __sk_buff *skb, struct scratch *scratch, struct departure *departure)
{
	struct segment *segment;
	struct tcp_header *tcp;
	__u32 headers, place;

	if (!scratch || !departure)
		return TC_ACT_SHOT;
	segment = &scratch->segment;
	place = PAYLOAD + segment->offset;
	segment->length = MIN(segment->frame_length - segment->offset, departure->proved_size);
	headers = build_headers(scratch, departure);
	tcp = outer_l4(scratch);
	tcp->checksum = ~fold(sum_words(tcp, TCP_LEN / 4) + (__u32)sum_buffer(scratch, place, segment->length));
	if (reset_skb(skb, scratch, outer_family(scratch), headers + segment->length) ||
	    store_behind_headers(skb, scratch, headers, place, segment->length))
		return drop(KERNEL_REFUSED);
	scratch->next_ip_id++;
	segment->offset += segment->length;
	departure->segment_due_at = departure->usage.key.ifindex;
	if (segment->offset == segment->frame_length)
		return bpf_redirect(departure->usage.key.ifindex, 0);
	bpf_clone_redirect(skb, departure->usage.key.ifindex, 0);
	return GO_ON;
}

INLINE void write_frame_header(struct __sk_buff *skb, struct scratch *scratch, const struct peer *peer)
{
	const struct inner *inner = &scratch->inner;

	*(struct accelerated_header *)frame_header(scratch) = (struct accelerated_header){
		.version = ACCELERATED_VERSION,
		.flags = STT_PARTIAL | STT_TCP | (inner->family == IPV4 ? STT_IPV4 : 0),
		.l4_offset = inner->l4,
		.kind = peer->kind,
		/* A frame that is one packet can stay one. */
		.mss = bpf_htons(skb->gso_size ?: MAX(skb->len - inner->headers_end, SMALLEST_MSS)),
		.tag = { scratch->tag_protocol, scratch->tag_protocol ? bpf_htons(scratch->tag) : 0 },
		.udp_port = peer->udp_port,
	};
}

/* Whether the frame is neither too long, nor cut so small that its headers take several segments. */
INLINE bool fits_segments(const struct scratch *scratch, __u32 length, __u32 segment_size, __be16 family)
{
	return frame_offset(scratch) + length <= longest_frame(family) &&
	       frame_offset(scratch) + scratch->inner.headers_end <= segment_size;
}

GLOBAL int send(struct __sk_buff *skb, struct scratch *scratch, struct departure *departure, __u32 slot)
{
	const struct lease_key *key;
	__u32 frame, length = skb->len;

	if (!scratch || !departure)
		return TC_ACT_SHOT;
	key = &departure->usage.key;
	frame = PAYLOAD + frame_offset(scratch);
	if (load(skb, 0, scratch, frame, skb->gso_size ? scratch->inner.headers_end + BORROWED_PAYLOAD : length))
		return drop(KERNEL_REFUSED);
	write_frame_header(skb, scratch, &key->peer);
	set_inner_length(scratch, frame, length);
	/* The receiver joins no IP fragments. */
	scratch->tunnel = (struct tunnel){ .ends = { .remote = key->peer.remote, .dst_port = ACCELERATOR_PORT },
					   .flags = DONT_FRAGMENT,
					   .ttl = departure->usage.ttl };
	scratch->path.source = key->local;
	scratch->segment.source_port = bpf_htons(ACCELERATOR_FIRST_PORT + slot);
	scratch->segment.frame_id = next_frame_id(scratch);
	scratch->segment.frame_length = frame_offset(scratch) + length;
	scratch->segment.offset = 0;
	skb->mark = departure->mark;
	skb->priority = departure->priority;
	skb->tc_index = departure->tc_index;
	if (skb->gso_size)
		return send_tso(skb, scratch, departure);
	FOR_AT_MOST(segments, MAX_SEGMENTS) {
		int verdict = send_next_copy(skb, scratch, departure);

		if (verdict != GO_ON)
			return verdict;
	}
	return drop(TOO_BIG);
}
