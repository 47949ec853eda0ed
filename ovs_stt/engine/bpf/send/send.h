/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Decides how a tenant's frame leaves, given scratch->tunnel. */
#pragma once

#include "common/frame.h"
#include "ports/upcall.h"
#include "receive/admit.h"
#include "receive/deliver.h"
#include "send/path.h"
#include "send/transmit.h"

/* The first segment must hold all headers, or the receiver cannot deliver the frame in pieces. */
#define MIN_TSO_MSS 256
#define HEADERS_ONLY sizeof(struct frame_head)
#define WHOLE_FRAME 65536

INLINE void choose_mark(struct __sk_buff *skb, struct tunnel *tunnel)
{
	if (!(tunnel->flags & SET_MARK))
		tunnel->ends.mark = skb->mark;
}

/* The plain device has no offloads, so the kernel segments the frame and finishes its checksums. */
INLINE int finish_in_kernel(struct __sk_buff *skb, struct scratch *scratch)
{
	if (scratch->frame_start || save_in_mark(skb, &scratch->tunnel, SEND))
		return drop_sent(scratch->tunnel.slot, BAD_OFFLOAD);
	return bpf_redirect(scratch->settings.plain_ifindex, 0);
}

/* Whether the offload belongs to the outermost TCP or UDP header, the only one STT can describe. */
INLINE bool offload_is_plain(struct __sk_buff *skb, const struct scratch *scratch, __u32 length)
{
	const struct offload *offload = &scratch->offload;

	return offload->state == CHECKSUM_PARTIAL && scratch->inner.protocol &&
	       skb->len - offload->start == length - scratch->inner.l4 &&
	       offload->field == checksum_field(scratch->inner.protocol);
}

INLINE bool fits_tso(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	const struct tcp_header *tcp = inner_l4(scratch, FRAME);

	return offload_is_plain(skb, scratch, length) && scratch->inner.protocol == IPPROTO_TCP &&
	       !scratch->frame_start && length <= STT_MAX_SENT && skb->gso_size >= MIN_TSO_MSS &&
	       length > scratch->inner.headers_end + skb->gso_size &&
	       !(tcp->flags & (TCP_SYN | TCP_RST | TCP_URG | TCP_CWR));
}

/* Our own segment, bridged back into a tunnel port. It would grow and multiply without end. */
INLINE bool is_own_segment(struct scratch *scratch)
{
	const struct tcp_header *tcp = inner_l4(scratch, FRAME);
	const void *ip = inner_l3(scratch, FRAME);
	union address source;

	if (scratch->inner.protocol != IPPROTO_TCP || tcp->destination_port != scratch->tunnel.ends.dst_port)
		return false;
	if (scratch->inner.family == IPV4)
		set_ipv4(&source, ((const struct iphdr *)ip)->saddr);
	else
		copy_ipv6(&source, &((const struct ipv6hdr *)ip)->saddr);
	return same_address(&source, &scratch->path.source) && tcp->window == 0xffff;
}

/* Fills scratch->tunnel from the port whose device the skb came from, and says whether there is one. */
INLINE bool find_tx_port(struct __sk_buff *skb, struct scratch *scratch)
{
	struct tx_port_key port_key = { .ifindex = skb->ifindex };
	typeof(scratch->caches.tx_port) *cached = &scratch->caches.tx_port;

	if (cached->generation != scratch->settings.generation || cached->ifindex != skb->ifindex) {
		const struct port *port = bpf_map_lookup_elem(&stt_entrances, &port_key);

		if (!port)
			return false;
		cached->tunnel = port->tunnel;
		cached->ifindex = skb->ifindex;
		cached->generation = scratch->settings.generation;
	}
	scratch->tunnel = cached->tunnel;
	return true;
}

/* Gives the frame to the port that would have received it, under the same rules. */
GLOBAL int bypass(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 slot;
	int length;

	if (!scratch)
		return TC_ACT_SHOT;
	slot = scratch->tunnel.slot;
	scratch->tunnel.ends.local = scratch->tunnel.ends.remote;
	scratch->tunnel.ends.remote = scratch->path.source;
	count_sent(slot, skb->len - scratch->frame_start);
	if (!is_allowed(scratch))
		return drop(NOT_ALLOWED);
	if (!find_port(scratch))
		return drop_stray(scratch);
	count(BYPASSED_FRAMES, 1);
	if (!scratch->frame_start)
		return deliver(skb, scratch, false);
	length = load_frame(skb, scratch, WHOLE_FRAME, false);
	return length < 0 ? drop_sent(slot, MALFORMED_FRAME) : deliver_buffer(skb, scratch, length, false);
}

