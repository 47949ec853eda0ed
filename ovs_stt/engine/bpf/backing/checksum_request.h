/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Completes a delivered TCP GSO packet on its way out of a virtio or Xen NIC.
 *
 * eBPF cannot ask for a checksum offload, so the engine marks such a packet as verified. The kernel's GSO
 * step adds the request before the next device, but these NICs skip that step for a verified packet.
 */
#pragma once

#include "common/kernel.h"

INLINE int force_gso_step(struct __sk_buff *skb)
{
	struct offload offload;

	if (!skb->gso_size)
		return TC_ACT_UNSPEC;
	read_offload(skb, &offload);
	if (offload.state == CHECKSUM_UNNECESSARY && is_tcp_gso(skb))
		bpf_csum_level(skb, BPF_CSUM_LEVEL_RESET);
	return TC_ACT_UNSPEC;
}
