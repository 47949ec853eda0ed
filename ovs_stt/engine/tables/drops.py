"""The names of the engine's counters, in the order of bpf/common/counters.h."""

from typing import Final

DROP_REASONS: Final = {
    "malformed_segment": "the outer headers are invalid, or IP fragments came out of order",
    "bad_checksum": "a segment was damaged on its way",
    "bad_version": "the frame header's version is unknown",
    "malformed_frame": "the frame is too short for its headers",
    "bad_offload": "the frame's checksum or segmentation request does not fit its headers",
    "overlap": "a segment repeats bytes that had already arrived",
    "ce_not_ect": "the network marked congestion on a packet whose sender does not use ECN",
    "reassembly_timeout": "a frame's missing segments did not come in time",
    "reassembly_evicted": "an unfinished frame gave way to a newer one",
    "reassembly_busy": "a frame's segments were too scattered, or another CPU held its entry too long",
    "not_allowed": "the sender is outside --allow",
    "unknown_sender": "no port has the sender as its remote address",
    "wrong_device": "the segment came in on a device with no route back to its sender",
    "no_port": "no port matches the frame's key and addresses",
    "port_down": "the port's device is down or missing",
    "too_big": "the frame is longer than the port's MTU, or than STT can carry",
    "no_route": "there is no route to the peer",
    "ipsec_policy": "an IPsec policy covers the peer, and STT would pass it by in clear text",
    "routing_loop": "the way to the peer leads back into a tunnel port",
    "no_destination": "the frame came with no tunnel destination",
    "wide_key_missing": "the flow set tun_id 0xffffff without the wide-key option",
    "foreign_carrier_packet": "a backing port got a packet that was not the engine's",
    "slow_path_full": "more packets needed the daemon than it can take",
    "queue_overrun": "a packet waited so long in a queue that its tunnel was forgotten",
    "kernel_refused": "the kernel could not reshape the packet, usually for lack of memory",
    "device_dropped": "the kernel dropped the frame at a device of ours, often for a full backlog",
    "wide_key_undelivered": "a wide key arrived while its way into the switch was not ready",
    "not_accelerated": "an accelerated frame came from an unlisted peer, or for a missing tunnel",
    "wide_key_cut": "a flow sets a wide tun_id, which the userspace datapath cuts down to this key",
    "firewall_refused": "the host's INPUT rules do not accept the sender",
    "not_underlay": "the route to the peer leaves by a device that --underlay does not name",
}

# 0 means "not dropped".
DROP_CODES: Final = {name: code for code, name in enumerate(DROP_REASONS, 1)}

COUNTERS: Final = (
    "rx_segments",
    "tx_segments",
    "tx_tso_frames",
    "slow_path_segments",
    "peer_lookups",
    "bypassed_frames",
)
