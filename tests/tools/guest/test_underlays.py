"""The underlay's address on devices that only the stock kernel has."""

import pytest

from tests.support import Capture, ping
from tests.tools.guest.tunnel import INNER, SECOND, join_network

pytestmark = pytest.mark.guest
both_versions = pytest.mark.parametrize("version", [4, 6], ids=["over-ipv4", "over-ipv6"])


@pytest.fixture
def add_cable(lab):
    """Takes a device name, and joins the hosts by a further veth that carries 1500-byte packets."""
    a, b = lab.hosts
    names = []

    def add(name):
        lab.connect(a, name, b, name)
        names.append(name)
        lab.each(lambda host: host.set_offloads(name, {"tso": False, "gro": True}))

    yield add
    for name in names:
        a.ip(f"link delete dev {name}")


@pytest.mark.parametrize(("version", "profile"), [(4, "tso"), (4, "tx-off"), (6, "wire")])
def test_on_a_vlan(lab, add_devices, make_tunnel, version, profile):
    lab.set_profile(profile)
    add_devices("vlan100", "link eth0 type vlan id 100")
    join_network(lab, "vlan100", SECOND)
    make_tunnel(SECOND[version]).exchange()


@pytest.mark.optin
@pytest.mark.parametrize("mode", ["l2", "l3s"])
def test_on_an_ipvlan_device_as_vxlan_is(lab, add_devices, make_tunnel, mode):
    add_devices("ipvl0", f"link eth0 type ipvlan mode {mode}")
    add_devices("vx0", "type vxlan id 1 remote 203.0.113.{peer} dstport 4789")
    join_network(lab, "ipvl0", SECOND)
    # In the mode l3s, the INPUT rules see a packet on the parent.
    other_device = "eth0" if mode == "l2" else "ipvl0"
    for host in lab.hosts:
        host.add_addresses("vx0", f"10.0.0.{host.number}/24")
        host.run("iptables", "-A", "INPUT", "-i", other_device, "-d", "203.0.113.0/24", "-j", "DROP")
    try:
        ping(lab.hosts[0], "10.0.0.2")
        make_tunnel(SECOND[4]).exchange()
    finally:
        lab.each(lambda host: host.run("nft", "flush", "ruleset"))


def test_on_a_bond_that_fails_over(lab, add_cable, add_devices, make_tunnel):
    add_devices("bond1", "type bond mode active-backup miimon 100")
    for leg in ("leg0", "leg1"):
        add_cable(leg)
        for host in lab.hosts:
            host.ip(f"link set dev {leg} down", f"link set dev {leg} master bond1")
    join_network(lab, "bond1", SECOND)
    a = lab.hosts[0]
    tunnel = make_tunnel(SECOND[4])
    tunnel.exchange()

    a.ip("link set dev leg0 down")
    with Capture(a, "leg1", "tcp port 7471") as capture:
        ping(a, INNER[4][1])
    assert capture.frames()
    tunnel.exchange()


def test_on_a_kernel_ovs_bridge(lab, add_cable, make_tunnel):
    def build(host):
        host.switch.start("system", relay=False)
        host.switch.add_bridge("br-phy")
        host.switch.add_port("br-phy", "leg0")

    def remove(host):
        host.switch.vsctl("--if-exists", "del-br", "br-phy")
        host.switch.stop()

    add_cable("leg0")
    try:
        lab.each(build)
        join_network(lab, "br-phy", SECOND)
        make_tunnel(SECOND[4]).exchange()
    finally:
        lab.each(remove)


@both_versions
def test_on_wireguard(lab, add_devices, make_tunnel, version):
    lab.set_profile("wire")
    a, b = lab.hosts
    add_devices("wg0", "type wireguard")
    private_keys = {host: host.run("wg", "genkey").stdout for host in lab.hosts}
    for host, peer in ((a, b), (b, a)):
        public_key = host.run("wg", "pubkey", input=private_keys[peer]).stdout.strip()
        settings = (
            f"listen-port 51820 private-key /dev/stdin peer {public_key} endpoint {peer.address}:51820"
            " allowed-ips 203.0.113.0/24,2001:db8:2::/64"
        )
        host.run("wg", "set", "wg0", *settings.split(), input=private_keys[host])
    join_network(lab, "wg0", SECOND)
    # The firewall's SYNs must pass a device with no link header too.
    lab.each(
        lambda host: host.run(
            "nft", "add table inet t; add chain inet t c { type filter hook input priority 0; }"
        )
    )
    try:
        with Capture(a, a.underlay, "tcp") as clear_text:
            make_tunnel(SECOND[version]).exchange()
    finally:
        lab.each(lambda host: host.run("nft", "delete table inet t"))
    assert clear_text.frames() == []
