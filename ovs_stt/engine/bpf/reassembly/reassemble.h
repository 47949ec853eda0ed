/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Enters a segment in its frame's entry, and says what is to be done with it. */
#pragma once

#include "reassembly/pending.h"
#include "reassembly/segment.h"

/* So much of two first segments is compared, to tell a duplicate from a new frame with the same ID. */
#define COMPARED_BYTES 2048

INLINE struct span *span_at(struct spans *spans, __u32 index)
{
	return &spans->ranges[below(index, MAX_SPANS)];
}

/* Returns a span that overlaps the range, or with `gap` 1 touches it; MAX_SPANS if there is none. */
GLOBAL int find_span(struct spans *spans, __u32 start, __u32 end, __u32 gap)
{
	if (!spans)
		return MAX_SPANS;
	FOR_AT_MOST(i, MAX_SPANS) {
		if (i >= spans->count)
			break;
		if (start < span_at(spans, i)->end + gap && span_at(spans, i)->start < end + gap)
			return i;
	}
	return MAX_SPANS;
}

/* Records a range, merged with its neighbours. Returns a drop reason. */
GLOBAL int add_span(struct spans *spans, __u32 start, __u32 end)
{
	if (!spans)
		return REASSEMBLY_BUSY;
	/* In order, as nearly always. */
	if (spans->count == 1 && spans->ranges[0].end == start) {
		spans->ranges[0].end = end;
		return NOT_DROPPED;
	}
	if (find_span(spans, start, end, 0) != MAX_SPANS)
		return OVERLAP;
	for (int sides = 0; sides < 2 && spans->count; sides++) {
		int index = find_span(spans, start, end, 1);
		struct span *neighbour = span_at(spans, index);

		if (index == MAX_SPANS)
			break;
		start = MIN(start, neighbour->start);
		end = MAX(end, neighbour->end);
		*neighbour = *span_at(spans, --spans->count);
	}
	if (spans->count >= MAX_SPANS)
		return REASSEMBLY_BUSY;
	*span_at(spans, spans->count++) = (struct span){ start, end };
	return NOT_DROPPED;
}

static long compare_byte(__u32 index, struct scratch **context)
{
	const __u8 *bytes = (*context)->buffer + below(index, COMPARED_BYTES);

	return bytes[PAYLOAD] != bytes[BUFFER_END];
}

GLOBAL int repeats_first_segment(struct __sk_buff *skb, struct scratch *scratch, const struct pending *entry,
				 __u32 state)
{
	struct scratch *context = scratch;
	__u32 length;

	if (!scratch || !entry || scratch->segment.length != entry->first_length)
		return false;
	length = MIN(entry->first_length, state == IN_PIECES ? sizeof(entry->head) : COMPARED_BYTES);
	if (load_payload(skb, scratch, length) ||
	    bpf_probe_read_kernel(scratch->buffer + BUFFER_END, at_most(length, COMPARED_BYTES),
				  state == IN_PIECES ? &entry->head : held_bytes(entry, 0)))
		return false;
	/* The loop ends at the first difference, and counts that turn too. */
	return bpf_loop(length, compare_byte, &context, 0) == length && !compare_byte(length - 1, &context);
}

INLINE struct frame_head *stream_head(struct scratch *scratch)
{
	return (void *)scratch->buffer + STREAM_HEAD;
}

/* The first segment of a TCP frame has come. Whatever overtook it is delivered with it, from the buffer. */
INLINE int start_pieces(struct __sk_buff *skb, struct scratch *scratch, struct way *way, struct pending *entry)
{
	struct segment *segment = &scratch->segment;
	__u32 length = segment->length;

	entry->head = *(struct frame_head *)frame_header(scratch);
	way->state = IN_PIECES;
	if (!way->chunks)
		return DELIVER_PIECE;
	way->chunks = 0;
	if (load_payload(skb, scratch, length) ||
	    fetch_held(scratch, entry, length, entry->held_end - length, PAYLOAD + length))
		return KERNEL_REFUSED;
	segment->congested |= entry->congested;
	segment->collected = true;
	return DELIVER_PIECE;
}

INLINE int collect(struct __sk_buff *skb, struct scratch *scratch, struct bucket *bucket, __u32 index)
{
	struct pending *entry = entry_at(bucket, index);
	struct segment *segment = &scratch->segment;
	struct way *way = way_at(bucket, index);

	if ((!way->chunks && claim_memory(bucket, scratch, index, segment->frame_length)) ||
	    hold(skb, scratch, entry)) {
		end_entry(way);
		return KERNEL_REFUSED;
	}
	entry->segments += segment->count;
	if (entry->received < segment->frame_length)
		return KEPT;
	segment->congested = entry->congested;
	segment->count = entry->segments;
	segment->collected = true;
	segment->offset = 0;
	segment->length = segment->loaded = segment->frame_length;
	return fetch_held(scratch, entry, 0, segment->frame_length, PAYLOAD) ? KERNEL_REFUSED : COMPLETE;
}

GLOBAL int update_entry(struct __sk_buff *skb, struct scratch *scratch, struct bucket *bucket, __u32 index,
			__u32 starts_pieces)
{
	const struct segment *segment;
	struct pending *entry;
	struct way *way;
	int outcome;

	if (!scratch || !bucket)
		return KERNEL_REFUSED;
	segment = &scratch->segment;
	way = way_at(bucket, index);
	entry = entry_at(bucket, index);
	if (starts_pieces && entry->spans.count)
		bpf_probe_read_kernel(&scratch->early, sizeof(scratch->early), &entry->spans);
	outcome = add_span(&entry->spans, segment->offset, segment->offset + segment->length);
	/* A piece can do without a record: TCP itself discards one that is repeated. */
	if (outcome == OVERLAP || (outcome && way->state == COLLECTING && !starts_pieces))
		return outcome;
	entry->received += segment->length;
	if (!segment->offset)
		entry->first_length = segment->length;
	if (starts_pieces) {
		outcome = start_pieces(skb, scratch, way, entry);
	} else if (way->state == IN_PIECES) {
		*stream_head(scratch) = entry->head;
		outcome = DELIVER_PIECE;
	} else {
		outcome = collect(skb, scratch, bucket, index);
	}
	if (entry->received >= segment->frame_length)
		end_entry(way);
	return outcome;
}

/* Returns a drop reason or an outcome. `starts_pieces` says that this is the first segment of a frame that
 * can be delivered in pieces. For a later piece, the frame's headers are copied to STREAM_HEAD.
 */
GLOBAL int reassemble(struct __sk_buff *skb, struct scratch *scratch, __u32 starts_pieces)
{
	struct bucket *bucket;
	int index, outcome;

	if (!scratch)
		return KERNEL_REFUSED;
	bucket = lock_bucket(scratch);
	if (!bucket)
		return REASSEMBLY_BUSY;
	index = find_way(bucket, scratch);
	if (index != NO_WAY && !scratch->segment.offset && entry_at(bucket, index)->first_length) {
		if (repeats_first_segment(skb, scratch, entry_at(bucket, index), way_at(bucket, index)->state)) {
			unlock(bucket);
			return OVERLAP;
		}
		/* The ID has come round again. What follows belongs to the new frame. */
		abandon(way_at(bucket, index), REASSEMBLY_EVICTED);
		index = NO_WAY;
	}
	if (index == NO_WAY)
		index = open_entry(bucket, scratch, COLLECTING);
	outcome = update_entry(skb, scratch, bucket, index, starts_pieces);
	unlock(bucket);
	return outcome;
}
