/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Makes TCP packets of their own out of one segment of a TCP frame, without waiting for the rest. */
#pragma once

#include "common/inner.h"
#include "common/reshape.h"
#include "reassembly/reassemble.h"

/* With a smaller MSS, one segment would make too many packets. */
#define MIN_PIECE_MSS 128
#define MAX_PIECE_PAYLOAD 9216
#define MAX_PACKETS (65536 / MIN_PIECE_MSS + MAX_SPANS)

/* The part of a frame's TCP payload that is still to be delivered. */
struct piece {
	__u32 position; /* in that payload */
	__u32 place;	/* in the buffer */
	__u32 length;
	__u32 mss;
	/* The next of the spans in scratch->early. */
	__u32 next_early;
	/* As the frame had them. */
	__u32 sequence;
	__u16 ip_id;
	__u8 tcp_flags;
};

/* The place of the frame's headers, while its pieces are delivered. */
INLINE __u32 stream_frame(const struct scratch *scratch)
{
	return STREAM_HEAD + frame_offset(scratch);
}

/* Makes the frame's headers those of a packet with the piece's next `length` bytes. */
GLOBAL int advance_headers(struct scratch *scratch, const struct piece *piece, __u32 length)
{
	struct tcp_header *tcp;
	struct iphdr *ip;
	__u32 end;

	if (!scratch || !piece)
		return 0;
	ip = inner_l3(scratch, stream_frame(scratch));
	tcp = inner_l4(scratch, stream_frame(scratch));
	tcp->sequence = bpf_htonl(piece->sequence + piece->position);
	tcp->flags = piece->tcp_flags;
	if (piece->position)
		tcp->flags &= ~TCP_CWR;
	end = frame_offset(scratch) + scratch->inner.headers_end + piece->position + length;
	if (end != scratch->segment.frame_length)
		tcp->flags &= ~(TCP_PSH | TCP_FIN);
	if (scratch->inner.family == IPV4)
		ip->id = bpf_htons(piece->ip_id + piece->position / piece->mss);
	return set_inner_length(scratch, stream_frame(scratch), scratch->inner.headers_end + length);
}

/* Makes the piece the next span that came before the first segment, and says whether there is one. */
INLINE bool take_early_span(struct scratch *scratch, struct piece *piece)
{
	const struct span *span = span_at(&scratch->early, piece->next_early);

	if (piece->next_early >= scratch->early.count)
		return false;
	piece->next_early++;
	piece->position = span->start - frame_offset(scratch) - scratch->inner.headers_end;
	piece->place = PAYLOAD + span->start;
	piece->length = span->end - span->start;
	return true;
}

/* Describes the segment in hand, whose frame has been parsed. Says whether there is anything to deliver. */
INLINE bool begin_piece(struct scratch *scratch, struct piece *piece, __u32 mss)
{
	const struct tcp_header *tcp = inner_l4(scratch, stream_frame(scratch));
	const struct segment *segment = &scratch->segment;
	__u32 headers = frame_offset(scratch) + scratch->inner.headers_end;
	__u32 skipped = segment->offset ? 0 : headers;

	piece->position = segment->offset + skipped - headers;
	piece->place = PAYLOAD + skipped;
	piece->length = segment->length - skipped;
	piece->mss = mss;
	piece->sequence = bpf_ntohl(tcp->sequence);
	piece->ip_id = bpf_ntohs(((struct iphdr *)inner_l3(scratch, stream_frame(scratch)))->id);
	piece->tcp_flags = tcp->flags;
	/* Bare headers would pass for a duplicate ACK. */
	return piece->length || segment->length == segment->frame_length || take_early_span(scratch, piece);
}

/* Finishes the headers for the piece's next packet, and moves past its payload. Returns that one's length. */
INLINE __u32 take_packet(struct scratch *scratch, struct piece *piece)
{
	__u32 length = MIN(piece->length, MIN(piece->mss, MAX_PIECE_PAYLOAD));
	__u32 frame = stream_frame(scratch), l4 = scratch->inner.l4;

	advance_headers(scratch, piece, length);
	finish_checksum(scratch, frame,
			(__u64)sum_buffer(scratch, frame + l4, scratch->inner.headers_end - l4) +
				sum_buffer(scratch, piece->place, length));
	piece->position += length;
	piece->place += length;
	piece->length -= length;
	return length;
}

INLINE bool can_stay_gso(struct __sk_buff *skb, const struct scratch *scratch, const struct piece *piece)
{
	/* The kernel drops a GSO packet that makes only one segment. */
	if (!skb->gso_size || piece->length <= MAX(MIN(skb->gso_size, piece->mss), BORROWED_PAYLOAD))
		return false;
	if (scratch->segment.collected || scratch->segment.payload_start + scratch->segment.length != skb->len)
		return false;
	/* Some drivers' LRO gives a packet no GSO type, and then the kernel refuses to move its headers. */
	return scratch->offload.state == CHECKSUM_PARTIAL || !adjust_head(skb, 0);
}

/* Makes the skb a packet of the tenant's: the piece's headers take the place of the segment's. */
INLINE int replace_headers(struct __sk_buff *skb, struct scratch *scratch, const struct piece *piece)
{
	__u32 ip_options = scratch->inner.l4 - ETH_HLEN - ip_length_of(scratch->inner.family);
	__u32 headers = scratch->inner.headers_end, old_headers = skb->len - piece->length;

	/* A first segment loses enough to take the old checksum offload with it. */
	if (!scratch->segment.offset && skb->protocol == scratch->inner.family && !ip_options && !skb->vlan_present) {
		if (adjust_behind_ip(skb, headers - old_headers))
			return -1;
	} else {
		if (load(skb, old_headers, scratch, stream_frame(scratch) + headers, BORROWED_PAYLOAD) ||
		    swap_headers(skb, old_headers, headers, scratch->inner.family, ip_options))
			return -1;
		headers += BORROWED_PAYLOAD;
	}
	return ensure_transport_offset(skb, scratch->inner.l4) || store(skb, 0, scratch, stream_frame(scratch), headers);
}

/* While the first packet of an rx-gro-list chain has its full length, kernels from before 2026 cut the chain
 * back into its members, each with its old outer headers.
 */
INLINE int break_gro_list(struct __sk_buff *skb, const struct scratch *scratch)
{
	return has_frag_list(skb) && bpf_skb_pull_data(skb, scratch->inner.headers_end + skb->gso_size + 1);
}

/* Makes the skb a TCP GSO packet of the tenant's, which the kernel can cut at the piece's MSS or less. */
INLINE int make_gso_packet(struct __sk_buff *skb, struct scratch *scratch, const struct piece *piece)
{
	bool may_be_gro_list = scratch->offload.state != CHECKSUM_PARTIAL;

	advance_headers(scratch, piece, piece->length);
	if (replace_headers(skb, scratch, piece) || (may_be_gro_list && break_gro_list(skb, scratch)))
		return -1;
	if (skb->gso_size > piece->mss)
		return limit_gso_size(skb, piece->mss);
	/* A later piece's payload has not moved. */
	return (!scratch->segment.offset || may_be_gro_list) && keep_segmentable(skb, scratch->inner.headers_end);
}
