/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Internet checksums. Sums stay in the byte order of the packet. */
#pragma once

#include "common/scratch.h"

/* Unrolled additions beat bpf_csum_diff, which copies the words first before Linux 6.13. */
#define SUM_STEP 512
#define SUM_STEPS (BUFFER_END / SUM_STEP)

INLINE __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

INLINE __u64 sum_words(const void *start, int words)
{
	__u64 sum = 0;

#pragma clang loop unroll(full)
	for (int i = 0; i < words; i++) {
		sum += ((const __u32 *)start)[i];
		/* Or the compiler loads many words first, and has to keep them on the stack. */
		asm volatile("" : "+r"(sum));
	}
	return sum;
}

/* Sums fewer than SUM_STEP bytes, one power of two at a time. */
INLINE __u64 sum_short(struct scratch *scratch, __u32 place, __u32 length)
{
	__u64 sum = 0;
	__u32 last;

#pragma clang loop unroll(full)
	for (__u32 size = SUM_STEP / 2; size >= 4; size /= 2) {
		if (length & size)
			sum += sum_words(buffer_at(scratch, place + (length & -(2 * size))), size / 4);
	}
	last = bpf_ntohl(*(__be32 *)buffer_at(scratch, place + (length & ~3)));
	return sum + bpf_htonl(last & ~(0xffffffffu >> (length & 3) * 8));
}

GLOBAL int sum_step(struct scratch *scratch, __u32 place)
{
	return scratch ? fold(sum_words(buffer_at(scratch, place), SUM_STEP / 4)) : 0;
}

GLOBAL int sum_steps(struct scratch *scratch, __u32 place, __u32 steps)
{
	__u32 sum = 0;

	FOR_AT_MOST(step, SUM_STEPS) {
		if (step >= steps)
			break;
		sum += sum_step(scratch, place + step * SUM_STEP);
	}
	return sum;
}

/* Returns the folded sum of a range of the buffer. */
GLOBAL int sum_buffer(struct scratch *scratch, __u32 place, __u32 length)
{
	__u32 steps = length / SUM_STEP;
	__u64 sum;

	if (!scratch)
		return 0;
	sum = steps ? (__u32)sum_steps(scratch, place, steps) : 0;
	return fold(sum + sum_short(scratch, place + steps * SUM_STEP, length % SUM_STEP));
}

INLINE __u64 pseudo_header_sum(const void *ip, bool ipv4, __u8 protocol, __u16 length)
{
	__u64 sum = ipv4 ? sum_words(&((const struct iphdr *)ip)->saddr, 2) :
			   sum_words(&((const struct ipv6hdr *)ip)->saddr, 8);

	return sum + bpf_htons(protocol) + bpf_htons(length);
}

INLINE __u16 sum_ipv4_header(struct scratch *scratch, __u32 place)
{
	struct iphdr *ip = buffer_at(scratch, place);

	return ip->ihl == 5 ? fold(sum_words(ip, 5)) : sum_buffer(scratch, place, ip->ihl * 4);
}

INLINE void finish_ipv4_header(struct scratch *scratch, __u32 place)
{
	struct iphdr *ip = buffer_at(scratch, place);

	ip->check = 0;
	ip->check = ~sum_ipv4_header(scratch, place);
}
