/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Makes the tunnel's own UDP packets out of a piece of an accelerated frame. They go up the ordinary stack.
 *
 * The segment's link and IP headers are at OUTER in the buffer, and the frame's headers at STREAM_HEAD.
 */
#pragma once

#include "accelerator/tables.h"
#include "reassembly/piece.h"

#define TUNNEL_HEADERS (STREAM_HEAD + STT_LEN)

INLINE struct accelerated_header *piece_header(struct scratch *scratch)
{
	return (void *)stream_head(scratch);
}

INLINE __be16 received_family(const struct scratch *scratch)
{
	return is_ipv4(&scratch->tunnel.ends.remote) ? IPV4 : IPV6;
}

INLINE __u32 tag_length(struct scratch *scratch)
{
	return piece_header(scratch)->tag[0] ? VLAN_LEN : 0;
}

/* From the start of the packet to the tenant's frame. */
INLINE __u32 front_length(const struct scratch *scratch)
{
	return ETH_HLEN + ip_length_of(received_family(scratch)) + scratch->tunnel_headers;
}

INLINE void turn_ip_header_to_udp(struct scratch *scratch, __u32 udp_length)
{
	struct ipv6hdr *ip6 = (void *)scratch->buffer + OUTER_IP;
	__u8 ecn = scratch->segment.congested ? ECN_CE : 0;
	struct iphdr *ip = (void *)ip6;

	if (received_family(scratch) == IPV6) {
		*(__be16 *)ip6 |= bpf_htons(ecn << 4);
		ip6->nexthdr = IPPROTO_UDP;
		ip6->payload_len = bpf_htons(udp_length);
		return;
	}
	ip->tos |= ecn;
	ip->protocol = IPPROTO_UDP;
	ip->tot_len = bpf_htons(IPV4_LEN + udp_length);
	ip->check = 0;
	ip->check = ~fold(sum_words(ip, IPV4_LEN / 4));
}

/* Writes all headers of a packet with `length` bytes of TCP payload, and returns the pseudo-header's sum or -1.
 *
 * The UDP checksum is right for a good inner TCP checksum, whatever the payload. The tunnel derives the
 * packet's whole sum from it, so the payload is never read, and a NIC that gets the frame is asked to finish it.
 */
GLOBAL int store_headers(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	__u32 frame, front, tag, tunnel, udp_length;
	const struct inner *inner;
	__u16 pseudo, tcp_sum;
	struct udphdr *udp;

	if (!scratch)
		return -1;
	inner = &scratch->inner;
	frame = stream_frame(scratch);
	tag = tag_length(scratch);
	tunnel = scratch->tunnel_headers;
	front = front_length(scratch);
	udp = (void *)scratch->buffer + TUNNEL_HEADERS;
	udp_length = tunnel + tag + inner->headers_end + length;
	turn_ip_header_to_udp(scratch, udp_length);
	pseudo = fold(pseudo_header_sum(scratch->buffer + OUTER_IP, received_family(scratch) == IPV4, IPPROTO_UDP,
					udp_length));
	tcp_sum = ~fold(pseudo_header_sum(inner_l3(scratch, frame), inner->family == IPV4, IPPROTO_TCP,
					  inner->headers_end - inner->l4 + length));
	udp->len = bpf_htons(udp_length);
	udp->check = 0;
	udp->check = (__u16)~fold((__u64)pseudo + tcp_sum + (__u32)sum_buffer(scratch, TUNNEL_HEADERS, tunnel + inner->l4) +
				  (tag ? piece_header(scratch)->tag[0] + piece_header(scratch)->tag[1] : 0)) ?: 0xffff;

	if (store(skb, 0, scratch, OUTER, front - tunnel))
		return -1;
	if (!tag)
		return store(skb, front - tunnel, scratch, TUNNEL_HEADERS, tunnel + inner->headers_end) ? -1 : pseudo;
	if (store(skb, front - tunnel, scratch, TUNNEL_HEADERS, tunnel + MAC_PAIR_LEN) ||
	    bpf_skb_store_bytes(skb, front + MAC_PAIR_LEN, piece_header(scratch)->tag, VLAN_LEN, 0) ||
	    store(skb, front + MAC_PAIR_LEN + VLAN_LEN, scratch, frame + MAC_PAIR_LEN, inner->headers_end - MAC_PAIR_LEN))
		return -1;
	return pseudo;
}

