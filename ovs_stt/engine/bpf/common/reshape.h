/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Turns the skb in hand into another packet.
 *
 * eBPF can set neither skb->protocol nor the start of an offloaded checksum. Two side effects serve
 * instead: popping a VLAN tag reads the protocol from the packet, and pulling the head of the packet
 * past the checksum's start makes the kernel forget the offload.
 */
#pragma once

#include "common/scratch.h"

/* bpf_skb_adjust_room moves at most this much, and leaves room for an IP header. */
#define ROOM_STEP 4095
#define ROOM_STEPS 17
#define ROOM_MINIMUM (ETH_HLEN + IPV6_LEN)
/* Behind the transport header of any outer packet: the tail cannot be cut in front of that. */
#define PAST_TRANSPORT_HEADER 80
/* Headers alone are too short for a pull past the checksum's start. */
#define BORROWED_PAYLOAD 40
/* Lowering the segment size takes this much headroom at a time. */
#define GSO_STEP 1024

INLINE long adjust_head(struct __sk_buff *skb, __s32 change)
{
	return bpf_skb_adjust_room(skb, change, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO);
}

/* Pushes a tag into the packet and pops it again, which makes the kernel take `family` for its protocol. */
INLINE int push_and_pop_tag(struct __sk_buff *skb, __be16 family)
{
	__be16 types[3] = { family, 0, family };

	if (bpf_skb_store_bytes(skb, MAC_PAIR_LEN, types, sizeof(types), 0))
		return -1;
	if (!is_vlan(skb->protocol)) {
		/* The first tag stays in metadata. Only a second one moves it into the packet. */
		if (!skb->vlan_present && bpf_skb_vlan_push(skb, VLAN, 0))
			return -1;
		if (bpf_skb_vlan_push(skb, VLAN, 0))
			return -1;
	}
	return bpf_skb_vlan_pop(skb) || bpf_skb_vlan_pop(skb);
}

/* Leaves the skb untagged and of `family`. Spoils the Ethernet header and may change the length. */
GLOBAL int set_family(struct __sk_buff *skb, __u32 family)
{
	if (skb->protocol == family)
		return skb->vlan_present ? bpf_skb_vlan_pop(skb) : 0;
	if (skb->len < ROOM_MINIMUM && bpf_skb_change_tail(skb, ROOM_MINIMUM, 0))
		return -1;
	return push_and_pop_tag(skb, family);
}

GLOBAL int resize(struct __sk_buff *skb, __u32 length)
{
	if (!bpf_skb_change_tail(skb, length, 0))
		return 0;
	/* The tail of a huge packet, or of a tenant's own tunnel packet, cannot move. Its head can. */
	for (int step = 0; step < ROOM_STEPS && skb->len != length; step++) {
		__s32 change = length - skb->len;

		if (adjust_head(skb, MAX(MIN(change, ROOM_STEP), -ROOM_STEP)))
			return -1;
	}
	return skb->len != length;
}

INLINE __u32 bytes_to_pull(struct __sk_buff *skb, const struct offload *offload, __u32 length)
{
	if (offload->state == CHECKSUM_PARTIAL)
		return offload->start + 1;
	if (length < ROOM_MINIMUM)
		return PAST_TRANSPORT_HEADER;
	/* A NIC's sum of the old contents is forgotten only when the tail moves. */
	return offload->state == CHECKSUM_COMPLETE && skb->len == length;
}

/* Makes the skb an untagged packet of `length` bytes with no offload, for the caller to fill.
 * It stays charged to its socket.
 */
GLOBAL int reset_skb(struct __sk_buff *skb, struct scratch *scratch, __u32 family, __u32 length)
{
	__u32 pull;

	if (!scratch)
		return -1;
	if ((skb->protocol != family || skb->vlan_present) && set_family(skb, family))
		return -1;
	pull = bytes_to_pull(skb, &scratch->offload, length);
	if (pull) {
		/* Where the tail cannot move, the packet is long enough as it is. */
		bpf_skb_change_tail(skb, MAX(length, ROOM_MINIMUM) + pull, 0);
		if (adjust_head(skb, -pull))
			return -1;
	}
	if ((skb->len != length || skb->gso_size) && (resize(skb, length) || skb->gso_size))
		return -1;
	if (scratch->offload.state == CHECKSUM_UNNECESSARY)
		bpf_csum_level(skb, BPF_CSUM_LEVEL_RESET);
	scratch->offload.state = CHECKSUM_NONE;
	return 0;
}

/* A packet shorter than this cannot be pulled past the start of its checksum. */
INLINE __u32 shortest_to_pull(struct __sk_buff *skb, const struct offload *offload)
{
	return ETH_HLEN + ip_length_of(skb->protocol) + offload->start + 1;
}

/* As `reset_skb`, for an offloaded packet that stays of its family and grows at the front. That spares a
 * reallocation, and unless the packet had to be padded its payload stays in place.
 */
INLINE int grow_in_front(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	__u32 shortest = shortest_to_pull(skb, &scratch->offload);

	scratch->offload.state = CHECKSUM_NONE;
	return (skb->len < shortest && bpf_skb_change_tail(skb, shortest, 0)) ||
	       adjust_head(skb, -(scratch->offload.start + 1)) || adjust_head(skb, length - skb->len);
}

