/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* A userspace switch as backing port: it sends and expects real Geneve packets, on a device of ours. */
#pragma once

#include "backing/flow_choice.h"
#include "reassembly/segment.h"

#define GENEVE_OPTIONS_MASK 0x3f
#define GENEVE_CRITICAL 0x40
/* Made up and locally administered: the switch learns nothing useful from it. */
#define ENGINE_MAC_FIRST_BYTE 0x02

struct geneve_header {
	struct udphdr udp;
	__u8 option_words;
	__u8 flags;
	__be16 protocol;
	__be32 id; /* in the top 24 bits */
	struct wide_key_option option;
};

#define GENEVE_LEN __builtin_offsetof(struct geneve_header, option)

INLINE const union address *switch_address(const struct scratch *scratch)
{
	return outer_family(scratch) == IPV4 ? &scratch->port.switch_ipv4 : &scratch->port.switch_ipv6;
}

INLINE bool is_udp(struct scratch *scratch)
{
	const struct iphdr *ip = (void *)scratch->buffer + OUTER_IP;

	return (ip->version == 4 ? ip->protocol : ((const struct ipv6hdr *)ip)->nexthdr) == IPPROTO_UDP;
}

INLINE void read_geneve_choice(struct __sk_buff *skb, struct scratch *scratch, const struct geneve_header *geneve,
			       struct flow_choice *choice)
{
	__u32 options = (geneve->option_words & GENEVE_OPTIONS_MASK) * 4;

	/* load_outer has named the addresses as a receiver would. */
	choice->remote = scratch->tunnel.ends.local;
	if (!same_address(&scratch->tunnel.ends.remote, switch_address(scratch)))
		choice->local = scratch->tunnel.ends.remote;
	choice->key = bpf_cpu_to_be64(bpf_ntohl(geneve->id) >> 8);
	scratch->frame_start = ETH_HLEN + received_ip_header_length(scratch) + GENEVE_LEN + options;
	if (key_is_in_option(choice))
		read_wide_key(choice, (void *)scratch->buffer + PAYLOAD,
			      load(skb, scratch->frame_start - options, scratch, PAYLOAD, options) ? 0 : options);
}

INLINE int from_geneve_backing(struct __sk_buff *skb, struct scratch *scratch)
{
	struct tx_port_key port_key = { .ifindex = skb->ifindex };
	const struct geneve_header *geneve;
	struct flow_choice choice = {};
	const struct port *port;
	int reason;

	/* The bridge's own chatter, such as ARP, is no tenant's loss and is not counted. */
	if ((skb->protocol != IPV4 && skb->protocol != IPV6) || load_outer(skb, scratch, ETH_HLEN) || !is_udp(scratch))
		return TC_ACT_SHOT;
	geneve = buffer_at(scratch, OUTER_IP + received_ip_header_length(scratch));
	port_key.udp_port = bpf_ntohs(geneve->udp.dest);
	port = bpf_map_lookup_elem(&stt_entrances, &port_key);
	if (!port || geneve->protocol != bpf_htons(ETH_P_TEB))
		return drop(FOREIGN_CARRIER_PACKET);
	scratch->port = *port;
	read_geneve_choice(skb, scratch, geneve, &choice);
	scratch->tunnel = scratch->port.tunnel;
	scratch->tag_protocol = 0;
	reason = apply_choice(&scratch->tunnel, &choice);
	return reason ? drop_sent(scratch->tunnel.slot, reason) : send(skb, scratch);
}

/* Returns the length of the headers. */
INLINE __u32 build_geneve_headers(struct scratch *scratch, __u32 frame_length)
{
	bool wide = is_wide(scratch->tunnel.key);
	bool option = wide && !(scratch->port.flags & ALL_FIXED);
	__u32 length = option ? sizeof(struct geneve_header) : GENEVE_LEN;
	struct geneve_header *geneve = outer_l4(scratch);
	struct ip_fields fields = {
		.source = &scratch->tunnel.ends.remote,
		.destination = &scratch->tunnel.ends.local,
		.protocol = IPPROTO_UDP,
		.ttl = DEFAULT_TTL,
		.dont_fragment = true,
	};

	build_ip(scratch, &fields, length + frame_length);
	__builtin_memcpy(scratch->buffer + OUTER, scratch->port.mac, ETH_ALEN);
	scratch->buffer[OUTER + ETH_ALEN] = ENGINE_MAC_FIRST_BYTE;
	*geneve = (struct geneve_header){
		.udp = { scratch->port.udp_port, scratch->port.udp_port, bpf_htons(length + frame_length) },
		.option_words = (length - GENEVE_LEN) / 4,
		.flags = option ? GENEVE_CRITICAL : 0,
		.protocol = bpf_htons(ETH_P_TEB),
		.id = bpf_htonl((wide ? WIDE_KEY_ID : bpf_be64_to_cpu(scratch->tunnel.key)) << 8),
		.option = wide_key_option(scratch->tunnel.key),
	};
	return ETH_HLEN + outer_ip_length(scratch) + length;
}

/* The frame has been through the plain device, so it is one packet with finished checksums. */
GLOBAL int into_geneve_backing(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 headers;
	int length;

	if (!scratch)
		return TC_ACT_SHOT;
	if (!find_port(scratch) || scratch->port.attachment != GENEVE_BACKING)
		return drop(NO_PORT);
	length = load_frame(skb, scratch, WHOLE_FRAME, false);
	if (length < 0)
		return drop_received(scratch->port.tunnel.slot, MALFORMED_FRAME);
	headers = build_geneve_headers(scratch, length);
	if (reset_skb(skb, scratch, outer_family(scratch), headers + length) || store(skb, 0, scratch, OUTER, headers) ||
	    store(skb, headers, scratch, FRAME, length))
		return drop_received(scratch->port.tunnel.slot, TOO_BIG);
	return bpf_redirect(scratch->port.ifindex, 0);
}
