/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The accelerator's programs. The real tunnel handles every packet, and STT is only how a large one
 * crosses the wire.
 */
/* UDP, and Geneve with the longest options. */
#define MAX_TUNNEL_HEADERS 272

#include "accelerator/receive.h"
#include "accelerator/scout.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";

/* First at the egress of a tunnel's device. */
SEC("tc") int stta_vxlan(struct __sk_buff *skb)
{
	return into_tunnel(skb, VXLAN);
}

SEC("tc") int stta_geneve(struct __sk_buff *skb)
{
	return into_tunnel(skb, GENEVE);
}

/* Last at the egress of an underlay device. */
SEC("tc") int stta_catch(struct __sk_buff *skb)
{
	return catch_scout(skb);
}

/* First at that egress, if other programs are there. */
SEC("tc") int stta_skip(struct __sk_buff *skb)
{
	return skip_other_programs(skb);
}

/* First at the ingress of an underlay device. */
SEC("tc") int stta_receive(struct __sk_buff *skb)
{
	return is_accelerated_segment(skb, ETH_HLEN) ? tcx_verdict(receive(skb)) : TC_ACT_UNSPEC;
}

/* The filter of the daemon's listening sockets. */
SEC("socket") int stta_listen(struct __sk_buff *skb)
{
	report_message(skb);
	return 0;
}

/* Attached nowhere: the daemon runs it. */
SEC("tc") int stta_ipsec(struct __sk_buff *skb)
{
	return ipsec_stamp(skb, array_entry(&stt_scratch, bpf_get_smp_processor_id()));
}
