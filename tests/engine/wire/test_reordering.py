"""Segments in any order are dealt with in the kernel."""

import random
from dataclasses import replace

import pytest

from tests.engine.wire.rig import BLUE_KEY
from tests.engine.wire.tcp_stream import by_sequence, streams
from tests.support.packets import (
    CE,
    ECT_0,
    TIMESTAMPS,
    TUNNEL6,
    UDP,
    Inner,
    frame_header,
    partial_frame,
    pieces_of,
)

RED = Inner(random.Random(1).randbytes(65000), tcp_options=TIMESTAMPS, tos=ECT_0)
BLUE = Inner(random.Random(2).randbytes(65000), tcp_options=TIMESTAMPS, tos=ECT_0)
HEADERS = 18 + RED.header_length

ORDERS = {
    "reversed": lambda segments: segments[::-1],
    "first-last": lambda segments: [*segments[1:], segments[0]],
    "odd-then-even": lambda segments: segments[1::2] + segments[::2],
    "shuffled": lambda segments: random.Random(3).sample(segments, len(segments)),
}


@pytest.mark.parametrize("link", ["tx-off", "wire"])
@pytest.mark.parametrize("arrange", ORDERS.values(), ids=ORDERS)
def test_a_tcp_frame_comes_out_whole(rig, tunnel, red, link, arrange):
    for mss, size in (1448, 1440), (536, 536), (8948, 1440):
        outcome = rig.receive(arrange(rig.split(partial_frame(RED, mss), size, tunnel)))
        assert streams(by_sequence(outcome.frames[red])) == streams([RED.finished()])
        assert max(map(len, outcome.frames[red])) <= RED.header_length + mss
        assert (outcome.slow, outcome.drops) == (0, {})


@pytest.mark.parametrize("arrange", ORDERS.values(), ids=ORDERS)
def test_a_jumbo_datagram_in_small_segments_comes_out_whole(rig, arrange):
    datagram = Inner(RED.payload[:8900], protocol=UDP)
    outcome = rig.receive(arrange(rig.split(partial_frame(datagram), 100)))
    assert (outcome.frames, outcome.slow, outcome.drops) == ({"red4": [datagram.finished()]}, 0, {})


def test_a_first_segment_of_bare_headers_releases_the_others(rig):
    inner = replace(RED, payload=RED.payload[:2000])
    first, *rest = rig.split(partial_frame(inner, 1448), [HEADERS, 1400])
    assert streams(rig.receive([*rest, first]).frames["red4"]) == streams([inner.finished()])


def test_segments_that_waited_share_a_congestion_mark_and_later_ones_do_not(rig):
    inner = replace(RED, payload=RED.payload[:5000])
    first, second, third, last = rig.split(partial_frame(inner, 1440))
    frames = rig.receive([replace(second, tos=CE), third, first, last]).frames["red4"]
    marked = pieces_of(replace(inner, tos=CE), [first, second, third], 1440)
    assert frames == marked + pieces_of(inner, [last], 1440)


def test_the_holes_of_a_waiting_frame_show_nothing_of_the_frames_before_it(rig):
    """Every bucket's memory is used by both tenants in turn."""
    red, blue = (replace(inner, payload=inner.payload[:7000]) for inner in (RED, BLUE))
    for _ in range(4):
        reds = [rig.split(partial_frame(red, 1440)) for _ in range(100)]
        rig.receive(segment for segments in reds for segment in segments[::-1])
        blues = [rig.split(partial_frame(blue, 1440, BLUE_KEY))[::2] for _ in range(100)]
        outcome = rig.receive(segment for first, *rest in blues for segment in (*rest, first))
        assert outcome.frames == {"blue4": pieces_of(blue, blues[0], 1440) * 100}


def test_a_sender_that_fills_the_memory_loses_only_its_own_frames(rig):
    datagram = Inner(RED.payload[:8900], protocol=UDP)
    waiting = [rig.split(frame_header() + datagram.finished(), tunnel=TUNNEL6) for _ in range(10)]
    orphan = replace(rig.split(partial_frame(RED, 1440))[1], payload=b"!")
    orphans = [replace(orphan, frame_id=rig.next_id()).pack() for _ in range(2000)]
    starts, ends = [s for segments in waiting for s in segments[:-1]], [segments[-1] for segments in waiting]
    outcome = rig.receive([*starts, *orphans, *ends])
    assert outcome.frames == {"red6": [datagram.finished()] * 10}
    assert outcome.drops["reassembly_evicted"] > 1000


def test_a_frame_may_wait_with_64_holes_and_no_more(rig):
    frame = Inner(RED.payload[:1300], protocol=UDP).finished()
    segments = rig.split(frame_header() + frame, 10)
    outcome = rig.receive([*segments[1:131:2], *segments[:129:2], *segments[129:]])
    assert (outcome.frames, outcome.drops) == ({"red4": [frame]}, {"reassembly_busy": 1})
