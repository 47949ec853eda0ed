"""Who may send STT to a host, and to whom the host may send it."""

import socket
from ipaddress import ip_address

import pytest

from ovs_stt.protocol import TunnelInfo, encode
from tests.support import Capture, can_ping, mac_of, ping, wait_until
from tests.support.link_pair import (
    DEVICE,
    FAR,
    KEY,
    NEAR,
    VXLAN_FAR,
    connect,
    frozen,
    give_addresses,
    link,
    start_daemons,
    totals,
    vxlan_pair,
)

MARKED_FRAME = b"\xff" * 6 + b"\2\0\0\0\0\1\x88\xb6" + b"must not be delivered".ljust(50)


def send_segment(namespace, device, to_mac, source, destination, key=KEY):
    tunnel = TunnelInfo(src=ip_address(source), dst=ip_address(destination), key=key)
    (segment,) = encode(MARKED_FRAME, tunnel, frame_id=1)
    with namespace.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as raw:
        raw.sendto(segment.pack(), (device, 0x0800, 0, 0, bytes.fromhex(to_mac.replace(":", ""))))


def policy(verb, host, peer, direction, selector=""):
    source, destination = (host, peer) if direction == "out" else (peer, host)
    template = " tmpl proto esp mode transport" if verb == "add" else ""
    ends = f"src {source.address} dst {destination.address}"
    host.ip(f"xfrm policy {verb} {ends} {selector} dir {direction}{template}")


def test_the_allow_list_stops_a_sender_before_any_state_is_made(make_lab):
    lab = start_daemons(make_lab())
    a, b = lab.hosts
    connect(lab)
    b.daemon.stop()
    b.daemon.start("--allow", "203.0.113.0/24,2001:db8::/32")
    before = totals(b)
    assert not can_ping(a, FAR[0])
    assert set(totals(b) - before) - {"tx_segments"} == {"not_allowed"}
    b.daemon.stop()
    b.daemon.start("--allow", f"{a.address}/32")
    ping(a, FAR[0])


@pytest.mark.parametrize("destination", ["underlay", "gateway"])
def test_a_tenant_that_forges_the_peers_address_is_not_heard(lab, destination):
    a, b = lab.hosts
    connect(lab)
    # A routed tenant: the host has an address on its link, as it has on an underlay.
    tenant = b.add_tenant("vm0", "203.0.113.2/24", bridge=None)
    b.add_addresses("vm0", "203.0.113.1/24")
    ping(tenant, "203.0.113.1")
    target = b.address if destination == "underlay" else "203.0.113.1"
    refused = totals(b)["wrong_device"]
    with Capture(b, DEVICE, "ether proto 0x88b6") as delivered:
        send_segment(tenant, tenant.device, mac_of(b, "vm0"), a.address, target)
        wait_until(lambda: totals(b)["wrong_device"] > refused, "the refusal")
        assert delivered.frames() == []
        send_segment(a, a.underlay, mac_of(b, b.underlay), a.address, b.address)
        wait_until(lambda: delivered.frames() == [MARKED_FRAME], "the same segment from the peer itself")
    tenant.remove()


def test_a_sender_that_no_port_names_is_counted_and_not_looked_up(lab):
    a, b = lab.hosts
    connect(lab)
    before = totals(b)
    send_segment(a, a.underlay, mac_of(b), "192.0.2.3", b.address)
    wait_until(lambda: totals(b)["unknown_sender"] == before["unknown_sender"] + 1, "the refusal")
    assert totals(b)["peer_lookups"] == before["peer_lookups"]


def test_stt_inside_a_tunnel_is_not_unwrapped_again(lab):
    a, b = lab.hosts
    connect(lab)
    link(b, "add", "victim", "remote", "192.0.2.3", "key", 9)
    with Capture(b, "victim", "ether proto 0x88b6") as delivered, Capture(b, DEVICE, "tcp") as carried:
        for target in b.address, FAR[0]:
            send_segment(a, DEVICE, mac_of(b, DEVICE), "192.0.2.3", target, key=9)
        ping(a, FAR[0])
    assert len(carried.frames()) == 2
    assert delivered.frames() == []


