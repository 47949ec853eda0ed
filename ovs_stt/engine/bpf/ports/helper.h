/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Delivers a frame to a tunnel device of Open vSwitch, the target, with metadata that eBPF cannot write:
 * an ID of more than 32 bits, or the wide-key option in a form that the switch accepts.
 *
 *   helper's ingress   the key goes into the ID and the mark
 *   helper bridge      a flow puts the two together, and sends the frame back
 *   helper's egress    redirects it to lo
 *   lo's ingress       mirred passes it to the target
 *
 * Only mirred, and only from one ingress to another, keeps metadata; only lo turns a packet round with it.
 * engine/key_path.py fills the tables, and wide_keys/flows.py has the flows.
 */
#pragma once

#include "ports/mark_slot.h"
#include "ports/tunnel_key.h"

enum key_form { KEY_FORM_UNKNOWN, KEY_IN_ID, KEY_IN_WIDE_OPTION };

/* On the way, a label takes the place of the first byte of the destination address. It picks the helper's
 * flow. It also makes the address some other host's, so that the stack drops a frame that gets past lo's
 * ingress.
 */
enum label {
	LABEL_BASE = 0x02,
	LABEL_IPV6 = 0x04,
	LABEL_FROM_THIS_HOST = 0x08,
	LABEL_FORM_SHIFT = 4,
	LABEL_PROBE = 0x80,
};

/* The priority, which outlasts the bridge and its upcalls, holds the target and above it that first byte. */
#define TARGET_BITS 24
#define TARGET_MASK ((1 << TARGET_BITS) - 1)
#define PROBE_MARK 0x73747403

struct key_helper {
	__u32 ifindex;
	char name[16];
};

struct key_target {
	__u32 form;
	__u32 reserved;
	char name[16];
};

/* The daemon sends it out of the helper's device. */
struct key_probe {
	__u8 ethernet[ETH_HLEN];
	__u16 form;
	__u32 target;
	__be32 key[2];
};

/* A probe's metadata, as the target got it. */
struct key_sighting {
	__be64 id;
	__u32 option[3];
	__u32 zero;
};

ARRAY(stt_key_helper, struct key_helper, 1);
TABLE(stt_key_targets, BPF_MAP_TYPE_HASH, __u32, struct key_target, 2 * MAX_PORTS);
TABLE(stt_key_probes, BPF_MAP_TYPE_HASH, __u32, struct key_sighting, 2 * MAX_PORTS);

INLINE enum key_form key_form_of(__u32 target)
{
	const struct key_target *entry = bpf_map_lookup_elem(&stt_key_targets, &target);

	return entry ? entry->form : KEY_FORM_UNKNOWN;
}

INLINE __u32 label_for_helper(struct __sk_buff *skb, const struct tunnel *tunnel, __u32 target, __u32 label)
{
	const struct key_helper *helper = array_entry(&stt_key_helper, 0);

	if (!helper || target > TARGET_MASK || save_in_mark(skb, tunnel, (label | LABEL_BASE) << TARGET_BITS | target))
		return 0;
	return helper->ifindex;
}

/* Returns the device to whose ingress the frame must go next, or 0 if there is no helper. */
INLINE __u32 address_to_helper(struct __sk_buff *skb, const struct tunnel *tunnel, __u32 target, __u32 form)
{
	return label_for_helper(skb, tunnel, target, form << LABEL_FORM_SHIFT);
}

/* The form in which the helper must give this key to a backing port, or KEY_FORM_UNKNOWN if it has no part. */
INLINE enum key_form helpers_form(const struct port *port, __be64 key)
{
	enum key_form form;

	if (!is_wide(key) || !(port->flags & THROUGH_HELPER))
		return KEY_FORM_UNKNOWN;
	form = key_form_of(port->ifindex);
	return form == KEY_IN_ID && !(bpf_be64_to_cpu(key) >> 32) ? KEY_FORM_UNKNOWN : form;
}

INLINE long swap_first_byte(struct __sk_buff *skb, __u8 *byte)
{
	__u8 new = *byte;

	return bpf_skb_load_bytes(skb, 0, byte, 1) || bpf_skb_store_bytes(skb, 0, &new, 1, 0);
}

/* The switch sends nothing to the tunnel address at which it arrived. So the addresses go in swapped, and
 * where they are equal, another stands in for one.
 */
