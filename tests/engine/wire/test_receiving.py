"""The engine delivers what the protocol library says it should."""

import os
import random
from dataclasses import replace

import pytest

from ovs_stt.protocol import encode
from tests.engine.wire.rig import specified
from tests.engine.wire.tcp_stream import by_sequence, streams
from tests.support.mutation import mutated_segments
from tests.support.packets import (
    CE,
    ECT_0,
    TCP,
    TIMESTAMPS,
    UDP,
    Inner,
    frame_header,
    partial_frame,
    patched,
    random_inner,
    raw_frame,
    tag,
)

DATA = random.Random(0).randbytes(65535)
GRO_LINKS = ["wire", "split"]
SEEDS = int(os.environ.get("OVS_STT_FUZZ_SEEDS", 300))


def our_frames(rig, tunnel, seed, count, marks=True):
    """Generated frames as we would send them, with CE on some of those that can take it."""
    rng = random.Random(seed)
    for _ in range(count):
        mss = rng.choice([0, 0, 536, 1200, 1448, 8948])
        inner = random_inner(rng, 65000, protocol=TCP) if mss else random_inner(rng, rng.choice([1472, 8900]))
        segments = encode(inner.unfinished(), tunnel, frame_id=rig.next_id(), offload=inner.offload(mss))
        marked = rng.choice(segments) if inner.tos & CE and rng.random() < 0.3 and marks else None
        yield [replace(segment, tos=CE) if segment is marked else segment for segment in segments]


def test_generated_frames_come_out_byte_for_byte(rig, tunnel, order):
    frames = [
        segments
        for segments in our_frames(rig, tunnel, 1, 150, marks=not order.swapped)
        if len(segments) > 2 or not order.swapped
    ]
    for segments in frames:
        outcome = order.receive(segments)
        assert (outcome.frames, outcome.drops) == (specified(order.apply(segments)), {})


@pytest.mark.parametrize("link", GRO_LINKS)
def test_behind_gro_the_headers_and_the_byte_stream_are_the_same(rig, tunnel, red, order, link):
    merged = 0
    for segments in our_frames(rig, tunnel, 2, 80, marks=not order.swapped):
        if len(segments) > 2:
            outcome = order.receive(segments)
            frames = by_sequence(outcome.frames[red]) if order.swapped else outcome.frames[red]
            assert streams(frames) == streams(specified(segments)[red])
            merged += any(arrival.mss for arrival in outcome.arrivals[red])
    assert merged, "GRO merged nothing, so this tested nothing"


@pytest.mark.parametrize("link", ["tx-off", "wire"])
def test_a_frame_whose_last_segment_comes_first(rig, tunnel, red, link):
    for *start, last in our_frames(rig, tunnel, 4, 60):
        segments = [replace(segment, tos=0) for segment in (last, *start)]
        outcome = rig.receive(segments)
        assert streams(by_sequence(outcome.frames[red])) == streams(by_sequence(specified(segments)[red]))
        assert not outcome.slow


@pytest.mark.parametrize("link", ["tso"])
def test_a_tso_frame_that_arrives_uncut_stays_one_gso_frame(rig, tunnel, red, link):
    rng = random.Random(3)
    for _ in range(40):
        mss = rng.choice([536, 1448, 8948])
        inner = random_inner(rng, 0, protocol=TCP, payload=DATA[: rng.randrange(mss + 1, 65000)])
        (whole,) = rig.split(partial_frame(inner, mss), 65535, tunnel)
        outcome = rig.observe(lambda whole=whole: rig.wire.send_uncut(whole, 1440))
        assert (streams(outcome.frames[red]), outcome.slow) == (streams([inner.finished()]), 0)
        assert [0 < arrival.mss <= mss for arrival in outcome.arrivals[red]] == [True]


@pytest.mark.parametrize("link", ["tx-off", *GRO_LINKS])
@pytest.mark.parametrize("driver", ["linux", "windows"])
@pytest.mark.parametrize("version", [4, 6])
def test_the_drivers_of_open_vswitch_stay_on_the_fast_path(rig, link, driver, version):
    """They cut at the MTU whatever the MSS, and leave every checksum they can to the receiver."""
    base = Inner(version=version, tcp_options=TIMESTAMPS, tos=ECT_0)
    tso = [
        (replace(base, payload=DATA[:size]), mss) for size, mss in [(65000, 1448), (9000, 536), (30000, 8948)]
    ]
    plain = [
        replace(base, payload=DATA[:size], protocol=p) for size in (0, 1, 1428, 8900) for p in (TCP, UDP)
    ]
    for inner, mss in [*tso, *((inner, 0) for inner in plain)]:
        frame = partial_frame(inner, mss, count_length=driver == "linux" or not mss)
        if driver == "windows" and mss and version == 6:
            frame = frame[:36] + b"\0\0" + frame[38:]
        outcome = rig.receive(rig.split(frame, 1460))
        assert (streams(outcome.frames["red4"]), outcome.slow) == (streams([inner.finished()]), 0)
        if mss:
            assert max(map(len, outcome.frames["red4"])) <= inner.header_length + mss
    outcome = rig.receive(rig.split(frame_header(flags=0x01) + plain[-1].finished(), 1460))
    assert (outcome.frames, outcome.slow) == ({"red4": [plain[-1].finished()]}, 0)


