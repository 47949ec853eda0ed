/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* What the protocols dictate. Limits of our own choice are in the files that use them. */
#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define INLINE static __always_inline
/* The verifier checks a global function once, on its own, instead of on every path that calls it.
 * In return, the function must test its pointer arguments for NULL.
 */
#define GLOBAL __attribute__((noinline))

/* Counts from 0 to below a constant. The counter is hidden from the compiler, which would otherwise merge
 * the limit with the loop's other conditions into one that the verifier cannot see the end of.
 */
#define FOR_AT_MOST(counter, limit) \
	for (__u32 counter = 0; ({ asm volatile("" : "+r"(counter)); counter < (limit); }); counter++)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define AF_INET 2
#define AF_INET6 10
#define AF_PACKET 17
#define IPV4 bpf_htons(ETH_P_IP)
#define IPV6 bpf_htons(ETH_P_IPV6)
#define VLAN bpf_htons(ETH_P_8021Q)
#define MAC_PAIR_LEN (2 * ETH_ALEN)
#define VLAN_LEN 4
#define VLAN_ID_MASK 0x0fff
#define VLAN_DROP_ELIGIBLE 0x1000
#define IPV4_LEN 20
#define IPV6_LEN 40
#define TCP_LEN 20
#define UDP_LEN 8
#define STT_LEN 18

#define IP_DONT_FRAGMENT bpf_htons(0x4000)
#define IP_MORE_FRAGMENTS bpf_htons(0x2000)
#define IP_FRAGMENT_OFFSET bpf_htons(0x1fff)
#define DEFAULT_TTL 64

#define ECN_MASK 0x03
#define ECN_ECT0 0x02
#define ECN_CE 0x03

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_PSH 0x08
#define TCP_ACK 0x10
#define TCP_URG 0x20
#define TCP_CWR 0x80

struct tcp_header {
	__be16 source_port;
	__be16 destination_port;
	union {
		__be32 sequence;
		struct {
			__be16 frame_length;
			__be16 segment_offset;
		};
	};
	__be32 frame_id;
	__u8 data_offset;
	__u8 flags;
	__be16 window;
	__u16 checksum;
	__be16 urgent;
};

#define STT_VERIFIED 0x01
#define STT_PARTIAL 0x02
#define STT_IPV4 0x04
#define STT_TCP 0x08
#define STT_VLAN_PRESENT 0x1000
/* The longest inner frame whose uncut IPv4 packet stays within 65535 bytes. */
#define STT_MAX_SENT 65477
#define STT_FIRST_SOURCE_PORT 0xc000
#define STT_MAX_FRAME 65535
/* The least that Linux's TCP asks for. */
#define STT_MIN_MSS 8

struct stt_header {
	__u8 version;
	__u8 flags;
	__u8 l4_offset;
	__u8 reserved;
	__be16 mss;
	__be16 vlan;
	__be64 key;
	__be16 padding;
} __attribute__((packed, aligned(2)));

/* Only a frame's first segment has a version. So the accelerator's segments, which share the TCP port with
 * those of STT ports, stand out by their window and source port.
 */
#define ACCELERATOR_WINDOW 0x8181
#define ACCELERATOR_FIRST_PORT 0xf000

INLINE bool is_accelerators(const struct tcp_header *tcp)
{
	return tcp->window == ACCELERATOR_WINDOW && tcp->data_offset == TCP_LEN / 4 << 4 &&
	       bpf_ntohs(tcp->source_port) >= ACCELERATOR_FIRST_PORT;
}

/* IPv6, or IPv4 in its mapped form. All zeros is "none". */
union address {
	__be32 words[4];
	__u64 halves[2];
};

INLINE bool is_ipv4(const union address *address)
{
	return !address->halves[0] && address->words[2] == bpf_htonl(0xffff);
}

INLINE bool is_unset(const union address *address)
{
	return !(address->halves[0] | address->halves[1]);
}

INLINE bool same_address(const union address *a, const union address *b)
{
	return !((a->halves[0] ^ b->halves[0]) | (a->halves[1] ^ b->halves[1]));
}

INLINE void set_ipv4(union address *address, __be32 value)
{
	address->halves[0] = 0;
	address->words[2] = value ? bpf_htonl(0xffff) : 0;
	address->words[3] = value;
}

INLINE void copy_ipv6(void *to, const void *from)
{
	*(struct in6_addr *)to = *(const struct in6_addr *)from;
}

INLINE __u32 ip_length_of(__be16 family)
{
	return family == IPV4 ? IPV4_LEN : IPV6_LEN;
}

INLINE bool is_vlan(__be16 protocol)
{
	return protocol == VLAN || protocol == bpf_htons(ETH_P_8021AD);
}

INLINE __u8 ipv6_traffic_class(const struct ipv6hdr *ip)
{
	return bpf_ntohs(*(const __be16 *)ip) >> 4;
}

INLINE __u32 tcp_header_length(const struct tcp_header *tcp)
{
	return (tcp->data_offset >> 4) * 4;
}
