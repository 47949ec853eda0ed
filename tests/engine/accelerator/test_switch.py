"""Open vSwitch's own Geneve and VXLAN ports, on the kernel datapath and real NICs, with no relay."""

import socket
import struct

import pytest

from ovs_stt.linux.sockets import ETH_P_ALL, SO_RCVBUFFORCE
from tests.engine.accelerator.switches import FORMS, assert_carries, connect, start_switches
from tests.support import emulated_nics, ping
from tests.support.overlay import exchange_as_stt, exchange_until_listed

pytestmark = pytest.mark.guest


@pytest.fixture(scope="module")
def switches(make_module_lab):
    return start_switches(make_module_lab(nics=emulated_nics("e1000"), mtu=1700))


@pytest.mark.parametrize("form", [form for form in FORMS if form != "ipv6"])
def test_the_receiving_switch_sees_what_the_real_tunnel_would_give_it(switches, form):
    assert_carries(switches, FORMS[form])


def test_ipv6_keeps_the_real_tunnel_on_a_nic_that_has_tso_only_for_ipv4(switches):
    near, far = connect(switches, FORMS["ipv6"])
    ping(near, far.address)
    exchange_until_listed("no_nic_tso", near.host, near, far, far.address)


def test_set_queue_reaches_the_classes_of_the_nic(switches):
    a, _ = switches.hosts
    near, far = connect(switches, ("geneve key=5 remote_ip={peer}", "set_queue:1", "tun_id=5"))
    classes = [f"class add dev eth0 parent 1: classid 1:{n} htb rate 10gbit quantum 60000" for n in (1, 2)]
    a.run(
        "tc",
        "-batch",
        "-",
        input="\n".join(["qdisc add dev eth0 root handle 1: htb default 1", *classes, ""]),
    )
    try:
        exchange_as_stt(near, far, far.address)
        shown = [
            a.run("tc", "-s", "class", "show", "dev", "eth0", "classid", f"1:{n}").stdout for n in (1, 2)
        ]
    finally:
        a.run("tc", "qdisc", "delete", "dev", "eth0", "root")
    others, queued = (int(each.split("Sent ")[1].split()[0]) for each in shown)
    # Only questions and answers take the default class.
    assert others < queued / 5


def test_a_virtio_nic_behind_the_tunnel_is_asked_for_the_checksums(switches):
    _, b = switches.hosts
    machine = switches.add_namespace("machine")
    for nic, where, name in zip(emulated_nics("virtio-net"), (b, machine), ("virtio", "eth0"), strict=True):
        switches.lend(nic, where, name)
    b.ip("link set virtio up")
    b.switch.add_port("br0", "virtio", "ofport_request=3")
    machine.ip("link set eth0 mtu 1400")
    machine.add_addresses("eth0", "10.0.0.3/24")
    near, _ = connect(switches, FORMS["ovn"], tenant_port=3)
    ping(near, "10.0.0.3")
    with b.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 26)
        # PACKET_AUXDATA, whose status has a bit for a checksum that is still to be finished.
        tap.setsockopt(263, 8, 1)
        tap.bind(("virtio", ETH_P_ALL))
        exchange_as_stt(near, machine, "10.0.0.3", hosts=switches.hosts[:1])
        requests = []
        with pytest.raises(BlockingIOError):
            while True:
                frame, ((_, _, auxiliary),), _, address = tap.recvmsg(1 << 16, 64)
                if address[2] == socket.PACKET_OUTGOING and len(frame) > 1514:
                    requests.append(bool(struct.unpack_from("I", auxiliary)[0] & 8))
    assert set(requests) == {True}
