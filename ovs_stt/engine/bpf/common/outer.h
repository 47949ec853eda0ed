/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Builds outer headers at the start of the buffer. */
#pragma once

#include "common/checksum.h"

struct ip_fields {
	const union address *source;
	const union address *destination;
	__u8 protocol;
	__u8 tos;
	__u8 ttl;
	bool dont_fragment;
};

INLINE __be16 outer_family(const struct scratch *scratch)
{
	return is_ipv4(&scratch->tunnel.ends.remote) ? IPV4 : IPV6;
}

INLINE __u32 outer_ip_length(const struct scratch *scratch)
{
	return ip_length_of(outer_family(scratch));
}

INLINE void *outer_l4(struct scratch *scratch)
{
	return scratch->buffer + OUTER_IP + outer_ip_length(scratch);
}

INLINE void build_ipv4(struct scratch *scratch, const struct ip_fields *fields, __u32 l4_length)
{
	struct iphdr *ip = (void *)scratch->buffer + OUTER_IP;

	*ip = (struct iphdr){
		.version = 4,
		.ihl = IPV4_LEN / 4,
		.tos = fields->tos,
		.tot_len = bpf_htons(IPV4_LEN + l4_length),
		.id = bpf_htons(scratch->next_ip_id),
		.frag_off = fields->dont_fragment ? IP_DONT_FRAGMENT : 0,
		.ttl = fields->ttl,
		.protocol = fields->protocol,
		.saddr = fields->source->words[3],
		.daddr = fields->destination->words[3],
	};
	ip->check = ~fold(sum_words(ip, IPV4_LEN / 4));
}

INLINE void build_ipv6(struct scratch *scratch, const struct ip_fields *fields, __u32 l4_length)
{
	struct ipv6hdr *ip = (void *)scratch->buffer + OUTER_IP;

	*(__be32 *)ip = bpf_htonl(6 << 28 | fields->tos << 20);
	ip->payload_len = bpf_htons(l4_length);
	ip->nexthdr = fields->protocol;
	ip->hop_limit = fields->ttl;
	copy_ipv6(&ip->saddr, fields->source);
	copy_ipv6(&ip->daddr, fields->destination);
}

/* Writes the IP header, and an Ethernet header whose addresses are still zero. */
INLINE void build_ip(struct scratch *scratch, const struct ip_fields *fields, __u32 l4_length)
{
	__u64 *ethernet = (void *)scratch->buffer + OUTER - 2;

	ethernet[0] = ethernet[1] = 0;
	*(__be16 *)(scratch->buffer + OUTER + MAC_PAIR_LEN) = outer_family(scratch);
	if (outer_family(scratch) == IPV4)
		build_ipv4(scratch, fields, l4_length);
	else
		build_ipv6(scratch, fields, l4_length);
}

/* The CPU's number fills the low bits, so CPUs share no counter and never repeat each other. */
INLINE __be32 next_frame_id(struct scratch *scratch)
{
	if (!scratch->next_frame_id) {
		scratch->next_frame_id = bpf_get_prandom_u32() << scratch->settings.cpu_bits;
		scratch->next_ip_id = bpf_get_prandom_u32();
	}
	scratch->next_frame_id += 1 << scratch->settings.cpu_bits;
	return bpf_htonl(scratch->next_frame_id | bpf_get_smp_processor_id());
}

INLINE __u8 outer_tos(const struct scratch *scratch)
{
	__u8 dscp = scratch->tunnel.flags & INHERIT_TOS ? scratch->inner.tos : scratch->tunnel.tos;
	__u8 ecn = scratch->inner.tos & ECN_MASK;

	return (dscp & ~ECN_MASK) | (ecn == ECN_CE ? ECN_ECT0 : ecn);
}

/* Writes the headers of scratch->segment, with a seeded checksum, and returns their length. */
INLINE int build_segment_headers(struct scratch *scratch, __u32 tos)
{
	const struct segment *segment;
	struct ip_fields fields;
	struct tcp_header *tcp;

	segment = &scratch->segment;
	fields = (struct ip_fields){
		.source = &scratch->path.source,
		.destination = &scratch->tunnel.ends.remote,
		.protocol = IPPROTO_TCP,
		.tos = tos,
		.ttl = scratch->tunnel.flags & INHERIT_TTL ? scratch->inner.ttl : scratch->tunnel.ttl,
		.dont_fragment = scratch->tunnel.flags & DONT_FRAGMENT,
	};
	build_ip(scratch, &fields, TCP_LEN + segment->length);
	tcp = outer_l4(scratch);
	*tcp = (struct tcp_header){
		.source_port = segment->source_port,
		.destination_port = scratch->tunnel.ends.dst_port,
		.frame_length = bpf_htons(segment->frame_length),
		.segment_offset = bpf_htons(segment->offset),
		.frame_id = segment->frame_id,
		.data_offset = TCP_LEN / 4 << 4,
		.flags = TCP_ACK | (segment->offset + segment->length == segment->frame_length ? TCP_PSH : 0),
		.window = 0xffff,
		.checksum = fold(pseudo_header_sum(scratch->buffer + OUTER_IP, outer_family(scratch) == IPV4,
						   IPPROTO_TCP, TCP_LEN + segment->length)),
	};
	return ETH_HLEN + outer_ip_length(scratch) + TCP_LEN;
}

/* Writes a segment's headers and payload to the skb in one go. Overwrites what precedes `place`. */
INLINE int store_behind_headers(struct __sk_buff *skb, struct scratch *scratch, __u32 headers, __u32 place,
				__u32 length)
{
	struct longest_headers {
		__u64 words[(ETH_HLEN + IPV6_LEN + TCP_LEN + 7) / 8];
	};
	__u32 front = sizeof(struct longest_headers);

	*(struct longest_headers *)buffer_at(scratch, place - front) =
		*(struct longest_headers *)buffer_at(scratch, OUTER + headers - front);
	return store(skb, 0, scratch, place - headers, headers + length);
}
