"""The engine follows the host's devices, addresses, routes and MTUs."""

import json

import pytest

from tests.support import Capture, can_ping, exchange_tcp, exchange_udp, ping, report, wait_until
from tests.support.link_pair import (
    DEVICE,
    FAR,
    NEAR,
    add_devices,
    connect,
    exchange,
    give_addresses,
    link,
    path_of,
    remove_programs,
    start_daemons,
    totals,
)

ENDS = "203.0.113.1", "203.0.113.2"


@pytest.fixture
def lab(make_lab):
    return start_daemons(make_lab(profile="tx-off"))


def second_link(lab):
    a, b = lab.hosts
    lab.connect(a, "eth1", b, "eth1")
    for host in lab.hosts:
        host.add_addresses("eth1", f"203.0.113.{128 + host.number}/25")


def filters(host, device):
    shown = json.loads(host.run("tc", "-json", "filter", "show", "dev", device, "ingress").stdout)
    return [(each["pref"], each["kind"]) for each in shown if "options" in each]


def test_an_underlay_appears_is_renamed_and_vanishes(lab):
    a, b = lab.hosts
    add_devices(lab, ["203.0.113.130", "203.0.113.129"])
    give_addresses(a, DEVICE, NEAR)
    give_addresses(b, DEVICE, FAR)
    assert "no route" in path_of(a)["problem"]
    assert not can_ping(a, FAR[0], timeout=0.3)
    assert totals(a)["no_route"] > 0

    second_link(lab)
    ping(a, FAR[0])
    a.ip("link set eth1 down", "link set eth1 name uplink", "link set uplink up")
    ping(a, FAR[0])
    assert path_of(a)["device"] == "uplink"

    a.ip("link delete uplink")
    assert "no route" in path_of(a)["problem"]
    second_link(lab)
    ping(a, FAR[0])


def test_a_route_moves_on_one_host_only(lab):
    a, b = lab.hosts
    second_link(lab)
    for host, peer in (a, b), (b, a):
        own, other = ENDS[host.number - 1], ENDS[peer.number - 1]
        host.ip(f"address add {own}/32 dev lo", f"route add {other} via {peer.address} src {own}")
    b.ip(f"route add {ENDS[0]} via 203.0.113.129 metric 100")
    connect(lab, ENDS[::-1])
    a.ip(f"route replace {ENDS[1]} via 203.0.113.130 src {ENDS[0]}")
    wait_until(lambda: path_of(a)["device"] == "eth1", "the new route")
    with Capture(a, "eth1", "tcp", "out") as new, Capture(a, "eth0", "tcp", "out") as old:
        exchange(a, b)
    assert new.frames()
    assert old.frames() == []


def test_the_hosts_address_and_its_neighbours_change(lab):
    a, b = lab.hosts
    connect(lab)
    b.ip("link set eth0 address 02:00:00:00:00:42")
    a.ip("neighbour flush dev eth0")
    ping(a, FAR[0])

    a.ip(f"address delete {a.address}/24 dev eth0", "address add 192.0.2.77/24 dev eth0")
    link(b, "del", DEVICE)
    link(b, "add", DEVICE, "remote", "192.0.2.77", "key", report(a)["ports"][0]["in_key"])
    give_addresses(b, DEVICE, FAR)
    ping(b, NEAR[0])
    assert path_of(a)["local"] == "192.0.2.77"


def test_the_links_or_the_routes_mtu_changes(lab):
    a, b = lab.hosts
    connect(lab)
    b.ip("link set eth0 mtu 1300")
    for change, mtu in ("link set eth0 mtu 1300", 1300), (f"route add {b.address} dev eth0 mtu 900", 900):
        a.ip(change)
        wait_until(lambda: path_of(a)["mtu"] == mtu, "the new MTU")  # noqa: B023
        with Capture(a, "eth0", "tcp", "out") as wire:
            exchange(a, b)
        assert max(map(len, wire.frames())) == 14 + mtu


