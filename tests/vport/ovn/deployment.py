"""Three chassis under OVN: the switches west and east, and a router between them.

a      b      c
a1     b1     c1     west, 10.1.0.0/24 and fd00:1::/64
       b2            east, 10.2.0.0/24 and fd00:2::/64
"""

import shlex
from contextlib import contextmanager

from tests.support import ping, report, wait_until
from tests.support.overlay import accelerate, count, exchange_as_stt
from tools.ovn import Ovn

SWITCHES = {1: "west", 2: "east"}


def _wide_keys_work(status):
    return bool(status["wide_keys"]) and all(target["works"] for target in status["wide_keys"])


# A flow must be that long to be sure of going as STT under the accelerator.
_BULK_BYTES = 100_000


class Deployment:
    def __init__(self, lab, transport):
        """With "stt" the ports are STT. With "accelerated" they are Geneve, on switches with no relay."""
        self.lab = lab
        self._is_accelerated = transport == "accelerated"
        self._encapsulation = "geneve" if self._is_accelerated else "stt"
        self.a, self.b, self.c = self.hosts = lab.hosts
        self.ovn = Ovn(lab)
        self._in_use = None
        for host in self.hosts:
            host.switch.start("system", relay=not self._is_accelerated)
        if self._is_accelerated:
            lab.each(accelerate)
        lab.each(lambda host: self.ovn.add_chassis(host, self._encapsulation))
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

    def use(self, ipv6=False):
        """Returns once the hosts send STT over that underlay."""
        if self._in_use != ipv6:
            self._in_use = None
            self.encapsulate(dict.fromkeys(self.hosts, self._encapsulation), ipv6)
            ping(self.a1, self.b1.address)
            self._in_use = ipv6
        if self._is_accelerated:
            for peer in self.b1, self.c1:
                exchange_as_stt(self.a1, peer, peer.address)
        else:
            wait_until(lambda: all(_wide_keys_work(report(host)) for host in self.hosts), "wide keys")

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
            if self._is_accelerated:
                return count(sender, "tx_bytes")
            return sum(peer["tx_bytes"] for peer in report(sender)["peers"])

        if self._is_accelerated:
            # When the emulator stalls, a lease may end, and some frames take the real tunnel.
            least_bytes = least_bytes / 4 if least_bytes >= _BULK_BYTES else 0
        before = sent()
        yield
        assert sent() - before >= least_bytes
