"""What moves to STT, and that it arrives unchanged."""

import json
import os
import socket
import time
from contextlib import contextmanager

import pytest

from ovs_stt.lab.profiles import PROFILES
from tests.support import (
    Capture,
    exchange_all,
    exchange_messages,
    exchange_tcp,
    exchange_udp,
    ping,
    send_udp_trains,
    stack_counters,
    wait_until,
)
from tests.support.overlay import (
    SIZE,
    BulkFlow,
    accelerator,
    add_tunnel,
    count,
    drops,
    exchange_as_stt,
    exchange_until,
    exchange_until_listed,
    programs_on,
    set_profile_beyond_nics,
)

PEER = "10.0.0.2"
STT_FRAMES = "tcp dst port 7471 and tcp[6:2] = 0 and tcp[20] = 0x81 and tcp[23] != 4"


@contextmanager
def another_tunnel(lab, settings, ipv6=False):
    add_tunnel(lab, settings, ipv6, "tun1", 1)
    try:
        yield
    finally:
        lab.each(lambda host: host.ip("link delete tun1"))


@contextmanager
def connection(a, b):
    """Gives a function that sends one message of each size, and compares what arrives."""
    with b.socket() as listener, a.socket() as near:
        listener.bind((PEER, 0))
        listener.listen()
        near.connect(listener.getsockname())
        near.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        with listener.accept()[0] as far:

            def send(*sizes):
                for message in map(os.urandom, sizes):
                    near.sendall(message)
                    assert far.recv(len(message), socket.MSG_WAITALL) == message

            yield send


def await_move(host, send):
    def has_moved():
        before = count(host, "tx_bytes")
        send(60_000)
        return count(host, "tx_bytes") - before > 60_000

    wait_until(has_moved, "the flow to go as STT")


@pytest.fixture(autouse=True)
def nothing_is_damaged(shared_lab):
    yield
    set_profile_beyond_nics(shared_lab, "wire")
    for host in shared_lab.hosts:
        counters = stack_counters(host)
        assert [counters[name] for name in ("TcpInCsumErrors", "UdpInCsumErrors", "Udp6InCsumErrors")] == [
            0
        ] * 3
        assert drops(host) == {}


@pytest.mark.parametrize("ipv6", [False, True], ids=["over-ipv4", "over-ipv6"])
@pytest.mark.parametrize("profile", sorted(PROFILES.keys() - {"modern"}))
def test_bulk_tcp_moves_on_a_device_that_comes_later(shared_lab, profile, ipv6):
    a, b = shared_lab.hosts
    set_profile_beyond_nics(shared_lab, profile)
    with another_tunnel(shared_lab, "vxlan id 7 dstport 8472", ipv6):
        for address in "10.1.0.2", "fd00:1::2":
            exchange_as_stt(a, b, address)
        exchange_all(a, ["10.1.0.1", "fd00:1::1"], b, ["10.1.0.2", "fd00:1::2"])


@pytest.mark.parametrize("settings", ["gbp", "noudpcsum", "udpcsum tos 0x20 ttl 9 df set"])
def test_a_tunnel_with_any_settings(shared_lab, settings):
    a, b = shared_lab.hosts
    with another_tunnel(shared_lab, f"vxlan id 7 dstport 4790 {settings}"):
        exchange_as_stt(a, b, "10.1.0.2")


def test_only_bulk_tcp_moves(shared_lab):
    a, b = shared_lab.hosts
    exchange_as_stt(a, b, PEER)
    with Capture(a, "eth0", STT_FRAMES) as stt:
        ping(a, PEER, 8000)
        exchange_udp(a, b, PEER)
        send_udp_trains(a, b, PEER, 1300)
        exchange_messages(a, b, PEER, (1, 1300, 4000))
    assert stt.frames() == []


