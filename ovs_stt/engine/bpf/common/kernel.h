/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Kernel fields that no helper returns. libbpf finds their offsets in the running kernel's BTF. */
#pragma once

#include "common/wire.h"
#include <bpf/bpf_core_read.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct net;
typedef struct {
	struct net *net;
} possible_net_t;
struct net_device {
	possible_net_t nd_net;
	void *rx_handler;
	const unsigned char *dev_addr;
};
struct sk_buff {
	struct net_device *dev;
	unsigned long _skb_refdst;
	unsigned int data_len;
	__u8 ip_summed : 2;
	__u32 csum;
	__u16 transport_header;
	__u16 mac_header;
	unsigned int end;
	unsigned char *head;
};
struct skb_shared_info {
	__u8 nr_frags;
	struct sk_buff *frag_list;
	unsigned int gso_type;
};
struct ip_tunnel_key {
	__be64 tun_id;
};
struct ip_tunnel_info {
	struct ip_tunnel_key key;
	__u8 mode;
};
struct lwtunnel_state {
	__u8 data[0];
};
struct dst_entry {
	unsigned short flags;
	struct lwtunnel_state *lwtstate;
};
struct metadata_dst {
	union {
		struct ip_tunnel_info tun_info;
	} u;
};
struct tcx_entry___new_in_6_6 {
	char any;
};
#pragma clang attribute pop

#define LOOPBACK_IFINDEX 1
#define DST_NOREF_BIT 1UL
#define DST_METADATA 0x80
#define IP_TUNNEL_INFO_TX 0x01

/* From linux/skbuff.h. */
enum checksum_state { CHECKSUM_NONE, CHECKSUM_UNNECESSARY, CHECKSUM_COMPLETE, CHECKSUM_PARTIAL };

struct offload {
	__u32 state;
	/* With CHECKSUM_PARTIAL: where summing starts in the packet, and the field's place from there. */
	__u32 start;
	__u32 field;
	/* With CHECKSUM_PARTIAL too: the free bytes in front of the packet. */
	__u32 headroom;
};

/* From Linux 6.2 on, this lets a program read the skb without a helper call for each field. */
extern void *bpf_cast_to_kern_ctx(void *context) __ksym __weak;
/* The verifier's name for it. Older loaders and kernels cannot test the symbol itself. */
enum special_kfunc_type { KF_bpf_cast_to_kern_ctx };

INLINE struct sk_buff *readable_skb(struct __sk_buff *context)
{
	if (!bpf_core_enum_value_exists(enum special_kfunc_type, KF_bpf_cast_to_kern_ctx))
		return NULL;
	return bpf_cast_to_kern_ctx(context);
}

INLINE void read_offload(struct __sk_buff *context, struct offload *offload)
{
	struct sk_buff *direct = readable_skb(context), *skb = (void *)context;
	union {
		__u32 both;
		struct {
			__u16 start;
			__u16 field;
		};
	} place;

	offload->state = direct ? BPF_CORE_READ_BITFIELD(direct, ip_summed) :
				  BPF_CORE_READ_BITFIELD_PROBED(skb, ip_summed);
	if (offload->state != CHECKSUM_PARTIAL)
		return;
	place.both = direct ? direct->csum : BPF_CORE_READ(skb, csum);
	offload->headroom = direct ? direct->mac_header : BPF_CORE_READ(skb, mac_header);
	offload->start = place.start - offload->headroom;
	offload->field = place.field;
}

/* tcx knows no "stolen", and would pass such a packet on. */
INLINE int tcx_verdict(int verdict)
{
	return verdict == TC_ACT_STOLEN && bpf_core_type_exists(struct tcx_entry___new_in_6_6) ? TC_ACT_SHOT : verdict;
}

enum skb_drop_reason { SKB_DROP_REASON_SKB_BAD_GSO };

/* From Linux 7.1 on, a device drops a TCP GSO packet unless its transport offset points at a TCP header. */
INLINE bool kernel_checks_transport_offset(void)
{
	return bpf_core_enum_value_exists(enum skb_drop_reason, SKB_DROP_REASON_SKB_BAD_GSO);
}

#define NO_TRANSPORT_HEADER 0xffff

/* Counted from the Ethernet header, and negative if that has moved past it. Needs Linux 6.2. */
INLINE int transport_offset(struct __sk_buff *context)
{
	struct sk_buff *skb = readable_skb(context);

	if (!skb || skb->transport_header == NO_TRANSPORT_HEADER)
		return NO_TRANSPORT_HEADER;
	return skb->transport_header - skb->mac_header;
}

INLINE struct skb_shared_info *shared_info(struct __sk_buff *context)
{
	struct sk_buff *skb = (void *)context;

	return (void *)BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, end);
}

/* Whether GRO has chained whole packets behind this one. */
INLINE bool has_frag_list(struct __sk_buff *context)
{
	struct skb_shared_info *shared = shared_info(context);

	return BPF_CORE_READ(shared, frag_list);
}

INLINE bool has_page_frags(struct __sk_buff *context)
{
	struct skb_shared_info *shared = shared_info(context);

	return BPF_CORE_READ(shared, nr_frags);
}

INLINE __u32 linear_length(struct __sk_buff *context)
{
	struct sk_buff *skb = (void *)context;

	return context->len - BPF_CORE_READ(skb, data_len);
}

#define GSO_TCPV4 (1 << 0)
#define GSO_TCPV6 (1 << 4)

INLINE bool is_tcp_gso(struct __sk_buff *context)
{
	struct skb_shared_info *shared = shared_info(context);

	return BPF_CORE_READ(shared, gso_type) & (GSO_TCPV4 | GSO_TCPV6);
}

INLINE void read_device_mac(struct __sk_buff *context, void *to)
{
	struct sk_buff *skb = (void *)context;

	bpf_probe_read_kernel(to, ETH_ALEN, BPF_CORE_READ(skb, dev, dev_addr));
}

INLINE bool device_is_enslaved(struct __sk_buff *context)
{
	struct sk_buff *skb = (void *)context;

	return BPF_CORE_READ(skb, dev, rx_handler);
}

INLINE struct dst_entry *attached_dst(struct __sk_buff *context)
{
	struct sk_buff *direct = readable_skb(context), *skb = (void *)context;

	return (void *)((direct ? direct->_skb_refdst : BPF_CORE_READ(skb, _skb_refdst)) & ~DST_NOREF_BIT);
}

/* Whether it is tunnel metadata, of the kind that a switch gives a packet on its way out. */
INLINE bool is_for_sending(struct dst_entry *dst)
{
	return BPF_CORE_READ(dst, flags) & DST_METADATA &&
	       BPF_CORE_READ((struct metadata_dst *)dst, u.tun_info.mode) & IP_TUNNEL_INFO_TX;
}

/* bpf_skb_get_tunnel_key returns only 32 bits. Valid once that helper has found metadata. */
INLINE __be64 whole_tunnel_id(struct __sk_buff *context)
{
	struct dst_entry *dst = attached_dst(context);
	struct ip_tunnel_info *info = &((struct metadata_dst *)dst)->u.tun_info;

	/* A switch attaches the metadata itself; `ip route ... encap` hangs it on a real route. */
	if (bpf_core_field_exists(dst->lwtstate) && !(BPF_CORE_READ(dst, flags) & DST_METADATA))
		info = (void *)&BPF_CORE_READ(dst, lwtstate)->data;
	return BPF_CORE_READ(info, key.tun_id);
}
