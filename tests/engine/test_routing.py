"""The kernel routes each flow, so tunnels follow the underlay with or without the daemon."""

import socket
import struct
import time
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path

import pytest

from ovs_stt.engine import Engine
from ovs_stt.protocol import TunnelInfo, checksum, encode
from tests.engine.test_admission import send_segment
from tests.support import Capture, can_ping, exchange_tcp, mac_of, ping, report, wait_until
from tests.support.link_pair import (
    DEVICE,
    FAR,
    KEY,
    NEAR,
    VXLAN_FAR,
    all_in_the_kernel,
    connect,
    exchange,
    give_addresses,
    link,
    path_of,
    start_daemons,
    vxlan_pair,
)
from tests.support.network import probe_frame, send_frame, stt_frames

# By IP version: each host's own address, and its address on eth0 and eth1.
ENDS = {4: ["203.0.113.1", "203.0.113.2"], 6: ["2001:db8:e::1", "2001:db8:e::2"]}
LINKS = {
    4: {"eth0": ["192.0.2.1", "192.0.2.2"], "eth1": ["203.0.113.129", "203.0.113.130"]},
    6: {"eth0": ["2001:db8::1", "2001:db8::2"], "eth1": ["2001:db8:b::1", "2001:db8:b::2"]},
}
# Its route lookup for eBPF takes no mark, and cannot skip the neighbour.
ALSO_ON_6_1 = pytest.mark.parametrize(
    "kernel", ["here", pytest.param("6.1", marks=pytest.mark.guest(only_if_marked=True))]
)


@pytest.fixture
def lab(make_lab):
    """Two hosts with two links, and an address each that belongs to neither link."""
    lab = make_lab(profile="tx-off")
    lab.connect(lab.hosts[0], "eth1", lab.hosts[1], "eth1")
    for index, host in enumerate(lab.hosts):
        host.set_offloads("eth1", {"tx": False})
        host.add_addresses("eth1", f"{LINKS[4]['eth1'][index]}/25", f"{LINKS[6]['eth1'][index]}/64")
        host.add_addresses("lo", f"{ENDS[4][index]}/32", f"{ENDS[6][index]}/128")
    return start_daemons(lab)


def route(host, version, *devices, settings="", verb="add"):
    own, other = host.number - 1, 2 - host.number
    hops = [f"via {LINKS[version][device][other]} dev {device}" for device in devices]
    way = hops[0] if len(hops) == 1 else " ".join(f"nexthop {hop}" for hop in hops)
    host.ip(f"route {verb} {ENDS[version][other]} src {ENDS[version][own]} {settings} {way}")


def connect_with_a_spare_link(lab, version):
    for host in lab.hosts:
        route(host, version, "eth0", settings="metric 10")
        route(host, version, "eth1", settings="metric 20")
    for host in lab.hosts:
        own, other = ENDS[version][:: 1 if host.number == 1 else -1]
        link(host, "add", DEVICE, "remote", other, "local", own, "key", KEY)
        give_addresses(host, DEVICE, NEAR if host.number == 1 else FAR)
    ping(lab.hosts[0], FAR[0])


def link_in_use(host):
    with Capture(host, "eth0", "tcp", "out") as first, Capture(host, "eth1", "tcp", "out") as second:
        host.run("ping", "-c", 1, "-W", 10, "-m", 5, FAR[0])
    # The host's own IPv6 traffic has no mark.
    return [
        device
        for device, capture in {"eth0": first, "eth1": second}.items()
        if any(sent.frame[23] == socket.IPPROTO_ICMP for sent in stt_frames(capture))
    ]


@ALSO_ON_6_1
def test_a_failover_and_a_smaller_mtu_need_no_daemon(lab, kernel):
    a, b = lab.hosts
    connect_with_a_spare_link(lab, 4)
    lab.each(lambda host: host.daemon.kill())
    lab.each(lambda host: host.ip("link set eth0 down"))
    exchange_tcp(a, b, FAR[0], 100_000)
    lab.each(lambda host: host.ip("link set eth1 mtu 1300"))
    ping(a, FAR[0], size=1472)
    exchange_tcp(a, b, FAR[0], 100_000)


