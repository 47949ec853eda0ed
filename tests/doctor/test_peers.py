"""The way to each peer."""

from unittest import mock

import pytest

from ovs_stt.daemon.client import call
from ovs_stt.doctor import peers
from tests.doctor.helpers import apply_fix, doctor, only, pinging, problems, route_through
from tests.support import can_ping, exchange_tcp, mac_of, ping, wait_until
from tests.support.commands import add_tunnel

_DROP_PROBES = """table ip probes {
    chain through { type filter hook forward priority 0; tcp sequence 0x00400040 drop; }
}
"""


def test_more_peers_than_are_probed(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start())
    addresses = [f"192.0.2.{number}" for number in range(100, 117)]
    b.add_addresses("eth0", *(f"{peer}/24" for peer in addresses))
    # Or its device would announce itself from an address that no port names.
    b.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    call(b.rundir, "stt/link-add", "stt1", "remote", a.address, "key", "1")
    for number, peer in enumerate(addresses):
        call(a.rundir, "stt/link-add", f"stt{number}", "remote", peer, "key", "1")
    finding = only("not_probed", a)
    assert "16 of 17 peers" in finding["message"]
    apply_fix(a, finding, PEER=addresses[-1])


def test_a_probe_that_the_hosts_own_firewall_refuses(tunnel):
    a, _ = tunnel
    chain = "chain output { type filter hook output priority 0; tcp dport 7471 drop; }"
    a.run("nft", "-f", "-", input=f"table inet filter {{ {chain}; }}\n")
    ping(a, "198.51.100.2")
    apply_fix(a, only("not_probed", a))


def test_no_route(tunnel):
    a, b = tunnel
    finding = only("no_route", a, "203.0.113.9")
    apply_fix(a, finding, GATEWAY=b.address)
    only("peer_unreachable", a, "203.0.113.9")


def test_no_carrier(tunnel):
    a, b = tunnel
    b.ip("link set eth0 down")
    wait_until(lambda: not a.daemon.show()["ports"][0]["path"]["carrier_up"], "the carrier to go")
    only("no_carrier", a)
    b.add_addresses("eth0", f"{b.address6}/64")
    ping(a, "198.51.100.2")


def test_a_peer_without_a_port(tunnel):
    a, b = tunnel
    a.stt("link", "add", "lonely", "remote", b.address, "key", "5", "dstport", "7500")
    apply_fix(b, only("peer_not_listening", a), NAME="lonely", KEY="5")


def test_ipsec_policy(tunnel):
    a, b = tunnel
    a.ip(f"xfrm policy add dst {b.address} dir out priority 10 tmpl proto esp mode transport")
    apply_fix(a, wait_until(lambda: doctor(a).get("ipsec_policy"), "the finding"))
    ping(a, "198.51.100.2")
    a.ip("xfrm policy flush")


def test_mtu_mismatch_from_both_ends(tunnel):
    a, b = tunnel
    # IPv6 probes are answered only while a port names the sender.
    for host, peer in ((a, b), (b, a)):
        host.stt("link", "add", "stt6", "remote", peer.address6, "key", "6")
    b.ip("link set eth0 mtu 1400")
    for address in (a.address, a.address6):
        assert f"{address} sends longer packets" in only("path_mtu", b, address)["message"]
    finding = only("path_mtu", a, b.address)
    assert "packets of 1400 bytes pass, but those of 1500 vanish" in finding["message"]
    apply_fix(a, finding)
    exchange_tcp(a, b, "198.51.100.2", 100_000)


@pytest.mark.parametrize("family", [4, 6])
def test_a_stateful_firewall(make_lab, family):
    lab = make_lab()
    a, b = lab.hosts
    firewall, (near, far) = route_through(lab, family)
    iptables = "iptables" if family == 4 else "ip6tables"
    firewall.run(iptables, "-A", "FORWARD", "-m", "conntrack", "--ctstate", "INVALID", "-j", "DROP")
    firewall.sysctl({"net.netfilter.nf_conntrack_tcp_loose": 0})
    lab.each(lambda host: host.daemon.start())
    add_tunnel(a, b, addresses=(near, far))
    ping(a, far)
    assert not can_ping(a, "198.51.100.2")

    apply_fix(firewall, only("stateful_firewall", a, far))
    ping(a, "198.51.100.2")
    assert doctor(a, far) == {}

    # A smaller MTU is no problem where the path says so.
    firewall.ip("link set to-b mtu 1400")
    b.ip("link set eth0 mtu 1400")
    assert doctor(a, far) == {}


def test_the_peers_own_firewall_is_not_blamed(tunnel):
    a, b = tunnel
    rule = ["INPUT", "-p", "tcp", "!", "--syn", "-j", "DROP"]
    for host in tunnel:
        host.run("iptables", "-A", *rule)
    try:
        ping(a, "198.51.100.2")
        assert doctor(a) == doctor(b) == {}
    finally:
        for host in tunnel:
            host.run("iptables", "-D", *rule)


def test_the_hosts_own_firewall_refuses_a_peer(tunnel):
    a, b = tunnel
    a.run("iptables", "-A", "INPUT", "-p", "tcp", "--dport", 7471, "-j", "DROP")
    try:
        wait_until(lambda: not can_ping(b, "198.51.100.1", timeout=0.3), "the refusal")
        finding = only("firewall_refused", a)
        assert (finding["level"], finding["peer"]) == ("error", b.address)
        apply_fix(a, finding)
        ping(b, "198.51.100.1")
    finally:
        a.run("iptables", "-F", "INPUT")


def test_a_router_starts_to_drop_stt(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    router, addresses = route_through(lab)
    lab.each(lambda host: host.daemon.start())
    add_tunnel(a, b, addresses=addresses)
    ping(a, "198.51.100.2")

    # To us, that is a peer with Open vSwitch's old module. Only probes have this sequence number.
    router.run("nft", "-f", "-", input=_DROP_PROBES)
    with pinging(a, "198.51.100.2"):
        assert only("peer_silent", a)["level"] == "note"

    router.run("iptables", "-A", "FORWARD", "-p", "tcp", "--dport", "7471", "-j", "DROP")
    assert not can_ping(a, "198.51.100.2")
    finding = only("peer_silent", a)
    assert finding["level"] == "error"
    apply_fix(router, finding)
    ping(a, "198.51.100.2")
    assert problems(a) == {}


def test_a_peer_that_flows_no_longer_name(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    for host in lab.hosts:
        host.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    lab.each(lambda host: host.daemon.start("--allow", "192.0.2.0/24"))
    a.stt("link", "add", "stt1", "external")
    b.stt("link", "add", "stt1", "remote", a.address, "key", 5)
    for host, peer in ((a, b), (b, a)):
        host.add_addresses("stt1", f"198.51.100.{host.number}/24")
        host.ip(f"neighbour add 198.51.100.{peer.number} lladdr {mac_of(peer, 'stt1')} dev stt1")
    a.ip("route add 198.51.100.2 encap ip id 5 dst 192.0.2.99 dev stt1")
    assert not can_ping(a, "198.51.100.2")
    assert "192.0.2.99" in only("peer_unreachable", a)["message"]

    a.ip(f"route replace 198.51.100.2 encap ip id 5 dst {b.address} dev stt1")
    with pinging(a, "198.51.100.2"), mock.patch.object(peers, "RECENT_SECONDS", 1):
        report = wait_until(lambda: problems(a) == {} and a.daemon.show(), "the old peer to be forgotten")
    assert "192.0.2.99" in [peer["remote"] for peer in report["peers"]]
    ping(a, "198.51.100.2")
