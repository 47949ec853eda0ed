/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Notices any change to the host's IPsec policies, at once and with no daemon.
 *
 * The daemon judges which peers a policy covers, and stores the stamp that the policies had then. Its
 * verdicts count only while the stamp is the same.
 */
#pragma once

#include "common/scratch.h"

#define IPSEC_INBOUND 0
#define IPSEC_OUTBOUND 1
#define IPSEC_BLOCK 1

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct list_head {
	struct list_head *next;
};
struct netns_xfrm___policies {
	struct list_head policy_all;
	unsigned int policy_count[6];
	__u8 policy_default[3];
};
struct net___policies {
	struct netns_xfrm___policies xfrm;
};
struct xfrm_policy_walk_entry {
	struct list_head all;
};
struct xfrm_lifetime_cur {
	__u64 add_time;
};
struct xfrm_policy {
	__u32 index;
	struct xfrm_lifetime_cur curlft;
	struct xfrm_policy_walk_entry walk;
};
#pragma clang attribute pop

INLINE __u64 stir(__u64 stamp, __u64 value)
{
	stamp = (stamp ^ value) * 0x9e3779b97f4a7c15ULL;
	return stamp ^ stamp >> 32;
}

/* A new or replaced policy becomes the first of the kernel's list, and a removed one changes a count. */
INLINE __u32 stamp_of_policies(struct net___policies *net, __u64 counts)
{
	void *first = BPF_CORE_READ(net, xfrm.policy_all.next);
	struct xfrm_policy *newest = first - bpf_core_field_offset(struct xfrm_policy, walk.all);
	__u64 stamp = stir(stir(0, counts), (__u64)first);

	return stir(stir(stamp, BPF_CORE_READ(newest, index)), BPF_CORE_READ(newest, curlft.add_time)) | 1;
}

/* Nonzero if a default policy blocks, and different for each direction. */
INLINE __u32 stamp_of_defaults(struct net___policies *net)
{
	__u8 defaults[2] = {};

	if (bpf_core_field_exists(net->xfrm.policy_default))
		bpf_core_read(defaults, sizeof(defaults), &net->xfrm.policy_default);
	return (defaults[IPSEC_INBOUND] & IPSEC_BLOCK) << 1 | (defaults[IPSEC_OUTBOUND] & IPSEC_BLOCK) << 2;
}

/* 0 on a host with no policy, and no default that blocks. */
GLOBAL int ipsec_stamp(struct __sk_buff *context, struct scratch *scratch)
{
	struct sk_buff *skb = (void *)context;
	struct net___policies *net = NULL;
	__u64 counts = 0;

	if (!scratch || !bpf_core_field_exists(net->xfrm))
		return 0;
	if (!scratch->namespace)
		scratch->namespace = (__u64)BPF_CORE_READ(skb, dev, nd_net.net);
	net = (void *)scratch->namespace;
	/* Both directions' counts in one read. */
	bpf_core_read(&counts, sizeof(counts), &net->xfrm.policy_count[IPSEC_INBOUND]);
	return (counts ? stamp_of_policies(net, counts) : 0) ^ stamp_of_defaults(net);
}

INLINE bool ipsec_verdicts_hold(struct __sk_buff *skb, struct scratch *scratch)
{
	return (__u32)ipsec_stamp(skb, scratch) == scratch->settings.ipsec_stamp;
}
