/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The table of frames that are arriving in several segments, and the memory in which their bytes wait.
 *
 * Later segments carry no key, so an entry is all that ties them to a tenant. It is matched on
 * addresses, ports, frame ID and length, and ends with its frame or after a short time. All CPUs
 * share the table, since a frame's segments may reach several; a segment locks its bucket only briefly.
 */
#pragma once

#include "common/scratch.h"

#define BUCKETS 256
#define WAYS 8
#define LIFETIME_NS 500000000
#define LOCK_ATTEMPTS 16
#define LOCK_SPINS 10000
/* Each bucket has memory for one frame of any length and a few jumbo frames. */
#define CHUNK 2048
#define CHUNKS_PER_BUCKET 48
#define HELD_BYTES (BUCKETS * CHUNKS_PER_BUCKET * CHUNK)
#define NO_WAY (-1)

enum entry_state {
	UNUSED,
	COLLECTING, /* the bytes wait: for the first segment, or for the whole frame if that is not TCP */
	IN_PIECES,  /* TCP: each segment is delivered at once, behind a copy of the frame's headers */
	JOINING,    /* not a frame, but the IP fragments of one segment */
};

struct frame_name {
	union address remote;
	union address local;
	__be32 frame_id;
	__be16 source_port;
	__be16 dst_port;
	__u32 length;
	__u32 ifindex;
};

struct pending {
	struct frame_name name;
	__u32 received;
	__u32 segments;
	__u32 first_length; /* 0 until the segment at offset 0 has come */
	__u32 held_at;	    /* where offset 0 lies in the held bytes */
	__u32 held_end;	    /* the offset behind the last byte that waits there */
	bool congested;
	struct frame_head head;
	struct spans spans;
};

/* Kept apart from the entries, so that a search reads little memory. */
struct way {
	__u64 deadline;
	__u64 chunks; /* a bit for each of the bucket's chunks that the entry owns */
	__u16 tag;
	__u16 sender;
	__u32 state;
};

struct bucket {
	__u32 locked;
	struct way ways[WAYS];
	struct pending entries[WAYS];
};

struct pending_frames {
	struct bucket buckets[BUCKETS];
	/* The excess is for the verifier, which adds the largest place to the largest length. */
	__u8 held[HELD_BYTES + STT_MAX_FRAME + 1];
};

ARRAY(stt_frames, struct pending_frames, 1);

