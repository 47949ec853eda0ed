/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Lets the host's INPUT rules decide who may send.
 *
 * The engine takes segments before netfilter sees them. So for each sender, local address, port and device
 * it passes a SYN up the stack in the sender's name. If the rules accept that, it reaches the port's
 * listening socket, whose filter notes the verdict and drops it. A SYN is valid to connection tracking,
 * which a segment need not be. engine/underlay/firewall.py is the daemon's side.
 */
#pragma once

#include "common/outer.h"
#include "common/reshape.h"
#include "ports/route.h"
#include "ports/upcall.h"
#include "reassembly/segment.h"

/* A new rule takes effect within this time. */
#define VERDICT_LIFETIME_NS (3 * NANOSECONDS / 2)
#define RENEWAL_INTERVAL_NS (NANOSECONDS / 2)
/* A full backlog can lose a SYN, so an unanswered one is repeated sooner. */
#define RETRY_INTERVAL_NS (NANOSECONDS / 10)
/* One SYN may go unanswered only because the socket was closing. */
#define UNANSWERED_MEANS_REFUSED 2

#define SYN_SOURCE_PORT bpf_htons(STT_FIRST_SOURCE_PORT - 1)
/* SO_MARK of our listening sockets. */
#define LISTENER_MARK 0x73747404
/* In tc_index: the packet has been queued behind a SYN. */
#define BEHIND_SYN 0x7471
/* In cb[4] of a clone at the exit device, where others have an ifindex. */
#define BECOME_SYN 0xffffffff

struct firewall_key {
	union address remote;
	union address local;
	__u32 ifindex;
	__be16 dst_port;
	__u16 zero;
};

struct firewall_verdict {
	__u64 accepted_until; /* 0 if never */
	__u64 refused_until;
	__u64 asked_at;
	__u32 asked_on_cpu;
	__u32 unanswered;
	/* The SYNs' sequence number, so that no SYN from the network can pass for one. */
	__be32 secret;
	__u32 zero;
};

struct refusal {
	__u64 packets;
	__u64 last_ns;
};

LRU_TABLE(stt_firewall, struct firewall_key, struct firewall_verdict, 32768);
/* For the operator. An entry goes when its sender is accepted. */
LRU_TABLE(stt_refusals, struct firewall_key, struct refusal, 1024);

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct netns_nf___hooks {
	void *hooks_ipv4[5];
	void *hooks_ipv6[5];
};
struct net___hooks {
	struct netns_nf___hooks nf;
};
#pragma clang attribute pop

INLINE struct firewall_key firewall_key(const struct scratch *scratch)
{
	const struct path_key *ends = &scratch->tunnel.ends;

	return (struct firewall_key){ ends->remote, ends->local, scratch->segment.ifindex, ends->dst_port };
}

INLINE bool is_firewall_syn(const struct tcp_header *tcp)
{
	return tcp->source_port == SYN_SOURCE_PORT && tcp->flags == TCP_SYN;
}

INLINE void accept_sender(struct firewall_verdict *verdict, const struct firewall_key *key)
{
	verdict->accepted_until = bpf_ktime_get_coarse_ns() + VERDICT_LIFETIME_NS;
	verdict->unanswered = 0;
	if (verdict->refused_until) {
		verdict->refused_until = 0;
		bpf_map_delete_elem(&stt_refusals, key);
	}
}

/* The listening socket's filter. The packet starts at its TCP header. */
INLINE void note_accepted_syn(struct __sk_buff *skb)
{
	struct firewall_verdict *verdict;
	struct firewall_key key = {};
	struct tcp_header tcp;
	__be32 ipv4[2];

	if (bpf_skb_load_bytes(skb, 0, &tcp, sizeof(tcp)) || !is_firewall_syn(&tcp))
		return;
	if (skb->protocol == IPV4) {
		if (bpf_skb_load_bytes_relative(skb, __builtin_offsetof(struct iphdr, saddr), ipv4, sizeof(ipv4),
						BPF_HDR_START_NET))
			return;
		set_ipv4(&key.remote, ipv4[0]);
		set_ipv4(&key.local, ipv4[1]);
	} else if (bpf_skb_load_bytes_relative(skb, __builtin_offsetof(struct ipv6hdr, saddr), &key,
					       2 * sizeof(union address), BPF_HDR_START_NET)) {
		return;
	}
	/* The SYN names its device, since it may have passed an upper one, such as an ipvlan device. */
	key.ifindex = bpf_ntohl(tcp.frame_id);
	key.dst_port = tcp.destination_port;
	verdict = bpf_map_lookup_elem(&stt_firewall, &key);
	if (verdict && verdict->secret == tcp.sequence)
		accept_sender(verdict, &key);
}

