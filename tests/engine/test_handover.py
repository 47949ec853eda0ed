"""A new daemon takes over from the last, and `cleanup` removes what they left."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ovs_stt.engine.tables import internal_devices, layout
from ovs_stt.linux import tc
from ovs_stt.linux.netlink import Netlink
from tests.support import Capture, exchange_tcp, ping, report, stack_counters, wait_until
from tests.support.link_pair import DEVICE, FAR, KEY, connect, link, programs_on, start_daemons, tables_of
from tests.support.network import probe_frame, send_frame, stt_frames


@pytest.fixture
def lab(make_lab):
    lab = start_daemons(make_lab(profile="wire"))
    connect(lab)
    return lab


def program_ids(host):
    with host.entered(), closing(Netlink()) as netlink:
        (in_block,) = filter(
            None,
            (
                each.program_id
                for each in tc.filters(netlink, tc.SHARED_BLOCK, internal_devices.SENDING_BLOCK)
            ),
        )
        return {in_block, *tc.our_programs(netlink, socket.if_nametoindex(host.underlay), tc.Hook.INGRESS)}


def missing(sender, receiver):
    """The frames that the sender's engine has not seen, and the segments that the receiver's has not."""
    sent, received = report(sender), report(receiver)
    frames = sender.ip_json(f"-s link show {DEVICE}")[0]["stats64"]["tx"]["packets"]
    return (
        frames - sent["ports"][0]["counters"]["tx_packets"],
        sent["counters"]["tx_segments"] - received["counters"]["rx_segments"],
    )


def missing_both_ways(a, b):
    """Read until two readings agree, since a device's own IPv6 chatter may fall between the counters."""

    def read():
        return missing(a, b), missing(b, a)

    return wait_until(lambda: (reading := read()) == read() and reading, "the counters to rest")


def test_nothing_is_lost_across_kill_and_restart(lab):
    a, b = lab.hosts
    missing_before = missing_both_ways(a, b)
    before, programs = report(b), program_ids(b)
    ifindex = b.ip_json(f"link show {DEVICE}")[0]["ifindex"]
    # On a busy machine TCP's usual timers run out with nothing lost.
    a.ip(f"route add {FAR[0]} dev {DEVICE} rto_min 3s")
    pinger = a.spawn("ping", "-q", "-i", "0.01", "-c", 300, "-W", 5, FAR[0])
    with ThreadPoolExecutor() as pool:
        restarts = [pool.submit(lambda d=host.daemon: (d.kill(), d.start())) for host in lab.hosts]
        while not all(restart.done() for restart in restarts):
            exchange_tcp(a, b, FAR[0], 200_000)
        for restart in restarts:
            restart.result()
    pinger.wait()
    assert re.search(r"300 packets transmitted, 300 received, 0%", pinger.output())
    assert stack_counters(a)["TcpExtTCPTimeouts"] == 0
    # Retransmissions prove nothing: TCP also resends when one CPU's packets pass another's.
    assert missing_both_ways(a, b) == missing_before

    after = report(b)
    assert after["drops"] == before["drops"]
    assert after["ports"][0]["counters"]["rx_packets"] >= before["ports"][0]["counters"]["rx_packets"] + 300
    assert b.ip_json(f"link show {DEVICE}")[0]["ifindex"] == ifindex
    assert len(program_ids(b)) == 2
    assert program_ids(b).isdisjoint(programs)


def test_frame_ids_start_anywhere_after_a_cleanup(lab):
    """Or new frames could join what the peer still holds of old ones."""
    a, b = lab.hosts

    def first_frame_id():
        a.daemon.stop()
        a.stt("cleanup")
        a.daemon.start()
        with Capture(a, a.underlay, direction="out") as wire:
            link(a, "add", DEVICE, "remote", b.address, "key", KEY)
            send_frame(a, probe_frame("first"), DEVICE)
            return wait_until(lambda: stt_frames(wire), "a frame")[0].segment.frame_id

    assert abs(first_frame_id() - first_frame_id()) > 1000


def test_what_went_stale_meanwhile_is_removed(lab):
    a, b = lab.hosts
    link(a, "add", "gone", "remote", "192.0.2.99", "key", 2)
    a.daemon.kill()
    # One device was deleted, and one was being made when the daemon died.
    a.ip("link delete gone", "link add stt77_sys type veth peer name half")
    a.daemon.start()
    assert [port["name"] for port in report(a)["ports"]] == [DEVICE]
    assert "half" not in a.ip("link show")
    with tables_of(a) as tables:
        sizes = {name: len(tables[name].keys()) for name in ("stt_records", "stt_entrances", "stt_matches")}
        peers = {str(layout.PathKey.unpack(key).remote) for key in tables["stt_paths"].keys()}  # noqa: SIM118
    assert set(sizes.values()) == {1}
    assert peers == {b.address}
    ping(a, FAR[0])


def test_state_of_a_later_format_is_refused_and_goes_on_forwarding(lab):
    a, _ = lab.hosts
    a.daemon.stop()
    with tables_of(a) as tables:
        tables["stt_format"].put(layout.FIRST, layout.INDEX.pack(layout.STATE_FORMAT + 1))
    refusal = a.stt("run", check=False)
    assert refusal.returncode == 1
    assert f"has format {layout.STATE_FORMAT + 1}" in refusal.stderr
    ping(a, FAR[0])
    a.stt("cleanup")
    assert [device["ifname"] for device in a.ip_json("link show")] == ["lo", "eth0"]


def test_cleanup_removes_every_trace(lab):
    a, _ = lab.hosts
    link(a, "add", "flow0", "external")
    link(a, "add", "self0", "remote", a.address, "key", KEY)
    a.daemon.kill()
    a.stt("cleanup")
    assert [device["ifname"] for device in a.ip_json("link show")] == ["lo", "eth0"]
    assert "clsact" not in a.run("tc", "qdisc", "show").stdout
    assert programs_on(a, "eth0") == programs_on(a, "lo") == []


def test_the_tables_of_format_1_keep_their_shape(lab):
    """A later daemon adopts these as they are. To change one, raise the format and migrate."""
    expected = {
        "stt_format": 4,
        "stt_settings": 44,
        "stt_listening": 8192,
        "stt_records": 1024,
        "stt_entrances": 112,
        "stt_matches": 112,
        "stt_paths": 48,
        "stt_senders": 16,
        "stt_slow_totals": 640,
        "stt_tickets": 131136,
    }
    with tables_of(lab.hosts[0]) as tables:
        assert {name: tables[name].value_size for name in expected} == expected
        assert tables["stt_format"].get(layout.FIRST) == layout.INDEX.pack(1)
