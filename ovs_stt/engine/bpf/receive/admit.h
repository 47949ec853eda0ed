/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Decides whose segments the engine takes. */
#pragma once

#include "common/ipsec.h"
#include "ports/route.h"
#include "reassembly/segment.h"
#include "receive/firewall.h"

#define FLOW_REMOTE_RANKS 0xf0f0
#define NO_VERDICT (-1)
/* Beside GO_ON and the tc verdicts. */
#define UNJUDGED (GO_ON + 1)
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

INLINE bool some_port_may_listen(const struct scratch *scratch)
{
	struct sender_key key = { .remote = scratch->tunnel.ends.remote };

	return scratch->settings.ranks_in_use & FLOW_REMOTE_RANKS || bpf_map_lookup_elem(&stt_senders, &key);
}

INLINE const struct tcp_header *received_tcp_header(struct scratch *scratch)
{
	return buffer_at(scratch, OUTER_IP + received_ip_header_length(scratch));
}

/* Whether this CPU's last admitted segment, a moment ago, came the same way. */
INLINE bool was_just_admitted(struct scratch *scratch)
{
	const typeof(scratch->caches.sender) *cached = &scratch->caches.sender;
	struct sender_key key = sender_key(scratch);

	key.ifindex = scratch->segment.ifindex;
	return cached->epoch == route_epoch(scratch) && SAME(&cached->key, &key) &&
	       cached->dst_port == received_tcp_header(scratch)->destination_port;
}

/* Returns GO_ON for an admitted sender, UNJUDGED for one that the daemon does not know, or a tc verdict. */
GLOBAL int admit(struct __sk_buff *skb, struct scratch *scratch)
{
	typeof(scratch->caches.sender) *cached;
	bool passed_firewall;
	int reason, verdict;
	__be16 dst_port;

	if (!scratch)
		return TC_ACT_SHOT;
	dst_port = received_tcp_header(scratch)->destination_port;
	reason = look_up_sender(skb, scratch, dst_port);
	if (reason == NO_VERDICT) {
		if (!is_for_this_host(scratch))
			return TC_ACT_UNSPEC;
		if (!is_allowed(scratch))
			return drop(NOT_ALLOWED);
		if (!some_port_may_listen(scratch))
			return UNJUDGED;
		/* A spare uplink serves only the failover of known peers. */
		if (underlay_role(scratch->segment.ifindex) == UNDERLAY_SPARE)
			return drop(WRONG_DEVICE);
	} else if (reason) {
		return drop(reason);
	}
	if (received_ip_header_length(scratch) < IPV4_LEN)
		return drop(MALFORMED_SEGMENT);

	/* Before it went to the daemon, or as its first IP fragment. The host's own segments need not. */
	passed_firewall = scratch->retried || scratch->segment.collected;
	scratch->tunnel.ends.dst_port = dst_port;
	if (!passed_firewall && scratch->segment.ifindex != LOOPBACK_IFINDEX) {
		verdict = apply_firewall(skb, scratch, reason == NO_VERDICT);
		if (verdict != GO_ON)
			return verdict;
	}
	if (reason == NO_VERDICT)
		return UNJUDGED;
	cached = &scratch->caches.sender;
	cached->key = sender_key(scratch);
	cached->key.ifindex = scratch->segment.ifindex;
	cached->dst_port = dst_port;
	cached->epoch = passed_firewall ? 0 : route_epoch(scratch);
	return GO_ON;
}
