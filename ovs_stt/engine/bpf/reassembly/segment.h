/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Reads and checks the outer headers of a received packet. */
#pragma once

#include "common/checksum.h"

/* What becomes of a segment that is not dropped. The numbers continue the drop reasons. */
enum outcome {
	KEPT = DROP_SLOTS,
	FRAGMENTED,
	DELIVER_PIECE,
	COMPLETE,
};

/* With no TCP options, and the few bytes behind them that tell a probe. */
#define USUAL_OUTER_HEADERS 68
#define MAX_OUTER_HEADERS 120

INLINE __u32 received_ip_header_length(struct scratch *scratch)
{
	const struct iphdr *ip = (void *)scratch->buffer + OUTER_IP;

	return ip->version == 4 ? ip->ihl * 4 : IPV6_LEN;
}

INLINE long copy_outer_headers(struct __sk_buff *skb, struct scratch *scratch, __u32 start)
{
	const struct tcp_header *tcp;

	if (!peek(skb, start, scratch->buffer + OUTER_IP, USUAL_OUTER_HEADERS / 4)) {
		tcp = buffer_at(scratch, OUTER_IP + received_ip_header_length(scratch));
		if (received_ip_header_length(scratch) <= IPV6_LEN && tcp_header_length(tcp) == TCP_LEN)
			return 0;
	}
	return load(skb, start, scratch, OUTER_IP, MIN(skb->len - start, MAX_OUTER_HEADERS));
}

/* Copies the outer headers to the buffer and notes the addresses. Fails if no port can own them. */
INLINE int load_outer(struct __sk_buff *skb, struct scratch *scratch, __u32 start)
{
	struct path_key *ends;
	struct ipv6hdr *ip6;
	struct iphdr *ip;

	if (skb->len < start + IPV4_LEN || copy_outer_headers(skb, scratch, start))
		return -1;
	ip = (void *)scratch->buffer + OUTER_IP;
	ip6 = (void *)ip;
	scratch->segment.packet_start = start;
	scratch->segment.loaded = 0;
	scratch->segment.collected = false;
	scratch->tunnel = (struct tunnel){};
	ends = &scratch->tunnel.ends;
	if (ip->version == 4) {
		set_ipv4(&ends->remote, ip->saddr);
		set_ipv4(&ends->local, ip->daddr);
		return 0;
	}
	copy_ipv6(&ends->remote, &ip6->saddr);
	copy_ipv6(&ends->local, &ip6->daddr);
	/* A mapped address would pass for an IPv4 peer. */
	return ip6->version != 6 || skb->len < start + IPV6_LEN || is_ipv4(&ends->remote) ||
	       is_ipv4(&ends->local);
}

/* Fills scratch->segment from the loaded headers. Returns a drop reason, or FRAGMENTED. */
INLINE int parse_segment(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 ip_header, headers, packet_length;
	const struct tcp_header *tcp;
	const struct ipv6hdr *ip6;
	struct segment *segment;
	const struct iphdr *ip;
	__u8 tos;

	segment = &scratch->segment;
	ip = (void *)scratch->buffer + OUTER_IP;
	ip6 = (void *)ip;
	ip_header = received_ip_header_length(scratch);
	if (ip->version == 4) {
		if (ip_header < IPV4_LEN)
			return MALFORMED_SEGMENT;
		if (ip->frag_off & (IP_MORE_FRAGMENTS | IP_FRAGMENT_OFFSET))
			return FRAGMENTED;
		packet_length = bpf_ntohs(ip->tot_len);
		tos = ip->tos;
	} else {
		packet_length = IPV6_LEN + bpf_ntohs(ip6->payload_len);
		tos = ipv6_traffic_class(ip6);
	}
	tcp = buffer_at(scratch, OUTER_IP + ip_header);
	headers = ip_header + tcp_header_length(tcp);
	if (tcp_header_length(tcp) < TCP_LEN || packet_length <= headers ||
	    (segment->packet_start + packet_length > skb->len && !segment->collected))
		return MALFORMED_SEGMENT;
	if (ip->version == 4 && sum_ipv4_header(scratch, OUTER_IP) != 0xffff)
		return BAD_CHECKSUM;

	scratch->tunnel.ends.dst_port = tcp->destination_port;
	segment->payload_start = segment->packet_start + headers;
	segment->length = packet_length - headers;
	segment->offset = bpf_ntohs(tcp->segment_offset);
	segment->frame_length = bpf_ntohs(tcp->frame_length);
	segment->frame_id = tcp->frame_id;
	segment->source_port = tcp->source_port;
	segment->congested = (tos & ECN_MASK) == ECN_CE;
	if (segment->frame_length < STT_LEN + ETH_HLEN ||
	    segment->offset + segment->length > segment->frame_length)
		return MALFORMED_SEGMENT;
	return NOT_DROPPED;
}

