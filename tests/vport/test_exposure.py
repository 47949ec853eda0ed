"""On the userspace datapath, a tenant's Geneve packet is not taken for one from the engine."""

import struct
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest

from ovs_stt.protocol._checksum import checksum
from tests.support import Capture, report, wait_until
from tests.support.network import (
    blocked_ports,
    column,
    probe_frame,
    received_by,
    send_frame,
    send_stt,
    set_flows,
)

BLUE_KEY = 9
PEER, GATEWAY = ip_address("192.0.2.2"), "198.51.100.1"


def addresses(host):
    """(MAC, address) pairs: the switch unwraps what is aimed at any of them. One is no tenant's to know."""
    return [
        (link["address"], ip_address(entry["local"]))
        for link in host.ip_json("address show")
        for entry in link["addr_info"]
        if link["link_type"] == "ether" and entry["prefixlen"] != 128
    ]


def geneve_frame(mac, address, port, label, posing_as=None):
    """With `posing_as`, an IPv4 packet of version 6, which the switch reads as sent to that address."""
    geneve = struct.pack("!HHI", 0, 0x6558, BLUE_KEY << 8) + probe_frame(label)
    udp = struct.pack("!HHHH", port, port, 8 + len(geneve), 0) + geneve
    if address.version == 4:
        ends = PEER.packed + address.packed + (bytes(4) + posing_as.packed if posing_as else b"")
        head = struct.pack("!BBHIBB", 0x6A if posing_as else 0x45, 0, 12 + len(ends) + len(udp), 0, 64, 17)
        ip = b"\x08\x00" + head + checksum(head + bytes(2) + ends).to_bytes(2) + ends
    else:
        ends = ip_address(f"::ffff:{PEER}").packed + address.packed
        ip = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(udp), 17, 64) + ends
    return bytes.fromhex(mac.replace(":", "") + "020000000099") + ip + udp


def add_plain_tenant(host, name):
    """With a veth as Linux makes it: the lab would turn IPv6 off on the host's end."""
    tenant = host.add_tenant(name, bridge=None)
    host.sysctl({f"net/ipv6/conf/{name}/disable_ipv6": 0})
    tenant.ip("link set eth0 up")
    host.switch.add_port("br0", name)
    return tenant


class Site:
    """Red may send to its gateway and to its second port, and tries blue's key on the backing port."""

    def __init__(self, lab):
        self.host, self.peer = host, _ = lab.hosts
        host.switch.start()
        host.switch.add_bridge("br0", "fail_mode=secure")
        host.add_addresses("br0", f"{GATEWAY}/24")
        self.red, self.blue = add_plain_tenant(host, "red"), add_plain_tenant(host, "blue")
        self.neighbour = add_plain_tenant(host, "red2")

    def load_flows(self):
        self.host.switch.ofctl("del-flows", "br0")
        blue = (f"in_port={port},tun_id={BLUE_KEY},actions=output:blue" for port in self.tunnel_ports())
        set_flows(self.host, *blue, "in_port=red,actions=LOCAL,output:red2")

    def tunnel_ports(self):
        return set(self.host.switch.vsctl("list-ports", "br0").split()) & {"stt0", "control"}

    def forgeries(self, port):
        targets = addresses(self.host)
        frames = [geneve_frame(mac, address, port, "forged") for mac, address in targets]
        for mac, address in (target for target in targets if target[1].version == 4):
            for _, other in targets:
                posing_as = ip_address(f"::ffff:{other}") if other.version == 4 else other
                frames.append(geneve_frame(mac, address, port, "forged", posing_as))
        return frames

    def forged_at_blue(self, frames, meanwhile=lambda: None):
        with Capture(self.blue, "eth0", direction="in") as capture, ThreadPoolExecutor(1) as pool:
            work = pool.submit(meanwhile)
            for _ in range(2000):
                for frame in frames:
                    send_frame(self.red, frame)
                if work.done():
                    break
            work.result()
            # The switch reads red's frames in order, and has passed on the forgeries before the last.
            received_by(self.neighbour, lambda: send_frame(self.red, probe_frame("last")), "last")
            self.hear_honest_peer()
        return sum(b"forged" in frame for frame in capture.frames())

    def hear_honest_peer(self):
        honest = probe_frame("honest")
        received_by(self.blue, lambda: send_stt(self.peer, self.host.address, honest, key=BLUE_KEY), "honest")


