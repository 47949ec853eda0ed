/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The engine's tc programs, one for each place where a packet enters it. */
#include "backing/checksum_request.h"
#include "backing/geneve.h"
#include "backing/metadata.h"
#include "receive/underlay.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";

/* Ingress of an underlay device. */
SEC("tc") int stt_underlay(struct __sk_buff *skb)
{
	return tcx_verdict(from_underlay(skb, ETH_HLEN));
}

/* Ingress of an underlay device with no link header, such as WireGuard. */
SEC("tc") int stt_underlay_ip(struct __sk_buff *skb)
{
	return tcx_verdict(from_underlay(skb, 0));
}

/* The filter of the listening sockets, which take no packet. */
SEC("socket") int stt_listener(struct __sk_buff *skb)
{
	note_accepted_syn(skb);
	return 0;
}

/* Egress of a NIC that segments what it is given unchecked. */
SEC("tc") int stt_nic_out(struct __sk_buff *skb)
{
	return force_gso_step(skb);
}

/* Attached nowhere: the daemon runs it. */
SEC("tc") int stt_ipsec_stamp(struct __sk_buff *skb)
{
	return ipsec_stamp(skb, array_entry(&stt_scratch, bpf_get_smp_processor_id()));
}

INLINE int resume(struct __sk_buff *skb, struct scratch *scratch)
{
	/* The host's own chatter, after another program has given the device an address. */
	if (!skb->mark)
		return TC_ACT_SHOT;
	switch (restore_from_mark(skb, &scratch->tunnel)) {
	case SEND:
		return send(skb, scratch);
	case HAND_TO_SWITCH:
		return into_geneve_backing(skb, scratch);
	default:
		return drop(QUEUE_OVERRUN);
	}
}

/* Ingress of the hidden end of a port's device, and of the TSO and plain devices. */
SEC("tc") int stt_device(struct __sk_buff *skb)
{
	struct scratch *scratch = begin_scratch(skb);

	if (!scratch)
		return TC_ACT_SHOT;
	if (skb->ifindex == scratch->settings.tso_ifindex || skb->ifindex == scratch->settings.plain_ifindex)
		return resume(skb, scratch);
	if (!find_tx_port(skb, scratch))
		return drop(NO_PORT);
	choose_mark(skb, &scratch->tunnel);
	return send(skb, scratch);
}

/* Ingress of a device whose frames are not for the host's stack. A switch in the kernel takes them
 * after this program; one in user space has had its copy before.
 */
SEC("tc") int stt_guard(struct __sk_buff *skb)
{
	return device_is_enslaved(skb) ? TC_ACT_UNSPEC : TC_ACT_STOLEN;
}

SEC("tc") int stt_backing_out(struct __sk_buff *skb)
{
	return from_metadata_backing(skb);
}

SEC("tc") int stt_backing_in(struct __sk_buff *skb)
{
	return tcx_verdict(into_metadata_backing(skb));
}

/* Ingress and egress of the helper bridge's tunnel device. */
SEC("tc") int stt_helper_in(struct __sk_buff *skb)
{
	return into_helper(skb);
}

SEC("tc") int stt_helper_out(struct __sk_buff *skb)
{
	return from_helper(skb);
}

/* An action at lo's ingress. */
SEC("action") int stt_loopback(struct __sk_buff *skb)
{
	return leave_loopback(skb);
}

/* Ingress of our end of a userspace switch's device. */
SEC("tc") int stt_geneve(struct __sk_buff *skb)
{
	struct scratch *scratch = begin_scratch(skb);

	return scratch ? tcx_verdict(from_geneve_backing(skb, scratch)) : TC_ACT_SHOT;
}

/* Egress of the exit device. */
SEC("tc") int stt_exit(struct __sk_buff *skb)
{
	/* Only the host's own packets have come in on no device. */
	if (!skb->ingress_ifindex)
		return TC_ACT_SHOT;
	return skb->cb[4] == BECOME_SYN ? become_syn(skb) : forward_clone(skb);
}

INLINE int from_exit_device(struct __sk_buff *skb)
{
	struct scratch *scratch = begin_scratch(skb);
	struct upcall_header *header;

	if (scratch && skb->tc_index == BEHIND_SYN)
		return receive_after_wait(skb, scratch);
	if (scratch && skb->protocol == FINISHED_ETHERTYPE)
		return deliver_finished(skb, scratch);
	if (!scratch || skb->protocol != UPCALL_ETHERTYPE || load(skb, 0, scratch, STREAM_HEAD, sizeof(*header)))
		return TC_ACT_SHOT;
	header = (void *)scratch->buffer + STREAM_HEAD;
	scratch->retried = true;
	scratch->tunnel = header->tunnel;
	scratch->frame_start = header->start;
	scratch->tag_protocol = header->tag_protocol;
	scratch->tag = header->tag;
	switch (header->kind) {
	case NEW_PATH:
		skb->priority = header->priority;
		return send(skb, scratch);
	case NEW_SENDER:
		if (load_outer(skb, scratch, header->start))
			return TC_ACT_SHOT;
		return receive(skb, scratch, header->ifindex);
	case ASK_FIREWALL:
		return ask_in_advance(skb, scratch, header->ifindex);
	default:
		return TC_ACT_SHOT;
	}
}

/* Ingress of the exit device: what the daemon sends, behind a header, and segments that have waited. */
SEC("tc") int stt_daemon(struct __sk_buff *skb)
{
	return tcx_verdict(from_exit_device(skb));
}