/* Makes sure that the first `length` bytes of the payload are in the buffer. */
INLINE long load_payload(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	struct segment *segment = &scratch->segment;
	__u32 loaded = segment->loaded;

	if (length <= loaded)
		return 0;
	segment->loaded = length;
	return load(skb, segment->payload_start + loaded, scratch, PAYLOAD + loaded, length - loaded);
}

INLINE __u64 outer_pseudo_header_sum(struct scratch *scratch, __u32 tcp_length)
{
	return pseudo_header_sum(scratch->buffer + OUTER_IP, is_ipv4(&scratch->tunnel.ends.remote), IPPROTO_TCP,
				 tcp_length);
}

/* With CHECKSUM_COMPLETE, the NIC has summed the packet from its IP header on. */
INLINE bool nic_sum_is_good(struct __sk_buff *skb, struct scratch *scratch, __u32 tcp_length)
{
	const struct segment *segment = &scratch->segment;
	/* A good IPv4 header adds nothing to a sum. */
	__u16 ip_sum = is_ipv4(&scratch->tunnel.ends.remote) ?
			       0 :
			       fold(sum_words(scratch->buffer + OUTER_IP, IPV6_LEN / 4));

	return segment->payload_start + segment->length == skb->len &&
	       fold((__u64)(__u32)bpf_csum_update(skb, 0) + (__u16)~ip_sum +
		    outer_pseudo_header_sum(scratch, tcp_length)) == 0xffff;
}

/* Under "partial" this is the payload's only protection, and it is always the key's. */
INLINE int checksum_is_good(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 ip_header, tcp_header, length, state;
	__u64 sum;

	/* The skb of a segment that came in IP fragments is only the last of them. */
	state = scratch->segment.collected ? CHECKSUM_NONE : scratch->offload.state;
	/* PARTIAL means that GRO has checked it, or that it has not been on a wire. */
	if (state == CHECKSUM_UNNECESSARY || state == CHECKSUM_PARTIAL)
		return true;
	ip_header = received_ip_header_length(scratch);
	tcp_header = scratch->segment.payload_start - scratch->segment.packet_start - ip_header;
	length = scratch->segment.length;
	/* With rx-gro-list, GRO checks each packet and leaves the state and the checksum of the first. */
	if (state == CHECKSUM_COMPLETE && (skb->gso_size || nic_sum_is_good(skb, scratch, tcp_header + length)))
		return true;
	if (load_payload(skb, scratch, length))
		return false;
	sum = outer_pseudo_header_sum(scratch, tcp_header + length);
	sum += tcp_header == TCP_LEN ? sum_words(buffer_at(scratch, OUTER_IP + ip_header), TCP_LEN / 4) :
				       (__u32)sum_buffer(scratch, OUTER_IP + ip_header, tcp_header);
	return fold(sum + (__u32)sum_buffer(scratch, PAYLOAD, length)) == 0xffff;
}
