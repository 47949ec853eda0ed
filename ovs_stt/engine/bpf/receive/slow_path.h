/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Gives the daemon the whole frames that the engine cannot finish, and delivers what comes back.
 * engine/slow_path.py is the other side.
 */
#pragma once

#include "common/frame.h"
#include "ports/upcall.h"
#include "reassembly/segment.h"
#include "receive/admit.h"
#include "receive/deliver.h"

#define SLOW_QUEUE_BYTES (8 << 20)
/* A frame costs its sender one unit for each packet that it becomes, and one for each SLOW_UNIT_BYTES.
 * So one sender can take neither the daemon's time nor more than about half of its queue.
 */
#define SLOW_UNIT_NS 100000
#define SLOW_UNIT_BYTES 8192
#define SLOW_BURST_UNITS 512
#define FINISHED_ETHERTYPE bpf_htons(ETH_P_802_EX1 + 1)

/* Each record is a tunnel, whose TOS says whether there was a congestion mark, and then the STT frame. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SLOW_QUEUE_BYTES);
} stt_slow_frames SEC(".maps");

/* The longest frame leaves no room for its tunnel within a device's MTU, so it comes with a number instead. */
struct finished_header {
	__u32 zero;
	__u64 tunnel_number;
	__be16 ethertype;
} __attribute__((packed));

LRU_TABLE(stt_slow_ends, __u64, struct tunnel, 16384);

INLINE __u32 slow_path_cost(struct scratch *scratch)
{
	const struct stt_header *stt = frame_header(scratch);
	__u32 length = scratch->segment.frame_length, mss = bpf_ntohs(stt->mss);
	bool is_cut = (stt->flags & (STT_PARTIAL | STT_TCP)) == (STT_PARTIAL | STT_TCP) && mss;

	return 1 + length / SLOW_UNIT_BYTES + (is_cut ? length / MAX(mss, STT_MIN_MSS) : 0);
}

/* The last frame may overdraw the budget, or one that costs more than a burst could never pass. */
INLINE bool charge_sender(struct scratch *scratch)
{
	struct sender_key key = sender_key(scratch);
	struct sender *sender = bpf_map_lookup_elem(&stt_senders, &key);
	__u64 now = bpf_ktime_get_coarse_ns();

	if (!sender || sender->slow_path.spent_until > now + SLOW_BURST_UNITS * SLOW_UNIT_NS)
		return false;
	sender->slow_path.spent_until =
		MAX(sender->slow_path.spent_until, now) + (__u64)slow_path_cost(scratch) * SLOW_UNIT_NS;
	return true;
}

/* The frame is complete, and scratch->port is its port. */
GLOBAL int pass_to_daemon(struct __sk_buff *skb, struct scratch *scratch)
{
	struct tunnel *record;

	if (!scratch)
		return TC_ACT_SHOT;
	if (!charge_sender(scratch))
		return drop_received(scratch->port.tunnel.slot, SLOW_PATH_FULL);
	if (load_payload(skb, scratch, scratch->segment.length))
		return drop_received(scratch->port.tunnel.slot, KERNEL_REFUSED);
	record = (void *)scratch->buffer + PAYLOAD - sizeof(*record);
	*record = scratch->tunnel;
	record->tos = scratch->segment.congested ? ECN_CE : 0;
	if (bpf_ringbuf_output(&stt_slow_frames, record,
			       sizeof(*record) + at_most(scratch->segment.length, STT_MAX_FRAME), 0))
		return drop_received(scratch->port.tunnel.slot, SLOW_PATH_FULL);
	count(SLOW_PATH_SEGMENTS, scratch->segment.count);
	return TC_ACT_STOLEN;
}

INLINE int deliver_finished(struct __sk_buff *skb, struct scratch *scratch)
{
	const struct tunnel *tunnel;
	__u64 number;
	int length;

	if (bpf_skb_load_bytes(skb, __builtin_offsetof(struct finished_header, tunnel_number), &number,
			       sizeof(number)))
		return TC_ACT_SHOT;
	tunnel = bpf_map_lookup_elem(&stt_slow_ends, &number);
	if (!tunnel)
		return drop(QUEUE_OVERRUN);
	scratch->tunnel = *tunnel;
	scratch->frame_start = sizeof(struct finished_header);
	length = load_frame(skb, scratch, STT_MAX_FRAME, true);
	if (length < 0)
		return drop(MALFORMED_FRAME);
	return find_port(scratch) ? deliver_buffer(skb, scratch, length, false) : drop_stray(scratch);
}
