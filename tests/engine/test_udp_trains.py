"""UDP GSO through a flow port, whose outer checksums are derived without reading the payload."""

import os
from contextlib import closing

import pytest

from tests.support import mac_of, report, send_udp_trains, wait_until
from tests.support.link_pair import DEVICE, FAR, NEAR, all_in_the_kernel, give_addresses, link
from tests.support.packet_socket import PacketSocket
from tests.support.packets import UDP, Inner


def connect_flow_port(lab, outer, *destinations):
    """On a link that checks every checksum."""
    lab.set_profile("tx-off")
    a, b = lab.hosts
    link(a, "add", DEVICE, "external")
    link(b, "add", DEVICE, "remote", getattr(a, outer), "key", 9)
    give_addresses(a, DEVICE, NEAR)
    give_addresses(b, DEVICE, FAR)
    b.ip(f"neighbour add {NEAR[0]} lladdr {mac_of(a, DEVICE)} dev {DEVICE}")
    encapsulation = f"encap {'ip' if outer == 'address' else 'ip6'} id 9 dst {getattr(b, outer)}"
    for address in destinations:
        a.ip(
            f"route add {address} {encapsulation} dev {DEVICE}",
            f"neighbour add {address} lladdr {mac_of(b, DEVICE)} dev {DEVICE}",
        )


@pytest.mark.parametrize("outer", ["address", "address6"])
def test_trains_arrive_whole_and_in_order(lab, outer):
    a, b = lab.hosts
    connect_flow_port(lab, outer, *FAR)
    a.ip(f"link set {DEVICE} mtu 1500")
    # The first packet to a peer waits for the daemon, and later ones might overtake it.
    a.run("ping", "-c1", "-w10", FAR[0])
    with all_in_the_kernel(a, b):
        for address in FAR:
            # Short ones, an odd length, one segment each, and two.
            for size in 8, 333, 1300, 1452:
                send_udp_trains(a, b, address, size)


def test_a_tenants_wrong_seed_spoils_no_outer_checksum(lab):
    a, b = lab.hosts
    inner = Inner(os.urandom(5000), protocol=UDP)
    frame = inner.unfinished(count_length=False)
    connect_flow_port(lab, "address", FAR[0])
    tenant = a.add_tenant("vm0", "203.0.113.2/24", bridge=None)
    a.add_addresses("vm0", "203.0.113.1/24")
    # The frame has this host's address for its source.
    a.sysctl({"net.ipv4.conf.vm0.forwarding": 1, "net.ipv4.conf.vm0.accept_local": 1})

    def delivered():
        return b.ip_json(f"link show {DEVICE}")[0]["stats64"]["rx"]["bytes"]

    with closing(PacketSocket(tenant, tenant.device)) as source:
        for _ in range(2):
            before = delivered()
            source.send(bytes.fromhex(mac_of(a, "vm0").replace(":", "")) + frame[6:], inner.offload(1000))
            wait_until(lambda: delivered() >= before + 5000, "the five datagrams")  # noqa: B023
    tenant.remove()
    assert not report(b)["drops"]["bad_checksum"]
