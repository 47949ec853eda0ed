"""The ways to join two tenants of OVS's kernel datapath, all at one MTU, or two hosts with no switch."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from ovs_stt.bench.contenders import peer_of, tenant_address
from ovs_stt.bench.counted import (
    DEVICE,
    FAST_DEVICE,
    FAST_GENEVE,
    FIXED,
    FLOW,
    GENEVE,
    HOSTS,
    HOSTS_WITH_ACCELERATOR,
    HOSTS_WITH_PORT,
    LINK,
    OVN_FAST,
    OVN_GENEVE,
    OVN_STT,
    WIDE,
)
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, VXLAN
from ovs_stt.bench.tunnels import KEY, Vxlan
from ovs_stt.lab import Host, Lab, wait_until
from tools.counted.meters import Ends, Requests
from tools.counted.tap import add_tenant_on_tap
from tools.guest.nics import emulated_nics
from tools.ovn import TENANT_MTU, Ovn

_WIDE_KEY = 0x1122334455667788
_TENANT, _TUNNEL = "tenant0", "tunnel0"
_LINK_ADDRESS = "203.0.113.{}"


class Daemons(Enum):
    """What runs beside the switches. The ports' engine comes last, since it outlives its daemon."""

    NONE = auto()
    ACCELERATOR = auto()
    PORTS = auto()


class Tenants(Enum):
    """How the tenants join their switch."""

    VETH = auto()
    TAP = auto()
    OVN = auto()


