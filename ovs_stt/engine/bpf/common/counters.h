/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Statistics. Each CPU has its own, so counting shares no cache line. */
#pragma once

#include "common/state.h"

/* In the order of engine/tables/drops.py. Add at the end only: the counts outlive an upgrade. */
enum drop_reason {
	NOT_DROPPED,
	MALFORMED_SEGMENT,
	BAD_CHECKSUM,
	BAD_VERSION,
	MALFORMED_FRAME,
	BAD_OFFLOAD,
	OVERLAP,
	CE_NOT_ECT,
	REASSEMBLY_TIMEOUT,
	REASSEMBLY_EVICTED,
	REASSEMBLY_BUSY,
	NOT_ALLOWED,
	UNKNOWN_SENDER,
	WRONG_DEVICE,
	NO_PORT,
	PORT_IS_DOWN,
	TOO_BIG,
	NO_ROUTE,
	IPSEC_POLICY,
	ROUTING_LOOP,
	NO_DESTINATION,
	WIDE_KEY_MISSING,
	FOREIGN_CARRIER_PACKET,
	SLOW_PATH_FULL,
	QUEUE_OVERRUN,
	KERNEL_REFUSED,
	DEVICE_DROPPED, /* counted by the daemon */
	WIDE_KEY_UNDELIVERED,
	NOT_ACCELERATED,
	WIDE_KEY_CUT,
	FIREWALL_REFUSED,
	NOT_UNDERLAY,
	DROP_SLOTS = 64,
};

enum counter {
	RX_SEGMENTS,
	TX_SEGMENTS,
	TX_TSO_FRAMES,
	SLOW_PATH_SEGMENTS,
	PEER_LOOKUPS,
	BYPASSED_FRAMES,
	COUNTER_SLOTS = 16,
};

struct totals {
	__u64 counters[COUNTER_SLOTS];
	__u64 drops[DROP_SLOTS];
};

PER_CPU_ARRAY(stt_totals, struct totals, 1);

INLINE void count(enum counter counter, __u32 amount)
{
	struct totals *totals = array_entry(&stt_totals, 0);

	if (totals)
		totals->counters[counter] += amount;
}

GLOBAL int drop(__u32 reason)
{
	struct totals *totals = array_entry(&stt_totals, 0);

	if (totals)
		totals->drops[reason & (DROP_SLOTS - 1)]++;
	return TC_ACT_SHOT;
}