def test_a_named_underlay_is_trusted_and_no_other_is_heard(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.connect(a, "eth1", b, "eth1")
    b.daemon.start("--underlay", "eth1")
    link(b, "add", DEVICE, "remote", a.address, "key", KEY)
    with Capture(b, DEVICE, "ether proto 0x88b6") as delivered:
        for device in "eth0", "eth1":
            send_segment(a, device, mac_of(b, device), a.address, b.address)
        wait_until(delivered.frames, "the segment on the named device")
    assert delivered.frames() == [MARKED_FRAME]


def test_a_peer_under_an_ipsec_policy_is_refused_with_the_reason(lab):
    a, b = lab.hosts
    policy("add", a, b, "out")
    try:
        refusal = a.stt("link", "add", DEVICE, "remote", b.address, "key", 1, check=False)
    finally:
        policy("delete", a, b, "out")
    assert refusal.returncode == 1
    assert "IPsec policy" in refusal.stderr
    assert DEVICE not in a.ip("link show")


@pytest.mark.parametrize("daemon", ["running", "killed"])
def test_a_policy_added_later_stops_clear_text_at_once(make_lab, daemon):
    lab = start_daemons(make_lab())
    a, b = lab.hosts
    connect(lab)
    if daemon == "killed":
        a.daemon.kill()
    policy("add", a, b, "out", "proto tcp dport 7471")
    with Capture(a, a.underlay, "tcp", "out") as wire:
        assert not can_ping(a, FAR[0], timeout=0.5)
    assert wire.frames() == []
    policy("delete", a, b, "out", "proto tcp dport 7471")
    ping(a, FAR[0])


@pytest.mark.parametrize("change", ["swap", "update"])
@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_change_that_keeps_the_number_of_policies_is_noticed_with_no_daemon(make_lab, direction, change):
    lab = make_lab()
    a, b = lab.hosts
    ends = " ".join(
        f"{end} {host.address}"
        for end, host in zip(("src", "dst"), lab.hosts[:: 1 if direction == "out" else -1], strict=True)
    )
    a.ip(f"xfrm policy add {ends} dir {direction} action allow")
    connect(start_daemons(lab))
    a.daemon.kill()
    ping(a, FAR[0])
    if change == "swap":
        policy("delete", a, b, direction)
        policy("add", a, b, direction)
    else:
        a.ip(f"xfrm policy update {ends} dir {direction} tmpl proto esp mode transport")
    with Capture(a, a.underlay, "tcp", "out") as wire:
        assert not can_ping(a, FAR[0], timeout=0.5)
    assert wire.frames() == []
    with Capture(a, DEVICE, "ether proto 0x88b6") as delivered:
        send_segment(b, b.underlay, mac_of(a), b.address, a.address)
        a.daemon.start()
    assert direction == "out" or delivered.frames() == []


def test_an_inbound_policy_refuses_clear_text_and_other_policies_do_not_matter(lab):
    a, b = lab.hosts
    connect(lab)
    try:
        for selector in "proto udp", "proto tcp dport 22", "proto tcp sport 22":
            policy("add", b, a, "out", selector)
        ping(a, FAR[0])
        policy("add", b, a, "in")
        wait_until(lambda: not can_ping(a, FAR[0], timeout=0.3), "the refusal")
        assert totals(b)["ipsec_policy"] > 0
    finally:
        b.ip("xfrm policy flush")
    ping(a, FAR[0])


@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_default_policy_that_blocks_stops_stt_as_it_stops_vxlan(lab, direction):
    a, _ = lab.hosts
    connect(lab)
    with vxlan_pair(lab):
        ping(a, VXLAN_FAR)
        try:
            # The tenant's own packets need a policy too.
            for network in "198.51.100.0/24", "203.0.113.0/24":
                a.ip(f"xfrm policy add src {network} dst {network} dir {direction} action allow")
            ping(a, FAR[0])
            with frozen(a.daemon):
                a.ip(f"xfrm policy setdefault {direction} block")
                assert not can_ping(a, VXLAN_FAR, timeout=0.2)
                assert not can_ping(a, FAR[0], timeout=0.2)
            refused = totals(a)["ipsec_policy"]
            assert not can_ping(a, FAR[0], timeout=0.3)
            assert totals(a)["ipsec_policy"] > refused
            a.ip(f"xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0 proto tcp dir {direction} action allow")
            ping(a, FAR[0])
        finally:
            a.ip(f"xfrm policy setdefault {direction} accept", "xfrm policy flush")


def test_a_taken_tcp_port_fails_the_new_device_alone(lab):
    a, b = lab.hosts
    with a.socket() as other:
        other.bind(("", 7500))
        other.listen()
        refusal = a.stt("link", "add", DEVICE, "remote", b.address, "key", 1, "dstport", 7500, check=False)
        assert "cannot take TCP port 7500" in refusal.stderr
        with b.socket() as client:
            client.connect((a.address, 7500))
    for host, peer, addresses in (a, b, NEAR), (b, a, FAR):
        link(host, "add", DEVICE, "remote", peer.address, "key", 1, "dstport", 7501)
        give_addresses(host, DEVICE, addresses)
    ping(a, FAR[0])


def test_real_vxlan_to_a_backing_devices_udp_port_is_not_taken_for_stt(lab):
    a, b = lab.hosts
    link(b, "add", "flow0", "external")
    udp_port = b.ip_json("-d link show flow0")[0]["linkinfo"]["info_data"]["port"]
    before = totals(b)
    with a.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(bytes.fromhex("0800000000000900") + MARKED_FRAME, (b.address, udp_port))
    wait_until(lambda: (totals(b) - before)["foreign_carrier_packet"], "the packet to be dropped")