@pytest.mark.parametrize("link", ["tx-off", "wire"])
def test_frames_of_every_small_size_and_around_each_boundary(rig, tunnel, red, link):
    lengths = [*range(14, 130), *range(1410, 1450), *range(2850, 2870), 9014]
    frames = [raw_frame(DATA[: length - 14]) for length in lengths]
    outcome = rig.receive([s for frame in frames for s in rig.split(frame_header() + frame, tunnel=tunnel)])
    assert (outcome.frames, outcome.slow) == ({red: frames}, 0)


@pytest.mark.parametrize("link", ["tx-off", "wire"])
@pytest.mark.parametrize("length", [9300, 20000, 65000])
def test_frames_too_long_for_the_kernel_to_rebuild_still_come(rig, tunnel, red, link, length):
    inner = Inner(DATA[: length - 42], protocol=UDP)
    for frame in frame_header() + inner.finished(), partial_frame(inner), partial_frame(inner, mss=1480):
        assert rig.receive(rig.split(frame, tunnel=tunnel)).frames == {red: [inner.finished()]}


@pytest.mark.parametrize(
    "tags", [tag(1, 0x88A8), tag(1, 0x88A8) + tag(2), tag(0x1001) + tag(2), tag(1) * 3], ids=bytes.hex
)
def test_tags_in_line_come_out_as_they_are(rig, order, tags):
    frame = Inner(DATA[:3000], tags=tags).finished()
    plain, tagged = (rig.split(frame_header(vlan=vlan) + frame) for vlan in (0, 0x1007))
    assert order.receive(plain, tagged).frames == {"red4": [frame, frame[:12] + tag(7) + frame[12:]]}


@pytest.mark.parametrize("link", ["tx-off", "wire"])
def test_a_checksum_that_the_sender_did_not_vouch_for_is_left_to_the_tenant(rig, order, link):
    frame = Inner(DATA[:3000], protocol=UDP).finished()[:-1] + b"?"
    (arrival,) = order.receive(rig.split(frame_header() + frame)).arrivals["red4"]
    assert (arrival.frame, arrival.vouched_for, arrival.offload) == (frame, False, None)


@pytest.mark.parametrize("link", ["tx-off"])
@pytest.mark.parametrize("verified", [False, True])
def test_a_frame_in_one_segment_is_vouched_for_only_if_its_sender_verified_it(rig, link, verified):
    frame = Inner(DATA[:1000], protocol=UDP).finished()
    header = patched(frame_header(), 1, bytes([verified]))
    (arrival,) = rig.receive(rig.split(header + frame)).arrivals["red4"]
    assert (arrival.frame, arrival.vouched_for) == (frame, verified)


@pytest.mark.parametrize("link", ["tx-off", "wire"])
def test_on_damaged_frames_both_receivers_agree(rig, tunnel, link):
    def compared(frames):
        return streams(by_sequence(frames))

    delivered = slow = 0
    for seed in range(SEEDS):
        segments = mutated_segments(random.Random(f"{link} {tunnel.src} {seed}"), tunnel, rig.next_id())
        if any(32 <= segment.frame_length < 38 for segment in segments):
            continue  # If such a runt has a tag in line, the kernel itself discards it.
        if link == "wire" and len(set(segments)) < len(segments):
            continue  # GRO would merge the duplicate with its neighbour, and make it another input.
        outcome, expected = rig.receive(segments), specified(segments)
        for name in {*outcome.frames, *expected}:
            assert compared(outcome.frames.get(name, [])) == compared(expected.get(name, [])), f"seed {seed}"
        delivered, slow = delivered + bool(expected), slow + bool(outcome.slow)
    assert 0 < slow < delivered < SEEDS


def nested(outer_version, inner):
    """A tenant's VXLAN packet: as OVS's Linux module sends it, and as it must come out."""
    outer = Inner(bytes.fromhex("08000000 00000700") + inner.finished(), outer_version, UDP)
    finished, start = outer.finished(), outer.header_length + 8
    header = frame_header(flags=outer.stt_flags, l4_offset=start + inner.l4_offset)
    return header + finished[:start] + inner.unfinished(), finished


@pytest.mark.parametrize("protocol", [TCP, UDP], ids=["tcp", "udp"])
@pytest.mark.parametrize("inner_version", [4, 6])
@pytest.mark.parametrize("outer_version", [4, 6])
def test_the_innermost_checksum_of_a_tenants_tunnel_is_finished(rig, outer_version, inner_version, protocol):
    for size in 0, 1, 1400, 8000, 20000:
        frame, expected = nested(outer_version, Inner(DATA[:size], inner_version, protocol))
        segments = rig.split(frame)
        outcome = rig.receive(segments)
        assert outcome.frames == specified(segments) == {"red4": [expected]}
        assert bool(outcome.slow) == (size > 9000)


@pytest.mark.parametrize(
    "at", [2, 18 + 64, 18 + 73, 18 + 76, 18 + 100], ids=["offset", "version", "protocol", "address", "seed"]
)
def test_a_deeper_offset_that_names_no_seeded_checksum_is_dropped(rig, at):
    frame, _ = nested(4, Inner(DATA[:100]))
    segments = rig.split(patched(frame, at, bytes([frame[at] ^ 2])))
    outcome = rig.receive(segments)
    assert (outcome.frames, specified(segments), outcome.drops) == ({}, {}, {"bad_offload": 1})