@pytest.mark.parametrize("version", [4, 6])
def test_one_side_fails_over_alone_with_no_daemon(lab, version):
    a, b = lab.hosts
    connect_with_a_spare_link(lab, version)
    lab.each(lambda host: host.daemon.kill())
    route(a, version, "eth0", settings="metric 10", verb="delete")
    wait_until(lambda: link_in_use(a) == ["eth1"], "the other link")
    exchange(a, b)


def test_a_route_that_comes_while_the_daemons_are_down_is_used(lab):
    a, b = lab.hosts
    lab.each(lambda host: route(host, 4, "eth0"))
    connect(lab, ENDS[4][::-1])
    lab.each(lambda host: route(host, 4, "eth0", verb="delete"))
    assert "no route" in path_of(a)["problem"]
    lab.each(lambda host: host.daemon.kill())
    lab.each(lambda host: route(host, 4, "eth1"))
    ping(a, FAR[0])
    exchange(a, b)


@pytest.mark.parametrize("version", [4, 6])
def test_forty_connections_use_both_equal_cost_links_and_each_keeps_to_one(lab, version):
    a, b = lab.hosts
    for host in lab.hosts:
        host.sysctl({f"net.ipv{version}.fib_multipath_hash_policy": 1})
        route(host, version, "eth0", "eth1")
    connect(lab, ENDS[version][::-1])
    with (
        Capture(a, "eth0", "tcp", "out") as first,
        Capture(a, "eth1", "tcp", "out") as second,
        all_in_the_kernel(a, b),
    ):
        for _ in range(40):
            exchange_tcp(a, b, FAR[0], 20_000)
    # Up to the FIN: what a closed socket still sends has another hash.
    ports = [
        {sent.frame[34:38] for sent in stt_frames(capture) if sent.frame[23] == 6 and len(sent.frame) > 200}
        for capture in (first, second)
    ]
    assert len(ports[0]) + len(ports[1]) == len(ports[0] | ports[1]) == 40
    assert min(map(len, ports)) >= 5


@ALSO_ON_6_1
def test_rules_select_by_mark_source_lo_and_port(lab, kernel):
    a, _ = lab.hosts
    connect_with_a_spare_link(lab, 4)
    route(a, 4, "eth1", settings="table 7")
    for selector in "fwmark 5", f"from {ENDS[4][0]}", "iif lo", "ipproto tcp dport 7471":
        for verb, device in ("add", "eth1"), ("delete", "eth0"):
            a.ip(f"rule {verb} {selector} table 7")
            wait_until(lambda: link_in_use(a) == [device], f"{device} after {verb} {selector}")  # noqa: B023
            # The port's own path has no mark.
            assert path_of(a)["device"] == ("eth0" if selector == "fwmark 5" else device)


@pytest.mark.parametrize("version", [4, 6])
def test_a_tunnel_stops_with_its_local_address_and_takes_no_default_route(lab, version):
    a, _ = lab.hosts
    a.ip(f"route add default via {LINKS[version]['eth0'][1]}")
    own, other = LINKS[version]["eth1"]
    link(a, "add", DEVICE, "remote", other, "local", own, "key", KEY)
    give_addresses(a, DEVICE, NEAR)
    a.daemon.kill()
    a.ip("link delete eth1")
    with Capture(a, "eth0", "tcp", "out") as wire:
        assert not can_ping(a, FAR[0], timeout=0.3)
        send_frame(a, probe_frame("secret"), DEVICE)
    assert wire.frames() == []


