/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Finds the port of a received frame and hands the frame to it. */
#pragma once

#include "common/reshape.h"
#include "ports/helper.h"

INLINE struct port *port_of_rank(const struct tunnel *tunnel, __u32 rank)
{
	struct match match = { .dst_port = tunnel->ends.dst_port, .rank = rank };

	if (!(rank & ANY_KEY))
		match.key = tunnel->key;
	if (!(rank & ANY_REMOTE))
		match.remote = tunnel->ends.remote;
	if (!(rank & (LOCAL_UNSET | LOCAL_ANY)))
		match.local = tunnel->ends.local;
	return bpf_map_lookup_elem(&stt_matches, &match);
}

GLOBAL int look_up_port(struct scratch *scratch)
{
	if (!scratch)
		return false;
	for (__u32 rank = 0; rank < RANKS; rank++) {
		struct port *port;

		if (!(scratch->settings.ranks_in_use & 1 << rank))
			continue;
		port = port_of_rank(&scratch->tunnel, rank);
		if (port) {
			scratch->caches.rx_port.port = *port;
			scratch->caches.rx_port.ends = scratch->tunnel.ends;
			scratch->caches.rx_port.key = scratch->tunnel.key;
			scratch->caches.rx_port.generation = scratch->settings.generation;
			return true;
		}
	}
	return false;
}

/* Fills scratch->port with the best match for scratch->tunnel, and says whether there is one. */
INLINE bool find_port(struct scratch *scratch)
{
	const typeof(scratch->caches.rx_port) *cached = &scratch->caches.rx_port;

	if ((cached->generation != scratch->settings.generation || cached->key != scratch->tunnel.key ||
	     !SAME(&cached->ends, &scratch->tunnel.ends)) &&
	    !look_up_port(scratch))
		return false;
	scratch->port = cached->port;
	return true;
}

INLINE int drop_stray(struct scratch *scratch)
{
	note_stray(&scratch->tunnel);
	return drop(NO_PORT);
}

INLINE bool exceeds_mtu(struct __sk_buff *skb, const struct port *port)
{
	return port->mtu && !skb->gso_size && skb->len > port->mtu + ETH_HLEN + VLAN_LEN;
}

/* bpf_redirect_peer skips the backlog, but also the steps that check the length and read the Ethernet header. */
INLINE bool can_skip_backlog(struct __sk_buff *skb, struct scratch *scratch)
{
	const __u16 *mac = (void *)scratch->port.mac;
	__u16 header[ETH_HLEN / 2];

	if (!(scratch->port.flags & IN_OTHER_NAMESPACE) || skb->vlan_present || exceeds_mtu(skb, &scratch->port))
		return false;
	if (scratch->backlog_until) {
		if (bpf_ktime_get_coarse_ns() < scratch->backlog_until)
			return false;
		scratch->backlog_until = 0;
	}
	if (bpf_skb_load_bytes(skb, 0, header, sizeof(header)) || header[MAC_PAIR_LEN / 2] != skb->protocol)
		return false;
	return !((header[0] ^ mac[0]) | (header[1] ^ mac[1]) | (header[2] ^ mac[2])) &&
	       (skb->pkt_type == PACKET_HOST || !bpf_skb_change_type(skb, PACKET_HOST));
}

/* The daemon's view of a device can lag, so the device decides and this only counts. */
INLINE void count_delivery(struct __sk_buff *skb, const struct port *port)
{
	if (port->flags & PORT_DOWN)
		drop_received(port->tunnel.slot, PORT_IS_DOWN);
	else if (exceeds_mtu(skb, port))
		drop_received(port->tunnel.slot, TOO_BIG);
	else
		count_received(port->tunnel.slot, skb->len);
}

/* Gives the frame in the skb to scratch->port. With `keep`, a clone goes and the skb stays with us. */
GLOBAL int deliver(struct __sk_buff *skb, struct scratch *scratch, __u32 keep)
{
	__u32 ifindex, form, flags = 0;

	if (!scratch)
		return TC_ACT_SHOT;
	count_delivery(skb, &scratch->port);
	count_for_peer(&scratch->tunnel.ends.remote, false, skb->len);
	ifindex = scratch->port.ifindex;
	if (scratch->port.attachment == DEVICE) {
		skb->mark = 0;
		if (!keep && can_skip_backlog(skb, scratch))
			return bpf_redirect_peer(ifindex, 0);
	} else if ((form = helpers_form(&scratch->port, scratch->tunnel.key))) {
		ifindex = address_to_helper(skb, &scratch->tunnel, ifindex, form);
		if (!ifindex)
			return drop_received(scratch->port.tunnel.slot, WIDE_KEY_UNDELIVERED);
		flags = BPF_F_INGRESS;
	} else {
		if (save_in_mark(skb, &scratch->tunnel, HAND_TO_SWITCH))
			return drop(KERNEL_REFUSED);
		if (scratch->port.attachment == METADATA_BACKING)
			flags = BPF_F_INGRESS;
		else
			ifindex = scratch->settings.plain_ifindex;
	}
	if (!keep)
		return bpf_redirect(ifindex, flags);
	/* A clone cannot skip the backlog, and what follows must not overtake it. */
	scratch->backlog_until = bpf_ktime_get_coarse_ns() + BACKLOG_HOLD_NS;
	bpf_clone_redirect(skb, ifindex, flags);
	return TC_ACT_OK;
}

/* Any non-zero field is a tag, since some senders leave its "present" bit clear. */
INLINE long restore_tag(struct __sk_buff *skb, const struct stt_header *stt)
{
	return stt->vlan ? bpf_skb_vlan_push(skb, VLAN, bpf_ntohs(stt->vlan) & ~STT_VLAN_PRESENT) : 0;
}

/* A device allows for one tag in the frame and one beside it, so a full frame with two needs both places. */
INLINE int deliver_with_lifted_tag(struct __sk_buff *skb, struct scratch *scratch, __u32 length)
{
	const __be16 *tag = (void *)scratch->buffer + FRAME + MAC_PAIR_LEN;

	length -= VLAN_LEN;
	if (reset_skb(skb, scratch, IPV4, length) || store(skb, 0, scratch, FRAME, MAC_PAIR_LEN) ||
	    store(skb, MAC_PAIR_LEN, scratch, FRAME + MAC_PAIR_LEN + VLAN_LEN, length - MAC_PAIR_LEN) ||
	    bpf_skb_vlan_push(skb, tag[0], bpf_ntohs(tag[1])))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	return deliver(skb, scratch, false);
}

/* Replaces the skb's contents with the frame in the buffer, and delivers it. */
GLOBAL int deliver_buffer(struct __sk_buff *skb, struct scratch *scratch, __u32 length, __u32 checked)
{
	__be16 type;

	if (!scratch)
		return TC_ACT_SHOT;
	type = *(__be16 *)(scratch->buffer + FRAME + MAC_PAIR_LEN);
	if (is_vlan(type) && !frame_header(scratch)->vlan && scratch->port.attachment == DEVICE &&
	    length >= ETH_HLEN + VLAN_LEN)
		return deliver_with_lifted_tag(skb, scratch, length);
	if (reset_skb(skb, scratch, type == IPV6 ? IPV6 : IPV4, length) || store(skb, 0, scratch, FRAME, length) ||
	    restore_tag(skb, frame_header(scratch)))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	if (checked)
		vouch_for_checksum(skb, scratch);
	return deliver(skb, scratch, false);
}
