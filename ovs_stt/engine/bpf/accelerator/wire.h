/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The accelerator's format. docs/protocol.md describes it. */
#pragma once

#include "common/scratch.h"

#define ACCELERATED_VERSION 0x81
#define ACCELERATOR_PORT bpf_htons(7471)
#define SOURCE_PORTS 16

/* UDP, and the fixed part of either tunnel's header. */
#define FIXED_TUNNEL_HEADERS 16
#define GENEVE_OPTION_WORDS 0x3f

enum frame_kind { VXLAN = 1, GENEVE, MESSAGE = 4 };

/* STT's frame header, with the tenant's whole VLAN tag in the place of the key. */
struct accelerated_header {
	__u8 version;
	__u8 flags;
	__u8 l4_offset;
	__u8 kind;
	__be16 mss;
	__u16 zero;
	__be16 tag[2];
	__u16 padding[2];
	__be16 udp_port;
};

/* A segment of an accelerated frame or a message, behind an IP header with no options at `start`. */
INLINE bool is_accelerated_segment(struct __sk_buff *skb, __u32 start)
{
	struct tcp_header tcp;
	struct iphdr ip;

	if (skb->protocol == IPV4) {
		if (peek(skb, start, &ip, 3) || ip.protocol != IPPROTO_TCP || ip.version != 4 || ip.ihl != 5 ||
		    ip.frag_off & (IP_MORE_FRAGMENTS | IP_FRAGMENT_OFFSET))
			return false;
	} else if (skb->protocol != IPV6 || peek(skb, start, &ip, 2) || ip.version != 6 ||
		   ((struct ipv6hdr *)&ip)->nexthdr != IPPROTO_TCP) {
		return false;
	}
	return !peek(skb, start + ip_length_of(skb->protocol), &tcp, 4) &&
	       tcp.destination_port == ACCELERATOR_PORT && is_accelerators(&tcp);
}

/* The length of the UDP and tunnel headers at `udp`, or 0 unless an Ethernet frame follows them. */
INLINE __u32 tunnel_headers_length(const __u8 *udp, __u32 kind)
{
	const __u8 *geneve = udp + UDP_LEN;

	if (kind == VXLAN)
		return FIXED_TUNNEL_HEADERS;
	if (kind != GENEVE || geneve[0] & ~GENEVE_OPTION_WORDS || *(__be16 *)(geneve + 2) != bpf_htons(ETH_P_TEB))
		return 0;
	return FIXED_TUNNEL_HEADERS + geneve[0] * 4;
}

/* So that the frame fits one IP packet, as STT and as the tunnel's. */
INLINE __u32 longest_frame(__be16 family)
{
	return STT_MAX_FRAME - ip_length_of(family) - TCP_LEN;
}