def test_a_write_to_all_forwarding_is_survived_and_mended(lab):
    a, _ = lab.hosts
    connect(lab)
    a.daemon.kill()
    for value in 1, 0:
        a.sysctl({"net.ipv4.conf.all.forwarding": value})
    exchange(*lab.hosts)
    a.daemon.start()
    for value in 1, 0:
        a.sysctl({"net.ipv4.conf.all.forwarding": value})
    wait_until(lambda: int(a.run("cat", "/proc/sys/net/ipv4/conf/lo/forwarding").stdout), "the setting")


@pytest.mark.kernel_datapath
@ALSO_ON_6_1
def test_the_host_keeps_its_announced_default_route_and_gets_its_settings_back(make_lab, kernel):
    a, b = make_lab().hosts
    wait_until(lambda: b.ip_json("-6 address show scope link"), "the router's link-local address")
    with b.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as router, b.entered():
        router.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        advertisement = struct.pack("!BBHBBHII", 134, 0, 0, 64, 0, 1800, 0, 0)
        everybody = "ff02::1", 0, 0, socket.if_nametoindex("eth0")
        wait_until(
            lambda: router.sendto(advertisement, everybody) and a.ip_json("-6 route show default"), "it"
        )

    def settings():
        folder = Path("/proc/sys/net")
        return {
            path: path.read_text()
            for name in ("forwarding", "accept_ra")
            for path in folder.glob(f"*/conf/[el]*/{name}")
        }

    with a.entered():
        before = settings()
        with closing(Engine.start()):
            assert {path.parts[-2:] for path, _ in settings().items() - before.items()} == {
                ("lo", "forwarding")
            }
        assert settings() == before
    assert a.ip_json("-6 route show default")


def test_a_host_with_nine_thousand_addresses(lab):
    a, b = lab.hosts
    connect(lab)
    a.ip("link add services type bridge")
    a.ip(*(f"address add 10.96.{number // 250}.{number % 250}/32 dev services" for number in range(9000)))
    for host, peer in (a, b), (b, a):
        host.ip(f"route add {peer.address} via {LINKS[4]['eth1'][peer.number - 1]} src {host.address}")
    wait_until(lambda: path_of(a)["device"] == "eth1", "the new route")
    a.daemon.restart()
    assert report(a)["faults"] == []
    exchange(a, b)


def too_big(host, peer, mtu, *, source_port=0xC123, length=1500, damage=0):
    """A router's report to `host` about a segment for `peer`."""
    tunnel = TunnelInfo(src=ip_address(host.address), dst=ip_address(peer.address), key=KEY)
    quote = bytearray(encode(bytes(3000), tunnel, frame_id=1)[0].pack()[:40])
    quote[2:4], quote[20:22] = length.to_bytes(2), source_port.to_bytes(2)
    message = bytearray(struct.pack("!BBHHH", 3, 4, 0, 0, mtu) + quote)
    message[2:4] = (checksum(message) ^ damage).to_bytes(2)
    return bytes(message)


def test_only_a_report_that_fits_a_segment_and_comes_the_peers_way_lowers_the_mtu(lab):
    a, b = lab.hosts
    connect(lab)
    tenant = a.add_tenant("vm0", "10.0.0.2/24", bridge=None)
    a.add_addresses("vm0", "10.0.0.1/24")
    tenant.ip("route add default via 10.0.0.1", f"neighbour add 10.0.0.1 lladdr {mac_of(a, 'vm0')} dev eth0")
    reports = [
        (tenant, too_big(a, b, 600)),
        (b, too_big(a, b, 700, damage=1)),
        (b, too_big(a, b, 800, source_port=80)),
        (b, too_big(a, b, 900, length=900)),
        (b, too_big(a, b, 1400)),
    ]
    for sender, message in reports:
        with sender.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as raw:
            raw.sendto(message, (a.address, 0))
    assert wait_until(lambda: (mtu := path_of(a)["mtu"]) < 1500 and mtu, "the true report") == 1400