@pytest.mark.parametrize("profile", ["tso", "tx-off"])
def test_a_flow_of_large_and_small_frames_stays_on_stt(shared_lab, profile):
    a, b = shared_lab.hosts
    set_profile_beyond_nics(shared_lab, profile)
    exchange_as_stt(a, b, PEER)
    # Around the longest frame that is one segment, and the longest that is one packet.
    sizes = [
        size
        for small in (1, 2, 39, 41, 700, *range(1230, 1360, 9), 1348, 1349, 2700)
        for size in (20_000, small)
    ]
    with connection(a, b) as send:
        await_move(a, send)
        # The middle sees the wire. The host's own capture would see the rebuilt packets too.
        with Capture(shared_lab.middle, shared_lab.middle.port(a), "udp and udp[28:2] = 0x800", "in") as udp:
            send(*sizes)
    assert udp.frames() == []


def test_a_flow_of_mostly_small_frames_leaves_stt_once_and_returns_with_bulk(shared_lab):
    a, b = shared_lab.hosts
    exchange_as_stt(a, b, PEER)
    mostly_small = (16_000, *[1000] * 49)
    with connection(a, b) as send:
        await_move(a, send)
        send(*mostly_small * 20)
        before, until = count(a, "tx_bytes"), time.monotonic() + 1.5
        # For longer than the pause that follows any change.
        while time.monotonic() < until:
            send(*mostly_small)
        assert count(a, "tx_bytes") == before
        await_move(a, send)


def test_bulk_pays_for_a_long_run_of_small_frames(shared_lab):
    a, b = shared_lab.hosts
    exchange_as_stt(a, b, PEER)
    with connection(a, b) as send:
        await_move(a, send)
        send(*[60_000] * 50, *[1000] * 300)
        before = count(a, "tx_bytes")
        send(60_000)
        assert count(a, "tx_bytes") - before > 30_000


def test_new_flows_are_fast_from_their_first_large_frame(shared_lab):
    a, b = shared_lab.hosts
    exchange_as_stt(a, b, PEER)
    before = count(a, "fallback_packets")
    for _ in range(8):
        exchange_tcp(a, b, PEER, 100_000)
    assert count(a, "fallback_packets") == before


def test_flows_spread_over_source_ports(shared_lab):
    a, b = shared_lab.hosts
    with Capture(a, "eth0", STT_FRAMES, "out") as stt:

        def has_spread():
            exchange_tcp(a, b, PEER, 100_000)
            return len({frame[34:36] for frame in stt.frames()}) >= 8

        wait_until(has_spread)


def test_the_tunnels_device_counts_each_byte_once(shared_lab):
    a, b = shared_lab.hosts
    exchange_as_stt(a, b, PEER)

    def counters():
        sent, received = (host.ip_json("link show dev tun0")[0]["stats64"] for host in (a, b))
        return sent["tx"]["bytes"], received["rx"]["bytes"], sent["tx"]["errors"] + sent["tx"]["dropped"]

    before, as_stt = counters(), count(a, "tx_bytes")
    with BulkFlow(a, b, PEER) as flow:
        pass
    sent, received, errors = (after - old for after, old in zip(counters(), before, strict=True))
    payload = flow.chunks * 60_000
    assert count(a, "tx_bytes") - as_stt > payload / 2
    assert (payload < sent < 1.1 * payload, payload < received < 1.1 * payload, errors) == (True, True, 0)


@pytest.mark.parametrize(
    ("profile", "words"),
    [("modern", "offloads the tunnel itself"), ("wire", "does no TCP segmentation offload")],
)
def test_nothing_moves_where_stt_would_gain_nothing(shared_lab, profile, words):
    a, b = shared_lab.hosts
    shared_lab.set_profile(profile)
    wait_until(lambda: accelerator(a)["left_alone"])
    before = count(a, "tx_bytes")
    exchange_tcp(a, b, PEER, SIZE)
    assert (count(a, "tx_bytes"), programs_on(a, "tun0"), programs_on(a, "eth0")) == (before, 0, 1)
    assert f"eth0: left alone, since the NIC {words}" in a.stt("show").stdout

    # Such a host still takes STT from a peer that gains.
    PROFILES["tso"].apply(b, "eth0")
    exchange_as_stt(b, a, "10.0.0.1", hosts=[b])
    assert count(a, "tx_bytes") == before
    set_profile_beyond_nics(shared_lab, "wire")
    exchange_as_stt(a, b, PEER)


