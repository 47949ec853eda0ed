"""Accelerated frames."""

import random
from ipaddress import ip_address

import pytest

from ovs_stt.protocol import Drop, FrameHeader, Marking, OverlayKind, Reassembler, TunnelInfo, encode

pytestmark = pytest.mark.unit

# UDP, and Geneve with VNI 7 and one option.
HEADERS = bytes.fromhex("c000 17c1 0000 0000  02 00 6558 000007 00  0102 80 01 00010002")
TUNNEL = TunnelInfo(
    src=ip_address("192.0.2.1"),
    dst=ip_address("192.0.2.2"),
    marking=Marking(OverlayKind.GENEVE, 6081, HEADERS),
)


def test_the_tunnels_headers_follow_the_frame_header():
    packed = FrameHeader(marking=TUNNEL.marking).pack()
    assert packed == bytes.fromhex("81 00 00 02 0000 0000 0000000000000000 17c1") + HEADERS
    assert FrameHeader.parse(packed, marked=True).marking == TUNNEL.marking
    with pytest.raises(Drop, match="too short"):
        FrameHeader.parse(packed[:-1], marked=True)


@pytest.mark.parametrize("size", [60, 4000])
@pytest.mark.parametrize("marked", [False, True])
def test_only_a_receiver_that_asks_for_them_gets_marked_frames(size, marked):
    frame = bytes(12) + b"\x88\xb5" + random.Random(size).randbytes(size)
    reassembler = Reassembler(marked=marked)
    packets = [segment.pack() for segment in encode(frame, TUNNEL, frame_id=1)]
    received = [each for packet in packets for each in reassembler.receive(packet, 0)]
    assert received == ([(TUNNEL, frame)] if marked else [])
    assert reassembler.drops["bad_version"] == (not marked)


@pytest.mark.parametrize(("version", "kind"), [(0x81, 0), (0x81, 3), (0x81, 5), (0x80, 1), (1, 1)])
def test_an_unknown_version_or_kind_is_dropped(version, kind):
    with pytest.raises(Drop, match="version"):
        FrameHeader.parse(bytes([version, 0, 0, kind]) + bytes(14), marked=True)
