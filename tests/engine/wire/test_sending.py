"""The engine sends what the protocol library says it should."""

import itertools
import json
import random
from dataclasses import replace

import pytest

from ovs_stt.protocol import Offload, Reassembler, Segment, encode
from tests.engine.wire.rig import on_cpu
from tests.support import Capture, wait_until
from tests.support.packets import (
    ACK,
    CWR,
    HOP_BY_HOP_PADDING,
    KEY,
    TCP,
    UDP,
    URG,
    Inner,
    deliver,
    random_inner,
    raw_frame,
    tag,
    with_ipv4_field,
)

DATA = random.Random(0).randbytes(65535)


def assert_sent_as_specified(rig, name, inbound, frame, offload=None, mtu=1500):
    """The engine chooses the source port and both kinds of ID. Every other byte is the library's."""
    packets = rig.send(name, [(frame, offload)])
    sent = [Segment.parse(packet) for packet in packets]
    assert sent, "nothing was sent"
    assert 49152 <= sent[0].src_port <= 65535
    tunnel = replace(inbound, src=inbound.dst, dst=inbound.src, src_port=sent[0].src_port)
    expected = encode(frame, tunnel, frame_id=0, ip_id=sent[0].ip_id, mtu=mtu, offload=offload)
    frame_ids = list(dict.fromkeys(segment.frame_id for segment in sent))
    assert len(frame_ids) == expected[-1].frame_id + 1
    assert packets == [replace(segment, frame_id=frame_ids[segment.frame_id]).pack() for segment in expected]


def test_generated_frames(rig, tunnel, red):
    rng = random.Random(1)
    for _ in range(300):
        inner = random_inner(rng, rng.choice([1472, 9000]))
        frame, offload = rng.choice([(inner.finished(), None), (inner.unfinished(), inner.offload())])
        assert_sent_as_specified(rig, red, tunnel, frame, offload)


def test_generated_tso_frames(rig, tunnel, red):
    rng = random.Random(2)
    for _ in range(150):
        inner, mss = random_inner(rng, 65000, protocol=TCP), rng.choice([256, 536, 1440, 1448, 1460, 8948])
        assert_sent_as_specified(rig, red, tunnel, inner.unfinished(), inner.offload(mss))


def test_frames_of_every_small_size_and_around_each_boundary(rig, tunnel, red):
    for length in [*range(14, 130), *range(1415, 1450), *range(2855, 2910), 9014, 65000]:
        assert_sent_as_specified(rig, red, tunnel, raw_frame(DATA[: length - 14]))


@pytest.mark.parametrize("protocol", [TCP, UDP])
def test_a_checksum_that_comes_to_0(rig, tunnel, red, protocol):
    blank = Inner(b"\0\0", protocol=protocol)
    at = blank.l4_offset + blank.checksum_offset
    inner = replace(blank, payload=blank.finished()[at : at + 2])
    assert_sent_as_specified(rig, red, tunnel, inner.unfinished(), inner.offload())


def test_udp_over_ipv6_gets_the_right_checksum_from_a_wrong_seed(rig, red):
    inner = Inner(DATA[:100], version=6, protocol=UDP)
    (packet,) = rig.send(red, [(inner.unfinished(count_length=False), inner.offload())])
    assert packet.endswith(inner.finished())


