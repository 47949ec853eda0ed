/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Copies a tenant's frame from the skb into the buffer, with its VLAN tags where they belong. */
#pragma once

#include "common/scratch.h"

/* Copies up to `limit` bytes behind the MAC addresses. With `lift_tag`, an outermost 802.1Q tag goes
 * to the frame header, unless it is drop-eligible: there, that bit means "present". Any other tag is part of
 * the frame. Returns the frame's length, or -1.
 */
GLOBAL int load_frame(struct __sk_buff *skb, struct scratch *scratch, __u32 limit, __u32 lift_tag)
{
	__u32 from, to = MAC_PAIR_LEN, rest;
	__be16 *tag;

	if (!scratch || skb->len < scratch->frame_start + ETH_HLEN)
		return -1;
	from = scratch->frame_start + MAC_PAIR_LEN;
	rest = skb->len - from;
	tag = (void *)scratch->buffer + FRAME + MAC_PAIR_LEN;
	*frame_header(scratch) = (struct stt_header){};
	if (load(skb, scratch->frame_start, scratch, FRAME, MAC_PAIR_LEN + MIN(rest, limit)))
		return -1;

	if (lift_tag && scratch->tag_protocol == VLAN && !(scratch->tag & VLAN_DROP_ELIGIBLE)) {
		frame_header(scratch)->vlan = bpf_htons(scratch->tag | STT_VLAN_PRESENT);
		return to + rest;
	}
	if (scratch->tag_protocol) {
		tag[0] = scratch->tag_protocol;
		tag[1] = bpf_htons(scratch->tag);
		to += VLAN_LEN;
	} else if (lift_tag && tag[0] == VLAN && !(tag[1] & bpf_htons(VLAN_DROP_ELIGIBLE)) && rest >= VLAN_LEN + 2) {
		frame_header(scratch)->vlan = tag[1] | bpf_htons(STT_VLAN_PRESENT);
		from += VLAN_LEN;
		rest -= VLAN_LEN;
	} else {
		return to + rest;
	}
	return load(skb, from, scratch, FRAME + to, MIN(rest, limit)) ? -1 : to + rest;
}