/* False if nothing at all is registered at netfilter's PREROUTING and INPUT hooks. */
INLINE bool host_filters_input(struct __sk_buff *context, bool ipv4)
{
	struct sk_buff *skb = (void *)context;
	struct net___hooks *net = (void *)BPF_CORE_READ(skb, dev, nd_net.net);
	__u64 hooks[2];

	if (!bpf_core_field_exists(net->nf))
		return false;
	if (ipv4 ? bpf_core_read(hooks, sizeof(hooks), &net->nf.hooks_ipv4) :
		   bpf_core_read(hooks, sizeof(hooks), &net->nf.hooks_ipv6))
		return true;
	return hooks[0] | hooks[1];
}

/* False while neither the daemon nor its keeper lives, or if another program has the port. */
INLINE bool has_listener(struct __sk_buff *skb, const struct path_key *ends)
{
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *socket;
	bool is_ours;

	if (is_ipv4(&ends->local)) {
		tuple.ipv4.daddr = ends->local.words[3];
		tuple.ipv4.dport = ends->dst_port;
		socket = bpf_sk_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	} else {
		copy_ipv6(tuple.ipv6.daddr, &ends->local);
		tuple.ipv6.dport = ends->dst_port;
		socket = bpf_sk_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
	}
	if (!socket)
		return false;
	is_ours = socket->mark == LISTENER_MARK;
	bpf_sk_release(socket);
	return is_ours;
}

/* Builds the SYN in the buffer, in place of the outer headers, and has a clone of the skb become it. */
GLOBAL int send_syn(struct __sk_buff *skb, struct scratch *scratch, __u32 secret)
{
	struct ip_fields fields = { .protocol = IPPROTO_TCP, .ttl = DEFAULT_TTL, .dont_fragment = true };
	struct tcp_header *tcp;
	bool ipv4;

	if (!scratch)
		return 0;
	ipv4 = outer_family(scratch) == IPV4;
	fields.source = &scratch->tunnel.ends.remote;
	fields.destination = &scratch->tunnel.ends.local;
	/* Some rules admit only neighbours, by their TTL. */
	if (!scratch->retried)
		fields.ttl = scratch->buffer[OUTER_IP + (ipv4 ? __builtin_offsetof(struct iphdr, ttl) :
								__builtin_offsetof(struct ipv6hdr, hop_limit))];
	build_ip(scratch, &fields, TCP_LEN);
	load(skb, 0, scratch, OUTER, MAC_PAIR_LEN);
	/* A bridge also takes frames for its ports' addresses, but would not take the SYN so. */
	if (!scratch->retried)
		read_device_mac(skb, scratch->buffer + OUTER);
	tcp = outer_l4(scratch);
	*tcp = (struct tcp_header){
		.source_port = SYN_SOURCE_PORT,
		.destination_port = scratch->tunnel.ends.dst_port,
		.sequence = secret,
		.frame_id = bpf_htonl(scratch->segment.ifindex),
		.data_offset = TCP_LEN / 4 << 4,
		.flags = TCP_SYN,
		.window = 0xffff,
	};
	tcp->checksum = ~fold(sum_words(tcp, TCP_LEN / 4) +
			      pseudo_header_sum(scratch->buffer + OUTER_IP, ipv4, IPPROTO_TCP, TCP_LEN));
	skb->cb[4] = BECOME_SYN;
	return bpf_clone_redirect(skb, scratch->settings.exit_ifindex, 0);
}

/* At the exit device's egress, which runs within `send_syn`. So it may read that caller's scratch area. */
INLINE int become_syn(struct __sk_buff *skb)
{
	struct scratch *scratch = array_entry(&stt_scratch, bpf_get_smp_processor_id());
	__u32 hash = skb->hash, length;

	if (!scratch || set_family(skb, outer_family(scratch)))
		return TC_ACT_SHOT;
	length = ETH_HLEN + outer_ip_length(scratch) + TCP_LEN;
	/* Where the tail cannot move, the stack cuts the packet to its IP length. */
	bpf_skb_change_tail(skb, length, 0);
	if (bpf_skb_store_bytes(skb, 0, scratch->buffer + OUTER, length, BPF_F_RECOMPUTE_CSUM))
		return TC_ACT_SHOT;
	/* Keeps it on the CPU of the segments that wait behind it, if RPS is on. */
	if (hash)
		bpf_set_hash(skb, hash);
	return bpf_redirect(scratch->segment.ifindex, BPF_F_INGRESS);
}

/* Renews the verdict. Returns true if that took a SYN, whose answer is still to come. */
GLOBAL int ask_firewall(struct __sk_buff *skb, struct scratch *scratch, struct firewall_verdict *verdict)
{
	struct firewall_key key;

	if (!scratch || !verdict)
		return false;
	key = firewall_key(scratch);
	verdict->asked_at = bpf_ktime_get_coarse_ns();
	if (!host_filters_input(skb, is_ipv4(&key.local))) {
		accept_sender(verdict, &key);
		return false;
	}
	if (!has_listener(skb, &scratch->tunnel.ends)) {
		/* Nobody could hear the answer, so the last one stands. */
		if (verdict->accepted_until && verdict->unanswered < UNANSWERED_MEANS_REFUSED)
			verdict->accepted_until = verdict->asked_at + VERDICT_LIFETIME_NS;
		return false;
	}
	verdict->asked_on_cpu = bpf_get_smp_processor_id();
	verdict->unanswered++;
	send_syn(skb, scratch, verdict->secret);
	return true;
}

