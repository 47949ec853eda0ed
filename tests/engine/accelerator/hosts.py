"""Hosts with an engine in this process and a VXLAN device in metadata mode, which routes drive.

That is all that the engine sees of a switch, so these tests need no guest.
"""

from ipaddress import ip_address, ip_network

from ovs_stt.engine import Engine
from ovs_stt.engine.accelerator.spec import AcceleratorSpec, KnownPeer, Overlay
from ovs_stt.protocol import OverlayKind
from tests.engine.accelerator.support import UNDERLAY
from tests.support import wait_until

VXLAN = Overlay(OverlayKind.VXLAN, 4789)
DEVICE = "vxlan0"
VNI = 0xABCDEF


class End:
    def __init__(self, host, peer):
        self.host, self.peer = host, peer
        self.address = f"10.0.0.{host.number}"
        self.engine = None
        host.ip(f"address add {self.address}/32 dev lo")
        self.add_device()
        self.start()

    def add_device(self):
        self.host.ip(
            f"link add {DEVICE} address 02:00:00:00:00:0{self.host.number} mtu 1400"
            " type vxlan external dstport 4789 udp6zerocsumrx",
            f"link set {DEVICE} addrgenmode none",
            f"link set {DEVICE} up",
            # No route gives ARP its metadata.
            f"neighbour add 10.0.0.{self.peer.number} lladdr 02:00:00:00:00:0{self.peer.number} dev {DEVICE}",
        )
        self.route(f"ip dst {self.peer.address}")

    def route(self, encapsulation):
        family, _, rest = encapsulation.partition(" ")
        self.host.ip(
            f"route replace 10.0.0.{self.peer.number} encap {family} id {VNI} {rest}"
            f" dev {DEVICE} src {self.address}"
        )

    def start(self, allow=()):
        with self.host.entered():
            self.engine = Engine.start(allow)

    def stop(self):
        if self.engine:
            with self.host.entered():
                self.engine.close()
            self.engine = None

    def accelerate(self, networks=UNDERLAY, overlay=VXLAN, peers=None, encrypted=()):
        peers = [self.peer.address] if peers is None else peers
        spec = AcceleratorSpec(
            frozenset(ip_network(network) for network in networks.split(",") if network),
            {overlay: DEVICE},
            frozenset(KnownPeer(overlay, ip_address(peer)) for peer in peers),
            frozenset(map(ip_network, encrypted)),
        )
        with self.host.entered():
            self.engine.accelerate(spec)

    def status(self):
        return self.engine.accelerator_status()

    def view_of(self, remote=None):
        remote = ip_address(remote or self.peer.address)
        return next((peer for peer in self.status().peers if peer.remote == remote), None)

    def wait_for(self, state_or_reason, remote=None):
        def current():
            peer = self.view_of(remote)
            return peer and (peer.reason or peer.state)

        try:
            wait_until(lambda: current() == state_or_reason)
        except Exception:
            raise AssertionError(f"{self.host.name} has {current()}, not {state_or_reason}") from None

    def drops(self):
        with self.host.entered():
            return {reason: count for reason, count in self.engine.status().drops.items() if count}
