/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* A kernel tunnel device as backing port: its packets are taken before it encapsulates them, and ours
 * enter it as if it had just decapsulated them.
 */
#pragma once

#include "backing/flow_choice.h"

/* Ports that share a device are told apart by their peers. */
struct peer_port_key {
	__u64 ifindex;
	union address remote;
};

TABLE(stt_peer_ports, BPF_MAP_TYPE_HASH, struct peer_port_key, struct port, 2 * MAX_PORTS);

/* Too large for the stack, and the scratch area may be in use at egress. */
PER_CPU_ARRAY(stt_options, struct options, 1);

INLINE const struct port *port_of_device(struct __sk_buff *skb, const union address *remote)
{
	struct tx_port_key port_key = { .ifindex = skb->ifindex };
	struct peer_port_key peer_key = { .ifindex = skb->ifindex, .remote = *remote };

	return bpf_map_lookup_elem(&stt_entrances, &port_key) ?: bpf_map_lookup_elem(&stt_peer_ports, &peer_key);
}

INLINE void read_key(struct __sk_buff *skb, struct flow_choice *choice, __u32 low_half)
{
	struct options *options;
	long length;

	/* The helper's half of the key proves that the whole was read from the right place. */
	choice->key = whole_tunnel_id(skb);
	choice->key_is_missing = (__u32)bpf_be64_to_cpu(choice->key) != low_half;
	if (!key_is_in_option(choice))
		return;
	options = array_entry(&stt_options, 0);
	length = options ? bpf_skb_get_tunnel_opt(skb, options, MAX_OPTIONS_LEN) : 0;
	read_wide_key(choice, options, length > 0 ? length : 0);
	/* On a bridge that does not use the option, this ID is a key like any other. */
	if (key_form_of(skb->ifindex) == KEY_IN_ID)
		choice->key_is_missing = false;
}

/* What the host announces on every device, such as its IPv6 groups, is no tenant's loss. ARP shows a
 * route that lacks its tunnel.
 */
INLINE bool is_hosts_chatter(struct __sk_buff *skb)
{
	__u8 first_byte = 0;

	bpf_skb_load_bytes(skb, 0, &first_byte, 1);
	return !skb->ingress_ifindex && first_byte & 1 && skb->protocol != bpf_htons(ETH_P_ARP);
}

/* Whether a GSO frame is plain UDP, whose checksum field holds the seed that an offload expects. */
GLOBAL int is_seeded_udp(struct __sk_buff *skb)
{
	__u32 headers[(IPV6_LEN + UDP_LEN) / 4], ip_length = ip_length_of(skb->protocol);
	const struct udphdr *udp = (void *)headers + ip_length;
	bool ipv4 = skb->protocol == IPV4;
	struct offload offload = {};

	if ((!ipv4 && skb->protocol != IPV6) || peek(skb, ETH_HLEN, headers, sizeof(headers) / 4) ||
	    (ipv4 ? ((struct iphdr *)headers)->protocol : ((struct ipv6hdr *)headers)->nexthdr) != IPPROTO_UDP)
		return false;
	read_offload(skb, &offload);
	return offload.state == CHECKSUM_PARTIAL && offload.start == ETH_HLEN + ip_length &&
	       offload.field == checksum_field(IPPROTO_UDP) && bpf_ntohs(udp->len) == skb->len - offload.start &&
	       udp->check == fold(pseudo_header_sum(headers, ipv4, IPPROTO_UDP, skb->len - offload.start));
}

/* Each frame reaches `stt_device` by one trip through the backlog, so none overtakes another. The trip removes
 * the switch's metadata and the tenant's conntrack entry. A GSO frame crosses a device, which cuts it if
 * STT cannot carry it whole.
 */
INLINE int queue_for_sending(struct __sk_buff *skb, const struct settings *settings, struct tunnel *tunnel)
{
	if (skb->gso_size && is_seeded_udp(skb))
		tunnel->flags |= UDP_IS_SUMMED;
	if (save_in_mark(skb, tunnel, SEND))
		return drop_sent(tunnel->slot, KERNEL_REFUSED);
	if (!skb->gso_size)
		return bpf_redirect(settings->plain_ifindex, BPF_F_INGRESS);
	return bpf_redirect(tunnel->flags & UDP_IS_SUMMED ? settings->plain_ifindex : settings->tso_ifindex, 0);
}

INLINE int from_metadata_backing(struct __sk_buff *skb)
{
	const struct settings *settings = array_entry(&stt_settings, 0);
	struct flow_choice choice = {};
	const struct port *port;
	struct tunnel tunnel;
	bool has_metadata;
	__u32 low_half = 0;
	int reason;

	has_metadata = read_metadata(skb, &choice.local, &choice.remote, &low_half);
	if (!has_metadata && is_hosts_chatter(skb))
		return TC_ACT_SHOT;
	port = port_of_device(skb, &choice.remote);
	if (!port || !settings)
		return drop(has_metadata ? NO_PORT : NO_DESTINATION);
	tunnel = port->tunnel;
	if (!has_metadata)
		return drop_sent(tunnel.slot, NO_DESTINATION);
	read_key(skb, &choice, low_half);
	choose_mark(skb, &tunnel);
	reason = apply_choice(&tunnel, &choice);
	return reason ? drop_sent(tunnel.slot, reason) : queue_for_sending(skb, settings, &tunnel);
}

/* For a wide key that `deliver` has not sent through the helper. */
INLINE int write_wide_key(struct __sk_buff *skb, const struct tunnel *tunnel)
{
	const struct port *port = port_of_device(skb, &tunnel->ends.remote);
	struct wide_key_option option = wide_key_option(tunnel->key);
	__u64 key = bpf_be64_to_cpu(tunnel->key);

	if (!port)
		return NO_PORT;
	if (port->flags & THROUGH_HELPER) {
		if (key >> 32 || key_form_of(skb->ifindex) != KEY_IN_ID)
			return WIDE_KEY_UNDELIVERED;
		return set_received_metadata(skb, &tunnel->ends, key) ? KERNEL_REFUSED : NOT_DROPPED;
	}
	if (set_received_metadata(skb, &tunnel->ends, WIDE_KEY_ID) ||
	    (!(port->flags & ALL_FIXED) && bpf_skb_set_tunnel_opt(skb, &option, sizeof(option))))
		return KERNEL_REFUSED;
	return NOT_DROPPED;
}

/* A redirect drops metadata, so a packet that has some came through the helper, or from the network. */
INLINE int into_metadata_backing(struct __sk_buff *skb)
{
	enum metadata_origin origin = metadata_origin(skb);
	struct tunnel tunnel = {};
	int reason = NOT_DROPPED;

	if (origin != NO_METADATA)
		return origin == FROM_HELPER ? accept_from_helper(skb) : drop(FOREIGN_CARRIER_PACKET);
	if (restore_from_mark(skb, &tunnel) != HAND_TO_SWITCH)
		return drop(QUEUE_OVERRUN);
	if (is_wide(tunnel.key))
		reason = write_wide_key(skb, &tunnel);
	else if (set_received_metadata(skb, &tunnel.ends, bpf_be64_to_cpu(tunnel.key)))
		reason = KERNEL_REFUSED;
	return reason ? drop(reason) : TC_ACT_UNSPEC;
}