@pytest.fixture(scope="module")
def shared_site(make_module_lab):
    return Site(make_module_lab())


@pytest.fixture
def site(shared_site):
    yield shared_site
    for name in shared_site.tunnel_ports():
        shared_site.host.switch.vsctl("del-port", name)


@pytest.mark.parametrize("peer", ["flow", PEER], ids=["any-peer", "fixed-peer"])
def test_no_forgery_gets_in_while_flows_are_reloaded_and_ports_added(site, peer):
    host = site.host
    host.switch.add_stt_port(remote_ip=peer, key="flow")
    site.load_flows()

    def disturb():
        for _ in range(3):
            host.switch.vsctl("del-port", "red2")
            host.switch.add_port("br0", "red2")
            site.load_flows()

    assert site.forged_at_blue(site.forgeries(*blocked_ports(host)), disturb) == 0
    assert host.run("cat", "/proc/sys/net/ipv6/conf/red2/disable_ipv6").stdout == "0\n"
    assert "drop" not in host.switch.ofctl("dump-flows", "br0")
    assert report(host)["faults"] == []


def test_the_same_packets_do_enter_a_geneve_port_even_with_a_local_ip(site):
    site.host.switch.add_stt_port()
    options = ("remote_ip=flow", "key=flow", "local_ip=169.254.116.113", "dst_port=6081")
    site.host.switch.add_port("br0", "control", "type=geneve", *(f"options:{each}" for each in options))
    site.load_flows()
    assert site.forged_at_blue(site.forgeries(6081)) > 1


@pytest.mark.parametrize("version", ["OpenFlow10", "OpenFlow13"])
def test_a_bridge_may_speak_one_version_only(site, version):
    switch = site.host.switch
    switch.add_stt_port()
    switch.vsctl("set", "bridge", "br0", f"protocols={version}")
    try:
        switch.ofctl(f"-O{version}", "del-flows", "br0")
        switch.ofctl(f"-O{version}", "add-flow", "br0", f"in_port=stt0,tun_src={PEER},actions=blue")
        switch.appctl("revalidator/purge")
        site.hear_honest_peer()
    finally:
        switch.vsctl("clear", "bridge", "br0", "protocols")


def test_frames_follow_a_port_to_its_new_number(site):
    site.host.switch.add_stt_port()
    site.host.switch.vsctl("set", "interface", "stt0", "ofport_request=77")
    assert column(site.host, "stt0", "ofport") == "77"
    set_flows(site.host, "in_port=77,actions=output:blue")
    site.hear_honest_peer()


def test_our_flows_and_the_receiver_leave_a_bridge_with_its_port(site):
    switch = site.host.switch
    switch.add_stt_port()
    switch.add_bridge("br1", "fail_mode=secure")
    switch.add_stt_port("br1", "stt1", remote_ip="flow", key=1)
    assert "resubmit" in switch.ofctl("dump-flows", "br1")
    switch.vsctl("del-port", "stt1")
    assert "resubmit" not in switch.ofctl("dump-flows", "br1")
    assert "sttrx" not in switch.ofctl("show", "br1")
    switch.add_stt_port("br1", "stt1", remote_ip="flow", key=1)
    switch.vsctl("del-br", "br1")
    site.load_flows()
    site.hear_honest_peer()
    assert "ovsdb_idl|" not in switch.vswitchd.log()


def test_without_our_flows_nothing_is_flooded_and_the_keeper_restores_them(site):
    host = site.host
    host.switch.add_stt_port()
    site.load_flows()
    site.hear_honest_peer()
    host.daemon.kill()
    try:
        host.switch.ofctl("del-flows", "br0")
        host.switch.ofctl("add-flow", "br0", "actions=normal")
        trace = host.switch.appctl("ofproto/trace", "br0", f"in_port=sttrx{blocked_ports(host)[0]}_sys")
        assert trace.endswith("Datapath actions: drop")
        site.load_flows()
        site.hear_honest_peer()
    finally:
        host.daemon.start()
    wait_until(lambda: report(host)["ovs"]["switch_connected"], "the switch")
