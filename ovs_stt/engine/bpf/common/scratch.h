/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Each CPU's scratch area: what is known of the packet in hand, and a buffer to build the next in.
 * Only programs at tc ingress use stt_scratch, and those never nest.
 */
#pragma once

#include "common/counters.h"
#include "common/kernel.h"

/* How many bytes of a tunnel's own headers may stand between the frame header and the frame. */
#ifndef MAX_TUNNEL_HEADERS
#define MAX_TUNNEL_HEADERS 0
#endif

/* Places in the buffer. Each Ethernet header is placed so that the IP header behind it is aligned. */
#define OUTER 34
#define OUTER_IP (OUTER + ETH_HLEN)
#define STREAM_HEAD 192
#define PAYLOAD (448 + MAX_TUNNEL_HEADERS)
#define FRAME (PAYLOAD + STT_LEN)
#define BUFFER_END (FRAME + 65536 + 64)
#define MAX_PEEK_OFFSET 255

/* The frame header and the longest inner headers: Ethernet, IPv4 and TCP, with options. */
struct frame_head {
	struct stt_header stt;
	__u8 inner[MAX_TUNNEL_HEADERS + 158];
} __attribute__((aligned(8)));

/* From a loop's body, in place of a tc verdict. The verifier of Linux 6.1 walks every turn of a loop,
 * so a long loop holds nothing but the call of a global function.
 */
#define GO_ON 100

/* Longer than a packet waits in the backlog. */
#define BACKLOG_HOLD_NS 20000000

struct inner {
	__be16 family; /* IPV4, IPV6 or 0 */
	__u8 protocol; /* TCP or UDP, if its header is whole and follows untagged IP directly; else 0 */
	__u8 l3;
	__u8 l4;
	__u8 headers_end;
	__u8 tos;
	__u8 ttl;
};

struct segment {
	__u32 ifindex;
	__u32 packet_start; /* of the IP header, in the skb */
	__u32 payload_start;
	__u32 length; /* of the payload */
	__u32 loaded; /* how much of the payload is in the buffer */
	__u32 offset;
	__u32 frame_length;
	__be32 frame_id;
	__u32 count; /* of the segments on the wire that this one stands for */
	__be16 source_port;
	bool congested;
	/* The payload was put together in the buffer, and the skb holds only the last of it. */
	bool collected;
};

#define MAX_SPANS 64

struct span {
	__u16 start;
	__u16 end;
};

/* The ranges of a frame that have arrived. No two touch. */
struct spans {
	__u64 count;
	struct span ranges[MAX_SPANS];
};

#define CACHED_PATHS 64

struct cached_path {
	__u64 epoch;
	struct path_key ends;
	struct path path;
	__u32 device_flags;
	__u32 lacks_neighbour;
};

/* This CPU's last lookups, which the next packet usually repeats. A generation other than the settings'
 * one makes an entry void, and so does an earlier epoch (route.h).
 */
struct caches {
	struct {
		__u32 generation;
		__u32 ifindex;
		struct tunnel tunnel;
	} tx_port;
	struct {
		__u64 generation;
		__be64 key;
		struct path_key ends;
		struct port port;
	} rx_port;
	struct {
		__u64 epoch;
		struct sender_key key;
		__be16 dst_port;
	} sender;
	/* By source port. */
	struct cached_path paths[CACHED_PATHS];
};

struct scratch {
	struct settings settings;
	struct offload offload;
	struct tunnel tunnel;
	struct port port;
	struct path path;
	struct inner inner;
	struct segment segment;
	/* What had arrived before the segment, if that is the first of a TCP frame. The bytes are in the buffer. */
	struct spans early;
	/* Where the frame to send starts in the skb, and the tag that the kernel took out of it. */
	__u32 frame_start;
	__be16 tag_protocol;
	__u16 tag;
	/* The daemon handed this packet back, so asking it again would be a loop. */
	bool retried;
	bool over_veth;
	/* The next hop's link address is unknown, so the kernel will queue what is sent there. */
	bool lacks_neighbour;
	/* The length of the tunnel's own headers in the frame in hand. */
	__u16 tunnel_headers;

	/* These last from packet to packet. */
	struct caches caches;
	__u16 next_ip_id;
	__u32 next_frame_id;
	__u64 namespace;
	__u64 backlog_until;
	__u64 segments_wait_until;
	struct budget lookups;
	struct budget new_senders;
	/* By source port: whether that flow's last frame took several segments. */
	bool was_split[256];