/* Does the offload's work in the buffer. Returns the sum of all that the checksum covers, which is then the
 * complement of its seed.
 */
INLINE __u16 finish_offload(struct scratch *scratch, __u32 length)
{
	const struct inner *inner = &scratch->inner;
	__u16 seed;

	/* With userspace TSO, Open vSwitch 3.5.0 gives these a wrong seed. */
	if (inner->family == IPV6 && inner->protocol == IPPROTO_UDP)
		seed_checksum(scratch, FRAME, length_by_ip_header(scratch, FRAME));
	seed = *(__u16 *)buffer_at(scratch, FRAME + inner->l4 + checksum_field(inner->protocol));
	finish_checksum(scratch, FRAME, (__u32)sum_buffer(scratch, FRAME + inner->l4, length - inner->l4));
	return ~seed;
}

/* For a datagram of which only the headers are in the buffer. A good checksum tells what the rest sums to. */
INLINE int send_summed(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	const struct inner *inner = &scratch->inner;
	__u16 l4_sum = 0;

	if (inner->protocol == IPPROTO_UDP)
		l4_sum = ~fold(pseudo_header_sum(inner_l3(scratch, FRAME), inner->family == IPV4, IPPROTO_UDP,
						 length - inner->l4));
	if (!(l4_sum && can_wrap_in_place(skb, scratch, length)) && load_frame(skb, scratch, WHOLE_FRAME, true) < 0)
		return drop_sent(scratch->tunnel.slot, MALFORMED_FRAME);
	if (l4_sum)
		frame_header(scratch)->flags = STT_VERIFIED;
	return transmit_copy(skb, scratch, length, l4_sum);
}

INLINE int send_on_path(struct __sk_buff *skb, struct scratch *scratch)
{
	bool is_summed = scratch->tunnel.flags & UDP_IS_SUMMED && scratch->offload.state == CHECKSUM_NONE;
	int length = load_frame(skb, scratch, skb->gso_size || is_summed ? HEADERS_ONLY : WHOLE_FRAME, true);

	if (length < 0)
		return drop_sent(scratch->tunnel.slot, MALFORMED_FRAME);
	parse_inner(scratch, FRAME, length);
	if (is_own_segment(scratch))
		return drop_sent(scratch->tunnel.slot, ROUTING_LOOP);
	if (skb->gso_size)
		return fits_tso(skb, scratch, length) ? transmit_tso(skb, scratch) : finish_in_kernel(skb, scratch);
	if (length > STT_MAX_SENT)
		return drop_sent(scratch->tunnel.slot, TOO_BIG);
	if (is_summed)
		return send_summed(skb, scratch, length);
	if (scratch->offload.state != CHECKSUM_PARTIAL)
		return transmit_copy(skb, scratch, length, 0);
	if (!offload_is_plain(skb, scratch, length))
		return finish_in_kernel(skb, scratch);
	return transmit_copy(skb, scratch, length, finish_offload(scratch, length));
}

GLOBAL int send(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 hash = bpf_get_hash_recalc(skb);
	int reason;

	if (!scratch)
		return TC_ACT_SHOT;
	scratch->segment.source_port = bpf_htons(STT_FIRST_SOURCE_PORT | (hash ^ hash >> 16));
	reason = find_path(skb, scratch);
	if (reason == PATH_UNKNOWN) {
		/* A trip through the daemon loses the offloads. */
		if (skb->gso_size || scratch->offload.state == CHECKSUM_PARTIAL)
			return finish_in_kernel(skb, scratch);
		return ask_daemon(skb, scratch, NEW_PATH, scratch->frame_start);
	}
	if (reason)
		return drop_sent(scratch->tunnel.slot, reason);
	if (scratch->path.is_local && scratch->tunnel.flags & LOCAL_BYPASS)
		return bypass(skb, scratch);
	return send_on_path(skb, scratch);
}
