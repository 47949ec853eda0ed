"""On the kernel datapath, a flow port leaves the switch's other features as they are with Geneve."""

import re
import socket
import struct
from contextlib import closing, suppress

import pytest

from ovs_stt.linux import libbpf, mirred
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.sockets import ETH_P_ALL, SO_RCVBUFFORCE
from tests.support import emulated_nics, exchange_tcp, ping, report, wait_until
from tests.support.link_pair import programs_on, totals
from tests.support.network import port_commands, probe_frame, send_frame, set_flows
from tests.support.wide_key_pair import backing_device, helper_device

pytestmark = pytest.mark.guest

SOL_PACKET, PACKET_AUXDATA, TP_STATUS_CSUMNOTREADY = 263, 8, 8


@pytest.mark.parametrize("port", ["stt0", "geneve0"])
def test_set_queue_reaches_the_nics_classes(pair, port):
    a, b = pair.hosts
    a.switch.vsctl(*port_commands("geneve0", type="geneve", remote_ip="flow", key="flow"))
    commands = (
        "qdisc add dev eth0 root handle 1: htb\nclass add dev eth0 parent 1: classid 1:2 htb rate 1gbit"
    )
    a.run("tc", "-batch", "-", input=commands)

    def classified():
        shown = a.run("tc", "-s", "class", "show", "dev", "eth0", "classid", "1:2").stdout.split()
        return int(shown[shown.index("pkt") - 1])

    try:
        set_flows(a, f"in_port=red,actions=set_queue:1,set_field:{b.address}->tun_dst,output:{port}")
        wait_until(lambda: send_frame(a.red, probe_frame("queued")) or classified(), "a packet in the class")
    finally:
        a.run("tc", "qdisc", "del", "dev", "eth0", "root")
        a.switch.vsctl("del-port", "geneve0")


def test_an_internal_port_with_an_address_is_policed(pair):
    a = pair.a
    a.switch.vsctl("add-port", "br0", "ovn0", "--", "set", "interface", "ovn0", "type=internal")
    try:
        a.add_addresses("ovn0", "10.0.0.1/24")
        wait_until(lambda: "ovn0" in report(a)["underlays"], "the engine to listen")
        a.switch.vsctl("set", "interface", "ovn0", "ingress_policing_rate=1000")
        assert "police" in a.run("tc", "filter", "show", "dev", "ovn0", "ingress").stdout
        wait_until(lambda: "ovn0" in report(a)["underlays"] and programs_on(a, "ovn0"), "the engine again")
        assert "police" in a.run("tc", "filter", "show", "dev", "ovn0", "ingress").stdout
    finally:
        a.switch.vsctl("del-port", "ovn0")


def test_hidden_devices_that_another_program_configures_lose_nothing(pair):
    b = pair.b
    hidden = helper_device(b), backing_device(b)
    pair.ping()
    before = totals(b)
    for device in hidden:
        with b.socket(type=socket.SOCK_DGRAM) as chatter, suppress(OSError):
            chatter.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            chatter.sendto(b"anyone there?", ("224.0.0.251", 5353))
    assert set(totals(b) - before) <= {"rx_segments", "tx_segments"}
    b.ip(*(f"link set {device} mtu 576 down" for device in hidden))
    for tenant in b.red, b.blue:
        ping(tenant, pair.a.red.address, size=1400)


def test_a_virtio_nic_gets_tso_packets_with_a_checksum_request(pair):
    a, b = pair.hosts
    near, far = emulated_nics("virtio-net")
    sink = pair.lab.add_namespace("sink")
    pair.lab.lend(near, b, "nic0")
    pair.lab.lend(far, sink, "eth0")
    sink.add_addresses("eth0", "198.51.100.9/24")
    b.ip("link set nic0 up")
    b.switch.add_port("br0", "nic0")
    try:
        for host, peer, port in (a, b, "red"), (b, a, "nic0"):
            out = f"in_port={port},actions=set_field:{peer.address}->tun_dst,output:stt0"
            set_flows(host, out, f"in_port=stt0,actions=output:{port}")
        ping(a.red, "198.51.100.9")
        with b.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as tap:
            tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 25)
            tap.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)
            tap.bind(("nic0", ETH_P_ALL))
            exchange_tcp(a.red, sink, "198.51.100.9", 300_000)
            requests = []
            with suppress(BlockingIOError):
                while True:
                    _, ((_, _, auxiliary),), _, address = tap.recvmsg(1, 64)
                    status, length = struct.unpack_from("II", auxiliary)
                    if address[2] == socket.PACKET_OUTGOING and length > 1514:
                        requests.append(bool(status & TP_STATUS_CSUMNOTREADY))
        assert set(requests) == {True}
    finally:
        b.switch.vsctl("del-port", "nic0")


@pytest.mark.parametrize("made_by", ["us", "the operator"])
def test_an_empty_qdisc_on_lo_goes_only_if_we_made_it(pair, made_by):
    shown = pair.b.run("tc", "filter", "show", "dev", "lo", "ingress").stdout
    program_id = int(re.search(r"stt_loopback.*? id (\d+)", shown, re.DOTALL)[1])
    other = pair.lab.add_namespace(f"lo{len(made_by)}")
    if made_by == "the operator":
        other.run("tc", "qdisc", "add", "dev", "lo", "clsact")
    with other.entered(), closing(Netlink()) as netlink, libbpf.opened_program(program_id) as fd:
        mirred.put(netlink, 1, 1, "stt_loopback", fd)
        assert mirred.targets(netlink, 1) == {1}
        mirred.remove(netlink, 1, {1})
        assert mirred.targets(netlink, 1) == set()
    assert ("clsact" in other.run("tc", "qdisc", "show").stdout) == (made_by == "the operator")