class Site:
    """Two hosts with a switch each. Daemons are slow to start in a guest, so all contenders share them."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.nic = Host.underlay
        self.ovn: Ovn | None = None
        self._daemons = Daemons.NONE
        self._tenants: Tenants | None = None
        self._taps = ExitStack()
        self._lent = {self.nic}
        lab.each(lambda host: host.switch.start("system", relay=False))

    def prepare(self, daemons: Daemons, tenants: Tenants) -> None:
        if daemons != self._daemons:
            self._daemons = daemons
            self.lab.each(_start_accelerator if daemons == Daemons.ACCELERATOR else _start_ports)
        if tenants != self._tenants:
            self._remove_tenants()
            self._tenants = tenants
            self.ovn = Ovn(self.lab) if tenants == Tenants.OVN else None
            for host in self.lab.hosts:
                self._add_tenant(host)

    def use_nic(self, name: str) -> None:
        """Move the hosts' addresses to the NICs of a model, or back to the lab's own underlay."""
        if name not in self._lent:
            for host, nic in zip(self.lab.hosts, emulated_nics(name), strict=True):
                self.lab.lend(nic, host, name)
                # The emulator delivers a whole window at once, which overruns this model's usual ring.
                if name == "vmxnet3":
                    host.run("ethtool", "--set-ring", name, "rx", 4096)
                host.ip(f"link set dev {name} up")
            self._lent.add(name)
        for host in self.lab.hosts:
            host.ip(f"address flush dev {self.nic}", f"address add {host.address}/24 dev {name}")
        self.nic = name

    def _add_tenant(self, host: Host) -> None:
        address = f"{tenant_address(host.number)}/24"
        if self.ovn:
            self.ovn.add_chassis(host, "geneve")
            self.ovn.add_tenant(host, "net", f"port-{host.name}", f"02:00:00:00:00:0{host.number}", address)
            return
        host.switch.add_bridge("br0", "fail_mode=secure")
        if self._tenants == Tenants.TAP:
            add_tenant_on_tap(host, _TENANT, address, TENANT_MTU, self._taps)
        else:
            host.add_tenant(_TENANT, address, mtu=TENANT_MTU)

    def _remove_tenants(self) -> None:
        self._taps.close()
        for program in (self.ovn.northd, *self.ovn.controllers.values()) if self.ovn else ():
            program.kill()
        for host in self.lab.hosts:
            for tenant in host.tenants[:]:
                tenant.remove()
                host.switch.vsctl("del-br", str(tenant.bridge))

    def tenants(self) -> Ends:
        sender, receiver = (host.tenants[0] for host in self.lab.hosts)
        return Ends(sender, receiver, receiver.address)

    def hosts(self) -> Ends:
        sender, receiver = self.lab.hosts
        return Ends(sender, receiver, receiver.address)

    def link_devices(self) -> Ends:
        return self.hosts()._replace(address=_LINK_ADDRESS.format(2))


def reach(ends: Ends) -> None:
    ends.sender.run("ping", "-c", "3", "-i", "0.2", "-w", "20", ends.address)


def _start_accelerator(host: Host) -> None:
    host.daemon.start("--accelerate", "192.0.2.0/24", "--no-relay")


def _start_ports(host: Host) -> None:
    host.daemon.stop()
    host.switch.vswitchd.stop()
    host.switch.start("system")


def report_of(host: Host) -> Any:
    """What `ovs-stt show --json` prints, without the seconds that Python takes to start."""
    return json.loads(host.switch.appctl("--target=ovs-stt", "stt/show-json"))


Joining = Callable[[Site], AbstractContextManager[None]]


@dataclass(frozen=True)
class Contender:
    name: str
    join: Joining
    daemons: Daemons = Daemons.PORTS
    tenants: Tenants = Tenants.VETH
    ends: Callable[[Site], Ends] = Site.tenants


@contextmanager
def _port(site: Site, name: str, columns: str, key: int | None = None) -> Iterator[None]:
    """In `columns`, {peer} is the other host. With a `key`, the flows choose it and the peer."""

    def add(host: Host) -> None:
        peer = peer_of(host, site.lab).address
        host.switch.add_port("br0", name, *columns.format(peer=peer).split())
        match = f",tun_id={key:#x}" if key else ""
        choice = f"set_field:{key:#x}->tun_id,set_field:{peer}->tun_dst," if key else ""
        flows = f"in_port={_TENANT},actions={choice}{name}\nin_port={name}{match},actions={_TENANT}\n"
        host.run("ovs-ofctl", "--names", "replace-flows", "br0", "-", input=flows)

    try:
        site.lab.each(add)
        yield
    finally:
        site.lab.each(lambda host: host.switch.vsctl("--if-exists", "del-port", name))


def _tunnel(kind: str, key: int, site: Site) -> AbstractContextManager[None]:
    # With a UDP checksum, the receiver's GRO can merge a tunnel's packets.
    columns = f"type={kind} options:remote_ip=flow options:key=flow options:csum=true"
    return _port(site, _TUNNEL, columns, key)


def _fixed_port(site: Site) -> AbstractContextManager[None]:
    return _port(site, _TUNNEL, f"type=stt options:remote_ip={{peer}} options:key={KEY}")


@contextmanager
def _link_device(site: Site) -> Iterator[None]:
    def add(host: Host) -> None:
        peer = peer_of(host, site.lab).address
        host.switch.appctl("--target=ovs-stt", "stt/link-add", _TUNNEL, "remote", peer, "key", KEY)
        host.add_addresses(_TUNNEL, f"{_LINK_ADDRESS.format(host.number)}/24")

    site.lab.each(add)
    try:
        yield
    finally:
        site.lab.each(lambda host: host.switch.appctl("--target=ovs-stt", "stt/link-del", _TUNNEL))


@contextmanager
def _vxlan_device(site: Site) -> Iterator[None]:
    for host in site.lab.hosts:
        Vxlan(udpcsum=True, mtu=TENANT_MTU).add(host, _TUNNEL, peer_of(host, site.lab).address)
        host.add_addresses(_TUNNEL, f"{_LINK_ADDRESS.format(host.number)}/24")
    try:
        yield
    finally:
        site.lab.each(lambda host: host.ip(f"link delete {_TUNNEL}"))


@contextmanager
def _logical_switch(encapsulation: str, site: Site) -> Iterator[None]:
    ovn = site.ovn
    assert ovn
    for host in site.lab.hosts:
        ovn.configure(host, {"ovn-encap-type": encapsulation})
    wait_until(
        lambda: all(set(ovn.tunnels(host).values()) == {encapsulation} for host in site.lab.hosts),
        f"OVN's {encapsulation} ports",
    )
    ovn.sync()
    yield


@contextmanager
def _accelerated(join: Joining, site: Site, ends: Callable[[Site], Ends] = Site.tenants) -> Iterator[None]:
    def is_accelerated(way: Ends) -> bool:
        before = accelerated_frames(site.lab)
        # Only large frames make a host prove its peer.
        with Requests((1 << 16,)).warmed_up(way):
            return accelerated_frames(site.lab) > before

    with join(site):
        sender, receiver, address = there = ends(site)
        reach(there)
        # In every network here, the sender is host 1.
        for way in there, Ends(receiver, sender, f"{address.rpartition('.')[0]}.1"):
            wait_until(partial(is_accelerated, way), "the accelerator", timeout=30)
        yield


def accelerated_frames(lab: Lab) -> int:
    peers = (peer for host in lab.hosts for peer in report_of(host)["accelerator"]["peers"])
    return sum(peer["counters"]["rx_packets"] for peer in peers)


_geneve, _vxlan = partial(_tunnel, "geneve", KEY), partial(_tunnel, "vxlan", KEY)
_flow_port = partial(_tunnel, "stt", KEY)
_fast_geneve = partial(_accelerated, _geneve)
_fast_device = partial(_accelerated, _vxlan_device, ends=Site.link_devices)
_ovn_geneve = partial(_logical_switch, "geneve")

# By the names that `--only` takes.
CONTENDERS = {
    "hosts": Contender(HOSTS, lambda _: nullcontext(), Daemons.NONE, ends=Site.hosts),
    "bare": Contender(BARE, lambda site: _port(site, site.nic, ""), Daemons.NONE),
    "geneve": Contender(GENEVE, _geneve, Daemons.NONE),
    "vxlan": Contender(VXLAN, _vxlan, Daemons.NONE),
    "fixed": Contender(FIXED, _fixed_port),
    "flow": Contender(FLOW, _flow_port),
    "wide": Contender(WIDE, partial(_tunnel, "stt", _WIDE_KEY)),
    "hosts-port": Contender(HOSTS_WITH_PORT, _flow_port, ends=Site.hosts),
    "link": Contender(LINK, _link_device, ends=Site.link_devices),
    "fast-geneve": Contender(FAST_GENEVE, _fast_geneve, Daemons.ACCELERATOR),
    "fast-vxlan": Contender(FAST_VXLAN, partial(_accelerated, _vxlan), Daemons.ACCELERATOR),
    "hosts-fast": Contender(HOSTS_WITH_ACCELERATOR, _fast_geneve, Daemons.ACCELERATOR, ends=Site.hosts),
    "ovn-geneve": Contender(OVN_GENEVE, _ovn_geneve, Daemons.NONE, tenants=Tenants.OVN),
    "ovn-stt": Contender(OVN_STT, partial(_logical_switch, "stt"), tenants=Tenants.OVN),
    "ovn-fast": Contender(
        OVN_FAST, partial(_accelerated, _ovn_geneve), Daemons.ACCELERATOR, tenants=Tenants.OVN
    ),
    "device": Contender(DEVICE, _vxlan_device, Daemons.NONE, ends=Site.link_devices),
    "fast-device": Contender(FAST_DEVICE, _fast_device, Daemons.ACCELERATOR, ends=Site.link_devices),
    "tap-geneve": Contender(GENEVE, _geneve, Daemons.NONE, tenants=Tenants.TAP),
    "tap-flow": Contender(FLOW, _flow_port, tenants=Tenants.TAP),
    "tap-fast": Contender(FAST_GENEVE, _fast_geneve, Daemons.ACCELERATOR, tenants=Tenants.TAP),
}
