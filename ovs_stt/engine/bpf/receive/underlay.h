/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Picks STT, and ICMP about STT, out of an underlay device's traffic. All else passes untouched. */
#pragma once

#include "receive/receive.h"
#include "receive/too_big.h"

#define ICMP_NEEDS_FRAGMENTING bpf_htons(3 << 8 | 4)
#define ICMPV6_TOO_BIG bpf_htons(2 << 8)

enum interest { NOT_OURS, SEGMENT, LATER_FRAGMENT, TOO_BIG_REPORT };

struct transport {
	__u32 start;
	__u32 protocol;
	__u32 is_later_fragment;
	/* The ports of TCP, or the type and code of ICMP. */
	__be16 first;
	__be16 second;
};

INLINE bool find_transport(struct __sk_buff *skb, __u32 start, struct transport *transport)
{
	struct iphdr ip;

	if (peek(skb, start, &ip, sizeof(ip) / 4))
		return false;
	if (skb->protocol == IPV4) {
		if (ip.version != 4)
			return false;
		if (ip.frag_off & IP_FRAGMENT_OFFSET) {
			transport->is_later_fragment = ip.protocol == IPPROTO_TCP;
			return false;
		}
		transport->protocol = ip.protocol;
		/* Too short a header is still looked behind, so that it is counted as malformed. */
		transport->start = start + MAX(ip.ihl * 4, IPV4_LEN);
	} else {
		if (ip.version != 6)
			return false;
		transport->protocol = ((__u8 *)&ip)[__builtin_offsetof(struct ipv6hdr, nexthdr)];
		transport->start = start + IPV6_LEN;
	}
	return transport->protocol != IPPROTO_UDP && !peek(skb, transport->start, &transport->first, 1);
}

INLINE bool is_segment(const struct transport *transport)
{
	return transport->protocol == IPPROTO_TCP && is_listening(transport->second);
}

INLINE bool is_too_big_report(struct __sk_buff *skb, const struct transport *transport)
{
	if (skb->protocol == IPV4)
		return transport->protocol == IPPROTO_ICMP && transport->first == ICMP_NEEDS_FRAGMENTING;
	return transport->protocol == IPPROTO_ICMPV6 && transport->first == ICMPV6_TOO_BIG;
}

INLINE enum interest interest_in(struct __sk_buff *skb, __u32 start)
{
	struct transport transport = {};

	/* A frame of some VLAN comes again at that VLAN's own device, if the host has one. */
	if ((skb->protocol != IPV4 && skb->protocol != IPV6) || skb->pkt_type != PACKET_HOST ||
	    (skb->vlan_present && skb->vlan_tci & VLAN_ID_MASK))
		return NOT_OURS;
	if (!find_transport(skb, start, &transport))
		return transport.is_later_fragment ? LATER_FRAGMENT : NOT_OURS;
	if (is_segment(&transport))
		return SEGMENT;
	if (is_too_big_report(skb, &transport) && find_transport(skb, transport.start + ICMP_LEN, &transport) &&
	    is_segment(&transport))
		return TOO_BIG_REPORT;
	return NOT_OURS;
}

/* `start` is the length of the device's link header: Ethernet's, or none. */
INLINE int from_underlay(struct __sk_buff *skb, __u32 start)
{
	enum interest interest = interest_in(skb, start);
	struct scratch *scratch;

	if (interest == NOT_OURS)
		return TC_ACT_UNSPEC;
	scratch = begin_scratch(skb);
	if (!scratch || load_outer(skb, scratch, start))
		return TC_ACT_UNSPEC;
	if (interest == SEGMENT && is_accelerators(buffer_at(scratch, OUTER_IP + ip_length_of(skb->protocol))))
		return TC_ACT_UNSPEC;
	if (interest == SEGMENT && is_firewall_syn(buffer_at(scratch, OUTER_IP + ip_length_of(skb->protocol))))
		return TC_ACT_UNSPEC;
	if (interest == TOO_BIG_REPORT)
		return take_too_big_report(skb, scratch);
	if (interest == LATER_FRAGMENT) {
		int verdict = take_later_fragment(skb, scratch);

		if (verdict != GO_ON)
			return verdict == TC_ACT_UNSPEC ? follow_waiting_segments(skb, scratch) : verdict;
	}
	if (!start) {
		if (!is_for_this_host(scratch))
			return TC_ACT_UNSPEC;
		if (bpf_skb_change_head(skb, ETH_HLEN, 0))
			return drop(KERNEL_REFUSED);
		scratch->segment.packet_start = ETH_HLEN;
		read_offload(skb, &scratch->offload);
	}
	return receive(skb, scratch, skb->ifindex);
}
