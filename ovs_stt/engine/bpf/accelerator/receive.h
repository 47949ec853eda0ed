/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Checks a received segment, so that its sender gains nothing that plain UDP would not give it. */
#pragma once

#include "accelerator/message.h"
#include "accelerator/rebuild.h"

INLINE bool is_listed(const union address *sender)
{
	struct prefix prefix = { .length = 128 };

	copy_ipv6(prefix.words, sender);
	return bpf_map_lookup_elem(&stta_senders, &prefix);
}

/* Parses the `length` bytes of a frame's head at `place`. Returns a drop reason. */
GLOBAL int read_head(struct scratch *scratch, __u32 place, __u32 length)
{
	const struct accelerated_header *header;
	const struct tcp_header *tcp;
	const struct udphdr *udp;
	struct served_port port;
	const __u32 *kind;

	if (!scratch)
		return KERNEL_REFUSED;
	header = buffer_at(scratch, place);
	udp = (void *)(header + 1);
	scratch->tunnel_headers = tunnel_headers_length((void *)udp, header->kind);
	if (!scratch->tunnel_headers || length < frame_offset(scratch) || udp->dest != header->udp_port ||
	    (header->tag[0] && !is_vlan(header->tag[0])) ||
	    scratch->segment.frame_length > longest_frame(received_family(scratch)))
		return MALFORMED_FRAME;
	port = (struct served_port){ udp->dest, received_family(scratch) };
	kind = bpf_map_lookup_elem(&stta_served, &port);
	if (!kind || *kind != header->kind)
		return NOT_ACCELERATED;
	parse_inner(scratch, place + frame_offset(scratch), length - frame_offset(scratch));
	tcp = inner_l4(scratch, place + frame_offset(scratch));
	if (scratch->inner.protocol != IPPROTO_TCP || tcp->flags & (TCP_SYN | TCP_RST | TCP_URG) ||
	    bpf_ntohs(header->mss) < MIN_PIECE_MSS)
		return BAD_OFFLOAD;
	return NOT_DROPPED;
}

/* The start of a first segment is in the buffer. */
INLINE int take_segment(struct __sk_buff *skb, struct scratch *scratch, __u32 head)
{
	struct segment *segment = &scratch->segment;
	bool is_first = !segment->offset;
	int outcome;

	if (is_first && (outcome = read_head(scratch, PAYLOAD, head)))
		return drop(outcome);
	segment->ifindex = skb->ifindex;
	segment->count = 1;
	scratch->early.count = 0;
	if (segment->length < segment->frame_length) {
		outcome = reassemble(skb, scratch, is_first);
		if (outcome != DELIVER_PIECE)
			return outcome == KEPT ? TC_ACT_STOLEN : drop(outcome);
	}
	if (is_first)
		*stream_head(scratch) = *(struct frame_head *)frame_header(scratch);
	else if ((outcome = read_head(scratch, STREAM_HEAD, sizeof(struct frame_head))))
		return drop(outcome);
	return rebuild(skb, scratch);
}

GLOBAL int receive(struct __sk_buff *skb)
{
	const struct accelerated_header *header;
	struct scratch *scratch;
	bool from_listed;
	__u32 head = 0;
	int reason;

	/* A frame of some VLAN comes again at that VLAN's own device, if the host has one. */
	if (skb->pkt_type != PACKET_HOST || (skb->vlan_present && skb->vlan_tci & VLAN_ID_MASK))
		return TC_ACT_UNSPEC;
	scratch = begin_scratch(skb);
	if (!scratch || load_outer(skb, scratch, ETH_HLEN) ||
	    !bpf_map_lookup_elem(&stta_addresses, &scratch->tunnel.ends.local))
		return TC_ACT_UNSPEC;
	reason = parse_segment(skb, scratch);
	if (reason || !checksum_is_good(skb, scratch))
		return drop(reason ?: BAD_CHECKSUM);
	from_listed = is_listed(&scratch->tunnel.ends.remote);
	if (!scratch->segment.offset) {
		header = (void *)frame_header(scratch);
		head = MIN(scratch->segment.length, sizeof(struct frame_head));
		if (head < STT_LEN || load_payload(skb, scratch, head))
			return drop(MALFORMED_FRAME);
		if (header->version != ACCELERATED_VERSION)
			return drop(BAD_VERSION);
		if (header->kind == MESSAGE)
			return from_listed || unlisted_may_speak(scratch) ? pass_message_up(skb, scratch) : TC_ACT_STOLEN;
	}
	return from_listed ? take_segment(skb, scratch, head) : drop(NOT_ACCELERATED);
}
