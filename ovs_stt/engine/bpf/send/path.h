/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Finds the way to a frame's peer. The kernel gives the device, the next hop and the MTU. The daemon's
 * table gives the source address and the IPsec verdict, and a route for when the kernel cannot say.
 */
#pragma once

#include "common/ipsec.h"
#include "ports/route.h"

/* In place of a drop reason. */
#define PATH_UNKNOWN (-1)

INLINE __u32 device_flags(__u32 ifindex)
{
	const __u32 *flags = bpf_map_lookup_elem(&stt_devices, &ifindex);

	return flags ? *flags : 0;
}

INLINE __u32 reported_mtu(const struct scratch *scratch)
{
	union address remote = scratch->tunnel.ends.remote;
	const struct reported_mtu *report = bpf_map_lookup_elem(&stt_path_mtus, &remote);

	return report && report->until > bpf_ktime_get_coarse_ns() ? report->mtu : LONGEST_PACKET;
}

INLINE bool may_send_by(__u32 ifindex)
{
	return !underlay_role(0) || underlay_role(ifindex) == UNDERLAY_NAMED;
}

/* Puts the kernel's route of this moment into the daemon's entry. Returns a drop reason. */
INLINE int apply_kernel_route(struct __sk_buff *skb, struct scratch *scratch, struct path *path)
{
	/* The helper passes over an IPv4 route's MTU unless it is locked. */
	__u32 daemons_mtu = path->mtu ?: LONGEST_PACKET, daemons_device = path->ifindex;

	switch (ask_kernel(skb, scratch, IPPROTO_TCP, scratch->segment.source_port, path)) {
	case ROUTE_FOUND:
		if (!may_send_by(path->ifindex))
			return NOT_UNDERLAY;
		path->mtu = MIN(path->mtu, daemons_mtu);
		/* A device that goes takes its address along, and the daemon may not know yet. Segments meant
		 * for WireGuard must not then follow the default route.
		 */
		if (is_own_address(&path->source) &&
		    (path->ifindex == daemons_device || !is_routed_away(skb, &path->source)))
			return NOT_DROPPED;
		return is_unset(&scratch->tunnel.ends.local) || is_own_address(&scratch->tunnel.ends.local) ?
			       PATH_UNKNOWN :
			       NO_ROUTE;
	case ROUTE_MISSING:
		return NO_ROUTE;
	default:
		return path->refusal ?: may_send_by(path->ifindex) ? NOT_DROPPED : NOT_UNDERLAY;
	}
}

/* Fills the cache's entry for this flow. Returns a drop reason, or PATH_UNKNOWN. */
GLOBAL int look_up_path(struct __sk_buff *skb, struct scratch *scratch, struct cached_path *cached)
{
	const struct path *known;
	struct path_key key;
	__u32 reported;
	int reason;

	if (!scratch || !cached)
		return NO_ROUTE;
	key = path_key(scratch);
	known = bpf_map_lookup_elem(&stt_paths, &key);
	if (!known)
		return PATH_UNKNOWN;
	cached->path = *known;
	reason = cached->path.refusal;
	scratch->lacks_neighbour = false;
	if (reason != IPSEC_POLICY && !cached->path.is_local)
		reason = apply_kernel_route(skb, scratch, &cached->path);
	if (reason)
		return reason == PATH_UNKNOWN && scratch->retried ? NO_ROUTE : reason;
	cached->device_flags = device_flags(cached->path.ifindex);
	cached->lacks_neighbour = scratch->lacks_neighbour;
	reported = reported_mtu(scratch);
	cached->path.mtu = MIN(cached->path.mtu, reported);
	if (cached->path.mtu < SMALLEST_MTU)
		return NO_ROUTE;
	return cached->device_flags & DEVICE_IS_TUNNEL ? ROUTING_LOOP : NOT_DROPPED;
}

/* Fills scratch->path for the flow of scratch->segment.source_port. Returns as `look_up_path` does. */
INLINE int find_path(struct __sk_buff *skb, struct scratch *scratch)
{
	__be16 source_port = scratch->segment.source_port;
	struct cached_path *cached = &scratch->caches.paths[at_most(source_port >> 8 & (CACHED_PATHS - 1),
								    CACHED_PATHS - 1)];
	__u64 epoch = route_epoch(scratch) | source_port;

	if (!ipsec_verdicts_hold(skb, scratch))
		return PATH_UNKNOWN;
	if (cached->epoch != epoch || !SAME(&cached->ends, &scratch->tunnel.ends)) {
		int reason;

		cached->epoch = 0;
		reason = look_up_path(skb, scratch, cached);
		if (reason)
			return reason;
		cached->ends = scratch->tunnel.ends;
		cached->epoch = epoch;
	}
	scratch->path = cached->path;
	scratch->lacks_neighbour = cached->lacks_neighbour;
	scratch->over_veth = cached->device_flags & DEVICE_IS_VETH;
	return NOT_DROPPED;
}
