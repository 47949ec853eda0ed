/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The ports' tables. A new daemon takes them over from the last. */
#pragma once

#include "common/state.h"

#define MAX_PORTS 4096
#define MAX_PATHS 32768
#define MAX_SENDERS 131072
#define MAX_ADDRESSES 131072
#define MAX_DEVICES 65536
#define MAX_REPORTED_MTUS 16384
#define MAX_ALLOWED 4096
#define RECORD_SIZE 1024

struct port_bitmap {
	__u8 bits[65536 / 8];
};

/* Only the daemon reads these: they keep each port's specification for the next daemon. */
struct record {
	char json[RECORD_SIZE];
};

/* A device's role. With --underlay, the entry of ifindex 0 is NAMED too. */
enum underlay_role { UNDERLAY_NAMED = 1, UNDERLAY_SPARE };

ARRAY(stt_format, __u32, 1);
ARRAY(stt_listening, struct port_bitmap, 1);
TABLE(stt_records, BPF_MAP_TYPE_HASH, __u32, struct record, MAX_PORTS);
/* Twice the ports, since a changed port's new entry goes in before its old one goes out. */
TABLE(stt_entrances, BPF_MAP_TYPE_HASH, struct tx_port_key, struct port, 2 * MAX_PORTS);
TABLE(stt_matches, BPF_MAP_TYPE_HASH, struct match, struct port, 2 * MAX_PORTS);
TABLE(stt_paths, BPF_MAP_TYPE_HASH, struct path_key, struct path, MAX_PATHS);
TABLE(stt_senders, BPF_MAP_TYPE_HASH, struct sender_key, struct sender, MAX_SENDERS);
TABLE(stt_addresses, BPF_MAP_TYPE_HASH, union address, __u8, MAX_ADDRESSES);
TABLE(stt_devices, BPF_MAP_TYPE_HASH, __u32, __u32, MAX_DEVICES);
TABLE(stt_underlays, BPF_MAP_TYPE_HASH, __u32, __u32, MAX_DEVICES);
/* The programs write this one, and the daemon clears it. */
TABLE(stt_path_mtus, BPF_MAP_TYPE_HASH, union address, struct reported_mtu, MAX_REPORTED_MTUS);
TABLE(stt_allowed, BPF_MAP_TYPE_LPM_TRIE, struct prefix, __u8, 2 * MAX_ALLOWED);

INLINE __u32 underlay_role(__u32 ifindex)
{
	const __u32 *role = bpf_map_lookup_elem(&stt_underlays, &ifindex);

	return role ? *role : 0;
}
