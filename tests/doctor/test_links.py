"""Ports that `ovs-stt link` made."""

import pytest

from ovs_stt.doctor.drops import REMEDIES
from ovs_stt.engine import DROP_REASONS
from tests.doctor.helpers import apply_fix, doctor, found, only, pinging, problems
from tests.support import can_ping, ping, wait_until
from tests.support.commands import start_tunnel


def test_a_port_that_is_down(tunnel):
    a, _ = tunnel
    a.ip("link set stt1 down")
    apply_fix(a, only("port_down", a))


@pytest.mark.parametrize("corrected_on", ["receiver", "sender"])
def test_a_key_that_matches_no_port(make_lab, corrected_on):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start())
    for host, peer in ((a, b), (b, a)):
        host.stt("link", "add", "stt1", "remote", peer.address, "key", 2**40 + host.number)
    b.sysctl({"net.ipv6.conf.stt1.disable_ipv6": 1})
    b.add_addresses("stt1", "198.51.100.2/24")
    assert not can_ping(b, "198.51.100.1")
    finding = only("unknown_key", a)
    assert "(0x10000000002) from 192.0.2.2" in finding["message"]
    assert "stt1 expects 1099511627777 (0x10000000001)" in finding["message"]
    if corrected_on == "receiver":
        apply_fix(a, finding)
    else:
        b.stt("link", "del", "stt1")
        assert "unknown_key" in doctor(a)
        b.stt("link", "add", "stt1", "remote", a.address, "key", 2**40 + a.number)
        b.add_addresses("stt1", "198.51.100.2/24")
    a.add_addresses("stt1", "198.51.100.1/24")
    ping(b, "198.51.100.1")
    assert doctor(a) == {}


def test_allow_list(make_lab):
    a, b = start_tunnel(make_lab())
    a.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    a.stt("link", "add", "flow0", "external")
    assert "flow0" in only("no_allow_list", a)["message"]
    a.daemon.stop()
    a.daemon.start("--allow", "203.0.113.0/24")
    fix = only("peer_not_allowed", a)["fix"]
    assert not can_ping(b, "198.51.100.1")
    assert "run `ovs-stt doctor` there" in only("peer_silent", b)["message"]
    a.daemon.stop()
    a.daemon.start(*fix.split()[2:])
    ping(b, "198.51.100.1")
    assert doctor(a) == doctor(b) == {}


def test_wrong_device(make_lab):
    lab = make_lab()
    a, b = start_tunnel(lab)
    lab.connect(a, "eth1", b, "eth1")
    a.add_addresses("eth1", "203.0.113.1/24")
    b.add_addresses("eth1", "203.0.113.2/24")
    b.ip(f"route add {a.address} via 203.0.113.1 src {b.address}")
    with pinging(b, "198.51.100.1"):
        wait_until(lambda: a.daemon.show()["drops"]["wrong_device"], "drops")
        finding = problems(a, watch=0.5)["wrong_device"]
    a.daemon.stop()
    a.daemon.start(*finding["fix"].replace("DEV,...", "eth0,eth1").split()[2:])
    ping(b, "198.51.100.1")
    assert doctor(a)["wrong_device"]["level"] == "note"


def test_a_route_through_an_external_device_that_names_no_peer(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start("--allow", "192.0.2.0/24"))
    a.stt("link", "add", "flow0", "external")
    b.stt("link", "add", "stt1", "remote", a.address, "key", 9)
    a.add_addresses("flow0", "198.51.100.1/24")
    b.add_addresses("stt1", "198.51.100.2/24")
    with pinging(a, "198.51.100.2"):
        finding = found("no_destination", a, watch=1.5)
    apply_fix(a, finding, NETWORK="198.51.100.2", KEY="9", PEER=b.address, DEVICE="flow0")
    ping(a, "198.51.100.2")


def test_every_drop_reason_has_a_remedy():
    assert DROP_REASONS.keys() - REMEDIES.keys() == set()


def test_a_larger_mtu_at_the_other_end(shared_tunnel):
    a, b = shared_tunnel
    b.ip("link set stt1 mtu 9000")
    with pinging(b, "198.51.100.1", size=8000):
        apply_fix(a, found("too_big", a, watch=0.3), MTU="9000")
        ping(b, "198.51.100.1", size=8000)
        assert problems(a, watch=0.3) == {}
