/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* A userspace switch as backing port: it sends and expects real Geneve packets, on a device of ours. */
#pragma once

#include "backing/flow_choice.h"
#include "reassembly/segment.h"

#define GENEVE_OPTIONS_MASK 0x3f
#define GENEVE_CRITICAL 0x40
/* Made up and locally administered: the switch learns nothing useful from it. */
#define ENGINE_MAC_FIRST_BYTE 0x02
#define MAX_CUT_KEYS 65536

struct geneve_header {
	struct udphdr udp;
	__u8 option_words;
	__u8 flags;
	__be16 protocol;
	__be32 id; /* in the top 24 bits */
	struct wide_key_option option;
};

#define GENEVE_LEN __builtin_offsetof(struct geneve_header, option)

struct cut_key {
	__u32 udp_port;
	__u32 id;
};

/* The switch keeps only 24 bits of a flow's tun_id. The daemon lists what is left of the wider ones. */
TABLE(stt_cut_keys, BPF_MAP_TYPE_HASH, struct cut_key, __u8, MAX_CUT_KEYS);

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

/* Returns a drop reason. */
INLINE int check_geneve_choice(const struct tunnel *tunnel, const struct geneve_header *geneve)
{
	struct cut_key key = { .udp_port = bpf_ntohs(geneve->udp.dest), .id = bpf_ntohl(geneve->id) >> 8 };

	if (tunnel->flags & KEY_FROM_FLOW && key.id != WIDE_KEY_ID && bpf_map_lookup_elem(&stt_cut_keys, &key))
		return WIDE_KEY_CUT;
	/*
	 * A received frame has this host as its tun_dst. The switch would send none back there, but it knows
	 * only the secret address at which the frame came in.
	 */
	if ((tunnel->flags & (REMOTE_FROM_FLOW | LOCAL_BYPASS)) == REMOTE_FROM_FLOW &&
	    is_own_address(&tunnel->ends.remote))
		return ROUTING_LOOP;
	return NOT_DROPPED;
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
	reason = apply_choice(&scratch->tunnel, &choice) ?: check_geneve_choice(&scratch->tunnel, geneve);
	return reason ? drop_sent(scratch->tunnel.slot, reason) : send(skb, scratch);
}

INLINE __be16 geneve_family(const struct scratch *scratch)
{
	return scratch->port.flags & IPV6_ONLY ? IPV6 : outer_family(scratch);
}

/* Returns the length of the headers. */
INLINE __u32 build_geneve_headers(struct scratch *scratch, __u32 frame_length)
{
	bool wide = is_wide(scratch->tunnel.key);
	bool option = wide && !(scratch->port.flags & ALL_FIXED);
	__u32 length = option ? sizeof(struct geneve_header) : GENEVE_LEN;
	struct geneve_header *geneve = (void *)scratch->buffer + OUTER_IP + ip_length_of(geneve_family(scratch));
	struct ip_fields fields = {
		.source = &scratch->tunnel.ends.remote,
		.destination = &scratch->tunnel.ends.local,
		.protocol = IPPROTO_UDP,
		.ttl = DEFAULT_TTL,
		.dont_fragment = true,
	};

	build_ip(scratch, &fields, length + frame_length);
	if (geneve_family(scratch) != outer_family(scratch)) {
		*(__be16 *)(scratch->buffer + OUTER + MAC_PAIR_LEN) = IPV6;
		build_ipv6(scratch, &fields, length + frame_length);
	}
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
	return ETH_HLEN + ip_length_of(geneve_family(scratch)) + length;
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
	if (reset_skb(skb, scratch, geneve_family(scratch), headers + length) || store(skb, 0, scratch, OUTER, headers) ||
	    store(skb, headers, scratch, FRAME, length))
		return drop_received(scratch->port.tunnel.slot, TOO_BIG);
	return bpf_redirect(scratch->port.ifindex, 0);
}
