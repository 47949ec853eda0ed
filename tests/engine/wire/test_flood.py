"""A flood of bad segments from one peer, while the switch is managed and another peer is served."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engine.wire.rig import Wire, second_first
from tests.engine.wire.tcp_stream import finished_frames
from tests.support import exchange_tcp, exchange_udp, ping, report, wait_until
from tests.support.packet_socket import PacketSocket
from tests.support.packets import KEY, UDP, Inner, flipped, frame_header, partial_frame, split

MOST_SEGMENTS = 5_000_000
MEMORY_CAP = 100 << 20

NEVER_WHOLE = partial_frame(Inner(random.Random(1).randbytes(4000), protocol=UDP))
LONG_AND_NEVER_WHOLE = frame_header() + random.Random(2).randbytes(20000)
GOOD = Inner(b"good" * 500, protocol=UDP)


def bad_packets(rng, frame_id):
    """Each choice leaves a hole in its frame, however often it is repeated."""
    first, _, last = split(NEVER_WHOLE, frame_id=frame_id)
    return rng.choice(
        [
            [first, last],
            [last, first],
            [last, last, replace(last, offset=last.offset - 9)],
            [first, replace(first, offset=1450, payload=b"!" * 1460), last],
            [
                first,
                flipped(split(NEVER_WHOLE, frame_id=frame_id)[1].pack(), 8 * 40 + rng.randrange(9000)),
                last,
            ],
            [replace(last, offset=offset, payload=b"!") for offset in range(1500, 1560, 3)],
            [replace(last, offset=65000), replace(last, payload=b""), replace(first, frame_length=17)],
            split(LONG_AND_NEVER_WHOLE, frame_id=frame_id)[2:8],
        ]
    )


def flood_frames(wire):
    """More frames than any table holds, sent round and round."""
    rng = random.Random(3)
    return [wire.frame_for(packet) for frame_id in range(6000) for packet in bad_packets(rng, frame_id)]


def peak_memory(pid):
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) << 10


@pytest.mark.parametrize("segments", [100_000, pytest.param(1_000_000, marks=pytest.mark.optin)])
def test_a_flood_of_bad_segments_harms_no_one(make_lab, segments):
    lab = make_lab(hosts=3, profile="tx-off")
    flooder, host, neighbour = lab.hosts
    host.switch.start()
    host.switch.add_bridge("br0")
    neighbour.daemon.start()
    host.stt("link", "add", "flooded", "remote", flooder.address, "key", hex(KEY))
    host.sysctl({"net.ipv6.conf.flooded.disable_ipv6": 1})
    host.ip("link set dev flooded mtu 65000 up")
    for near, far in (host, neighbour), (neighbour, host):
        near.stt("link", "add", "stt1", "remote", far.address, "key", "1")
        near.add_addresses("stt1", f"198.51.100.{near.number}/24")
    ping(neighbour, "198.51.100.2")
    pid, wire, tenant = host.daemon.pid, Wire(flooder, host), PacketSocket(host, "flooded")
    frames, served = flood_frames(wire), threading.Event()

    def flood():
        """That many, and on until the others have had their turn."""
        for sent in range(MOST_SEGMENTS):
            if sent >= segments and served.is_set():
                return sent
            wire.send(frames[sent % len(frames)])
        raise AssertionError("the host did not serve the others during the flood")

    with ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(flood)
        try:
            wait_until(lambda: report(host)["drops"]["overlap"] > 1000, "the flood to set in")
            for number in range(3):
                host.switch.add_stt_port(
                    "br0", f"port{number}", remote_ip=neighbour.address, key=100 + number
                )
                exchange_tcp(neighbour, host, "198.51.100.2", size=500_000)
                exchange_udp(neighbour, host, "198.51.100.2")
        finally:
            served.set()
        assert flooding.result() >= segments

    def good_frame_arrives():
        for segment in second_first(split(partial_frame(GOOD), 700, frame_id=2**31)):
            wire.send_packet(segment)
        return tenant.receive(0.5)

    arrivals = [wait_until(good_frame_arrives, "the flooder to be served again"), *tenant.drain()]
    wire.close()
    tenant.close()
    assert {frame for arrival in arrivals for frame in finished_frames(arrival)} == {GOOD.finished()}
    assert (host.daemon.pid, host.daemon.running) == (pid, True)
    assert peak_memory(pid) < MEMORY_CAP
    drops = host.daemon.show()["drops"]
    assert all(
        drops[reason] for reason in ("malformed_segment", "bad_checksum", "overlap", "reassembly_evicted")
    )
    assert len(host.daemon.log().splitlines()) < 100
