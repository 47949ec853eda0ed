"""STT devices on the stock kernel, over veth."""

import pytest

from ovs_stt.engine.tables.internal_devices import SENDING_BLOCK
from tests.support import exchange_messages, exchange_tcp, ping, send_udp_trains
from tests.tools.guest.tunnel import DEVICE, INNER, KEY, SECOND, join_network

pytestmark = pytest.mark.guest


def test_programs_pass_the_verifier_and_the_commands_work(lab):
    a, b = lab.hosts
    peers = {a: b, b: a}
    lab.each(lambda host: host.stt("link", "add", DEVICE, "remote", peers[host].address, "key", hex(KEY)))
    try:
        join_network(lab, DEVICE, INNER)
        ping(a, INNER[4][1])
        assert "jited" in a.run("tc", "filter", "show", "block", SENDING_BLOCK).stdout
    finally:
        lab.each(lambda host: host.stt("link", "del", DEVICE))


@pytest.mark.parametrize("profile", ["tso", "wire", "split", "tx-off"])
@pytest.mark.parametrize(
    "outer",
    [
        pytest.param("address", id="over-ipv4"),
        pytest.param("address6", id="over-ipv6", marks=pytest.mark.optin),
    ],
)
def test_bytes_arrive_unchanged(lab, make_tunnel, outer, profile):
    lab.set_profile(profile)
    growth = make_tunnel([getattr(host, outer) for host in lab.hosts]).exchange()
    assert growth["tx_tso_frames"] > 0


@pytest.mark.parametrize("profile", ["wire", "tx-off"])
def test_small_tcp_packets_and_udp_gso(lab, make_tunnel, profile):
    lab.set_profile(profile)
    make_tunnel()
    a, b = lab.hosts
    for _, address in INNER.values():
        ping(a, address)
        exchange_messages(a, b, address)
        send_udp_trains(a, b, address, 1452)


STACKS = {
    "802.1q": [("in0", f"link {DEVICE} type vlan id 10")],
    "802.1ad-802.1q": [
        ("in0", f"link {DEVICE} type vlan protocol 802.1ad id 10"),
        ("in1", "link in0 type vlan id 20"),
    ],
    "802.1q-802.1q": [("in0", f"link {DEVICE} type vlan id 10"), ("in1", "link in0 type vlan id 20")],
    "vxlan": [("in0", f"type vxlan id 5 remote 198.51.100.{{peer}} dstport 4789 dev {DEVICE} noudpcsum")],
    "vxlan-udpcsum": [
        ("in0", f"type vxlan id 5 remote 198.51.100.{{peer}} dstport 4789 dev {DEVICE} udpcsum")
    ],
}


@pytest.mark.parametrize("profile", [pytest.param("tso", marks=pytest.mark.optin), "tx-off"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_tenants_own_tags_and_tunnels_pass(lab, make_tunnel, add_devices, stack, profile):
    lab.set_profile(profile)
    tunnel = make_tunnel()
    for name, definition in STACKS[stack]:
        add_devices(name, f"up {definition}")
    join_network(lab, name, SECOND)
    tunnel.exchange(SECOND)


def test_forwarding_outlives_the_daemon_and_a_new_one_adopts_it(lab, make_tunnel):
    lab.set_profile("wire")
    a, b = lab.hosts
    tunnel = make_tunnel()
    sent = tunnel.reports()[0]["ports"][0]["counters"]["tx_bytes"]
    a.daemon.kill()
    try:
        exchange_tcp(a, b, INNER[4][1], 100_000)
    finally:
        a.daemon.start()
    assert tunnel.reports()[0]["ports"][0]["counters"]["tx_bytes"] > sent + 100_000
    tunnel.exchange()
