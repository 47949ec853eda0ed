"""Nothing is weakened: not IPsec, not routing, and not the parting of tenants."""

import socket
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_address

import pytest

from ovs_stt.engine.spec import Device, PortSpec
from ovs_stt.protocol import Marking, OverlayKind, TunnelInfo, encode
from tests.engine.accelerator.hosts import DEVICE, VNI
from tests.engine.accelerator.support import carried_by
from tests.support import Capture, can_ping, ping, wait_until

VXLAN = Marking(OverlayKind.VXLAN, 4789)
FRAME = bytes.fromhex("020000000001 020000000002 88b5")


def send(sender, marking, payload, key=VNI, reverse=False):
    """A frame of our own making, to the other host."""
    addresses = {"src": ip_address(sender.host.address), "dst": ip_address(sender.peer.address)}
    segments = encode(
        FRAME + payload.ljust(60), TunnelInfo(**addresses, key=key, marking=marking), frame_id=len(payload)
    )
    with sender.host.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for segment in segments[::-1] if reverse else segments:
            raw.sendto(segment.pack(), (sender.peer.address, 0))


def arrivals(host, device):
    return Capture(host, device, "ether proto 0x88b5", "in")


def payloads(capture):
    return [frame[len(FRAME) :].strip() for frame in capture.frames()]


@contextmanager
def refusing(end, reason):
    before = end.drops().get(reason, 0)
    with arrivals(end.host, DEVICE) as capture:
        yield
        wait_until(lambda: end.drops().get(reason, 0) > before, f"a drop for {reason}")
    assert payloads(capture) == []


def test_a_frame_reaches_only_the_kind_of_port_that_it_was_sent_from(accelerated):
    a, b = accelerated
    with b.host.entered():
        b.engine.set_port(PortSpec("stt0", "link", Device("stt0"), ip_address(a.host.address), in_key=VNI))
    for marking in replace(VXLAN, kind=OverlayKind.GENEVE), replace(VXLAN, udp_port=4790):
        with arrivals(b.host, "stt0") as plain, refusing(b, "not_accelerated"):
            send(a, marking, b"stray")
        assert payloads(plain) == []
    with refusing(b, "malformed_frame"):
        send(a, VXLAN, b"too wide", key=VNI | 1 << 24)

    long = b"x" * 20_000
    b.host.ip(f"link set {DEVICE} mtu 30000")
    with arrivals(b.host, "stt0") as plain, arrivals(b.host, DEVICE) as overlay:
        send(a, VXLAN, b"vxlan")
        send(a, VXLAN, long, reverse=True)
        send(a, None, b"plain")
        wait_until(lambda: len(overlay.frames()) + len(plain.frames()) >= 3)
    assert (payloads(plain), payloads(overlay)) == ([b"plain"], [b"vxlan", long])


def test_frames_are_taken_only_from_the_listed_networks(accelerated):
    a, b = accelerated
    b.accelerate("192.0.2.128/25,::/0")
    a.wait_for("peer_not_listed")
    with refusing(b, "not_accelerated"):
        send(a, VXLAN, b"unlisted")


@pytest.mark.parametrize(
    "policy", ["dst 192.0.2.1 proto udp dport 4789 dir out", "src 192.0.2.0/28 proto udp dport 4789 dir in"]
)
def test_an_ipsec_policy_on_the_udp_port_ends_stt_at_once_even_with_no_daemon(accelerated, policy):
    a, b = accelerated
    with b.engine._lock, arrivals(b.host, DEVICE) as taken:
        b.host.ip(f"xfrm policy add {policy} tmpl proto esp mode transport")
        with Capture(b.host, b.host.underlay, "tcp and tcp[23] != 4", "out") as sent:
            send(a, VXLAN, b"clear text")
            assert not can_ping(b.host, a.address)
    assert (sent.frames(), payloads(taken)) == ([], [])
    b.wait_for("ipsec")
    a.wait_for("peer_ipsec")
    with refusing(b, "ipsec_policy"):
        send(a, VXLAN, b"clear text")

    b.host.ip("xfrm policy flush")
    a.wait_for("accelerated")


def test_a_policy_that_came_while_the_daemon_was_down_binds_the_next_from_its_start(accelerated):
    a, b = accelerated
    b.stop()
    b.host.ip("xfrm policy add proto udp dport 4789 dir in tmpl proto esp mode transport")
    b.start()
    with refusing(b, "ipsec_policy"):
        send(a, VXLAN, b"clear text")


def test_a_peer_that_is_meant_to_get_ipsec_gets_no_stt_before_the_policy_is_there(accelerated):
    a, b = accelerated
    a.accelerate(encrypted=[b.host.address])
    with carried_by(a.host, "udp"):
        ping(a.host, b.address)
    with refusing(a, "ipsec_policy"):
        send(b, VXLAN, b"clear text")


def test_a_rule_that_routes_the_udp_port_elsewhere_is_not_passed_by(accelerated):
    a, b = accelerated
    b.lab.connect(b.host, "secure", b.lab.add_namespace("gateway"), "eth0")
    b.host.ip("route add default dev secure table 7", "rule add ipproto udp dport 4789 lookup 7")
    b.wait_for("other_route")
    a.wait_for("peer_other_route")
    with refusing(b, "wrong_device"):
        send(a, VXLAN, b"by the wrong way")
