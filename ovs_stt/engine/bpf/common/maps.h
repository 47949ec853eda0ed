/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Declares and reads BPF maps. */
#pragma once

#include "common/wire.h"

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

#define LRU_TABLE(name, key_type, value_type, count) \
	struct {                                     \
		__uint(type, BPF_MAP_TYPE_LRU_HASH); \
		__uint(max_entries, count);          \
		__type(key, key_type);               \
		__type(value, value_type);           \
	} name SEC(".maps")

#define PER_CPU_ARRAY(name, value_type, count)           \
	struct {                                         \
		__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY); \
		__uint(max_entries, count);              \
		__type(key, __u32);                      \
		__type(value, value_type);               \
	} name SEC(".maps")

/* The loader gives an array of this size one entry for each possible CPU. Unlike a per-CPU map, it
 * may have large entries, and one CPU can read another's.
 */
#define ONE_PER_CPU 0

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