def test_a_nic_that_has_tso_only_for_ipv4(shared_lab):
    a, b = shared_lab.hosts
    a.set_offloads("eth0", {"tx-tcp6-segmentation": False})
    with another_tunnel(shared_lab, "vxlan id 7 dstport 4790", ipv6=True):
        exchange_as_stt(a, b, PEER)
        before = count(a, "tx_bytes")
        exchange_until_listed("no_nic_tso", a, a, b, "10.1.0.2")
        assert count(a, "tx_bytes") == before


def test_a_nic_that_offloads_only_tunnels_without_a_checksum(shared_lab):
    a, b = shared_lab.hosts
    shared_lab.set_profile("modern")
    shared_lab.each(lambda host: host.set_offloads("eth0", {"tx-udp_tnl-csum-segmentation": False}))
    with another_tunnel(shared_lab, "vxlan id 7 dstport 4790 noudpcsum"):
        exchange_as_stt(a, b, PEER)
        before = count(a, "tx_bytes")
        exchange_until_listed("offloaded", a, a, b, "10.1.0.2")
        assert count(a, "tx_bytes") == before


def test_segments_that_are_lost_or_overtake_each_other(make_lab, lab):
    a, b = lab.hosts
    exchange_as_stt(a, b, PEER)
    # TBF cuts TSO frames, so that the network gets single segments.
    for host in a, b:
        host.run("tc", "-batch", "-", input="qdisc add dev eth0 root tbf rate 10gbit burst 2000 limit 4mb\n")
    lab.middle.spray(a, b, "noqueue", "tbf rate 200mbit burst 3000 latency 50ms", "noqueue")
    lab.middle.set_loss(0.01)
    before = {host: count(host, "rx_bytes") for host in (a, b)}

    # Loss makes TCP's frames small, so most of any one connection may keep the real tunnel.
    def took_stt():
        exchange_tcp(a, b, PEER, SIZE)
        return all(count(host, "rx_bytes") - old > 2 * SIZE for host, old in before.items())

    wait_until(lambda: took_stt() and "reassembly_timeout" in drops(b), "whole and incomplete STT frames")
    assert [stack_counters(host)["TcpInCsumErrors"] for host in (a, b)] == [0, 0]


@pytest.mark.parametrize(
    ("settings", "offloads", "reason"),
    [
        ("vxlan id 7 dstport 4790 remcsumtx remcsumrx", {}, "remote_checksum"),
        ("vxlan id 7 dstport 4790", {"tx": False}, "no_tso"),
        ("vxlan id 7 dstport 4790", {"gro": False}, "no_gro"),
    ],
)
def test_a_device_that_cannot_be_served_keeps_the_real_tunnel(shared_lab, settings, offloads, reason):
    a, b = shared_lab.hosts
    with another_tunnel(shared_lab, settings):
        for host in shared_lab.hosts if offloads else ():
            host.set_offloads("tun1", offloads)
        for host in a, b:
            assert [(each["device"], each["reason"]) for each in accelerator(host)["left_alone"]] == [
                ("tun1", reason)
            ]
        before = count(a, "tx_bytes")
        exchange_tcp(a, b, "10.1.0.2", SIZE)
        assert (count(a, "tx_bytes"), accelerator(a)["devices"]) == (before, ["tun0"])


def test_a_peer_whose_device_cannot_be_served_gets_the_real_tunnel(lab):
    a, b = lab.hosts
    exchange_as_stt(a, b, PEER)
    b.set_offloads("tun0", {"gro": False})
    exchange_until("peer_no_device", a, b, PEER)


def test_decode_shows_the_tunnel_and_the_tenants_flow(shared_lab):
    a, b = shared_lab.hosts
    with Capture(shared_lab.middle, shared_lab.middle.port(a), "tcp dst port 7471", "in") as capture:
        exchange_as_stt(a, b, PEER, size=200_000)
    frames = json.loads(a.stt("decode", "--json", capture.path, check=False).stdout)["frames"]
    tenants = [frame for frame in frames if frame["accelerated"]["kind"] != "message"]
    assert {tuple(frame["accelerated"].values()) for frame in tenants} == {("vxlan", 4789, 42)}
    assert {(frame["inner"][:13], frame["drop"]) for frame in tenants} == {("TCP 10.0.0.1:", None)}
