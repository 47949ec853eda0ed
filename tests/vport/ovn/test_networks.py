"""OVN's logical networks, with STT between the chassis."""

import socket
import struct

import pytest

from tests.support import can_ping, exchange_all, exchange_tcp, ping, wait_until
from tests.support.network import send_frame
from tests.support.wide_key_pair import Listener

pytestmark = pytest.mark.guest

SIZE = 200_000
VIRTUAL_ADDRESS = "10.9.0.1"


def test_switched_and_routed_traffic(site):
    with site.over_stt(site.a, 4 * SIZE):
        for peer in site.c1, site.b2:
            exchange_all(site.a1, site.a1.addresses, peer, peer.addresses, SIZE)


def test_a_broadcast_reaches_its_switch_and_no_other(site):
    frame = bytes.fromhex("ffffffffffff 020000000101 88b5") + b"to all".ljust(46)
    with (
        Listener(site.b1) as b1,
        Listener(site.c1) as c1,
        Listener(site.b2) as b2,
        site.over_stt(site.a, 120),
    ):
        wait_until(lambda: (b1.has(frame) and c1.has(frame)) or send_frame(site.a1, frame), "the broadcast")
        assert frame in b1.frames
        assert frame in c1.frames
        assert not b2.has(frame)


def test_a_stateful_acl_goes_by_the_logical_ingress_port(site):
    """The receiving chassis knows that port only from the top of the key."""
    site.nbctl(
        """acl-add west to-lport 1000 'outport == "c1" && ip4' drop""",
        """acl-add west to-lport 1001 'outport == "c1" && inport == "a1" && tcp' allow-related""",
        """acl-add west from-lport 1000 'inport == "c1" && ip4' drop""",
    )
    try:
        wait_until(lambda: not can_ping(site.a1, site.c1.address, timeout=1), "the ACL")
        with site.over_stt(site.a, SIZE):
            exchange_tcp(site.a1, site.c1, site.c1.address, SIZE)
        for client, server in (site.b1, site.c1), (site.c1, site.a1):
            with pytest.raises(TimeoutError):
                exchange_tcp(client, server, server.address, 1, timeout=1.5)
    finally:
        site.nbctl("acl-del west")
    ping(site.b1, site.c1.address)


def test_a_load_balancer_reaches_a_backend_on_another_chassis(site):
    site.nbctl(f"lb-add balancer {VIRTUAL_ADDRESS}:80 {site.b2.address}:8080 tcp", "ls-lb-add west balancer")
    try:
        with site.b2.socket() as listener, site.a1.socket() as client, site.over_stt(site.a, 30_000):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((site.b2.address, 8080))
            listener.listen()
            client.settimeout(60)
            client.connect((VIRTUAL_ADDRESS, 80))
            sent = bytes(range(250)) * 120
            client.sendall(sent)
            with listener.accept()[0] as server:
                server.settimeout(60)
                server.sendall(server.makefile("rb").read(len(sent)))
            assert client.makefile("rb").read() == sent
    finally:
        site.nbctl("lb-del balancer")


def test_dhcp_gives_a_port_its_address(site):
    options = "server_id=10.1.0.254 server_mac=02:00:00:00:01:fe lease_time=3600 router=10.1.0.254 mtu=1400"
    columns = " ".join(f"""'options:{o.replace("=", '="')}"'""" for o in options.split())
    site.nbctl(
        f"--id=@dhcp create dhcp_options cidr=10.1.0.0/24 {columns}",
        "set logical_switch_port a1 dhcpv4_options=@dhcp",
    )
    mac = bytes.fromhex(site.a1.mac.replace(":", ""))
    discover = struct.pack("!4BI2xH16x16s192x", 1, 1, 6, 0, 7471, 0, mac) + bytes(
        [99, 130, 83, 99, 53, 1, 1, 255]
    )
    with site.a1.socket(type=socket.SOCK_DGRAM) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        client.bind(("", 68))
        client.settimeout(1)

        def offer():
            client.sendto(discover, ("255.255.255.255", 67))
            try:
                return client.recv(1500)
            except TimeoutError:
                return None

        assert socket.inet_ntoa(wait_until(offer, "an offer")[16:20]) == site.a1.address


def test_a_port_moves_to_another_chassis(site):
    old = site.b1
    new = site.c.add_tenant("moved", f"{old.address}/24", bridge="br-int", mac=old.mac, mtu=1400)
    try:
        site.b.switch.vsctl("remove", "interface", old.port, "external_ids", "iface-id")
        site.ovn.bind(new, "b1")
        ping(site.a1, old.address)
        with site.over_stt(site.c, SIZE):
            exchange_tcp(site.a1, new, old.address, SIZE)
    finally:
        new.remove()
        site.ovn.bind(old, "b1")
    ping(site.a1, old.address)