UNUSUAL = {
    "VLAN 0": (Inner(DATA[:100], tags=tag(0)), 0),
    "DEI": (Inner(DATA[:100], tags=tag(0x1005)), 0),
    "two tags": (Inner(DATA[:2000], tos=2, tags=tag(1) + tag(2)), 0),
    "802.1ad": (Inner(DATA[:2000], tos=3, tags=tag(1, 0x88A8) + tag(2)), 0),
    "TSO with two tags": (Inner(DATA[:5000], tags=tag(1) + tag(2)), 1400),
    "TSO with 802.1ad": (Inner(DATA[:5000], tags=tag(1, 0x88A8)), 1400),
    "TSO with IPv4 options": (Inner(DATA[:5000], ip_options=b"\1" * 40, tcp_options=b"\1" * 40), 1300),
    "TSO with CWR": (Inner(DATA[:5000], flags=ACK | CWR), 1400),
    "TSO with URG": (Inner(DATA[:5000], flags=ACK | URG), 1400),
    "TSO with a small MSS": (Inner(DATA[:1000]), 88),
    "TSO with an extension header": (Inner(DATA[:5000], version=6, ip_options=HOP_BY_HOP_PADDING), 1400),
    "TSO with an L4 offset above 255": (Inner(DATA[:5000], version=6, ip_options=bytes(254)), 1000),
    "the largest TSO frame": (Inner(DATA[: 65477 - 54]), 1460),
    "one byte more": (Inner(DATA[: 65478 - 54]), 1460),
    "UDP GSO": (Inner(DATA[:5000], protocol=UDP), 1472),
    "UDP GSO over IPv6": (Inner(DATA[:5000], version=6, protocol=UDP), 1200),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_frames(rig, tunnel, red, name):
    inner, mss = UNUSUAL[name]
    assert_sent_as_specified(rig, red, tunnel, inner.unfinished(), inner.offload(mss))


@pytest.mark.parametrize("protocol", [TCP, UDP])
def test_the_checksum_of_a_tenants_own_tunnel_is_finished_in_its_place(rig, tunnel, red, protocol):
    deep = Inner(DATA[:500], protocol=protocol)
    frame = Inner(bytes(8) + deep.unfinished(), protocol=UDP).finished()
    offload = Offload(checksum_start=50 + deep.l4_offset, checksum_offset=deep.checksum_offset)
    assert_sent_as_specified(rig, red, tunnel, frame, offload)


def test_inner_ip_fragments_each_keep_their_key(rig, tunnel, red):
    whole = Inner(DATA[:1472], protocol=UDP).finished()
    for fragment_field in b"\x20\x00", b"\x20\xb9", b"\x01\x72":
        assert_sent_as_specified(
            rig, red, tunnel, whole[:14] + with_ipv4_field(whole[14:], 6, fragment_field)
        )


def test_the_options_of_a_port_reach_the_outer_headers_and_its_tcp_port_is_heard(rig, tunnel):
    rig.add_port("tuned", "remote", str(tunnel.src), "key", "7", "dstport", "7000", "ttl", "9", "tos", "0xb8")
    tuned = replace(tunnel, key=7, dst_port=7000, ttl=9, tos=0xB8)
    inner = Inner(DATA[:4000], tos=0x21)
    try:
        rig.send("tuned", [])
        for mss in 0, 1400:
            assert_sent_as_specified(rig, "tuned", tuned, inner.unfinished(), inner.offload(mss))
        for port, expected in (7000, {"tuned": [inner.finished()]}), (7471, {}):
            segments = encode(inner.finished(), replace(tuned, dst_port=port), frame_id=rig.next_id())
            assert rig.receive(segments).frames == expected
    finally:
        rig.remove_port("tuned")


def test_a_path_of_jumbo_frames_carries_them_in_one_segment(rig, tunnel, red):
    def follow_mtu(mtu, segments):
        rig.lab.set_mtu(mtu)
        wait_until(lambda: len(rig.send(red, [(raw_frame(DATA[:8000]), None)])) == segments, "the new MTU")

    inner = Inner(DATA[:30000])
    try:
        follow_mtu(9000, 1)
        for mss in 0, 1448, 8960:
            assert_sent_as_specified(rig, red, tunnel, inner.unfinished(), inner.offload(mss), mtu=9000)
        frame = raw_frame(DATA[:9000])
        outcome = rig.receive(encode(frame, tunnel, frame_id=rig.next_id(), mtu=9000))
        assert (outcome.frames, outcome.slow) == ({red: [frame]}, 0)
    finally:
        follow_mtu(1500, 6)


def test_a_flow_keeps_its_source_port_and_flows_spread(rig):
    ports = []
    for src_port in range(2000, 2030):
        small, large = Inner(b"x", src_port=src_port), Inner(DATA[:4000], src_port=src_port)
        frames = [(small.finished(), None), (large.unfinished(), large.offload(1400))]
        ports += {Segment.parse(packet).src_port for packet in rig.send("red4", frames)}
    assert len(ports) == 30
    assert len(set(ports)) > 20


def test_frame_ids_are_unique_across_keys_and_cpus(rig):
    ids = []
    for cpu, name in itertools.product([0, -1, 0], ["red4", "blue4"]):
        with on_cpu(cpu):
            ids += [
                Segment.parse(packet).frame_id for packet in rig.send(name, [(raw_frame(b""), None)] * 200)
            ]
    assert len(set(ids)) == len(ids) == 1200


@pytest.mark.parametrize("link", ["tso"])
def test_with_tso_a_frame_leaves_uncut_and_decode_reads_the_capture(rig, tunnel, red, link):
    inner = Inner(DATA[:60000], tags=tag(5))
    with Capture(rig.host, "eth0") as capture:
        (packet,) = rig.send(red, [(inner.unfinished(), inner.offload(1448))])
    assert deliver(Reassembler(), [Segment.parse(packet, verified=True)]) == inner.cut(1448)
    frame = json.loads(rig.host.stt("decode", capture.path, "--json").stdout)["frames"][0]
    assert (frame["key"], frame["checksum"], frame["mss"], frame["length"]) == (
        hex(KEY),
        "offloaded",
        1448,
        60054,
    )