@pytest.mark.parametrize("version", [4, 6])
def test_a_router_reports_a_smaller_mtu(lab, version):
    a, b = lab.hosts
    router = lab.add_namespace("router")
    router.sysctl({"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1})
    ends = []
    for host in a, b:
        network = f"203.0.113.{64 * host.number}" if version == 4 else f"2001:db8:a{host.number}::0"
        own, gateway = (network[:-1] + str(int(network[-1]) + step) for step in (1, 0))
        length = 31 if version == 4 else 64
        gateway = gateway if version == 4 else network + "2"
        lab.connect(host, "eth1", router, host.name)
        host.add_addresses("eth1", f"{own}/{length}")
        router.add_addresses(host.name, f"{gateway}/{length}")
        host.ip(f"route add {'203.0.113.0/24' if version == 4 else '2001:db8::/32'} via {gateway}")
        host.set_offloads("eth1", {"tx": False})
        ends.append(own)
    router.ip("link set dev b mtu 1300")
    b.ip("link set eth1 mtu 1300")
    connect(lab, ends[::-1])
    assert path_of(a)["mtu"] == 1500
    exchange_tcp(a, b, FAR[0])
    assert path_of(a)["mtu"] == 1300
    exchange_udp(a, b, FAR[0])


@pytest.mark.parametrize("profile", ["tso", "wire"])
def test_the_address_moves_to_a_linux_bridge(lab, profile):
    lab.set_profile(profile)
    connect(lab)
    for host in lab.hosts:
        host.ip(
            "link add br0 up type bridge",
            "address flush dev eth0",
            "link set eth0 master br0",
            f"address add {host.address}/24 dev br0",
        )
    exchange(*lab.hosts)
    assert report(lab.hosts[0])["underlays"] == ["br0"]


def test_the_address_is_on_an_ovs_bridge(lab):
    def move(host):
        host.switch.start()
        host.switch.add_bridge("br-phy")
        host.ip("address flush dev eth0")
        # Otherwise the host's stack would answer on the switch's port too.
        host.ip("link set eth0 arp off")
        host.switch.add_port("br-phy", "eth0")
        host.add_addresses("br-phy", f"{host.address}/24")

    lab.each(move)
    connect(lab)
    exchange(*lab.hosts)
    assert path_of(lab.hosts[0])["device"] == "br-phy"


def test_an_underlay_bridged_into_its_own_tunnel_makes_no_storm(lab):
    a, b = lab.hosts
    connect(lab)
    a.ip(
        "link add br0 up type bridge ageing_time 0",
        "address flush dev eth0",
        *(f"link set {port} master br0" for port in ("eth0", DEVICE)),
        f"address add {a.address}/24 dev br0",
    )
    ping(a, b.address)
    wait_until(lambda: totals(a)["routing_loop"], "a looped segment")
    assert totals(a)["tx_segments"] < 1000


@pytest.mark.parametrize("qdisc", ["clsact", "ingress"])
def test_other_programs_filters_keep_working_and_stay(make_lab, qdisc):
    lab = make_lab()
    a, b = lab.hosts
    lab.connect(b, "mirror", b, "tap")
    b.run("tc", "qdisc", "add", "dev", "eth0", qdisc)
    # It matches everything and ends the search, so the engine has to get ahead of it.
    mirror = "protocol ip pref 10 u32 match u32 0 0 action mirred egress mirror dev mirror pass"
    b.run("tc", "filter", "add", "dev", "eth0", "ingress", *mirror.split())
    theirs = filters(b, "eth0")
    connect(start_daemons(lab))
    with Capture(b, "tap", "icmp") as mirrored:
        ping(a, b.address)
    assert mirrored.frames()

    link(b, "del", DEVICE)
    b.daemon.stop()
    assert filters(b, "eth0") == theirs


def test_what_someone_removes_is_put_back(lab):
    a, b = lab.hosts
    connect(lab)
    remove_programs(b, "eth0")
    b.run("tc", "qdisc", "del", "dev", "stt0_sys", "ingress")
    b.ip("link delete stt_exit_sys", "link delete stt_tso_sys")
    exchange(a, b)


def test_a_packets_mark_steers_it_once_a_rule_asks_for_that(lab):
    a, b = lab.hosts
    second_link(lab)
    b.ip("route add 192.0.2.0/24 via 203.0.113.129 metric 100")
    connect(lab)

    def send_marked():
        with Capture(a, "eth1", "tcp", "out") as detour:
            a.run("ping", "-c", 1, "-W", 10, "-m", 0x105, FAR[0])
        return detour.frames()

    assert send_marked() == []
    assert totals(a)["peer_lookups"] == 0
    a.ip(f"route add {b.address} via 203.0.113.130 src {a.address} table 7", "rule add fwmark 5/0xff table 7")
    wait_until(send_marked, "the marked packet on the other link")