INLINE __u32 mix(__u32 seed, __u64 value)
{
	value = (value ^ seed) * 0x9e3779b97f4a7c15;
	return (value ^ value >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

INLINE __u32 sender_hash(const struct scratch *scratch)
{
	const union address *remote = &scratch->tunnel.ends.remote;

	return mix(mix(scratch->settings.hash_seed, remote->halves[0]), remote->halves[1]);
}

INLINE __u32 frame_hash(const struct scratch *scratch)
{
	return mix(sender_hash(scratch), (__u64)scratch->segment.frame_id << 32 | scratch->segment.source_port);
}

INLINE void name_frame(const struct scratch *scratch, struct frame_name *name)
{
	name->remote = scratch->tunnel.ends.remote;
	name->local = scratch->tunnel.ends.local;
	name->frame_id = scratch->segment.frame_id;
	name->source_port = scratch->segment.source_port;
	name->dst_port = scratch->tunnel.ends.dst_port;
	name->length = scratch->segment.frame_length;
	/* A tunnel's packet meets the firewall on its segment's device, so its headers must have come there too. */
	name->ifindex = MAX_TUNNEL_HEADERS ? scratch->segment.ifindex : 0;
}

INLINE bool try_lock(struct bucket *bucket)
{
	return !__sync_val_compare_and_swap(&bucket->locked, 0, 1);
}

static long await_release(__u32 index, struct bucket **bucket)
{
	return *(volatile __u32 *)&(*bucket)->locked == 0;
}

/* Not a bpf_spin_lock, because no helper may be called under one. */
GLOBAL int lock(struct bucket *bucket)
{
	for (int attempt = 0; bucket && attempt < LOCK_ATTEMPTS; attempt++) {
		struct bucket *awaited = bucket;

		if (try_lock(bucket))
			return true;
		bpf_loop(LOCK_SPINS, await_release, &awaited, 0);
	}
	return false;
}

/* Returns the locked bucket of the segment's frame, or NULL if another CPU keeps it too long. */
INLINE struct bucket *lock_bucket(const struct scratch *scratch)
{
	struct pending_frames *frames = array_entry(&stt_frames, 0);
	struct bucket *bucket;

	if (!frames)
		return NULL;
	bucket = &frames->buckets[below(frame_hash(scratch), BUCKETS)];
	return lock(bucket) ? bucket : NULL;
}

INLINE void unlock(struct bucket *bucket)
{
	__sync_lock_test_and_set(&bucket->locked, 0);
}

INLINE struct way *way_at(struct bucket *bucket, __u32 index)
{
	return &bucket->ways[below(index, WAYS)];
}

INLINE struct pending *entry_at(struct bucket *bucket, __u32 index)
{
	return &bucket->entries[below(index, WAYS)];
}

INLINE void end_entry(struct way *way)
{
	way->state = UNUSED;
	way->chunks = 0;
}

/* A frame in pieces has lost only what never came, so it counts as no drop. */
INLINE void abandon(struct way *way, enum drop_reason reason)
{
	if (way->state != UNUSED && way->state != IN_PIECES)
		drop(reason);
	end_entry(way);
}

/* Returns the way that holds the segment's frame, or NO_WAY. Ends the entries whose time is over. */
GLOBAL int find_way(struct bucket *bucket, const struct scratch *scratch)
{
	__u64 now = bpf_ktime_get_coarse_ns();
	struct frame_name name;
	__u16 tag;

	if (!bucket || !scratch)
		return NO_WAY;
	name_frame(scratch, &name);
	tag = frame_hash(scratch) >> 16;
	for (__u32 i = 0; i < WAYS; i++) {
		struct way *way = &bucket->ways[i];

		if (way->state == UNUSED)
			continue;
		if (way->deadline < now)
			abandon(way, REASSEMBLY_TIMEOUT);
		else if (way->tag == tag && SAME(&bucket->entries[i].name, &name))
			return i;
	}
	return NO_WAY;
}

/* Frees a way and returns it: an unused one, else this sender's oldest, else anyone's oldest.
 * With `for_memory`, only ways that own chunks are considered.
 */
GLOBAL int evict(struct bucket *bucket, __u32 sender, __u32 for_memory)
{
	__u64 lowest = -1;
	__u32 victim = 0;

	if (!bucket)
		return 0;
	for (__u32 i = 0; i < WAYS; i++) {
		const struct way *way = &bucket->ways[i];
		__u64 rank = way->deadline + (way->sender == sender ? 0 : LIFETIME_NS);

		if (for_memory && !way->chunks)
			continue;
		if (way->state == UNUSED)
			return i;
		if (rank < lowest) {
			lowest = rank;
			victim = i;
		}
	}
	abandon(way_at(bucket, victim), REASSEMBLY_EVICTED);
	return victim;
}

/* Makes an empty entry for the segment's frame, and returns its way. */
GLOBAL int open_entry(struct bucket *bucket, const struct scratch *scratch, __u32 state)
{
	struct pending *entry;
	__u16 sender;
	__u32 index;

	if (!bucket || !scratch)
		return 0;
	sender = sender_hash(scratch);
	index = evict(bucket, sender, false);
	*way_at(bucket, index) = (struct way){
		.deadline = bpf_ktime_get_coarse_ns() + LIFETIME_NS,
		.tag = frame_hash(scratch) >> 16,
		.sender = sender,
		.state = state,
	};
	entry = entry_at(bucket, index);
	name_frame(scratch, &entry->name);
	entry->received = entry->segments = entry->first_length = entry->held_end = entry->spans.count = 0;
	entry->congested = false;
	return index;
}

/* Returns the lowest shift at which the `wanted` bits are all free chunks, or -1. */
GLOBAL int find_free_chunks(const struct bucket *bucket, __u64 wanted)
{
	__u64 taken = ~0ULL << CHUNKS_PER_BUCKET;

	if (!bucket)
		return -1;
	for (__u32 i = 0; i < WAYS; i++)
		taken |= bucket->ways[i].chunks;
	FOR_AT_MOST(shift, CHUNKS_PER_BUCKET) {
		if (!(taken >> shift & wanted))
			return shift;
	}
	return -1;
}

/* Gives an entry memory for `length` bytes, at the cost of other entries if need be. */
GLOBAL int claim_memory(struct bucket *bucket, const struct scratch *scratch, __u32 index, __u32 length)
{
	__u64 wanted = (1ULL << (length + CHUNK - 1) / CHUNK) - 1;

	if (!bucket || !scratch)
		return -1;
	FOR_AT_MOST(attempt, WAYS) {
		int first = find_free_chunks(bucket, wanted);

		if (first >= 0) {
			way_at(bucket, index)->chunks = wanted << first;
			entry_at(bucket, index)->held_at =
				(frame_hash(scratch) % BUCKETS * CHUNKS_PER_BUCKET + first) * CHUNK;
			return 0;
		}
		evict(bucket, way_at(bucket, index)->sender, true);
	}
	return -1;
}

INLINE void *held_bytes(const struct pending *entry, __u32 offset)
{
	struct pending_frames *frames = array_entry(&stt_frames, 0);

	return frames ? frames->held + at_most(entry->held_at + offset, HELD_BYTES) : NULL;
}

/* Copies the segment's payload to its offset in the entry's memory. */
GLOBAL int hold(struct __sk_buff *skb, const struct scratch *scratch, struct pending *entry)
{
	const struct segment *segment;
	__u64 length;
	void *to;

	if (!scratch || !entry)
		return -1;
	segment = &scratch->segment;
	to = held_bytes(entry, segment->offset);
	if (!to)
		return -1;
	entry->held_end = MAX(entry->held_end, segment->offset + segment->length);
	entry->congested |= segment->congested;
	length = from_one_to(segment->length, STT_MAX_FRAME);
	return segment->collected ? bpf_probe_read_kernel(to, length, scratch->buffer + PAYLOAD) :
				    bpf_skb_load_bytes(skb, segment->payload_start, to, length);
}

/* Copies bytes that an entry holds to `place` in the buffer. */
GLOBAL int fetch_held(struct scratch *scratch, const struct pending *entry, __u32 offset, __u32 length,
		      __u32 place)
{
	if (!scratch || !entry || !fits_buffer(place, length))
		return -1;
	return bpf_probe_read_kernel(buffer_at(scratch, place), at_most(length, STT_MAX_FRAME),
				     held_bytes(entry, offset));
}