	/* The second half is spare: the verifier adds the largest place to the largest length. */
	__u8 buffer[2 * BUFFER_END] __attribute__((aligned(64)));
};

ARRAY(stt_scratch, struct scratch, ONE_PER_CPU);

INLINE struct scratch *prepare_scratch(struct __sk_buff *skb, struct scratch *scratch)
{
	struct settings *settings = array_entry(&stt_settings, 0);

	if (!scratch || !settings)
		return NULL;
	scratch->settings = *settings;
	scratch->frame_start = 0;
	scratch->tag_protocol = skb->vlan_present ? skb->vlan_proto : 0;
	scratch->tag = skb->vlan_tci;
	scratch->retried = false;
	read_offload(skb, &scratch->offload);
	return scratch;
}

INLINE struct scratch *begin_scratch(struct __sk_buff *skb)
{
	return prepare_scratch(skb, array_entry(&stt_scratch, bpf_get_smp_processor_id()));
}

/* Gives the verifier an upper bound that the compiler cannot optimise away. The general case falls
 * through, so the verifier walks it first and finds the other already covered.
 */
INLINE __u64 at_most(__u64 value, __u64 limit)
{
	if (__builtin_constant_p(value))
		return MIN(value, limit);
	asm volatile("if %0 > %1 goto +1\ngoto +1\n%0 = %1" : "+r"(value) : "i"(limit));
	return value;
}

/* The same for a length that the caller knows is not 0. */
INLINE __u64 from_one_to(__u64 value, __u64 limit)
{
	return at_most(value - 1, limit - 1) + 1;
}

/* The same for an index into an array whose size is a power of two. */
INLINE __u64 below(__u64 index, const __u64 size)
{
	asm volatile("" : "+r"(index));
	return index & (size - 1);
}

INLINE void *buffer_at(struct scratch *scratch, __u64 place)
{
	return scratch->buffer + at_most(place, BUFFER_END);
}

INLINE bool fits_buffer(__u32 place, __u32 length)
{
	return (__u64)place + length <= BUFFER_END;
}

/* Copies from the skb to the buffer. */
INLINE int load(struct __sk_buff *skb, __u32 offset, struct scratch *scratch, __u32 place, __u32 length)
{
	if (!length || !fits_buffer(place, length))
		return length ? -1 : 0;
	return bpf_skb_load_bytes(skb, offset, buffer_at(scratch, place), from_one_to(length, BUFFER_END));
}

/* Copies from the buffer to the skb. */
INLINE int store(struct __sk_buff *skb, __u32 offset, struct scratch *scratch, __u32 place, __u32 length)
{
	if (!length || !fits_buffer(place, length))
		return length ? -1 : 0;
	return bpf_skb_store_bytes(skb, offset, buffer_at(scratch, place), from_one_to(length, BUFFER_END), 0);
}

/* Copies a constant number of words. Headers usually lie in the skb's linear part and need no helper. */
INLINE long peek(struct __sk_buff *skb, __u32 offset, void *to, const int words)
{
	const __u32 *from = (void *)(long)skb->data + at_most(offset, MAX_PEEK_OFFSET);

	if (offset > MAX_PEEK_OFFSET || (void *)(from + words) > (void *)(long)skb->data_end)
		return bpf_skb_load_bytes(skb, offset, to, words * 4);
#pragma clang loop unroll(full)
	for (int i = 0; i < words; i++)
		((__u32 *)to)[i] = from[i];
	return 0;
}

/* Marks that no rule tells apart share a path, so that a new mark need not wait for the daemon. */
INLINE struct path_key path_key(const struct scratch *scratch)
{
	struct path_key key = scratch->tunnel.ends;

	if (!(scratch->tunnel.flags & SET_MARK))
		key.mark &= scratch->settings.routing_marks;
	return key;
}

INLINE struct stt_header *frame_header(struct scratch *scratch)
{
	return (void *)scratch->buffer + PAYLOAD;
}

/* Where the tenant's frame starts, counted from the frame header. */
INLINE __u32 frame_offset(const struct scratch *scratch)
{
	return STT_LEN + (MAX_TUNNEL_HEADERS ? scratch->tunnel_headers : 0);
}