INLINE int into_helper(struct __sk_buff *skb)
{
	struct tunnel tunnel = {};
	__u32 route;
	__u64 key;
	__u8 byte;

	if (metadata_origin(skb) != NO_METADATA)
		return drop(FOREIGN_CARRIER_PACKET);
	route = restore_from_mark(skb, &tunnel);
	byte = route >> TARGET_BITS;
	if (!byte)
		return drop(QUEUE_OVERRUN);
	if (!is_ipv4(&tunnel.ends.remote))
		byte |= LABEL_IPV6;
	if (same_address(&tunnel.ends.remote, &tunnel.ends.local)) {
		byte |= LABEL_FROM_THIS_HOST;
		tunnel.ends.remote.words[3] ^= bpf_htonl(1);
	}
	key = bpf_be64_to_cpu(tunnel.key);
	if (swap_first_byte(skb, &byte) ||
	    write_metadata(skb, &tunnel.ends.local, &tunnel.ends.remote, (__u32)key))
		return drop(KERNEL_REFUSED);
	skb->mark = key >> 32;
	skb->priority = byte << TARGET_BITS | (route & TARGET_MASK);
	return TC_ACT_UNSPEC;
}

/* Its addresses are ones that no peer can have. */
INLINE int start_probe(struct __sk_buff *skb)
{
	struct tunnel tunnel = {};
	struct key_probe probe;

	if (skb->protocol != bpf_htons(ETH_P_802_EX1) || bpf_skb_load_bytes(skb, 0, &probe, sizeof(probe)))
		return TC_ACT_SHOT;
	set_ipv4(&tunnel.ends.remote, bpf_htonl(1));
	set_ipv4(&tunnel.ends.local, bpf_htonl(2));
	__builtin_memcpy(&tunnel.key, probe.key, sizeof(tunnel.key));
	if (!label_for_helper(skb, &tunnel, probe.target, LABEL_PROBE | (__u8)(probe.form << LABEL_FORM_SHIFT)))
		return TC_ACT_SHOT;
	return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
}

/* lo would cut a tagged GSO frame into packets, so the tag goes round it in tc_index. */
INLINE bool can_carry_tag(struct __sk_buff *skb)
{
	return skb->vlan_present && skb->vlan_proto == VLAN && !(skb->vlan_tci & VLAN_DROP_ELIGIBLE) &&
	       !is_vlan(skb->protocol);
}

INLINE int from_helper(struct __sk_buff *skb)
{
	enum metadata_origin origin = metadata_origin(skb);

	if (origin == NO_METADATA)
		return start_probe(skb);
	/* What the host itself announces on the device has a route instead, and is no tenant's loss. */
	if (origin != FROM_HELPER)
		return TC_ACT_SHOT;
	skb->mark = skb->priority & TARGET_MASK;
	skb->tc_index = can_carry_tag(skb) ? skb->vlan_tci | STT_VLAN_PRESENT : 0;
	if (!skb->mark || (skb->tc_index && bpf_skb_vlan_pop(skb)))
		return drop(KERNEL_REFUSED);
	/* The switch remembers one flow mask for each hash, and the frame's next lookup needs another mask. */
	bpf_set_hash(skb, ~skb->hash);
	return bpf_redirect(LOOPBACK_IFINDEX, 0);
}

/* The first action of the target's filter on lo, which matches on the mark. The host's own packets may
 * have any mark, and pass untouched.
 */
INLINE int leave_loopback(struct __sk_buff *skb)
{
	__u32 ifindex = skb->mark, tag = skb->tc_index;
	__u8 byte = skb->priority >> TARGET_BITS;
	const struct key_target *target;

	if (skb->pkt_type != PACKET_OTHERHOST || metadata_origin(skb) != FROM_HELPER)
		return TC_ACT_UNSPEC;
	target = bpf_map_lookup_elem(&stt_key_targets, &ifindex);
	if (!target)
		return drop(WIDE_KEY_UNDELIVERED);
	if (swap_first_byte(skb, &byte) || (tag && bpf_skb_vlan_push(skb, VLAN, tag & ~STT_VLAN_PRESENT)))
		return drop(KERNEL_REFUSED);
	skb->mark = byte & LABEL_PROBE ? PROBE_MARK : 0;
	skb->priority = 0;
	skb->tc_index = 0;
	return TC_ACT_PIPE;
}

/* For a target's ingress, and a frame that is FROM_HELPER. */
INLINE int accept_from_helper(struct __sk_buff *skb)
{
	struct key_sighting seen = {};
	__u32 ifindex = skb->ifindex;

	if (skb->mark != PROBE_MARK) {
		skb->mark = 0;
		return TC_ACT_UNSPEC;
	}
	seen.id = whole_tunnel_id(skb);
	bpf_skb_get_tunnel_opt(skb, seen.option, sizeof(seen.option));
	bpf_map_update_elem(&stt_key_probes, &ifindex, &seen, BPF_ANY);
	return TC_ACT_STOLEN;
}
