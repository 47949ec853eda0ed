"""No tenant gets damaged bytes, or another tenant's; and a loss costs no more than it must."""

import random
import time
from dataclasses import replace
from ipaddress import ip_address

import pytest

from tests.engine.wire.rig import BLUE_KEY, LIFETIME
from tests.engine.wire.tcp_stream import by_sequence, streams
from tests.support import stack_counters
from tests.support.packets import (
    KEY,
    TUNNEL4,
    UDP,
    Inner,
    flipped,
    frame_header,
    partial_frame,
    patched,
    pieces_of,
    split,
)

RED = Inner(random.Random(1).randbytes(7000))
BLUE = Inner(random.Random(2).randbytes(7000))

both_kinds = pytest.mark.parametrize("mss", [0, 1440], ids=["plain", "tso"])
with_and_without_gro = pytest.mark.parametrize("link", ["tx-off", "wire"])


def packets_of(inner, segments, mss):
    """What these segments of a frame yield, if the first is among them."""
    if mss:
        return pieces_of(inner, segments, mss)
    return [inner.finished()] if sum(len(s.payload) for s in segments) == segments[0].frame_length else []


@with_and_without_gro
@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_lost_segment_costs_only_its_own_bytes(rig, tunnel, red, order, link, lost):
    segments = rig.split(partial_frame(RED, 1440), tunnel=tunnel)
    del segments[lost]
    frames = order.receive(segments).frames[red]
    assert streams(by_sequence(frames)) == streams(pieces_of(RED, segments, 1440))


@both_kinds
def test_without_its_first_segment_nothing_of_a_frame_is_delivered(rig, mss):
    assert rig.receive(rig.split(partial_frame(RED, mss))[1:]).frames == {}


@both_kinds
@with_and_without_gro
def test_no_flipped_bit_is_delivered(rig, tunnel, red, order, mss, link):
    rng = random.Random(3)
    tcp = 20 if tunnel.src.version == 4 else 40
    for _ in range(25):
        segments = rig.split(partial_frame(RED, mss), tunnel=tunnel)
        damaged = rng.choice(segments)
        # From the frame length on, and often in the headers. Another port would be other traffic.
        bit = 8 * (tcp + 4) + rng.randrange(8 * rng.choice([88, len(damaged.payload)]))
        packets = [flipped(s.pack(), bit) if s is damaged else s for s in order.apply(segments)]
        outcome = rig.receive(packets)
        intact = [segment for segment in segments if segment is not damaged]
        frames = by_sequence(outcome.frames.get(red, []))
        assert streams(frames) == streams(packets_of(RED, intact, mss) if damaged.offset else [])
        assert set(outcome.frames) <= {red}
        assert outcome.drops in ({"bad_checksum": 1}, {"malformed_segment": 1})


def test_no_flipped_bit_of_a_frame_in_one_segment_is_delivered(rig):
    packet = rig.split(partial_frame(Inner(b"odd", protocol=UDP)))[0].pack()
    assert rig.receive(flipped(packet, bit) for bit in range(8 * len(packet))).frames == {}


class TestAnIdThatComesRoundAgain:
    @pytest.fixture(autouse=True)
    def two_tenants_under_one_id(self, rig, mss):
        frame_id = rig.next_id()
        self.red = split(partial_frame(RED, mss), 1440, frame_id=frame_id)
        self.blue = split(partial_frame(BLUE, mss, BLUE_KEY), 1440, frame_id=frame_id)

    @staticmethod
    def assert_each_got_its_own(outcome, mss, red, blue):
        expected = {"red4": packets_of(RED, red, mss), "blue4": packets_of(BLUE, blue, mss) if blue else []}
        assert {name: sorted(outcome.frames.get(name, [])) for name in expected} == {
            name: sorted(frames) for name, frames in expected.items()
        }

    @both_kinds
    def test_while_the_old_frame_has_a_hole(self, rig, order, mss):
        holed = [self.red[0], *self.red[2:]]
        self.assert_each_got_its_own(rig.receive(order.apply(holed) + self.blue), mss, holed, self.blue)

    @both_kinds
    def test_and_the_new_frame_has_a_hole_where_the_old_had_bytes(self, rig, order, mss):
        red, blue = [self.red[0], *self.red[2:]], self.blue[:2]
        self.assert_each_got_its_own(rig.receive(order.apply(red) + blue), mss, red, blue)

    @both_kinds
    def test_without_its_first_segment_after_the_old_frame_is_complete(self, rig, order, mss):
        self.assert_each_got_its_own(rig.receive(order.apply(self.red) + self.blue[1:]), mss, self.red, [])

    @pytest.mark.parametrize("mss", [1440])
    def test_without_its_first_segment_after_the_old_frame_has_expired(self, rig, order, mss):
        order.receive([self.red[0], self.red[2]])
        time.sleep(LIFETIME + 0.05)
        assert rig.receive(self.blue[1:]).frames == {}

    @both_kinds
    def test_from_another_source_port(self, rig, order, mss):
        red, blue = self.red[::2], [replace(segment, src_port=50000) for segment in self.blue[1::2]]
        self.assert_each_got_its_own(rig.receive(order.apply(red) + blue), mss, red, [])


@both_kinds
@pytest.mark.parametrize("key", [0, KEY ^ 1, KEY ^ 1 << 24, KEY ^ 1 << 32, KEY ^ 1 << 62], ids=hex)
def test_another_key_is_not_delivered(rig, order, mss, key):
    outcome = order.receive(rig.split(partial_frame(RED, mss, key)))
    assert (outcome.frames, set(outcome.drops)) == ({}, {"no_port"})


@pytest.mark.parametrize("end", ["src", "dst"])
def test_another_sender_or_receiver_is_not_delivered(rig, tunnel, order, end):
    other = replace(tunnel, **{end: getattr(tunnel, end) + 8})
    assert rig.receive(order.apply(rig.split(partial_frame(RED, 1440), tunnel=other))).frames == {}


def test_an_ipv4_peer_cannot_be_imitated_over_ipv6(rig):
    mapped = replace(TUNNEL4, src=ip_address("::ffff:192.0.2.1"), dst=ip_address("::ffff:192.0.2.2"))
    assert rig.receive(rig.split(partial_frame(RED, 1440), tunnel=mapped)).frames == {}


def test_nothing_on_the_stt_port_is_answered_with_a_reset_but_other_tcp_is(rig, tunnel):
    def resets_after(packets):
        before = stack_counters(rig.host)["TcpOutRsts"]
        rig.receive(packets)
        return stack_counters(rig.host)["TcpOutRsts"] - before

    frame = frame_header() + Inner().finished()
    stranger = replace(tunnel, src=tunnel.src + 8)
    (good,) = rig.split(frame, tunnel=tunnel)
    refused = [
        *rig.split(patched(frame, 8, b"?"), tunnel=tunnel),
        *rig.split(patched(frame, 0, b"?"), tunnel=tunnel),
        *rig.split(frame, tunnel=stranger),
        replace(good, payload=b""),
        replace(good, offset=1),
    ]
    assert resets_after([good, *refused]) == 0
    assert resets_after([replace(good, dst_port=7472)]) == 1
