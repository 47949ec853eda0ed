/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* What the daemon writes and the programs read. engine/tables/layout.py mirrors the structures.
 * The ports' tables outlive the daemon, so a change to one is a new state format. A new table is not, nor
 * a new size.
 */
#pragma once

#include "common/maps.h"

enum tunnel_flag {
	KEY_FROM_FLOW = 1 << 0,
	REMOTE_FROM_FLOW = 1 << 1,
	LOCAL_FROM_FLOW = 1 << 2,
	INHERIT_TOS = 1 << 3,
	INHERIT_TTL = 1 << 4,
	DONT_FRAGMENT = 1 << 5,
	SET_MARK = 1 << 6,
	LOCAL_BYPASS = 1 << 7,
	/* Of one frame, never of a port: the kernel has just finished its UDP checksum, from a good seed. */
	UDP_IS_SUMMED = 1 << 15,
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
	__u16 reserved;
};

enum attachment { DEVICE, METADATA_BACKING, GENEVE_BACKING };

enum port_flag {
	PORT_DOWN = 1 << 0,
	IN_OTHER_NAMESPACE = 1 << 1,
	KEEP_DESTINATION = 1 << 2, /* reserved */
	/* On a backing port, its bridge need not have mapped the wide-key option, so the option is left out. */
	ALL_FIXED = 1 << 3,
	THROUGH_HELPER = 1 << 4,
	IPV6_ONLY = 1 << 5,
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

ARRAY(stt_settings, struct settings, 1);
