/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Carries a packet's tunnel and priority across a device queue.
 *
 * Of all metadata, only the mark survives both a queue and segmentation. So the tunnel waits in a
 * ring, and the mark names the place. A packet that outstays its slot is dropped, never mislabelled.
 */
#pragma once

#include "ports/counters.h"

#define MARK_SLOTS 2048
#define SERIAL_BITS 20

enum next_action { SEND = 1, HAND_TO_SWITCH };

struct mark_slot {
	__u32 serial; /* the CPU, then a count */
	__u32 next_action;
	struct tunnel tunnel;
};

struct mark_ring {
	struct mark_slot slots[MARK_SLOTS];
	__u32 issued;
} __attribute__((aligned(64)));

/* By slot. It is a table of its own because the ring's layout is part of the state format. */
struct mark_priorities {
	__u32 of_slot[MARK_SLOTS];
};

ARRAY(stt_tickets, struct mark_ring, ONE_PER_CPU);
ARRAY(stt_priorities, struct mark_priorities, ONE_PER_CPU);

GLOBAL int save_in_mark(struct __sk_buff *skb, const struct tunnel *tunnel, __u32 next_action)
{
	__u32 cpu = bpf_get_smp_processor_id();
	struct mark_priorities *priorities = array_entry(&stt_priorities, cpu);
	struct mark_ring *ring = array_entry(&stt_tickets, cpu);
	struct mark_slot *slot;
	__u32 issued;

	if (!ring || !priorities || !tunnel)
		return -1;
	issued = ring->issued;
	slot = &ring->slots[issued % MARK_SLOTS];
	if (slot->next_action != next_action || !SAME(&slot->tunnel, tunnel) ||
	    priorities->of_slot[issued % MARK_SLOTS] != skb->priority) {
		/* No serial is 0, the mark of what the host itself sends on a hidden device. */
		issued = ring->issued = (issued + 1) % (1 << SERIAL_BITS) ?: 1;
		slot = &ring->slots[below(issued, MARK_SLOTS)];
		/* The serial changes first, so that a reader on another CPU sees its slot is gone. */
		__sync_lock_test_and_set(&slot->serial, cpu << SERIAL_BITS | issued);
		slot->next_action = next_action;
		slot->tunnel = *tunnel;
		priorities->of_slot[below(issued, MARK_SLOTS)] = skb->priority;
	}
	skb->mark = slot->serial;
	return 0;
}

/* Returns the next action, or 0 if the slot is gone. */
GLOBAL int restore_from_mark(struct __sk_buff *skb, struct tunnel *tunnel)
{
	__u32 serial = skb->mark, next_action;
	struct mark_priorities *priorities = array_entry(&stt_priorities, serial >> SERIAL_BITS);
	struct mark_ring *ring = array_entry(&stt_tickets, serial >> SERIAL_BITS);
	struct mark_slot *slot;

	if (!ring || !priorities || !tunnel)
		return 0;
	slot = &ring->slots[serial % MARK_SLOTS];
	next_action = slot->next_action;
	*tunnel = slot->tunnel;
	skb->priority = priorities->of_slot[serial % MARK_SLOTS];
	skb->mark = 0;
	return __sync_val_compare_and_swap(&slot->serial, serial, serial) == serial ? next_action : 0;
}
