"""A peer gets STT only while it agrees and STT gets through."""

import socket
import time
from contextlib import closing
from ipaddress import ip_network

from ovs_stt.engine.accelerator.spec import Overlay
from ovs_stt.linux import tc
from ovs_stt.linux.netlink import Netlink
from ovs_stt.protocol import OverlayKind
from tests.engine.accelerator.hosts import DEVICE
from tests.engine.accelerator.support import Stream, carried_by, firewall, programs_on
from tests.support import Capture, exchange_all, ping, wait_until


def stream(a, b):
    return Stream(a.host, b.host, b.address)


def test_traffic_finds_a_peer_that_no_port_names(ends):
    a, b = ends
    for end in ends:
        end.route(f"ip6 dst {end.peer.address6}")
        end.accelerate(peers=[])
    with stream(a, b) as forth, stream(b, a) as back:
        for end in ends:
            end.wait_for("accelerated", end.peer.address6)
        with carried_by(a.host, "stt"), carried_by(b.host, "stt"):
            exchange_all(a.host, [a.address], b.host, [b.address])
    assert forth.lost == back.lost == []
    assert a.drops() == b.drops() == {}
    sent, received = a.view_of(b.host.address6).counters, b.view_of(a.host.address6).counters
    assert min(sent.tx_bytes, received.rx_bytes) > 100_000 > sent.fallback_bytes > 0


def test_turning_it_on_and_off_at_either_end_loses_nothing_and_leaves_nothing(ends):
    a, b = ends
    with stream(a, b) as forth, stream(b, a) as back:
        a.accelerate()
        a.wait_for("no_answer")
        b.accelerate()
        for end in ends:
            end.wait_for("accelerated")
        with carried_by(a.host, "stt"):
            forth.wait_until_flowing()

        b.accelerate("")
        assert b.status().draining
        wait_until(lambda: a.view_of().reason == "peer_off", timeout=0.5)
        with carried_by(a.host, "udp"), carried_by(b.host, "udp"):
            forth.wait_until_flowing()
        a.accelerate("")
        wait_until(lambda: not a.status().draining and not b.status().draining)
    assert forth.lost == back.lost == []
    for end in ends:
        assert (end.status().devices, end.status().peers, end.drops()) == ([], [], {})
        assert programs_on(end.host, DEVICE) == 0
        assert not end.engine.has_strays()


def test_a_firewall_that_starts_to_drop_stt_costs_under_three_seconds(accelerated):
    a, b = accelerated
    with stream(a, b) as forth:
        with firewall(a.lab.middle, a.lab.hosts, "tcp dport 7471"):
            a.wait_for("no_answer")
            forth.wait_until_flowing()
            assert 0 < forth.lost[-1] - forth.lost[0] < 3
        a.wait_for("accelerated")


def test_one_blocked_path_among_several_is_not_hidden_by_the_others(accelerated):
    a, b = accelerated
    with firewall(a.lab.middle, [a.host], "tcp sport & 1 == 1 tcp dport 7471"):
        a.wait_for("no_answer")
        with carried_by(a.host, "udp"):
            ping(a.host, b.address)


def test_a_path_that_loses_full_size_segments_is_not_used(ends):
    a, b = ends
    with firewall(a.lab.middle, a.lab.hosts, "ip length 1500"):
        for end in ends:
            end.accelerate()
        a.wait_for("too_big")
        with carried_by(a.host, "udp"):
            ping(a.host, b.address)


def test_each_refusal_has_its_reason(accelerated):
    a, b = accelerated
    b.accelerate("192.0.2.128/25")
    b.wait_for("off")
    a.wait_for("peer_off")
    b.accelerate(overlay=Overlay(OverlayKind.VXLAN, 4790))
    a.wait_for("peer_no_device")
    a.accelerate(peers=["203.0.113.1", "192.0.2.1"])
    a.wait_for("not_listed", "203.0.113.1")
    a.wait_for("no_route", "192.0.2.1")
    a.stop()
    a.start(allow=[ip_network("192.0.2.128/25")])
    a.accelerate()
    a.wait_for("not_allowed")


def test_traffic_returns_to_the_real_tunnel_while_a_daemon_is_down_or_stuck(accelerated):
    a, b = accelerated
    with stream(a, b) as forth, stream(b, a) as back:
        b.stop()
        wait_until(lambda: a.view_of().reason == "peer_daemon_down", timeout=0.5)
        with carried_by(a.host, "udp"), carried_by(b.host, "udp"):
            forth.wait_until_flowing()
        b.start()
        b.accelerate()
        a.wait_for("accelerated")
        with b.engine._lock:
            a.wait_for("peer_daemon_down")
            with carried_by(a.host, "udp"), carried_by(b.host, "udp"):
                forth.wait_until_flowing()
    assert forth.lost == back.lost == []


def test_a_device_that_is_made_anew_or_loses_its_filters_is_taken_up_again(accelerated):
    a, b = accelerated
    b.host.ip(f"link delete {DEVICE}")
    a.wait_for("peer_no_device")
    b.add_device()
    a.wait_for("accelerated")
    with b.host.entered(), closing(Netlink()) as netlink:
        tc.detach(netlink, socket.if_nametoindex(DEVICE))
    wait_until(lambda: programs_on(b.host, DEVICE) == 2)
    for end in accelerated:
        end.wait_for("accelerated")
    with carried_by(a.host, "stt"), carried_by(b.host, "stt"):
        ping(a.host, b.address)


def test_a_thousand_idle_peers_get_no_more_questions_than_twenty(ends):
    a, b = ends
    a.host.ip(f"route add 2001:db8:1::/64 via {b.host.address6}")
    with Capture(a.host, a.host.underlay, "tcp dst port 7471", "out") as questions:
        started = time.monotonic()
        a.accelerate("2001:db8::/32", peers=[f"2001:db8:1::{n:x}" for n in range(1, 1001)])
        wait_until(lambda: len(questions.frames()) > 40)
        asked = len(questions.frames())
    assert asked <= 20 * (time.monotonic() - started + 2)
    assert len(a.status().peers) == 1000
