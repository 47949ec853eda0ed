/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Hands a packet to the daemon, behind a header that says why. The daemon's layout.py mirrors it. */
#pragma once

#include "common/scratch.h"
#include "ports/counters.h"

#define NANOSECONDS 1000000000ULL
#define UPCALL_ETHERTYPE bpf_htons(ETH_P_802_EX1)
/* So that new peers cannot fill the daemon's queue, or keep it busy. */
#define LOOKUPS_PER_SECOND 2000
#define LOOKUP_BURST 2048

/* The packet comes back unchanged once the daemon has filled in the table. ASK_FIREWALL starts at the daemon. */
enum upcall_kind { NEW_SENDER = 2, NEW_PATH, ASK_FIREWALL = 7 };

struct upcall_header {
	__u8 macs[MAC_PAIR_LEN];
	__be16 ethertype;
	__u16 start; /* of the IP packet or the frame, counted from this header */
	__u32 kind;
	__u32 ifindex; /* on which a segment came in */
	__be16 tag_protocol;
	__u16 tag;
	__u32 priority;
	struct path_key path;
	struct tunnel tunnel;
};

/* CPUs may race here. That makes the limit inexact and nothing worse. */
INLINE bool spend(struct budget *budget, __u64 per_second, __u64 burst)
{
	__u64 now = bpf_ktime_get_coarse_ns(), cost = NANOSECONDS / per_second;
	__u64 spent_until = MAX(budget->spent_until, now) + cost;

	if (spent_until > now + burst * cost)
		return false;
	budget->spent_until = spent_until;
	return true;
}

GLOBAL int upcall(struct __sk_buff *skb, struct scratch *scratch, __u32 kind, __u32 start)
{
	struct upcall_header header = { .ethertype = UPCALL_ETHERTYPE, .kind = kind };

	if (!scratch)
		return TC_ACT_SHOT;
	header.start = sizeof(header) + start;
	header.ifindex = scratch->segment.ifindex;
	header.tag_protocol = scratch->tag_protocol;
	header.tag = scratch->tag;
	header.priority = skb->priority;
	header.path = path_key(scratch);
	header.tunnel = scratch->tunnel;
	if (bpf_skb_change_head(skb, sizeof(header), 0) || bpf_skb_store_bytes(skb, 0, &header, sizeof(header), 0))
		return drop(TOO_BIG);
	/* At ingress nothing segments the packet or checks its length. */
	return bpf_redirect(scratch->settings.slow_ifindex, BPF_F_INGRESS);
}

INLINE int ask_daemon(struct __sk_buff *skb, struct scratch *scratch, enum upcall_kind kind, __u32 start)
{
	if (scratch->retried || !spend(&scratch->lookups, LOOKUPS_PER_SECOND, LOOKUP_BURST))
		return drop(SLOW_PATH_FULL);
	count(PEER_LOOKUPS, 1);
	return upcall(skb, scratch, kind, start);
}
