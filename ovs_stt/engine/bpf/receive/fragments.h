/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Joins the IPv4 fragments that a router made of a segment.
 *
 * Only the first fragment has the ports, so only those that follow it in order are known to be STT.
 * Any other goes on to the host's stack.
 */
#pragma once

#include "reassembly/pending.h"
#include "reassembly/segment.h"

/* A jumbo frame fits. */
#define MAX_FRAGMENTED (5 * CHUNK)
#define LONGEST_TCP_HEADER 60

INLINE struct iphdr *outer_ipv4(struct scratch *scratch)
{
	return (void *)scratch->buffer + OUTER_IP;
}

/* Describes the fragment as a segment of a frame with port 0, which no real frame has. */
INLINE int parse_fragment(struct __sk_buff *skb, struct scratch *scratch, __u32 ifindex)
{
	const struct iphdr *ip = outer_ipv4(scratch);
	struct segment *segment = &scratch->segment;
	__u32 header = ip->ihl * 4, length = bpf_ntohs(ip->tot_len);

	scratch->tunnel.ends.dst_port = 0;
	segment->source_port = 0;
	segment->frame_id = ip->id;
	/* Later fragments must come in where the admitted one did. */
	segment->frame_length = ifindex;
	segment->payload_start = segment->packet_start + header;
	segment->offset = bpf_ntohs(ip->frag_off & IP_FRAGMENT_OFFSET) * 8;
	segment->length = length - header;
	segment->congested = (ip->tos & ECN_MASK) == ECN_CE;
	if (header < IPV4_LEN || length <= header || segment->packet_start + length > skb->len ||
	    segment->offset + segment->length > MAX_FRAGMENTED)
		return MALFORMED_SEGMENT;
	return sum_ipv4_header(scratch, OUTER_IP) == 0xffff ? NOT_DROPPED : BAD_CHECKSUM;
}

GLOBAL int take_first_fragment(struct __sk_buff *skb, struct scratch *scratch)
{
	struct bucket *bucket;
	int reason, index;

	if (!scratch)
		return TC_ACT_SHOT;
	reason = parse_fragment(skb, scratch, scratch->segment.ifindex);
	if (reason || scratch->segment.offset)
		return drop(reason ?: MALFORMED_SEGMENT);
	bucket = lock_bucket(scratch);
	if (!bucket)
		return drop(REASSEMBLY_BUSY);
	index = find_way(bucket, scratch);
	if (index != NO_WAY)
		abandon(way_at(bucket, index), REASSEMBLY_EVICTED);
	index = open_entry(bucket, scratch, JOINING);
	if (claim_memory(bucket, scratch, index, MAX_FRAGMENTED) || hold(skb, scratch, entry_at(bucket, index)))
		abandon(way_at(bucket, index), KERNEL_REFUSED);
	unlock(bucket);
	return TC_ACT_STOLEN;
}

/* Puts the whole packet in the buffer, as if its headers and payload had been loaded from one skb. */
INLINE int fetch_joined(struct scratch *scratch, const struct pending *entry)
{
	struct iphdr *ip = outer_ipv4(scratch);
	__u32 tcp = OUTER_IP + ip->ihl * 4, header;

	ip->tot_len = bpf_htons(ip->ihl * 4 + entry->held_end);
	ip->frag_off = 0;
	ip->tos |= entry->congested ? ECN_CE : 0;
	finish_ipv4_header(scratch, OUTER_IP);
	if (entry->held_end < TCP_LEN || fetch_held(scratch, entry, 0, MIN(entry->held_end, LONGEST_TCP_HEADER), tcp))
		return MALFORMED_SEGMENT;
	header = tcp_header_length(buffer_at(scratch, tcp));
	if (header >= entry->held_end || fetch_held(scratch, entry, header, entry->held_end - header, PAYLOAD))
		return MALFORMED_SEGMENT;
	scratch->segment.loaded = entry->held_end - header;
	scratch->segment.collected = true;
	return COMPLETE;
}

INLINE int append_fragment(struct __sk_buff *skb, struct scratch *scratch, struct way *way, struct pending *entry)
{
	int outcome = KERNEL_REFUSED;

	if (scratch->segment.offset != entry->held_end)
		return scratch->segment.offset < entry->held_end ? OVERLAP : MALFORMED_SEGMENT;
	if (!hold(skb, scratch, entry)) {
		if (outer_ipv4(scratch)->frag_off & IP_MORE_FRAGMENTS)
			return KEPT;
		outcome = fetch_joined(scratch, entry);
	}
	end_entry(way);
	return outcome;
}

/* Returns GO_ON if the fragment completes a segment, and a tc verdict otherwise. */
GLOBAL int take_later_fragment(struct __sk_buff *skb, struct scratch *scratch)
{
	struct bucket *bucket;
	int index, outcome;

	if (!scratch || parse_fragment(skb, scratch, skb->ifindex))
		return TC_ACT_UNSPEC;
	bucket = lock_bucket(scratch);
	if (!bucket)
		return TC_ACT_UNSPEC;
	index = find_way(bucket, scratch);
	if (index == NO_WAY) {
		unlock(bucket);
		return TC_ACT_UNSPEC;
	}
	outcome = append_fragment(skb, scratch, way_at(bucket, index), entry_at(bucket, index));
	unlock(bucket);
	if (outcome == COMPLETE)
		return GO_ON;
	return outcome == KEPT ? TC_ACT_STOLEN : drop(outcome);
}
