"""Three chassis under OVN: the switches west and east, and a router between them.

a      b      c
a1     b1     c1     west, 10.1.0.0/24 and fd00:1::/64
       b2            east, 10.2.0.0/24 and fd00:2::/64
"""

import shlex
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from tests.support import ping, report, wait_until
from tools.ovn import Ovn

SWITCHES = {1: "west", 2: "east"}


def _wide_keys_work(status):
    return bool(status["wide_keys"]) and all(target["works"] for target in status["wide_keys"])


def _peers_are_accelerated(status):
    peers = (status["accelerator"] or {}).get("peers", ())
    return sum((peer["state"], peer["reason"]) == ("accelerated", None) for peer in peers) >= 2


class Transport(NamedTuple):
    encapsulation: str
    accelerated_networks: str
    # Whether a host, as it reports itself, is ready to send and receive STT.
    is_ready: Callable
    # When the emulator stalls, an accelerator's lease may end, and some frames take the real tunnel.
    least_share: float


TRANSPORTS = {
    "stt": Transport("stt", "", _wide_keys_work, 1),
    "accelerated": Transport("geneve", "192.0.2.0/24,2001:db8::/64", _peers_are_accelerated, 0.5),
}


class Deployment:
    def __init__(self, lab):
        self.lab = lab
        self.a, self.b, self.c = self.hosts = lab.hosts
        self.ovn = Ovn(lab)
        self._in_use = self._transport = None
        for host in self.hosts:
            host.switch.start("system")
        lab.each(lambda host: self.ovn.add_chassis(host, "stt"))
        commands = ["lr-add router"]
        for number, switch in SWITCHES.items():
            addresses = f"02:00:00:00:0{number}:fe 10.{number}.0.254/24 fd00:{number}::fe/64"
            commands += [f"ls-add {switch}", *self.router_port(switch, addresses)]
        self.nbctl(*commands)
        self.a1, self.b1, self.c1 = lab.each(lambda host: self._add_tenant(host, 1))
        self.b2 = self._add_tenant(self.b, 2)

    def _add_tenant(self, host, number):
        addresses = f"10.{number}.0.{host.number}/24", f"fd00:{number}::{host.number}/64"
        mac = f"02:00:00:00:0{number}:0{host.number}"
        tenant = self.ovn.add_tenant(host, SWITCHES[number], f"{host.name}{number}", mac, *addresses)
        tenant.ip(f"route add default via 10.{number}.0.254", f"route add default via fd00:{number}::fe")
        return tenant

    @staticmethod
    def router_port(switch, addresses):
        port = f"{switch}-router"
        return [
            f"lrp-add router router-{switch} {addresses}",
            f"lsp-add {switch} {port}",
            f"lsp-set-type {port} router",
            f"lsp-set-addresses {port} router",
            f"lsp-set-options {port} router-port=router-{switch}",
        ]

    def nbctl(self, *commands):
        """In one transaction. Returns once every chassis has the flows."""
        words = [word for command in commands for word in ("--", *shlex.split(command))]
        return self.ovn.nbctl("--wait=hv", *words)

    def use(self, name, ipv6=False):
        self._transport = transport = TRANSPORTS[name]
        if self._in_use != (name, ipv6):
            self._in_use = None
            self.encapsulate(dict.fromkeys(self.hosts, transport.encapsulation), ipv6)
            setting = f'other_config:stt-accelerate="{transport.accelerated_networks}"'
            self.lab.each(lambda host: host.switch.vsctl("set", "open_vswitch", ".", setting))
            ping(self.a1, self.b1.address)
            self._in_use = name, ipv6
        for host in self.hosts:
            wait_until(lambda host=host: transport.is_ready(report(host)), f"STT on {host.name}")

    def encapsulate(self, offers, ipv6=False):
        """Sets each chassis's ovn-encap-type, and waits for the tunnels that OVN then chooses."""
        addresses = {host: host.address6 if ipv6 else host.address for host in self.hosts}

        def chosen(one, other):
            return "geneve" if "geneve" in offers[one] and "geneve" in offers[other] else "stt"

        def configure(host):
            self.ovn.configure(host, {"ovn-encap-type": offers[host], "ovn-encap-ip": addresses[host]})

        self.lab.each(configure)
        for host in self.hosts:
            wanted = {addresses[peer]: chosen(host, peer) for peer in self.hosts if peer is not host}
            wait_until(lambda h=host, w=wanted: self.ovn.tunnels(h) == w, f"{wanted} on {host.name}")
        self.ovn.sync()

    @contextmanager
    def rearranged(self):
        """For a test that calls `encapsulate` itself."""
        self._in_use = None
        yield

    @contextmanager
    def over_stt(self, sender, least_bytes):
        """Checks that a host has sent so much as STT meanwhile."""

        def sent():
            return sum(peer["tx_bytes"] for peer in report(sender)["peers"])

        before = sent()
        yield
        assert sent() - before >= least_bytes * self._transport.least_share
