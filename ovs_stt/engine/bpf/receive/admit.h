/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Decides whose segments the engine takes. */
#pragma once

#include "common/ipsec.h"
#include "ports/route.h"
#include "reassembly/segment.h"

#define FLOW_REMOTE_RANKS 0xf0f0
#define NO_VERDICT (-1)
/* Enough source ports to meet each of a few equal-cost routes. */
#define ROUTE_BACK_TRIES 8

INLINE bool is_listening(__be16 dst_port)
{
	const struct port_bitmap *listening = array_entry(&stt_listening, 0);
	__u32 number = bpf_ntohs(dst_port);

	return listening && listening->bits[at_most(number / 8, sizeof(listening->bits) - 1)] & 1 << number % 8;
}

INLINE bool is_for_this_host(const struct scratch *scratch)
{
	return is_own_address(&scratch->tunnel.ends.local);
}

INLINE bool is_allowed(const struct scratch *scratch)
{
	struct prefix prefix = { .length = 128 };

	copy_ipv6(prefix.words, &scratch->tunnel.ends.remote);
	return scratch->settings.allow_all || bpf_map_lookup_elem(&stt_allowed, &prefix);
}

/* The key of the sender's entry for all devices. */
INLINE struct sender_key sender_key(const struct scratch *scratch)
{
	return (struct sender_key){ .remote = scratch->tunnel.ends.remote, .local = scratch->tunnel.ends.local };
}

INLINE bool route_back_leaves_by(struct __sk_buff *skb, struct scratch *scratch, __u32 ifindex)
{
	struct path back = {};

	for (__u32 try = 0; try < ROUTE_BACK_TRIES; try++)
		if (ask_kernel(skb, scratch, IPPROTO_TCP, bpf_htons(STT_FIRST_SOURCE_PORT + try), &back) == ROUTE_FOUND &&
		    back.ifindex == ifindex)
			return true;
	return false;
}

/* The verdict on this sender, at this address and device: a drop reason, or NO_VERDICT. A sender that the
 * daemon has admitted is also heard on the device that the route back takes now, so that a failover needs
 * no daemon.
 */
GLOBAL int look_up_sender(struct __sk_buff *skb, struct scratch *scratch, __u32 dst_port)
{
	const struct sender *sender, *on_device;
	struct sender_key key;

	if (!scratch || !is_for_this_host(scratch) || !ipsec_verdicts_hold(skb, scratch))
		return NO_VERDICT;
	key = sender_key(scratch);
	sender = bpf_map_lookup_elem(&stt_senders, &key);
	if (!sender || sender->refusal)
		return sender ? (int)sender->refusal : NO_VERDICT;
	key.ifindex = scratch->segment.ifindex;
	on_device = bpf_map_lookup_elem(&stt_senders, &key);
	scratch->tunnel.ends.dst_port = dst_port;
	if ((on_device && !on_device->refusal) || route_back_leaves_by(skb, scratch, key.ifindex))
		return NOT_DROPPED;
	return on_device ? WRONG_DEVICE : NO_VERDICT;
}

INLINE int sender_verdict(struct __sk_buff *skb, struct scratch *scratch)
{
	typeof(scratch->caches.sender) *cached = &scratch->caches.sender;
	struct sender_key key = sender_key(scratch);
	__u64 epoch = route_epoch(scratch);
	const struct tcp_header *tcp;
	int verdict;

	key.ifindex = scratch->segment.ifindex;
	if (cached->epoch == epoch && SAME(&cached->key, &key))
		return NOT_DROPPED;
	tcp = buffer_at(scratch, OUTER_IP + received_ip_header_length(scratch));
	verdict = look_up_sender(skb, scratch, tcp->destination_port);
	if (verdict == NOT_DROPPED) {
		cached->key = key;
		cached->epoch = epoch;
	}
	return verdict;
}

INLINE bool some_port_may_listen(const struct scratch *scratch)
{
	struct sender_key key = { .remote = scratch->tunnel.ends.remote };

	return scratch->settings.ranks_in_use & FLOW_REMOTE_RANKS || bpf_map_lookup_elem(&stt_senders, &key);
}
