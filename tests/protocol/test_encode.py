from dataclasses import replace

import pytest

from ovs_stt.protocol import Drop, Offload, Reassembler, encode, encode_whole
from tests.support.packets import (
    ACK,
    CE,
    CWR,
    ECT_0,
    ECT_1,
    HOP_BY_HOP_PADDING,
    MACS,
    NOT_ECT,
    TUNNEL4,
    TUNNEL6,
    UDP,
    URG,
    Inner,
    deliver,
    frame_header,
    partial_frame,
    patched,
    raw_frame,
    tag,
)

pytestmark = pytest.mark.unit

DATA = bytes(range(251)) * 262


def stt_frames(segments):
    frames = {}
    for segment in segments:
        frames[segment.frame_id] = frames.get(segment.frame_id, b"") + segment.payload
    return list(frames.values())


def send(frame, tunnel=TUNNEL4, frame_id=1, **options):
    return encode(frame, tunnel, frame_id=frame_id, **options)


@pytest.mark.parametrize(
    ("tunnel", "length", "sizes"),
    [
        (TUNNEL4, 1442, [1500]),
        (TUNNEL4, 1443, [1500, 41]),
        (TUNNEL6, 1422, [1500]),
        (TUNNEL6, 1514, [1500, 152]),
        (TUNNEL4, 65477, [1500] * 44 + [1295]),
    ],
)
def test_segments_fill_the_mtu(tunnel, length, sizes):
    frame = raw_frame(DATA[: length - 14])
    segments = send(frame, tunnel)
    assert [len(segment.pack()) for segment in segments] == sizes
    assert stt_frames(segments) == [frame_header() + frame]


def test_outer_fields_come_from_the_tunnel_and_ip_ids_count_up():
    tunnel = replace(TUNNEL4, src_port=50000, dst_port=99, tos=0xBB, ttl=7, dont_fragment=False)
    segments = send(raw_frame(DATA[:3000]), tunnel, frame_id=77, ip_id=65534)
    assert [segment.ip_id for segment in segments] == [65534, 65535, 0]
    fields = {(s.src_port, s.dst_port, s.tos, s.ttl, s.dont_fragment, s.frame_id) for s in segments}
    assert fields == {(50000, 99, 0xB8, 7, False, 77)}


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize(
    ("inner", "outer"), [(NOT_ECT, NOT_ECT), (ECT_1, ECT_1), (ECT_0, ECT_0), (CE, ECT_0)]
)
@pytest.mark.parametrize("tags", [b"", tag(5), tag(5, 0x88A8) + tag(6)], ids=["plain", "tag", "two-tags"])
def test_outer_ecn_follows_the_inner_but_is_never_ce(version, inner, outer, tags):
    frame = Inner(DATA[:2000], version=version, tos=0x40 | inner, tags=tags).finished()
    assert [segment.tos for segment in send(frame)] == [outer, outer]


@pytest.mark.parametrize(
    ("tags", "field", "left"),
    [
        (tag(0xA064), 0xB064, b""),
        (tag(0), 0x1000, b""),
        (tag(0x1005), 0, tag(0x1005)),
        (tag(1) + tag(2), 0x1001, tag(2)),
        (tag(1, 0x88A8) + tag(2), 0, tag(1, 0x88A8) + tag(2)),
    ],
    ids=["priority", "vlan-0", "dei", "two", "802.1ad"],
)
def test_only_an_outermost_802_1q_tag_moves_to_the_header(tags, field, left):
    assert stt_frames(send(raw_frame(b"x", tags))) == [frame_header(vlan=field) + raw_frame(b"x", left)]


def test_a_tag_with_nothing_behind_it_stays():
    assert stt_frames(send(MACS + tag(1))) == [frame_header() + MACS + tag(1)]


@pytest.mark.parametrize("inner", [Inner(b"odd"), Inner(b"even", 6, UDP), Inner(DATA[:1460])], ids=range(3))
def test_without_mss_the_checksum_is_finished_before_sending(inner):
    assert stt_frames(send(inner.unfinished(), offload=inner.offload())) == [
        frame_header() + inner.finished()
    ]


def vxlan_around(frame):
    return Inner(bytes(8) + frame, protocol=UDP).finished()


