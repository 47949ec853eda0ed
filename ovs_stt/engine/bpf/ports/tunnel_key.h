/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Reads and writes the tunnel metadata that the kernel keeps beside a packet. */
#pragma once

#include "common/kernel.h"
#include "ports/tables.h"

/* As a backing port's ID it may mean: the key is in the option. */
#define WIDE_KEY_ID 0xffffff

enum metadata_origin { NO_METADATA, FROM_NETWORK, FROM_HELPER };

INLINE bool is_wide(__be64 key)
{
	return bpf_be64_to_cpu(key) >= WIDE_KEY_ID;
}

/* For a packet at a tunnel device's ingress. Only a switch makes metadata that is meant for sending, so
 * no packet from the network can pass for the helper bridge's.
 */
INLINE enum metadata_origin metadata_origin(struct __sk_buff *skb)
{
	struct dst_entry *dst = attached_dst(skb);

	if (!dst)
		return NO_METADATA;
	return is_for_sending(dst) ? FROM_HELPER : FROM_NETWORK;
}

/* The kernel's helper names the addresses as a receiver sees them, so its "local" is the destination. */
INLINE bool read_metadata(struct __sk_buff *skb, union address *source, union address *destination, __u32 *id)
{
	struct bpf_tunnel_key key;

	if (!bpf_skb_get_tunnel_key(skb, &key, sizeof(key), 0)) {
		set_ipv4(destination, bpf_htonl(key.local_ipv4));
		set_ipv4(source, bpf_htonl(key.remote_ipv4));
	} else if (!bpf_skb_get_tunnel_key(skb, &key, sizeof(key), BPF_F_TUNINFO_IPV6)) {
		copy_ipv6(destination, key.local_ipv6);
		copy_ipv6(source, key.remote_ipv6);
	} else {
		return false;
	}
	*id = key.tunnel_id;
	return true;
}

/* This one names them as a sender does, so its "remote" is the destination. */
INLINE long write_metadata(struct __sk_buff *skb, const union address *source, const union address *destination,
			   __u32 id)
{
	struct bpf_tunnel_key key = { .tunnel_id = id, .tunnel_ttl = DEFAULT_TTL };

	if (is_ipv4(source)) {
		key.remote_ipv4 = bpf_ntohl(destination->words[3]);
		key.local_ipv4 = bpf_ntohl(source->words[3]);
		return bpf_skb_set_tunnel_key(skb, &key, sizeof(key), 0);
	}
	copy_ipv6(key.remote_ipv6, destination);
	copy_ipv6(key.local_ipv6, source);
	return bpf_skb_set_tunnel_key(skb, &key, sizeof(key), BPF_F_TUNINFO_IPV6);
}

INLINE long set_received_metadata(struct __sk_buff *skb, const struct path_key *ends, __u32 id)
{
	return write_metadata(skb, &ends->remote, &ends->local, id);
}