INLINE struct firewall_verdict *add_verdict(const struct firewall_key *key)
{
	struct firewall_verdict none = { .secret = bpf_get_prandom_u32() };

	bpf_map_update_elem(&stt_firewall, key, &none, BPF_NOEXIST);
	return bpf_map_lookup_elem(&stt_firewall, key);
}

/* For the daemon, which keeps idle senders' verdicts current for the time when nobody listens. */
INLINE int ask_in_advance(struct __sk_buff *skb, struct scratch *scratch, __u32 ifindex)
{
	struct firewall_verdict *verdict;
	struct firewall_key key;

	scratch->segment.ifindex = ifindex;
	key = firewall_key(scratch);
	verdict = bpf_map_lookup_elem(&stt_firewall, &key) ?: add_verdict(&key);
	for (int asked = 0; verdict && asked < UNANSWERED_MEANS_REFUSED; asked++)
		ask_firewall(skb, scratch, verdict);
	return TC_ACT_STOLEN;
}

INLINE int refuse_sender(struct firewall_verdict *verdict, const struct firewall_key *key, __u64 now)
{
	struct refusal first = { 1, now }, *refusal = bpf_map_lookup_elem(&stt_refusals, key);

	if (now >= verdict->refused_until) {
		verdict->refused_until = now + RENEWAL_INTERVAL_NS;
		verdict->unanswered = UNANSWERED_MEANS_REFUSED;
	}
	if (refusal)
		*refusal = (struct refusal){ refusal->packets + 1, now };
	else
		bpf_map_update_elem(&stt_refusals, key, &first, BPF_NOEXIST);
	return drop(FIREWALL_REFUSED);
}

/* Queues the segment in this CPU's backlog, behind the SYN. It comes back at the exit device, where no
 * capture of the underlay sees it a second time.
 */
INLINE int wait_behind_syn(struct __sk_buff *skb, struct scratch *scratch, __u64 now)
{
	__be16 family = outer_family(scratch);

	/* The header that `from_underlay` adds on a device with none has no type yet. */
	if (bpf_skb_store_bytes(skb, MAC_PAIR_LEN, &family, sizeof(family), 0))
		return drop(KERNEL_REFUSED);
	skb->tc_index = BEHIND_SYN;
	skb->mark = scratch->segment.ifindex;
	scratch->segments_wait_until = now + BACKLOG_HOLD_NS;
	return bpf_redirect(scratch->settings.exit_ifindex, BPF_F_INGRESS);
}

/* Returns GO_ON if the rules accept the segment's sender, and a tc verdict otherwise. */
GLOBAL int apply_firewall(struct __sk_buff *skb, struct scratch *scratch, __u32 is_new_sender)
{
	__u64 now = bpf_ktime_get_coarse_ns();
	struct firewall_verdict *verdict;
	struct firewall_key key;
	bool has_waited;

	if (!scratch)
		return TC_ACT_SHOT;
	key = firewall_key(scratch);
	verdict = bpf_map_lookup_elem(&stt_firewall, &key);
	if (!verdict && (!is_new_sender || spend(&scratch->new_senders, LOOKUPS_PER_SECOND, LOOKUP_BURST)))
		verdict = add_verdict(&key);
	if (!verdict)
		return drop(SLOW_PATH_FULL);
	has_waited = skb->ifindex == scratch->settings.exit_ifindex;

	if (now < verdict->accepted_until) {
		__u64 interval = verdict->unanswered ? RETRY_INTERVAL_NS : RENEWAL_INTERVAL_NS;

		if (has_waited || now < verdict->asked_at + interval || !ask_firewall(skb, scratch, verdict))
			return GO_ON;
		/* The SYN has taken the place of the segment's headers. */
		return copy_outer_headers(skb, scratch, scratch->segment.packet_start) ? TC_ACT_SHOT : GO_ON;
	}
	if (has_waited || now < verdict->refused_until)
		return refuse_sender(verdict, &key, now);
	/* Only a SYN in this CPU's own backlog is sure to be answered before the segment comes back. */
	if ((verdict->unanswered && verdict->asked_on_cpu == bpf_get_smp_processor_id() &&
	     now < verdict->asked_at + BACKLOG_HOLD_NS && now < scratch->segments_wait_until) ||
	    ask_firewall(skb, scratch, verdict))
		return wait_behind_syn(skb, scratch, now);
	return now < verdict->accepted_until ? GO_ON : refuse_sender(verdict, &key, now);
}

/* For a later IP fragment whose first is unknown. That may be waiting, so this one queues behind it, once. */
INLINE int follow_waiting_segments(struct __sk_buff *skb, const struct scratch *scratch)
{
	if (skb->tc_index == BEHIND_SYN || bpf_ktime_get_coarse_ns() >= scratch->segments_wait_until)
		return TC_ACT_UNSPEC;
	skb->tc_index = BEHIND_SYN;
	return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
}
