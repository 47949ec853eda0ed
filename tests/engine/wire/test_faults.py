"""What other STT receivers have got wrong, with segments in order and out of it."""

import os
import random
from dataclasses import replace

import pytest

from tests.support import wait_until
from tests.support.packets import (
    CE,
    ECT_0,
    ECT_1,
    MD5_SIGNATURE,
    TIMESTAMPS,
    UDP,
    Inner,
    frame_header,
    partial_frame,
    patched,
    pieces_of,
    raw_frame,
    tag,
    with_ipv4_field,
    with_outer_options,
)

DATA = random.Random(0).randbytes(6000)
DATAGRAM = Inner(DATA[:4000], protocol=UDP, tos=0x28 | ECT_0)
PLAIN = frame_header() + DATAGRAM.finished()
BULK = Inner(DATA, tos=ECT_0)
TSO = partial_frame(BULK, 1440)


def test_a_frame_that_becomes_many_packets_gives_them_all_to_its_own_port(rig, tunnel, red, order):
    segments = rig.split(partial_frame(BULK, 200, count_length=False), tunnel=tunnel)
    assert sorted(order.receive(segments).frames[red]) == sorted(pieces_of(BULK, segments, 200))


@pytest.mark.parametrize(("field", "tci"), [(0xB064, 0xA064), (0x1000, 0), (0xA064, 0xA064)])
def test_the_tag_comes_back_even_from_a_sender_that_forgets_the_present_bit(rig, order, field, tci):
    outcome = order.receive(rig.split(patched(PLAIN, 6, field.to_bytes(2))))
    assert outcome.frames == {"red4": [replace(DATAGRAM, tags=tag(tci)).finished()]}


def test_an_outer_priority_tag_is_skipped_and_does_not_reach_the_tenant(rig, tunnel, red, order):
    segments = order.apply(rig.split(PLAIN, tunnel=tunnel))
    outcome = rig.observe(lambda: [rig.wire.send_packet(segment, tag(5 << 13)) for segment in segments])
    assert (outcome.frames, outcome.slow) == ({red: [DATAGRAM.finished()]}, 0)


def test_a_segment_for_a_vlan_that_the_host_is_not_on_is_not_delivered(rig):
    outcome = rig.observe(lambda: [rig.wire.send_packet(segment, tag(100)) for segment in rig.split(PLAIN)])
    assert outcome.frames == {}


@pytest.mark.parametrize("ip_options", [b"", b"\1" * 40], ids=["tcp", "ip-and-tcp"])
def test_outer_options_are_not_payload(rig, tunnel, red, order, ip_options):
    segments = rig.split(PLAIN, 1300, tunnel)
    outcome = rig.receive(
        with_outer_options(segment, ip_options, TIMESTAMPS) for segment in order.apply(segments)
    )
    assert (outcome.frames, outcome.slow) == ({red: [DATAGRAM.finished()]}, 0)


def test_link_padding_after_a_last_segment_of_one_byte_is_not_payload(rig, order):
    frame = raw_frame(DATA[: 2921 - 32])
    assert order.receive(rig.split(frame_header() + frame, 1460)).frames == {"red4": [frame]}


def test_a_signed_tcp_packet_is_not_divided(rig, order):
    signed = Inner(DATA[:1440], tcp_options=MD5_SIGNATURE)
    assert order.receive(rig.split(partial_frame(signed), 700)).frames == {"red4": [signed.finished()]}


def test_verified_with_partial_is_partial(rig, order):
    frame = patched(partial_frame(DATAGRAM), 1, b"\x07")
    assert order.receive(rig.split(frame)).frames == {"red4": [DATAGRAM.finished()]}


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("marked", range(3))
def test_ce_on_any_one_segment_marks_the_packet_and_the_inner_dscp_stays(rig, order, version, marked):
    inner = replace(DATAGRAM, version=version, tos=0x28 | ECT_1)
    segments = rig.split(frame_header() + inner.finished(), tos=0xB8 | ECT_0)
    segments[marked] = replace(segments[marked], tos=0xB8 | CE)
    assert order.receive(segments).frames == {"red4": [replace(inner, tos=0x28 | CE).finished()]}


def test_other_outer_tos_values_change_nothing(rig, tunnel, red, order):
    outcome = order.receive(*(rig.split(PLAIN, tunnel=tunnel, tos=0xB8 | ecn) for ecn in range(CE)))
    assert outcome.frames == {red: [DATAGRAM.finished()] * 3}


def test_ce_drops_a_packet_without_ecn_and_leaves_other_protocols_alone(rig, tunnel, red, order):
    frames = [replace(DATAGRAM, tos=0).finished(), raw_frame(DATA)]
    outcome = order.receive(
        *(rig.split(frame_header() + frame, tunnel=tunnel, tos=CE) for frame in frames), drops=1
    )
    assert (outcome.frames, outcome.drops) == ({red: frames[1:]}, {"ce_not_ect": 1})


