/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Decides what becomes of a received segment. */
#pragma once

#include "receive/admit.h"
#include "receive/fragments.h"
#include "receive/probe.h"
#include "receive/whole.h"

/* The sender has hashed the tenant's flow into the source port. Where the NIC gives no hash, this spares
 * the switch from taking the frame apart for one.
 */
INLINE void ensure_flow_hash(struct __sk_buff *skb, const struct scratch *scratch)
{
	if (!skb->hash)
		bpf_set_hash(skb, mix(sender_hash(scratch), scratch->segment.source_port));
}

INLINE int take_segment(struct __sk_buff *skb, struct scratch *scratch)
{
	struct segment *segment = &scratch->segment;
	int kind = segment->offset ? UNUSUAL : classify(skb, scratch), outcome = COMPLETE;

	segment->count = skb->gso_size ? (segment->length + skb->gso_size - 1) / skb->gso_size : 1;
	count(RX_SEGMENTS, segment->count);
	ensure_flow_hash(skb, scratch);
	scratch->early.count = 0;
	if (segment->length < segment->frame_length) {
		outcome = reassemble(skb, scratch, kind == DIVISIBLE);
		if (outcome == COMPLETE)
			kind = classify(skb, scratch);
	}
	if (outcome != COMPLETE && outcome != DELIVER_PIECE)
		return outcome == KEPT ? TC_ACT_STOLEN : drop(outcome);
	if (kind == DIVISIBLE)
		*stream_head(scratch) = *(struct frame_head *)frame_header(scratch);
	else if (outcome == COMPLETE)
		return deliver_whole(skb, scratch, kind);
	return deliver_piece(skb, scratch);
}

INLINE int meet_sender(struct __sk_buff *skb, struct scratch *scratch)
{
	if (some_port_may_listen(scratch))
		return ask_daemon(skb, scratch, NEW_SENDER, scratch->segment.packet_start);
	if (!scratch->segment.offset && scratch->segment.length >= STT_LEN && !load_payload(skb, scratch, STT_LEN)) {
		scratch->tunnel.key = frame_header(scratch)->key;
		if (!frame_header(scratch)->version)
			note_stray(&scratch->tunnel);
	}
	return drop(UNKNOWN_SENDER);
}

/* The outer headers are loaded, and name a TCP port of ours. `ifindex` is where the packet came in. */
GLOBAL int receive(struct __sk_buff *skb, struct scratch *scratch, __u32 ifindex)
{
	int verdict, reason;
	bool known;

	if (!scratch)
		return TC_ACT_SHOT;
	scratch->segment.ifindex = ifindex;
	verdict = was_just_admitted(scratch) ? GO_ON : admit(skb, scratch);
	known = verdict == GO_ON;
	if (!known && verdict != UNJUDGED)
		return verdict;
	reason = parse_segment(skb, scratch);
	if (reason == FRAGMENTED && known)
		return take_first_fragment(skb, scratch);
	if (reason == FRAGMENTED) {
		scratch->segment.length = 0;
		return meet_sender(skb, scratch);
	}
	if (reason == MALFORMED_SEGMENT && is_probe(skb, scratch))
		return known ? answer_probe(skb, scratch) : meet_sender(skb, scratch);
	if (reason)
		return drop(reason);
	/* A segment that the daemon hands back was checked on its way there. */
	if (!scratch->retried && !checksum_is_good(skb, scratch))
		return drop(BAD_CHECKSUM);
	return known ? take_segment(skb, scratch) : meet_sender(skb, scratch);
}

/* For a segment that comes back from `wait_behind_syn`. */
INLINE int receive_after_wait(struct __sk_buff *skb, struct scratch *scratch)
{
	__u32 ifindex = skb->mark;
	int verdict;

	skb->mark = skb->tc_index = 0;
	if (load_outer(skb, scratch, ETH_HLEN))
		return TC_ACT_SHOT;
	verdict = receive(skb, scratch, ifindex);
	return verdict == TC_ACT_UNSPEC ? TC_ACT_SHOT : verdict;
}
