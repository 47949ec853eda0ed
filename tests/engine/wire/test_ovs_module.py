"""Replays traffic that was recorded from Open vSwitch's own STT module.

The sender was the out-of-tree module of Open vSwitch 2.17.12 on Debian's Linux 5.10 in QEMU. Each file in
ovs-2.17/ holds one direction, 192.0.2.2 > 192.0.2.1. Byte i of every payload is i % 251.
"""

import gzip
import struct
from pathlib import Path

import pytest

from ovs_stt.protocol import Offload, Reassembler
from tests.support.packet_socket import ethertype_and_offset
from tests.support.packets import TCP, UDP, naive_sum, patched

FOLDER = Path(__file__).with_name("ovs-2.17")
PORTS = {"narrow": 0x64, "wide": 0xF00DFACE00C0FFEE}
ICMP, ICMPV6, VXLAN_PORT = 1, 58, 4789
TAG_100 = "81000064"

# What the tenant sent, and the tags that must come out.
CAPTURES = {
    "arp": ([("ping", 56)], ""),
    "ping-56": ([("ping", 56)], ""),
    "ping-1472": ([("ping", 1472)], ""),
    "ping6-1452": ([("ping", 1452)], ""),
    "key64-ping": ([("ping", 56)], ""),
    "udp-small": ([("udp", 0), ("udp", 1), ("udp", 18), ("udp", 100)], ""),
    "udp-1472": ([("udp", 1400), ("udp", 1401), ("udp", 1472)], ""),
    "udp-8000-fragments": ([("udp", 8000)], ""),
    "udp-no-checksum": ([("udp", 100), ("udp", 1472)], ""),
    "udp-60000-one-frame": ([("udp", 60000)], ""),
    "ecn-ect0": ([("udp", 100), ("udp", 1472)], ""),
    "tenant-vxlan-udp": ([("udp", 100), ("udp", 1000)], ""),
    "tcp-tso": ([("tcp", 200000)], ""),
    "tcp-tso-uncut": ([("tcp", 200000)], ""),
    "tcp-no-tso": ([("tcp", 60000)], ""),
    "tcp-mss-88": ([("tcp", 20000)], ""),
    "tcp-mtu-9000": ([("tcp", 200000)], ""),
    # Forwarded by the sender from a NIC with GRO: flag "verified", and frames that GRO built.
    "verified-gro-tcp": ([("tcp", 200000)], ""),
    # QEMU's e1000 adds a segment with no payload after a frame of exactly N full segments.
    "quirk-e1000-empty-segment": ([("tcp", 60000)], ""),
    "vlan-udp": ([("udp", 100), ("udp", 1472)], TAG_100),
    "vlan-pcp7": ([("raw", 1480)], "8100e064"),
    # The module leaves the tag's value in the frame header after moving the tag in line, or popping it.
    "quirk-8021ad": ([("raw", 1480)], TAG_100 + "88a80064"),
    "quirk-popped-vlan": ([("raw", 1480)], TAG_100),
}
THROUGH_THE_DAEMON = {"tcp-mss-88", "udp-60000-one-frame"}


def recorded_packets(name):
    """Each as its outer tags and its IP packet."""
    data, at = gzip.decompress((FOLDER / f"{name}.pcap.gz").read_bytes()), 24
    while at < len(data):
        (length,) = struct.unpack_from("<I", data, at + 8)
        frame = data[at + 16 : at + 16 + length]
        ip = ethertype_and_offset(frame)[1]
        yield frame[12 : ip - 2], frame[ip:]
        at += 16 + length


def pattern(length):
    return (bytes(range(251)) * (length // 251 + 1))[:length]


def contents(frames):
    """What a tenant's stack would take from these frames, with every checksum and payload byte checked."""
    items, stream, fragments = [], [], b""
    for frame in frames:
        ethertype, at = ethertype_and_offset(frame)
        packet = frame[at:]
        if ethertype == 0x88B5:
            assert packet == pattern(len(packet))
            items.append(("raw", len(packet)))
        if ethertype == 0x86DD:
            protocol, addresses, body = packet[6], packet[8:40], packet[40:]
        elif ethertype == 0x0800:
            assert naive_sum(packet[:20]) == 0xFFFF
            fragments += packet[20 : int.from_bytes(packet[2:4])]
            if packet[6] & 0x20:
                continue
            protocol, addresses, body, fragments = packet[9], packet[12:20], fragments, b""
        else:
            continue
        pseudo_header = b"" if protocol == ICMP else addresses + struct.pack("!HH", protocol, len(body))
        assert naive_sum(pseudo_header + body) == 0xFFFF or (protocol, body[6:8]) == (UDP, b"\0\0")
        if protocol in (ICMP, ICMPV6):
            items.append(("ping", len(body) - 8))
        elif protocol == TCP:
            stream.append((int.from_bytes(body[4:8]), body[(body[12] >> 4) * 4 :]))
        elif int.from_bytes(body[2:4]) == VXLAN_PORT:
            items += contents([body[16:]])
        else:
            assert body[8:] == pattern(len(body) - 8)
            items.append(("udp", len(body) - 8))
    if data := b"".join(part for _, part in sorted(stream)):
        assert data == pattern(len(data))
        items.append(("tcp", len(data)))
    return items


def assert_delivered(name, frames):
    items, tags = CAPTURES[name]
    assert contents(frames) == items
    assert {frame[12 : ethertype_and_offset(frame)[1] - 2].hex() for frame in frames} == {tags}


def test_every_capture_is_replayed():
    assert {path.name for path in FOLDER.iterdir()} == {f"{name}.pcap.gz" for name in CAPTURES}


@pytest.mark.parametrize("name", CAPTURES)
def test_the_library_reads_it(name):
    reassembler, uncut = Reassembler(in_pieces=True), name.endswith("uncut")
    packets = [packet for _, packet in recorded_packets(name)]
    assert_delivered(name, [frame for p in packets for _, frame in reassembler.receive(p, 0, verified=uncut)])


@pytest.fixture(scope="module")
def ports(shared_rig):
    for name, key in PORTS.items():
        shared_rig.add_port(name, "remote", "192.0.2.1", "key", hex(key))
    yield
    for name in PORTS:
        shared_rig.remove_port(name)


@pytest.mark.parametrize(
    ("name", "link"),
    [(name, link) for link in ("tx-off", "wire") for name in CAPTURES if not name.endswith("uncut")]
    + [("tcp-tso-uncut", "tso")],
)
def test_the_engine_delivers_it(ports, rig, name, link):
    def replay():
        for tags, packet in recorded_packets(name):
            # The rig's host is the recorded sender. Exchanging the addresses changes no checksum.
            frame = rig.wire.frame_for(patched(packet, 12, packet[16:20] + packet[12:16]), tags)
            offload = Offload(checksum_start=34, checksum_offset=16, mss=1460 if len(packet) > 1500 else 0)
            rig.wire.send(frame, offload if link == "tso" else None)

    outcome = rig.observe(replay)
    port = "wide" if name in ("key64-ping", "verified-gro-tcp") else "narrow"
    assert set(outcome.frames) == {port}
    assert_delivered(name, outcome.frames[port])
    assert outcome.drops == ({"malformed_segment": 2} if "empty" in name else {})
    assert bool(outcome.slow) == (name in THROUGH_THE_DAEMON)
