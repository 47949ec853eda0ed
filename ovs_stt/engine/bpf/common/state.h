/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The tables that the daemon writes and the programs read. engine/layout.py mirrors the structures.
 * They outlive the daemon, so a change to one is a new state format. A new table is not, nor a new size.
 */
#pragma once

#include "common/wire.h"

#define MAX_PORTS 4096
#define MAX_PATHS 32768
#define MAX_SENDERS 131072
#define MAX_ADDRESSES 131072
#define MAX_DEVICES 65536
#define MAX_REPORTED_MTUS 16384
#define MAX_ALLOWED 4096
#define RECORD_SIZE 1024

#define ARRAY(name, value_type, count)            \
	struct {                                  \
		__uint(type, BPF_MAP_TYPE_ARRAY); \
		__uint(max_entries, count);       \
		__type(key, __u32);               \
		__type(value, value_type);        \
	} name SEC(".maps")

#define TABLE(name, map_type, key_type, value_type, count) \
	struct {                                           \
		__uint(type, map_type);                    \
		__uint(map_flags, BPF_F_NO_PREALLOC);      \
		__uint(max_entries, count);                \
		__type(key, key_type);                     \
		__type(value, value_type);                 \
	} name SEC(".maps")

/* The loader gives an array of this size one entry for each possible CPU. Unlike a per-CPU map, it
 * may have large entries, and one CPU can read another's.
 */
#define ONE_PER_CPU 0

enum tunnel_flag {
	KEY_FROM_FLOW = 1 << 0,
	REMOTE_FROM_FLOW = 1 << 1,
	LOCAL_FROM_FLOW = 1 << 2,
	INHERIT_TOS = 1 << 3,
	INHERIT_TTL = 1 << 4,
	DONT_FRAGMENT = 1 << 5,
	SET_MARK = 1 << 6,
	LOCAL_BYPASS = 1 << 7,
};

struct path_key {
	union address remote;
	union address local;
	__u32 mark;
	__be16 dst_port;
	__u16 zero;
};

struct tunnel {
	struct path_key ends;
	__be64 key;
	__u16 slot;
	__u16 flags;
	__u8 tos;
	__u8 ttl;
	__be16 udp_port; /* of an accelerated frame */
};

enum attachment { DEVICE, METADATA_BACKING, GENEVE_BACKING, OVERLAY };

enum port_flag {
	PORT_DOWN = 1 << 0,
	IN_OTHER_NAMESPACE = 1 << 1,
	KEEP_DESTINATION = 1 << 2, /* reserved */
	/* On a backing port, its bridge need not have mapped the wide-key option, so the option is left out. */
	ALL_FIXED = 1 << 3,
	THROUGH_HELPER = 1 << 4,
};

struct port {
	struct tunnel tunnel;
	__u32 ifindex;
	__u32 mtu; /* 0 if unknown */
	__u8 mac[ETH_ALEN];
	__be16 udp_port;
	__u32 attachment;
	__u32 flags;
	union address switch_ipv4;
	union address switch_ipv6;
};

/* Where a port's frames enter the engine. The UDP port is 0 except on a Geneve backing port. */
struct tx_port_key {
	__u32 ifindex;
	__u32 udp_port;
};

/* Within each pair of key and remote, the local address ranks: equal, unset, from flow. */
enum rank_part { LOCAL_EQUAL, LOCAL_UNSET, LOCAL_ANY, ANY_REMOTE = 4, ANY_KEY = 8, RANKS = 16 };

struct match {
	union address remote;
	union address local;
	__be64 key;
	__be16 dst_port;
	__u16 rank;
	__u32 zero;
};

/* Room for the outer headers and the start of a frame. */
#define SMALLEST_MTU 256

/* With a refusal other than IPsec's, the source is the last one known, if any. */
struct path {
	union address source;
	union address next_hop;
	__u32 ifindex;
	__u32 mtu;
	__u32 is_local;
	__u32 refusal; /* a drop reason, or 0 */
};

struct reported_mtu {
	__u64 until;
	__u64 mtu;
};

enum device_flag { DEVICE_IS_TUNNEL = 1 << 0, DEVICE_IS_VETH = 1 << 1 };

/* With only `remote` set, the key says that a port names this peer. With no `ifindex`, its entry holds the
 * sender's budget and the verdict on all but the device.
 */
struct sender_key {
	union address remote;
	union address local;
	__u32 ifindex;
	__u32 zero;
};

struct budget {
	__u64 spent_until;
};

struct sender {
	struct budget slow_path;
	__u32 refusal; /* a drop reason, or 0 */
	__u32 zero;
};

struct prefix {
	__u32 length;
	__be32 words[4];
};

struct settings {
	__u32 tso_ifindex;
	__u32 plain_ifindex;
	__u32 slow_ifindex;
	__u32 exit_ifindex;
	__u32 ranks_in_use;
	__u32 allow_all;
	__u32 ipsec_stamp;
	__u32 routing_marks; /* the bits of a mark that any rule or IPsec policy looks at */
	__u32 cpu_bits;
	__u32 hash_seed;
	__u32 generation; /* changes after every change to a table */
};

struct port_bitmap {
	__u8 bits[65536 / 8];
};

/* Only the daemon reads these: they keep each port's specification for the next daemon. */
struct record {
	char json[RECORD_SIZE];
};

ARRAY(stt_format, __u32, 1);
ARRAY(stt_settings, struct settings, 1);
ARRAY(stt_listening, struct port_bitmap, 1);
TABLE(stt_records, BPF_MAP_TYPE_HASH, __u32, struct record, MAX_PORTS);
/* Twice the ports, since a changed port's new entry goes in before its old one goes out. */
TABLE(stt_entrances, BPF_MAP_TYPE_HASH, struct tx_port_key, struct port, 2 * MAX_PORTS);
TABLE(stt_matches, BPF_MAP_TYPE_HASH, struct match, struct port, 2 * MAX_PORTS);
TABLE(stt_paths, BPF_MAP_TYPE_HASH, struct path_key, struct path, MAX_PATHS);
TABLE(stt_senders, BPF_MAP_TYPE_HASH, struct sender_key, struct sender, MAX_SENDERS);
TABLE(stt_addresses, BPF_MAP_TYPE_HASH, union address, __u8, MAX_ADDRESSES);
TABLE(stt_devices, BPF_MAP_TYPE_HASH, __u32, __u32, MAX_DEVICES);
/* The programs write this one, and the daemon clears it. */
TABLE(stt_path_mtus, BPF_MAP_TYPE_HASH, union address, struct reported_mtu, MAX_REPORTED_MTUS);
TABLE(stt_allowed, BPF_MAP_TYPE_LPM_TRIE, struct prefix, __u8, 2 * MAX_ALLOWED);

INLINE bool same_words(const void *a, const void *b, int words)
{
	__u64 difference = 0;

#pragma clang loop unroll(full)
	for (int i = 0; i < words; i++)
		difference |= ((const __u64 *)a)[i] ^ ((const __u64 *)b)[i];
	return !difference;
}

#define SAME(a, b) same_words(a, b, sizeof(*(a)) / 8)

INLINE void *array_entry(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}
