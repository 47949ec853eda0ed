/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Picks a flow's source port among those that the daemon has proved, and tells it which are wanted. */
#pragma once

#include "accelerator/tables.h"

#define NO_SLOT (-1)
/* While the daemon asks a peer for the first time. */
#define FIRST_PAUSE_NS (100 * MILLISECONDS)
/* A flow that has borrowed a port keeps it this long, so that a short one never changes its path. */
#define BORROWING_NS (1000 * MILLISECONDS)
#define MAX_FLOWS 16384

/* CPUs may race here. At worst a frame takes the real tunnel, or another proved port. */
struct flow {
	__u64 bulk_until;
	__u64 paused_until;
	__u64 borrowed_until;
	struct peer peer;
	__u32 segment_size;
	__u32 slot;
	/* What STT has saved this flow, or would have, as bytes of large frames. */
	__s64 savings;
};

struct flow_key {
	__u32 hash;
	__u32 ifindex;
};

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_FLOWS);
	__type(key, struct flow_key);
	__type(value, struct flow);
} stta_flows SEC(".maps");

INLINE struct flow *find_flow(struct flow_key key)
{
	return bpf_map_lookup_elem(&stta_flows, &key);
}

INLINE struct flow *add_flow(struct flow_key key)
{
	struct flow flow = {};

	bpf_map_update_elem(&stta_flows, &key, &flow, BPF_NOEXIST);
	return find_flow(key);
}

INLINE const struct proof *proof_at(const struct lease *lease, __u32 slot)
{
	return &lease->proofs[below(slot, SOURCE_PORTS)];
}

INLINE bool is_proved(const struct lease *lease, const struct flow *flow, __u32 slot, __u64 now)
{
	const struct proof *proof = proof_at(lease, slot);

	return now < proof->until && flow->segment_size <= proof->segment_size;
}

INLINE void report_usage(struct lease *lease, struct usage *usage, __u32 slot)
{
	__u64 bit = 1 << slot % SOURCE_PORTS;

	if (lease && lease->reported & bit)
		return;
	usage->slot = slot % SOURCE_PORTS;
	if (!bpf_ringbuf_output(&stta_usage, usage, sizeof(*usage), 0) && lease)
		lease->reported |= bit;
}

/* Returns the flow's `own` slot if that is proved, else one to borrow, else NO_SLOT. */
GLOBAL int choose_slot(const struct lease *lease, struct flow *flow, __u32 own, __u64 now)
{
	bool can_stay;

	if (!lease || !flow)
		return NO_SLOT;
	can_stay = now < flow->bulk_until && is_proved(lease, flow, flow->slot, now);
	if (is_proved(lease, flow, own, now) && !(can_stay && now < flow->borrowed_until))
		return own;
	if (can_stay)
		return flow->slot % SOURCE_PORTS;
	flow->borrowed_until = now + BORROWING_NS;
	FOR_AT_MOST(step, SOURCE_PORTS) {
		if (is_proved(lease, flow, own + step, now))
			return (own + step) % SOURCE_PORTS;
	}
	return NO_SLOT;
}

/* Sets the flow's slot and returns its proved segment size. If there is none, pauses the flow and returns 0. */
INLINE __u32 use_lease(struct flow *flow, struct usage *usage, __u32 hash)
{
	struct lease_key key = usage->key;
	struct lease *lease = bpf_map_lookup_elem(&stta_leases, &key);
	__u32 own = (hash ^ hash >> 16) % SOURCE_PORTS;
	__u64 now = bpf_ktime_get_coarse_ns();
	int slot = choose_slot(lease, flow, own, now);

	usage->segment_size = flow->segment_size;
	report_usage(lease, usage, own);
	if (!lease || slot < 0) {
		flow->paused_until = now + (lease ? lease->pause_ns : FIRST_PAUSE_NS);
		return 0;
	}
	report_usage(lease, usage, slot);
	flow->slot = slot;
	return proof_at(lease, slot)->segment_size;
}