@pytest.mark.parametrize("daemon", ["running", "killed"])
def test_stt_leaves_by_no_device_but_the_named_ones(lab, daemon):
    a, b = lab.hosts
    a.ip(f"route add default via {b.address}")
    a.daemon.stop()
    a.daemon.start("--underlay", "eth1")
    # The source is on lo, and so outlasts the device.
    route(a, 4, "eth1")
    route(b, 4, "eth1")
    connect(lab, ENDS[4][::-1])
    if daemon == "killed":
        a.daemon.kill()
    with Capture(a, "eth0", "tcp", "out") as wire:
        a.ip("link set eth1 down")
        assert not can_ping(a, FAR[0], timeout=0.3)
        a.ip("link set eth1 up")
        route(a, 4, "eth1")
        ping(a, FAR[0])
        a.ip("link delete eth1")
        assert not can_ping(a, FAR[0], timeout=0.3)
        if daemon == "killed":
            a.daemon.start("--underlay", "eth1")
        assert (path_of(a)["problem_code"], path_of(a)["device"]) == ("not_underlay", "eth0")
        assert report(a)["drops"]["not_underlay"] > 0
    assert wire.frames() == []


def test_a_side_link_is_not_heard_for_long_after_its_route_has_gone(lab):
    a, b = lab.hosts
    connect_with_a_spare_link(lab, 4)
    b.daemon.restart()

    def is_heard(device):
        with Capture(b, DEVICE, "ether proto 0x88b6") as delivered:
            send_segment(a, device, mac_of(b, device), *ENDS[4])
            ping(a, FAR[0])
        return bool(delivered.frames())

    assert is_heard("eth1")
    route(b, 4, "eth1", settings="metric 20", verb="delete")
    deleted = time.monotonic()
    wait_until(lambda: not is_heard("eth1"), "the refusal")
    assert time.monotonic() - deleted > 2
    assert is_heard("eth0")
    assert report(b)["drops"]["wrong_device"] > 0


@pytest.mark.parametrize("firewall", ["none", "open"])
def test_a_failover_to_an_uplink_with_no_address_needs_no_daemon(lab, firewall):
    a, b = lab.hosts
    for host in lab.hosts:
        host.ip("address flush dev eth1")
        route(host, 4, "eth0")
        if firewall == "open":
            host.run("iptables", "-A", "INPUT", "-p", "tcp", "--dport", 7471, "-j", "ACCEPT")
    for host in lab.hosts:
        own, other = ENDS[4][:: 1 if host.number == 1 else -1]
        host.ip(f"link add vx0 type vxlan id 1 local {own} remote {other} dstport 4789")
        host.add_addresses("vx0", f"10.0.0.{host.number}/24")
    connect(lab, ENDS[4][::-1])
    assert report(a)["underlays"] == ["eth0"]
    lab.each(lambda host: host.daemon.stop())
    for host in lab.hosts:
        own, other = ENDS[4][:: 1 if host.number == 1 else -1]
        host.ip("link set eth0 down", f"route add {other} dev eth1 src {own}")
    ping(a, "10.0.0.2")
    ping(a, FAR[0])
    exchange_tcp(a, b, FAR[0], 100_000)


def test_only_our_own_devices_and_tunnels_that_lead_to_no_peer_are_no_underlays(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    a.ip("link set eth0 down", "link set eth0 name up_sys", "link set up_sys up")
    with vxlan_pair(lab):
        connect(start_daemons(lab))
        link(a, "add", "flow0", "external")
        assert report(a)["underlays"] == ["up_sys"]
        with Capture(a, "flow0", "ether proto 0x88b6") as delivered:
            send_segment(b, "vx0", mac_of(a, "vx0"), VXLAN_FAR, "203.0.113.1", key=7)
            ping(b, "203.0.113.1")
            send_segment(b, "eth0", mac_of(a, "up_sys"), b.address, a.address, key=7)
            wait_until(delivered.frames, "the segment from the underlay")
        assert len(delivered.frames()) == 1
        assert [peer["remote"] for peer in report(a)["peers"]] == [b.address]
