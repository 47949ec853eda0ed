/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Sends the probes of a peer's `ovs-stt doctor` back. doctor/probe.py says what they are for. */
#pragma once

#include "receive/admit.h"

/* Offset 64 of a frame of 64 bytes: malformed to every implementation. */
#define PROBE_SEQUENCE bpf_htonl(0x00400040)
/* "stt?echo" asks and "echostt?" answers. */
#define PROBE_STT bpf_htonl(0x7374743f)
#define PROBE_ECHO bpf_htonl(0x6563686f)

INLINE bool is_probe(struct __sk_buff *skb, struct scratch *scratch)
{
	const struct tcp_header *tcp = received_tcp_header(scratch);
	const __be32 *words = (void *)(tcp + 1);

	return !scratch->segment.collected &&
	       skb->len >= scratch->segment.packet_start + received_ip_header_length(scratch) + TCP_LEN + 8 &&
	       tcp->sequence == PROBE_SEQUENCE && tcp_header_length(tcp) == TCP_LEN &&
	       ((words[0] == PROBE_STT && words[1] == PROBE_ECHO) ||
		(words[0] == PROBE_ECHO && words[1] == PROBE_STT));
}

/* Exchanges two neighbouring fields, which changes no checksum. */
INLINE long swap_fields(struct __sk_buff *skb, __u32 offset, const __u32 size)
{
	__u8 fields[2 * sizeof(struct in6_addr)];

	return bpf_skb_load_bytes(skb, offset, fields, 2 * size) ||
	       bpf_skb_store_bytes(skb, offset, fields + size, size, 0) ||
	       bpf_skb_store_bytes(skb, offset + size, fields, size, 0);
}

/* The ports stay as they are, as in STT itself, so the answer meets the firewalls that STT would. */
GLOBAL int answer_probe(struct __sk_buff *skb, struct scratch *scratch)
{
	const __be32 *words;
	long failed;

	/* A probe that the daemon has seen is no longer on its device, and the doctor will ask again. */
	if (!scratch || scratch->retried)
		return TC_ACT_STOLEN;
	/* The doctor has read the answer from a packet socket by now. */
	words = (void *)(received_tcp_header(scratch) + 1);
	if (words[0] != PROBE_STT)
		return TC_ACT_STOLEN;
	if (is_ipv4(&scratch->tunnel.ends.remote))
		failed = swap_fields(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, saddr), sizeof(__be32));
	else
		failed = swap_fields(skb, ETH_HLEN + __builtin_offsetof(struct ipv6hdr, saddr),
				     sizeof(struct in6_addr));
	if (failed || swap_fields(skb, 0, ETH_ALEN) ||
	    swap_fields(skb, ETH_HLEN + received_ip_header_length(scratch) + TCP_LEN, sizeof(__be32)))
		return drop(KERNEL_REFUSED);
	return bpf_redirect(scratch->segment.ifindex, 0);
}