@pytest.mark.parametrize("frame", [PLAIN, TSO], ids=["plain", "tso"])
def test_a_repeated_or_overlapping_segment_counts_once(rig, order, frame):
    expected = sorted(order.receive(rig.split(frame)).frames["red4"])
    first, second, *rest = order.apply(rig.split(frame))
    overlapping = replace(second, offset=2000, payload=b"!" * 1440)
    outcome = rig.receive([first, first, second, second, overlapping, *rest], drops=3)
    assert (sorted(outcome.frames["red4"]), outcome.drops) == (expected, {"overlap": 3})
    assert not outcome.slow


def test_a_duplicate_does_not_stand_in_for_a_hole(rig, order):
    first, second, _ = order.apply(rig.split(PLAIN, len(PLAIN) // 3 + 1))
    assert rig.receive([first, second, second, first]).frames == {}


def test_segments_that_disagree_on_the_frame_length_are_not_mixed(rig, order):
    *start, last = order.apply(rig.split(PLAIN))
    stranger = replace(last, frame_length=last.frame_length + 1, payload=bytes(len(last.payload)))
    assert rig.receive([*start, stranger, last]).frames == {"red4": [DATAGRAM.finished()]}


def test_a_segment_past_the_frame_length_is_dropped_and_the_frame_kept(rig, order):
    first, *rest = order.apply(rig.split(PLAIN))
    beyond = [replace(first, offset=offset, payload=b"!" * 20) for offset in (len(PLAIN) - 19, 65530)]
    outcome = rig.receive([first, *beyond, *rest])
    assert (outcome.frames, outcome.drops) == ({"red4": [DATAGRAM.finished()]}, {"malformed_segment": 2})


@pytest.mark.parametrize("first", [1, 17, 18, 19, 40, 71])
@pytest.mark.parametrize(
    "inner", [replace(DATAGRAM, payload=DATA[:900]), Inner(DATA[:900])], ids=["udp", "tso"]
)
def test_headers_may_be_split_between_segments(rig, first, inner):
    assert rig.receive(rig.split(partial_frame(inner, 1000), [first])).frames == {"red4": [inner.finished()]}


@pytest.mark.parametrize("size", [60, 1440], ids=["in-two", "whole"])
@pytest.mark.parametrize(
    ("at", "value", "reason"),
    [(0, 1, "bad_version"), (1, 0x06, "bad_offload"), (1, 0x0A, "bad_offload"), (2, 84, "bad_offload")],
    ids=["version", "says-udp", "says-ipv6", "deeper-l4-offset"],
)
def test_a_bad_frame_header_is_dropped(rig, size, at, value, reason):
    outcome = rig.receive(
        rig.split(patched(partial_frame(Inner(DATA[:48])), at, bytes([value])), size), drops=1
    )
    assert (outcome.frames, outcome.drops) == ({}, {reason: 1})


def test_malformed_segments_are_dropped_and_counted(rig):
    (good,) = rig.split(frame_header() + raw_frame(DATA[:100]))
    bad = [
        replace(good, payload=b""),
        *(rig.split(good.payload[:length])[0] for length in (1, 17, 18, 31)),
        with_ipv4_field(good.pack(), 2, b"\x05\x00"),
        patched(good.pack(), 32, b"\x40"),
        with_ipv4_field(good.pack(), 0, b"\x44"),
    ]
    outcome = rig.receive([*bad, good])
    assert (outcome.frames, outcome.drops) == ({"red4": [good.payload[18:]]}, {"malformed_segment": len(bad)})


@pytest.mark.parametrize("frame", [PLAIN, TSO], ids=["plain", "tso"])
def test_segments_of_one_frame_may_reach_different_cpus(rig, order, frame):
    assert len(os.sched_getaffinity(0)) > 1, "this test needs two CPUs"
    cpus = sorted(os.sched_getaffinity(0))[:2]
    expected = order.receive(rig.split(frame)).frames["red4"]

    def send_from_both():
        for index, segment in enumerate(order.apply(rig.split(frame))):
            os.sched_setaffinity(0, {cpus[index % 2]})
            rig.wire.send_packet(segment)

    outcome = rig.observe(send_from_both)
    assert (sorted(outcome.frames["red4"]), outcome.slow) == (sorted(expected), 0)


def test_a_port_that_is_down_gets_nothing_and_works_again_when_up(rig, order):
    frame = patched(PLAIN, 8, (9).to_bytes(8))
    rig.add_port("idle", "remote", "192.0.2.1", "key", "9")
    try:
        rig.host.ip("link set dev idle down")
        wait_until(
            lambda: order.receive(rig.split(frame)).drops == {"port_down": 1}, "the drop to be counted"
        )
        assert rig.host.ip_json("link show dev idle")[0]["stats64"]["rx"]["packets"] == 0
        rig.host.ip("link set dev idle up")
        assert order.receive(rig.split(frame)).frames == {"idle": [DATAGRAM.finished()]}
    finally:
        rig.remove_port("idle")
