/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Asks the kernel how it would route a segment.
 *
 * The helper answers only for a packet that came in on a forwarding device. The daemon turns forwarding
 * on for the loopback device, which is also where routing rules expect the host's own packets to come from.
 */
#pragma once

#include "common/scratch.h"
#include "ports/counters.h"

/* From Linux 6.10 on. The mark shares its place with the resulting source MAC. */
#define FIB_LOOKUP_MARK (1 << 5)
#define LONGEST_PACKET 0xffff

enum route_answer { ROUTE_FOUND, ROUTE_MISSING, KERNEL_CANNOT_SAY };

INLINE long look_up_fib(struct __sk_buff *skb, const struct path_key *ends, struct bpf_fib_lookup *fib,
			__u8 protocol, __be16 source_port, __u16 length, bool with_mark)
{
	*fib = (struct bpf_fib_lookup){
		.family = AF_INET6,
		.l4_protocol = protocol,
		.sport = source_port,
		.dport = ends->dst_port,
		.tot_len = length,
		.ifindex = LOOPBACK_IFINDEX,
	};
	if (is_ipv4(&ends->remote)) {
		fib->family = AF_INET;
		fib->ipv4_src = ends->local.words[3];
		fib->ipv4_dst = ends->remote.words[3];
	} else {
		copy_ipv6(fib->ipv6_src, &ends->local);
		copy_ipv6(fib->ipv6_dst, &ends->remote);
	}
	*(__u32 *)fib->smac = ends->mark;
	return bpf_fib_lookup(skb, fib, sizeof(*fib), with_mark ? FIB_LOOKUP_MARK : 0);
}

/* Fills in the device, next hop and MTU for scratch->tunnel, and sets scratch->lacks_neighbour. The port
 * picks among equal-cost routes.
 */
GLOBAL int ask_kernel(struct __sk_buff *skb, struct scratch *scratch, __u32 protocol, __u32 source_port,
		      struct path *path)
{
	const struct path_key *ends;
	struct bpf_fib_lookup fib;
	bool with_mark;
	long result;

	if (!scratch || !path)
		return KERNEL_CANNOT_SAY;
	ends = &scratch->tunnel.ends;
	with_mark = ends->mark;
	result = look_up_fib(skb, ends, &fib, protocol, source_port, 1, with_mark);
	if (result < 0 && !(ends->mark & scratch->settings.routing_marks)) {
		with_mark = false;
		result = look_up_fib(skb, ends, &fib, protocol, source_port, 1, false);
	}
	if (result < 0 || result == BPF_FIB_LKUP_RET_FWD_DISABLED || result == BPF_FIB_LKUP_RET_UNSUPP_LWT)
		return KERNEL_CANNOT_SAY;
	if (result != BPF_FIB_LKUP_RET_SUCCESS && result != BPF_FIB_LKUP_RET_NO_NEIGH)
		return ROUTE_MISSING;

	path->ifindex = fib.ifindex;
	scratch->lacks_neighbour = result == BPF_FIB_LKUP_RET_NO_NEIGH;
	if (fib.family == AF_INET)
		set_ipv4(&path->next_hop, fib.ipv4_dst);
	else
		copy_ipv6(&path->next_hop, fib.ipv6_dst);
	/* With no neighbour yet, the helper tells the MTU only for a packet that exceeds it. */
	if (result == BPF_FIB_LKUP_RET_NO_NEIGH)
		look_up_fib(skb, ends, &fib, protocol, source_port, LONGEST_PACKET, with_mark);
	path->mtu = fib.mtu_result;
	return ROUTE_FOUND;
}

/* Whether the kernel would forward a packet for this address, as it would not for one of the host's. */
GLOBAL int is_routed_away(struct __sk_buff *skb, const union address *address)
{
	struct path_key ends = {};
	struct bpf_fib_lookup fib;
	long result;

	if (!address)
		return true;
	ends.remote = *address;
	result = look_up_fib(skb, &ends, &fib, IPPROTO_TCP, 0, 1, false);
	return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH;
}

/* Changes with every change to a table, and every four clock ticks (at most 40 ms), since the kernel
 * does not say when its routes change. The low 16 bits are the caller's.
 */
INLINE __u64 route_epoch(const struct scratch *scratch)
{
	return (__u64)scratch->settings.generation << 32 | (__u32)(bpf_jiffies64() / 4 << 16);
}

INLINE bool is_own_address(const union address *address)
{
	union address key = *address;

	return bpf_map_lookup_elem(&stt_addresses, &key);
}
