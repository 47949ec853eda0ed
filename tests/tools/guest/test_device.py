"""STT devices on the stock kernel, over veth."""

import pytest

from ovs_stt.engine.tables.internal_devices import SENDING_BLOCK
from tests.support import Capture, exchange_messages, exchange_tcp, ping, send_udp_trains, set_gro_wait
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


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_what_gro_has_chained_can_be_cut_again(lab, make_tunnel, side):
    """GRO chains the packets of a driver with plain buffers. A fault here panics the kernel."""
    a, b = lab.hosts
    lab.set_profile("wire")
    make_tunnel()
    host, peer = (a, b) if side == "sender" else (b, a)
    tenant = host.add_tenant("vm0", "203.0.113.2/24", bridge=None)
    source, merging = (tenant, "vm0") if side == "sender" else (peer, "eth0")
    try:
        host.add_addresses("vm0", "203.0.113.1/24")
        host.sysctl({"net.ipv4.conf.vm0.forwarding": 1, f"net.ipv4.conf.{DEVICE}.forwarding": 1})
        host.set_offloads("vm0", {"tso": False, "gro": True})
        tenant.ip("route add default via 203.0.113.1")
        peer.ip(f"route add 203.0.113.0/24 via {INNER[4][host.number - 1]}")
        source.set_offloads("eth0", {"sg": False, "tso": False})
        set_gro_wait(host, merging, 2_000_000)
        with Capture(host, merging, "greater 4000", "in") as merged:
            exchange_tcp(tenant, peer, INNER[4][peer.number - 1], 400_000)
    finally:
        set_gro_wait(host, merging, 0)
        peer.set_offloads("eth0", {"sg": True})
        tenant.remove()
    assert merged.frames()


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