def test_the_checksum_of_a_tenants_own_tunnel_is_finished_in_its_place():
    deep = Inner(b"payload")
    offload = Offload(checksum_start=50 + deep.l4_offset, checksum_offset=16)
    frame = vxlan_around(deep.unfinished())
    assert stt_frames(send(frame, offload=offload)) == [frame_header() + frame[:50] + deep.finished()]


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("tags", [b"", tag(7)], ids=["plain", "tag"])
@pytest.mark.parametrize(("mss", "size"), [(1000, 1000), (1460, 1460), (8960, 1460)])
@pytest.mark.parametrize("count_length", [True, False])
def test_tcp_gso_is_one_partial_frame_in_segments_of_at_most_the_mss(version, tags, mss, size, count_length):
    inner = Inner(DATA[:20000], version=version, tags=tags)
    segments = send(inner.unfinished(count_length), offload=inner.offload(mss))
    assert stt_frames(segments) == [partial_frame(inner, mss)]
    assert {len(segment.payload) for segment in segments[:-1]} == {size}


def test_a_gso_frame_of_one_packet_is_just_that_packet():
    inner = Inner(DATA[:1000])
    segments = send(inner.unfinished(), offload=inner.offload(1000))
    assert stt_frames(segments) == [frame_header() + inner.finished()]


def test_the_largest_gso_frame_goes_uncut():
    inner = Inner(DATA[: 65477 - 54])
    assert stt_frames(send(inner.unfinished(), offload=inner.offload(1460))) == [partial_frame(inner, 1460)]


CUT_FIRST = {
    "one byte too long": (Inner(DATA[: 65478 - 54]), 1460),
    "largest IP packet": (Inner(DATA[:65495]), 1460),
    "CWR": (Inner(DATA[:5000], flags=ACK | CWR), 1400),
    "UDP": (Inner(DATA[:5000], protocol=UDP), 1400),
    "802.1ad": (Inner(DATA[:5000], tags=tag(1, 0x88A8)), 1400),
    "extension header": (Inner(DATA[:5000], version=6, ip_options=HOP_BY_HOP_PADDING), 1400),
    "L4 offset above 255": (Inner(DATA[:5000], version=6, ip_options=bytes(254)), 1000),
    "URG": (Inner(DATA[:5000], flags=ACK | URG), 1400),
    "small MSS": (Inner(DATA[:1000]), 255),
}


@pytest.mark.parametrize("name", CUT_FIRST)
def test_an_offload_that_stt_cannot_carry_is_done_first(name):
    inner, mss = CUT_FIRST[name]
    segments = send(inner.unfinished(), offload=inner.offload(mss), frame_id=2**32 - 1)
    assert stt_frames(segments) == [frame_header() + packet for packet in inner.cut(mss)]
    assert [segment.frame_id for segment in segments if not segment.offset][:3] == [2**32 - 1, 0, 1]


def test_a_gso_frame_beyond_64_kb_is_cut_first():
    inner = Inner(DATA * 2)
    frame = patched(Inner().unfinished(), 16, b"\0\0") + inner.payload
    assert deliver(Reassembler(), send(frame, offload=inner.offload(1460))) == inner.cut(1460)


@pytest.mark.parametrize(
    ("frame", "offload", "reason"),
    [
        (bytes(13), None, "malformed_frame"),
        (bytes(65478), None, "frame_too_long"),
        (Inner().unfinished() + DATA, Inner().offload(65535), "frame_too_long"),
        (Inner().unfinished()[:-3], Inner().offload(), "bad_offload"),
        (raw_frame(bytes(99)), Inner().offload(20), "bad_offload"),
        (
            vxlan_around(Inner(b"xy").unfinished()),
            Offload(checksum_start=84, checksum_offset=16, mss=1),
            "bad_offload",
        ),
    ],
    ids=["runt", "giant", "giant-mss", "checksum-outside", "gso-not-ip", "gso-in-a-tunnel"],
)
def test_what_cannot_be_sent(frame, offload, reason):
    with pytest.raises(Drop, match=f"^{reason}: "):
        send(frame, offload=offload)


@pytest.mark.parametrize("mistake", [{"mtu": 57}, {"frame_id": 2**32}, {"ip_id": -1}], ids=str)
def test_a_callers_mistake_is_a_value_error(mistake):
    with pytest.raises(ValueError, match=f"(?i){next(iter(mistake))}"):
        send(raw_frame(b""), **mistake)


@pytest.mark.parametrize("tunnel", [TUNNEL4, TUNNEL6], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("tags", [b"", tag(0x1005), tag(1) + tag(2), tag(1, 0x88A8) + tag(2)], ids=bytes.hex)
def test_encode_whole_carries_any_frame_unchanged_in_one_segment(tunnel, tags):
    frame = Inner(DATA[: 65477 - 54 - len(tags)], tags=tags).finished()
    segment = encode_whole(frame, replace(tunnel, tos=0x40 | CE))
    assert (segment.payload, segment.tos) == (frame_header() + frame, 0x40)
    assert deliver(Reassembler(), [segment]) == [frame]
