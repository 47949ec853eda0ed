/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Statistics by port and by peer. */
#pragma once

#include "common/counters.h"
#include "ports/tables.h"

struct port_counters {
	__u64 rx_packets;
	__u64 rx_bytes;
	__u64 tx_packets;
	__u64 tx_bytes;
	__u64 rx_dropped;
	__u64 tx_dropped;
};

struct traffic {
	__u64 packets;
	__u64 bytes;
	__u64 last_ns;
};

struct peer_counters {
	struct traffic received;
	struct traffic sent;
};

#define MAX_COUNTED_PEERS 4096

PER_CPU_ARRAY(stt_port_stats, struct port_counters, MAX_PORTS);
/* The daemon adds and removes the entries. */
TABLE(stt_peer_stats, BPF_MAP_TYPE_PERCPU_HASH, union address, struct peer_counters, MAX_COUNTED_PEERS);
/* Written by the daemon alone, which cannot add to a per-CPU value without a race. */
ARRAY(stt_slow_totals, struct totals, 1);
/* For the daemon alone: how many of each device's own drops it has added there. */
TABLE(stt_dev_drops, BPF_MAP_TYPE_HASH, __u32, __u64, MAX_DEVICES);

LRU_TABLE(stt_strays, struct match, __u64, 1024);

GLOBAL int drop_sent(__u32 slot, __u32 reason)
{
	struct port_counters *counters = array_entry(&stt_port_stats, slot);

	if (counters)
		counters->tx_dropped++;
	return drop(reason);
}

GLOBAL int drop_received(__u32 slot, __u32 reason)
{
	struct port_counters *counters = array_entry(&stt_port_stats, slot);

	if (counters)
		counters->rx_dropped++;
	return drop(reason);
}

INLINE void count_sent(__u32 slot, __u32 bytes)
{
	struct port_counters *counters = array_entry(&stt_port_stats, slot);

	if (counters) {
		counters->tx_packets++;
		counters->tx_bytes += bytes;
	}
}

INLINE void count_received(__u32 slot, __u32 bytes)
{
	struct port_counters *counters = array_entry(&stt_port_stats, slot);

	if (counters) {
		counters->rx_packets++;
		counters->rx_bytes += bytes;
	}
}

INLINE void count_for_peer(const union address *peer, bool sent, __u32 bytes)
{
	union address key = *peer;
	struct peer_counters *counters = bpf_map_lookup_elem(&stt_peer_stats, &key);
	struct traffic *traffic;

	if (!counters)
		return;
	traffic = sent ? &counters->sent : &counters->received;
	traffic->packets++;
	traffic->bytes += bytes;
	traffic->last_ns = bpf_ktime_get_coarse_ns();
}

/* Remembers who sent what no port wants, for the operator who wonders why a tunnel is silent. */
GLOBAL int note_stray(const struct tunnel *tunnel)
{
	struct match stray = {};
	__u64 first = 1, *frames;

	if (!tunnel)
		return 0;
	stray.remote = tunnel->ends.remote;
	stray.local = tunnel->ends.local;
	stray.key = tunnel->key;
	stray.dst_port = tunnel->ends.dst_port;
	frames = bpf_map_lookup_elem(&stt_strays, &stray);
	if (frames)
		++*frames;
	else
		bpf_map_update_elem(&stt_strays, &stray, &first, BPF_NOEXIST);
	return 0;
}
