/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The accelerator's tables. Each daemon makes its own, and engine/accelerator/layout.py mirrors them. */
#pragma once

#include "accelerator/wire.h"

#define MAX_LEASES 16384
#define MAX_NETWORKS 16384
#define MAX_OWN_ADDRESSES 131072
#define MAX_SERVED_PORTS 4096
#define RING_BYTES (1 << 20)
#define MESSAGE_BYTES 32
#define MILLISECONDS 1000000ULL

struct daemon {
	/* The daemon moves this on while it runs. */
	__u64 alive_until;
	/* Of its listening sockets for IPv4 and IPv6. */
	__be16 listening_ports[2];
	__u32 zero;
};

/* The far end of the tunnels of one kind on one UDP port. */
struct peer {
	union address remote;
	__be16 udp_port;
	__u16 kind;
	__u32 zero;
};

/* One way to a peer, as the real tunnel's packet shows it. */
struct lease_key {
	struct peer peer;
	union address local;
	__u32 ifindex;
	__u8 macs[MAC_PAIR_LEN];
	__u64 has_udp_checksum;
};

/* Segments up to this size have crossed on one source port, and the peer takes them until that time. */
struct proof {
	__u64 until;
	__u64 segment_size;
};

struct lease {
	struct proof proofs[SOURCE_PORTS];
	/* For how long a flow that finds no proof is left alone. */
	__u64 pause_ns;
	/* The programs set a bit for each source port that they have reported. The daemon's next write clears it. */
	__u64 reported;
};

/* Tells the daemon that a flow uses a source port, or would like to. */
struct usage {
	struct lease_key key;
	__u32 segment_size;
	__u16 slot;
	__u8 tos;
	__u8 ttl;
};

/* A question or an answer that the host's firewall has let in. */
struct heard {
	union address remote;
	union address local;
	__u32 ifindex;
	__u8 macs[MAC_PAIR_LEN];
	__u8 message[MESSAGE_BYTES];
	__be16 source_port;
	__u16 zero[3];
};

struct served_port {
	__be16 udp_port;
	__be16 family;
};

struct tally {
	__u64 packets;
	__u64 bytes;
};

struct peer_traffic {
	struct tally sent;
	struct tally received;
	/* Large frames that took the real tunnel, and the frames of bulk flows that STT cannot describe. */
	struct tally real;
	__u64 unsupported;
};

#define RING(name)                                  \
	struct {                                    \
		__uint(type, BPF_MAP_TYPE_RINGBUF); \
		__uint(max_entries, RING_BYTES);    \
	} name SEC(".maps")

ARRAY(stta_daemon, struct daemon, 1);
TABLE(stta_leases, BPF_MAP_TYPE_HASH, struct lease_key, struct lease, MAX_LEASES);
TABLE(stta_senders, BPF_MAP_TYPE_LPM_TRIE, struct prefix, __u8, MAX_NETWORKS);
TABLE(stta_addresses, BPF_MAP_TYPE_HASH, union address, __u8, MAX_OWN_ADDRESSES);
/* The kind of tunnel that each UDP port has. */
TABLE(stta_served, BPF_MAP_TYPE_HASH, struct served_port, __u32, MAX_SERVED_PORTS);
/* The daemon adds and removes the entries. */
TABLE(stta_traffic, BPF_MAP_TYPE_PERCPU_HASH, struct peer, struct peer_traffic, MAX_LEASES);
RING(stta_usage);
RING(stta_heard);

/* Here and elsewhere a key is copied, since Linux 6.1 takes none from a global function's argument. */
INLINE struct peer_traffic *traffic_of(const struct peer *peer)
{
	struct peer key = *peer;

	return bpf_map_lookup_elem(&stta_traffic, &key);
}

INLINE void add_to(struct tally *tally, __u32 bytes)
{
	tally->packets++;
	tally->bytes += bytes;
}
