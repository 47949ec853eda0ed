"""Emulated NICs, which do the offloads that veth only pretends to do."""

import re
import struct

import pytest

from ovs_stt.protocol import FrameHeader, Segment
from tests.support import Capture, send_large_frames
from tests.tools.guest.tunnel import KEY, SECOND

pytestmark = pytest.mark.guest

FULL_FRAME = 1514
ETHERNET_HEADER = 14
IP_AND_TCP_HEADERS = 40
STT_HEADER = 18
CHECKSUM_PARTIAL = 0x02


def frames_cut_by_nic(host):
    return int(re.search(r"tx_tcp_seg_good: (\d+)", host.run("ethtool", "-S", "e1000").stdout)[1])


def segments(capture):
    """Parsing fails on a bad outer checksum. QEMU adds an empty segment to a frame that fills its last."""
    packets = (frame[ETHERNET_HEADER:] for frame in capture.frames())
    return [Segment.parse(packet) for packet in packets if int.from_bytes(packet[2:4]) > IP_AND_TCP_HEADERS]


@pytest.mark.parametrize("receive_offloads", [True, False], ids=["gro", "no-rx-offload"])
def test_e1000_cuts_the_tso_frames(lab, use_nics, make_tunnel, receive_offloads):
    a, b = lab.hosts
    use_nics("e1000", {"tso": True, "gro": receive_offloads, "rx": receive_offloads})
    tunnel = make_tunnel(SECOND[4])
    send_large_frames(a)
    with (
        Capture(a, "e1000", "tcp port 7471", "out") as handed_to_nic,
        Capture(b, "e1000", "tcp port 7471", "in") as arrived,
    ):
        cut_before = frames_cut_by_nic(a)
        tunnel.exchange()
    assert max(map(len, handed_to_nic.frames())) > 5 * FULL_FRAME
    assert frames_cut_by_nic(a) > cut_before
    if not receive_offloads:
        assert max(map(len, arrived.frames())) <= FULL_FRAME
        keys = {
            FrameHeader.parse(segment.payload).key for segment in segments(arrived) if segment.offset == 0
        }
        assert keys == {KEY}


def has_good_checksum(ipv4_packet):
    length = int.from_bytes(ipv4_packet[2:4])
    pseudo_header = ipv4_packet[12:20] + struct.pack("!HH", ipv4_packet[9], length - 20)
    return int.from_bytes(pseudo_header + ipv4_packet[20:length] + bytes(length % 2)) % 0xFFFF == 0


def test_e1000e_is_not_trusted_with_the_inner_checksum(lab, use_nics, make_tunnel):
    """Asked for a checksum at the inner header, this NIC fills in the outer one instead."""
    b = lab.hosts[1]
    # QEMU's e1000e does TSO by IP fragmentation.
    use_nics("e1000e", {"tx": True, "tso": False, "gro": False})
    tunnel = make_tunnel(SECOND[4])
    with Capture(b, "e1000e", "tcp port 7471", "in") as arrived:
        tunnel.exchange()

    whole_frames = [s.payload for s in segments(arrived) if len(s.payload) == s.frame_length]
    finished = [frame[STT_HEADER:] for frame in whole_frames if not frame[1] & CHECKSUM_PARTIAL]
    ipv4 = [frame[ETHERNET_HEADER:] for frame in finished if frame[12:14] == b"\x08\x00"]
    unfragmented = [packet for packet in ipv4 if not int.from_bytes(packet[6:8]) & 0x3FFF]
    for protocol in (6, 17):
        packets = [packet for packet in unfragmented if packet[9] == protocol]
        assert packets
        assert all(map(has_good_checksum, packets))
