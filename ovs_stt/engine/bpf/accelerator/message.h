/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Brings a peer's question or answer to the daemon, if the host's firewall lets it in.
 *
 * The message goes up the stack as a SYN, which any rule that opens the TCP port accepts. It is steered to
 * a socket of the daemon, whose filter reports it. So the accelerator needs no socket on the port itself.
 */
#pragma once

#include "accelerator/tables.h"
#include "common/outer.h"
#include "common/reshape.h"

/* An unlisted host may learn why it is refused, but cannot crowd out the others' messages. */
#define UNLISTED_INTERVAL_NS (10 * MILLISECONDS)
/* The SYN's payload, behind the message itself in the buffer. */
#define HEARD (PAYLOAD + 128)

INLINE bool unlisted_may_speak(struct scratch *scratch)
{
	__u64 now = bpf_ktime_get_coarse_ns();

	if (now < scratch->lookups.spent_until)
		return false;
	scratch->lookups.spent_until = now + UNLISTED_INTERVAL_NS;
	return true;
}

/* All SYNs of a peer look alike, so that connection tracking keeps one entry and finds each valid. */
INLINE __u32 build_syn(struct scratch *scratch, const __u8 *macs)
{
	const struct path_key *ends = &scratch->tunnel.ends;
	const struct ipv6hdr *ip6 = (void *)scratch->buffer + OUTER_IP;
	bool ipv4 = is_ipv4(&ends->remote);
	struct ip_fields fields = { .source = &ends->remote,
				    .destination = &ends->local,
				    .protocol = IPPROTO_TCP,
				    .ttl = ipv4 ? ((const struct iphdr *)ip6)->ttl : ip6->hop_limit };
	__u32 length = TCP_LEN + sizeof(struct heard);
	struct tcp_header *tcp = outer_l4(scratch);

	build_ip(scratch, &fields, length);
	__builtin_memcpy(scratch->buffer + OUTER, macs, MAC_PAIR_LEN);
	*tcp = (struct tcp_header){ .source_port = bpf_htons(ACCELERATOR_FIRST_PORT),
				    .destination_port = ACCELERATOR_PORT,
				    .data_offset = TCP_LEN / 4 << 4,
				    .flags = TCP_SYN,
				    .window = 0xffff };
	tcp->checksum = ~fold(pseudo_header_sum(ip6, ipv4, IPPROTO_TCP, length) + sum_words(tcp, TCP_LEN / 4) +
			      (__u32)sum_buffer(scratch, HEARD, sizeof(struct heard)));
	return ETH_HLEN + outer_ip_length(scratch) + TCP_LEN;
}

INLINE bool steer_to_daemon(struct __sk_buff *skb)
{
	const struct daemon *daemon = array_entry(&stta_daemon, 0);
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *listener;
	bool is_steered;

	if (!daemon)
		return false;
	if (skb->protocol == IPV4) {
		tuple.ipv4.dport = daemon->listening_ports[0];
		listener = bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	} else {
		tuple.ipv6.dport = daemon->listening_ports[1];
		listener = bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
	}
	if (!listener)
		return false;
	/* A dead daemon's port may be another program's by now. */
	is_steered = bpf_ktime_get_coarse_ns() < daemon->alive_until && !bpf_sk_assign(skb, listener, 0);
	bpf_sk_release(listener);
	return is_steered;
}

/* The start of the message's frame is in the buffer. */
GLOBAL int pass_message_up(struct __sk_buff *skb, struct scratch *scratch)
{
	struct heard *heard;
	__u32 headers;

	if (!scratch)
		return TC_ACT_SHOT;
	if (scratch->segment.length != scratch->segment.frame_length ||
	    scratch->segment.length < STT_LEN + MESSAGE_BYTES)
		return drop(MALFORMED_FRAME);
	heard = (void *)scratch->buffer + HEARD;
	*heard = (struct heard){ .remote = scratch->tunnel.ends.remote,
				 .local = scratch->tunnel.ends.local,
				 .ifindex = skb->ifindex,
				 .source_port = scratch->segment.source_port };
	__builtin_memcpy(heard->message, scratch->buffer + FRAME, MESSAGE_BYTES);
	if (bpf_skb_load_bytes(skb, 0, heard->macs, MAC_PAIR_LEN))
		return drop(KERNEL_REFUSED);
	headers = build_syn(scratch, heard->macs);
	if (reset_skb(skb, scratch, skb->protocol, headers + sizeof(*heard)) ||
	    store_behind_headers(skb, scratch, headers, HEARD, sizeof(*heard)))
		return drop(KERNEL_REFUSED);
	return steer_to_daemon(skb) ? TC_ACT_OK : TC_ACT_STOLEN;
}

/* The packet starts at its TCP header. One that was sent to the socket's own port is ignored. */
INLINE void report_message(struct __sk_buff *skb)
{
	struct tcp_header tcp;
	struct heard heard;

	if (!bpf_skb_load_bytes(skb, 0, &tcp, sizeof(tcp)) && tcp.destination_port == ACCELERATOR_PORT &&
	    !bpf_skb_load_bytes(skb, TCP_LEN, &heard, sizeof(heard)))
		bpf_ringbuf_output(&stta_heard, &heard, sizeof(heard), 0);
}
