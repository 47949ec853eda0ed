"""On the userspace datapath, a tenant's Geneve packet is not taken for one from the engine."""

import socket
import struct
from ipaddress import ip_address
from pathlib import Path

import pytest

from ovs_stt.ovs.openflow import COOKIE
from ovs_stt.protocol._checksum import checksum
from tests.support import Capture, wait_until
from tests.support.network import (
    await_switch,
    blocked_ports,
    probe_frame,
    received_by,
    repeat_until,
    send_frame,
    send_stt,
    set_flows,
)

BLUE_KEY = 9
BLUE_FLOW = f"in_port=stt0,tun_id={BLUE_KEY},actions=output:blue"


def addresses(host, *device):
    """(MAC, address) pairs: the switch unwraps what is aimed at any of them."""
    return [
        (link["address"], ip_address(entry["local"]))
        for link in host.ip_json(" ".join(("address show", *device)))
        for entry in link["addr_info"]
        if link["link_type"] == "ether"
    ]


def geneve_frame(mac, address, port, label):
    geneve = struct.pack("!HHI", 0, 0x6558, BLUE_KEY << 8) + probe_frame(label)
    udp = struct.pack("!HHHH", port, port, 8 + len(geneve), 0) + geneve
    if address.version == 4:
        ends = ip_address("192.0.2.2").packed + address.packed
        head = struct.pack("!BBHIBB", 0x45, 0, 20 + len(udp), 0, 64, 17)
        ip = b"\x08\x00" + head + checksum(head + bytes(2) + ends).to_bytes(2) + ends
    else:
        ends = ip_address("2001:db8::2").packed + address.packed
        ip = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(udp), 17, 64) + ends
    return bytes.fromhex(mac.replace(":", "") + "020000000099") + ip + udp


def add_plain_tenant(host, name):
    """With a veth as Linux makes it: the lab would turn IPv6 off on the host's end."""
    tenant = host.add_tenant(name, bridge=None)
    host.sysctl({f"net/ipv6/conf/{name}/disable_ipv6": 0})
    tenant.ip("link set eth0 up")
    wait_until(lambda: addresses(host, name), "the link-local address")
    host.switch.add_port("br0", name)
    return tenant


class Site:
    """Red has two ports on one host, and sends blue's key to the backing port."""

    def __init__(self, lab):
        self.host, self.peer = host, _ = lab.hosts
        host.switch.start()
        host.switch.add_bridge("br0", "fail_mode=secure")
        self.red, self.blue = add_plain_tenant(host, "red"), add_plain_tenant(host, "blue")
        host.switch.add_stt_port()
        self.neighbour = add_plain_tenant(host, "red2")

    def guards(self):
        return self.host.switch.ofctl("dump-flows", "br0").count("actions=drop")

    def forgeries(self, version):
        """Sends one to each address of the host. Returns them, and those that reached blue."""
        (port,) = blocked_ports(self.host)
        targets = [(mac, address) for mac, address in addresses(self.host) if address.version == version]
        frames = {address: geneve_frame(mac, address, port, f"<{address}>") for mac, address in targets}
        with Capture(self.blue, "eth0", direction="in") as capture:
            for frame in frames.values():
                send_frame(self.red, frame)
            # The switch reads red's frames in order, and has passed on the forgeries before the last.
            received_by(self.neighbour, lambda: send_frame(self.red, probe_frame("last")), "last")
            honest = probe_frame("honest")
            received_by(
                self.blue, lambda: send_stt(self.peer, self.host.address, honest, key=BLUE_KEY), "honest"
            )
        arrived = b"".join(capture.frames())
        return frames, {address for address in frames if f"<{address}>".encode() in arrived}


@pytest.fixture(scope="module")
def site(make_module_lab):
    return Site(make_module_lab())


@pytest.mark.parametrize("version", [4, 6])
def test_new_veths_expose_nothing_with_no_flow_of_ours(site, version):
    site.host.switch.ofctl("del-flows", "br0")
    set_flows(site.host, BLUE_FLOW, "in_port=red,actions=output:red2")
    with Capture(site.neighbour, "eth0", direction="in") as neighbour:
        sent, arrived = site.forgeries(version)
    assert not arrived
    assert set(sent.values()) <= set(neighbour.frames())
    assert site.guards() == 0


def test_a_tenant_cannot_give_its_port_an_address(site):
    site.neighbour.ip("link set eth0 down", "link set eth0 up")
    site.neighbour.add_addresses("eth0", "fe80::99/64")
    prefix = struct.pack("!BBBBII4x", 3, 4, 64, 0xC0, 600, 600) + ip_address("2001:db8:9::").packed
    with site.neighbour.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as router:
        router.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        router.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        with Capture(site.host, "red2", direction="in") as port:
            repeat_until(
                lambda: router.sendto(b"\x86" + bytes(15) + prefix, ("ff02::1", 0)) and None,
                lambda: prefix in b"".join(port.frames()),
                "the router advertisement",
            )
    assert not addresses(site.host, "red2")


def test_a_bridge_whose_own_port_is_up_is_guarded(site):
    host = site.host
    set_flows(host, BLUE_FLOW, "in_port=red,actions=LOCAL,output:red2")
    host.ip("link set br0 up")
    try:
        # One for each address of the host, and none that a tenant's own traffic could match.
        wait_until(lambda: addresses(host, "br0") and site.guards() == len(addresses(host)), "the guards")
        assert not site.forgeries(4)[1] | site.forgeries(6)[1]
        # Without them the same frames do get in.
        host.daemon.kill()
        host.switch.ofctl("del-flows", "br0", f"cookie={COOKIE}/-1")
        host.switch.appctl("revalidator/purge")
        for version in (4, 6):
            sent, arrived = site.forgeries(version)
            assert arrived == sent.keys()
        host.daemon.start()
        wait_until(site.guards, "the guards to return")
    finally:
        host.ip("link set br0 down")
    wait_until(lambda: site.guards() == 0, "the guards to go")


def test_ipv6_comes_back_to_the_ports_that_had_it(make_lab):
    site = Site(make_lab())
    host = site.host
    host.add_tenant("without")
    host.add_tenant("addressed", bridge=None)
    host.sysctl({"net/ipv6/conf/addressed/disable_ipv6": 0})
    host.add_addresses("addressed", "2001:db8:7::1/64")
    host.switch.add_port("br0", "addressed")

    def with_ipv6():
        with host.entered():
            settings = Path("/proc/sys/net/ipv6/conf").glob("*/disable_ipv6")
            names = {path.parent.name for path in settings if path.read_text() == "0\n"}
        return names & {tenant.port for tenant in host.tenants}

    assert with_ipv6() == {"addressed"}
    host.switch.vsctl("del-port", "addressed", "--", "del-port", "without")
    host.daemon.kill()
    host.switch.vsctl("--no-wait", "del-port", "red2")
    host.daemon.start()
    await_switch(host)
    assert with_ipv6() == {"addressed", "red2"}
    host.switch.vsctl("del-port", "blue")
    assert with_ipv6() == {"addressed", "red2", "blue"}
    # The operator has the last word, and gets guard flows instead.
    host.switch.add_port("br0", "blue")
    host.sysctl({"net/ipv6/conf/blue/disable_ipv6": 0})
    wait_until(site.guards, "the guards")
    assert with_ipv6() == {"addressed", "red2", "blue"}
    host.switch.vsctl("del-port", "stt0")
    assert with_ipv6() == {"addressed", "red2", "blue", "red"}