/* Passes the packet on. With `keep`, a clone goes and the skb stays with us. */
INLINE int pass_up(struct __sk_buff *skb, struct scratch *scratch, bool keep)
{
	if (keep) {
		/* A clone goes by the backlog, and what follows must not overtake it. */
		scratch->backlog_until = bpf_ktime_get_coarse_ns() + BACKLOG_HOLD_NS;
		bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
		return GO_ON;
	}
	if (scratch->backlog_until && bpf_ktime_get_coarse_ns() < scratch->backlog_until)
		return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
	scratch->backlog_until = 0;
	return TC_ACT_UNSPEC;
}

/* Makes room for the tunnel's headers in front of a TCP GSO packet, and gives it the tunnel's GSO type. */
INLINE long wrap_gso(struct __sk_buff *skb, struct scratch *scratch)
{
	__u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
		      BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN + tag_length(scratch));

	flags |= received_family(scratch) == IPV4 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV6;
	return bpf_skb_adjust_room(skb, front_length(scratch) + tag_length(scratch), BPF_ADJ_ROOM_MAC, flags);
}

/* The payload stays where it is. */
GLOBAL int rebuild_gso(struct __sk_buff *skb, struct scratch *scratch, const struct piece *piece)
{
	__u64 ip_sum;
	int pseudo;

	if (!scratch || !piece)
		return TC_ACT_SHOT;
	if (make_gso_packet(skb, scratch, piece) || wrap_gso(skb, scratch) ||
	    (pseudo = store_headers(skb, scratch, piece->length)) < 0)
		return drop(KERNEL_REFUSED);
	if (scratch->offload.state == CHECKSUM_COMPLETE) {
		/* That state cannot be cleared on a GSO packet, so it gets the sum that a good checksum gives. */
		ip_sum = received_family(scratch) == IPV6 ? sum_words(scratch->buffer + OUTER_IP, IPV6_LEN / 4) : 0;
		bpf_csum_update(skb, fold(ip_sum + (__u16)~pseudo + (__u32)~bpf_csum_update(skb, 0)));
	} else {
		vouch_for_checksum(skb, scratch);
	}
	return pass_up(skb, scratch, false);
}

/* Makes the skb the piece's next packet, from the payload in the buffer, and passes it on. */
GLOBAL int rebuild_next_copy(struct __sk_buff *skb, struct scratch *scratch, struct piece *piece)
{
	__u32 headers, place, length;

	if (!scratch || !piece)
		return TC_ACT_SHOT;
	headers = front_length(scratch) + tag_length(scratch) + scratch->inner.headers_end;
	place = piece->place;
	length = take_packet(scratch, piece);
	if (reset_skb(skb, scratch, received_family(scratch), headers + length) ||
	    store_headers(skb, scratch, length) < 0 || store(skb, headers, scratch, place, length))
		return drop(KERNEL_REFUSED);
	vouch_for_checksum(skb, scratch);
	return pass_up(skb, scratch, piece->length || take_early_span(scratch, piece));
}

INLINE void count_received(struct scratch *scratch)
{
	const struct accelerated_header *header = piece_header(scratch);
	struct peer peer = { .remote = scratch->tunnel.ends.remote, .udp_port = header->udp_port, .kind = header->kind };
	struct peer_traffic *traffic;

	if (!scratch->segment.offset && (traffic = traffic_of(&peer)))
		add_to(&traffic->received, scratch->segment.frame_length - frame_offset(scratch));
}

GLOBAL int rebuild(struct __sk_buff *skb, struct scratch *scratch)
{
	struct piece piece = {};

	if (!scratch)
		return TC_ACT_SHOT;
	count_received(scratch);
	if (!begin_piece(scratch, &piece, bpf_ntohs(piece_header(scratch)->mss)))
		return TC_ACT_STOLEN;
	if (load(skb, 0, scratch, OUTER, ETH_HLEN))
		return drop(KERNEL_REFUSED);
	if (can_stay_gso(skb, scratch, &piece))
		return rebuild_gso(skb, scratch, &piece);
	if (load_payload(skb, scratch, scratch->segment.length))
		return drop(KERNEL_REFUSED);
	FOR_AT_MOST(packets, MAX_PACKETS) {
		int verdict = rebuild_next_copy(skb, scratch, &piece);

		if (verdict != GO_ON)
			return verdict;
	}
	return drop(TOO_BIG);
}