INLINE long adjust_behind_ip(struct __sk_buff *skb, __s32 change)
{
	return bpf_skb_adjust_room(skb, change, BPF_ADJ_ROOM_NET, BPF_F_ADJ_ROOM_FIXED_GSO);
}

/* Gives a TCP GSO packet room for other headers: Ethernet, IP of `family` with `ip_options` bytes of
 * options, and the rest of `new_length`. The kernel's next GSO step points the checksum offload at
 * the new TCP header. The first BORROWED_PAYLOAD bytes of the payload are spoilt, for the caller to
 * store again with the headers.
 *
 *   at first             | Ethernet | IP | old TCP header | borrowed 40 | payload
 *   1. cut behind IP                               | Ethernet | IP | 1  | payload
 *   2. cut one at the front                           | Ethernet | IP   | payload
 *   3. grow behind IP   | Ethernet | IP | new TCP header | borrowed 39  | payload
 *   4. grow at the front by one, and by the IP options
 *
 * Step 1 takes the front past the start of the old checksum offload, which the kernel then forgets.
 * Where the kernel moves the transport offset with the headers, step 2 puts it within the IP header, so
 * that step 3 takes it along and step 4 leaves it at the new TCP header.
 */
GLOBAL int swap_headers(struct __sk_buff *skb, __u32 old_length, __u32 new_length, __u32 family,
			__u32 ip_options)
{
	__u32 old_front = ETH_HLEN + ip_length_of(skb->protocol);
	__u32 new_front = ETH_HLEN + ip_length_of(family) + ip_options;
	__u32 removed = BORROWED_PAYLOAD - 1;

	if ((skb->vlan_present && bpf_skb_vlan_pop(skb)) ||
	    adjust_behind_ip(skb, old_front - old_length - removed) || adjust_head(skb, -1) ||
	    adjust_behind_ip(skb, new_length + removed - new_front) || adjust_head(skb, 1 + ip_options))
		return -1;
	/* This switches between TCPv4 and TCPv6 GSO, and adds or removes the headers' difference. */
	return skb->protocol != family && bpf_skb_change_proto(skb, family, 0);
}

/* Moves the transport offset of an untagged packet `from` one place `to` another, and spoils the headers.
 *
 * No helper sets that offset, but it follows the network offset while the two are equal. So the front
 * of the packet moves until they are, and takes both to the new place. A tag that is pushed and popped
 * then moves the network offset alone, by four bytes, and the front can go back.
 */
GLOBAL int move_transport_offset(struct __sk_buff *skb, int from, int to)
{
	return adjust_head(skb, ETH_HLEN - from) || adjust_head(skb, from - to) ||
	       bpf_skb_change_head(skb, VLAN_LEN, 0) || push_and_pop_tag(skb, skb->protocol) ||
	       adjust_head(skb, to - ETH_HLEN - VLAN_LEN);
}

/* A driver may have left the offset at the IP header, and some kernels do not move it with the headers. */
INLINE int ensure_transport_offset(struct __sk_buff *skb, int wanted)
{
	int offset;

	if (!kernel_checks_transport_offset())
		return 0;
	offset = transport_offset(skb);
	return offset != wanted && offset != NO_TRANSPORT_HEADER && move_transport_offset(skb, offset, wanted);
}

/* For a GSO packet whose payload has grown or shrunk at the front, behind `headers` bytes.
 *
 * skb_segment takes each packet of a frag_list for a whole segment if no page comes before the list, or if the
 * linear payload is just one segment. It then panics or cuts the wrong bytes, so those two shapes are copied.
 */
GLOBAL int keep_segmentable(struct __sk_buff *skb, __u32 headers)
{
	if (!has_frag_list(skb) || (has_page_frags(skb) && linear_length(skb) != headers + skb->gso_size))
		return 0;
	return bpf_skb_pull_data(skb, skb->len);
}

/* Growing the headers without FIXED_GSO takes as much off the segment size. */
GLOBAL int limit_gso_size(struct __sk_buff *skb, __u32 limit)
{
	/* Cutting a frag_list into smaller segments crashes kernels from before July 2024. Later ones copy too. */
	if (has_frag_list(skb) && bpf_skb_pull_data(skb, skb->len))
		return -1;
	FOR_AT_MOST(step, 65536 / GSO_STEP) {
		__s32 excess = MIN(skb->gso_size - limit, GSO_STEP);

		if (skb->gso_size <= limit)
			break;
		if (bpf_skb_adjust_room(skb, excess, BPF_ADJ_ROOM_MAC, 0) || adjust_head(skb, -excess))
			return -1;
	}
	return 0;
}

/* Tells the stack that the inner checksum needs no check: the outer one has vouched for the bytes. */
INLINE void vouch_for_checksum(struct __sk_buff *skb, struct scratch *scratch)
{
	bpf_csum_level(skb, BPF_CSUM_LEVEL_INC);
	scratch->offload.state = CHECKSUM_UNNECESSARY;
}
