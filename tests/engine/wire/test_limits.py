"""Each limit that docs/protocol.md states, on both of its sides."""

import random
import time

import pytest

from ovs_stt.protocol import Reassembler
from tests.engine.wire.tcp_stream import streams
from tests.support import PATIENCE, mac_of, wait_until
from tests.support.link_pair import totals
from tests.support.packet_socket import PacketSocket
from tests.support.packets import KEY, TUNNEL6, UDP, Inner, deliver, frame_header, partial_frame, raw_frame

DATA = random.Random(0).randbytes(65535)


@pytest.mark.parametrize("link", ["tx-off", "wire"])
@pytest.mark.parametrize("length", [65442, 65517])
def test_the_longest_frame_is_accepted(rig, tunnel, red, link, length):
    datagram = Inner(DATA[: length - 42], protocol=UDP)
    for frame in frame_header() + datagram.finished(), partial_frame(datagram):
        outcome = rig.receive(rig.split(frame, tunnel=tunnel))
        assert (outcome.frames, outcome.drops) == ({red: [datagram.finished()]}, {})


def test_the_longest_tcp_frame_is_accepted(rig):
    inner = Inner(DATA[: 65517 - 54])
    outcome = rig.receive(rig.split(partial_frame(inner, 1448)))
    assert (streams(outcome.frames["red4"]), outcome.slow) == (streams([inner.finished()]), 0)


def test_the_longest_frame_is_sent_and_a_longer_one_is_counted(rig, red):
    longest, longer = (raw_frame(DATA[: length - 14]) for length in (65477, 65478))
    before = totals(rig.host)["too_big"]
    assert deliver(Reassembler(), rig.send(red, [(longest, None), (longer, None)])) == [longest]
    assert totals(rig.host)["too_big"] == before + 1


def test_a_segment_holds_at_most_9216_bytes_whatever_the_mtu(rig):
    frame = raw_frame(DATA[:30000])
    with rig.link_mtu(20000):
        wait_until(lambda: len(rig.send("red4", [(frame, None)])[0]) > 1500, "the new MTU")
        packets = rig.send("red4", [(frame, None)])
    assert (max(map(len, packets)), deliver(Reassembler(), packets)) == (40 + 9216, [frame])


@pytest.mark.parametrize(("length", "slow"), [(9280, False), (9281, True)])
def test_the_longest_frame_that_the_kernel_puts_together(rig, length, slow):
    frame = raw_frame(DATA[: length - 32])
    outcome = rig.receive(rig.split(frame_header() + frame))
    assert (outcome.frames, bool(outcome.slow)) == ({"red4": [frame]}, slow)


@pytest.mark.parametrize(("mss", "slow"), [(128, False), (127, True), (8, True)])
def test_the_smallest_mss_in_the_kernel_and_at_all(rig, mss, slow):
    inner = Inner(DATA[:1000])
    outcome = rig.receive(rig.split(partial_frame(inner, mss)))
    assert (outcome.frames, bool(outcome.slow)) == ({"red4": inner.cut(mss)}, slow)


def test_a_smaller_mss_is_refused(rig):
    outcome = rig.receive(rig.split(partial_frame(Inner(DATA[:1000]), 7)), drops=1)
    assert (outcome.frames, outcome.drops) == ({}, {"bad_offload": 1})


def test_the_longest_frame_at_the_smallest_mss_in_the_kernel_may_come_first_segment_last(rig):
    inner = Inner(DATA[: 65517 - 54])
    first, *rest = rig.split(partial_frame(inner, 128))
    outcome = rig.receive([*rest, first])
    assert (streams(outcome.frames["red4"]), outcome.drops) == (streams([inner.finished()]), {})


def test_a_frame_with_no_port_never_reaches_the_daemon(rig):
    frames = [partial_frame(Inner(DATA[:60000]), 8, KEY ^ 1), frame_header(KEY ^ 1) + DATA[:60000]]
    outcome = rig.receive([segment for frame in frames for segment in rig.split(frame)])
    assert (outcome.frames, outcome.slow, outcome.drops) == ({}, 0, {"no_port": 2})


def test_a_sender_pays_for_each_packet_that_the_daemon_makes_and_others_do_not(rig):
    """At 10,000 packets a second, each of these frames takes 0.2 s of its sender's budget."""
    costly, cheap = partial_frame(Inner(DATA[:16000]), 8), Inner(DATA[:1000])
    flood = [segment.pack() for _ in range(30) for segment in rig.split(costly)]
    before, started = totals(rig.host), time.monotonic()
    for packet in [*flood, *rig.split(partial_frame(cheap, 100), tunnel=TUNNEL6)]:
        rig.wire.send_packet(packet)
    passed = 30 - (totals(rig.host) - before)["slow_path_full"]
    assert 1 <= passed <= 2 + (time.monotonic() - started) / 0.2
    assert [rig.port("red6").receive(PATIENCE).frame for _ in range(10)] == cheap.cut(100)
    assert len(rig.port("red4").drain()) == passed * 2000
    time.sleep(0.25)  # The next test needs the budget.


def test_a_device_in_another_namespace_gets_nothing_beyond_its_mtu(rig):
    tenant = rig.lab.add_namespace("small")
    rig.host.stt("link", "add", "small", "remote", "192.0.2.1", "key", "9")
    try:
        mac = bytes.fromhex(mac_of(rig.host, "small").replace(":", ""))
        rig.host.ip(f"link set dev small netns {tenant.netns}")
        device = PacketSocket(tenant, "small")
        for mtu in 2000, 1000:
            tenant.ip(f"link set dev small mtu {mtu} up")
            fits, too_long = (
                mac + Inner(DATA[: mtu - 28 + more], protocol=UDP).finished()[6:] for more in (0, 5)
            )

            def only_the_shorter_comes(fits=fits, too_long=too_long):
                outcome = rig.receive(
                    rig.split(frame_header(9) + fits) + rig.split(frame_header(9) + too_long)
                )
                return ([each.frame for each in device.drain()], outcome.drops.get("too_big")) == ([fits], 1)

            wait_until(only_the_shorter_comes, f"the engine to follow the MTU of {mtu}")
        device.close()
    finally:
        rig.host.stt("link", "del", "small")
