"""Which of a switch's ports, and which other hosts, are in which network."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Final, NamedTuple

from ..config import Address, Attachment, Config, Host, Learning
from ..config.document import quote
from ..config.model import Prefix, find_clash
from ..config.patterns import is_literal
from ..openflow.messages import LOCAL_PORT
from ..openflow.stt_port import find_number
from .database import MAC_LABEL, NETWORK_LABEL, Label
from .problems import Kind, Problem, name_some

# A broadcast is one flow with an output for each port, and an OpenFlow message holds 64 KB.
MAX_PORTS_PER_NETWORK: Final = 1000
# 00:00:5e:00:01:xx and 00:00:5e:00:02:xx (RFC 5798).
_VRRP_PREFIXES: Final = (0x00005E0001, 0x00005E0002)
# On the userspace datapath, the host's daemon adds such a port beside the STT port.
_RECEIVING_PORT: Final = re.compile(r"sttrx[0-9]+_sys")


class Sources(NamedTuple):
    """What a port may send from, under port security."""

    macs: tuple[int, ...]
    ips: tuple[Prefix, ...] | None  # None allows any


@dataclass(frozen=True)
class TenantPort:
    number: int
    name: str
    vlan: int | None
    sources: Sources | None = None


@dataclass(frozen=True)
class LocalNetwork:
    """A network as one switch sees it."""

    name: str
    key: int
    ports: tuple[TenantPort, ...]
    peers: tuple[Address, ...]
    learning: Learning


@dataclass(frozen=True)
class Plan:
    """The default is that of a switch which the file does not list: no flows at all."""

    host: Host | None = None
    stt_port: int | None = None
    networks: tuple[LocalNetwork, ...] = ()
    drop_unlisted_ports: bool = False
    probe_key: int = 0

    @cached_property
    def peers(self) -> list[Address]:
        by_number = {int(peer): peer for network in self.networks for peer in network.peers}
        return [by_number[number] for number in sorted(by_number)]


class Attached(NamedTuple):
    stt_port: int | None
    members: dict[str, tuple[TenantPort, ...]]  # by network; one with no port here is left out
    problems: list[Problem]


def is_tunnel_port(host: Host, name: str) -> bool:
    return name == host.stt_port or _RECEIVING_PORT.fullmatch(name) is not None


def attach_ports(
    config: Config, host: Host, ports: Mapping[int, str], labels: Mapping[int, Label]
) -> Attached:
    """`ports` has the switch's port names by number."""
    stt_port = find_number(ports, host.stt_port)
    problems = []
    members: dict[str, list[TenantPort]] = {}
    for number, name in sorted(ports.items()):
        if is_tunnel_port(host, name):
            continue
        label = labels.get(number, Label())
        entries = config.port_index.find(host.name, name)
        if number == LOCAL_PORT:
            # The bridge's own port leads into the host's stack: no wildcard may hand it to a tenant.
            entries = [entry for entry in entries if is_literal(entry.port_pattern)]
        if label.network and all(entry.network != label.network for entry in entries):
            entries.append(
                Attachment(label.network, f"the label {NETWORK_LABEL}", frozenset(), name, None, 0)
            )
        if cause := _find_refusal(config, entries):
            problems.append(
                Problem(Kind.PORT_REFUSED, f"port {name} is in no network, because {cause}", name)
            )
            continue
        by_network: dict[str, list[Attachment]] = {}
        for entry in entries:
            by_network.setdefault(entry.network, []).append(entry)
        for network, own in by_network.items():
            sources = _sources(own, label) if config.networks[network].port_security else None
            members.setdefault(network, []).append(TenantPort(number, name, own[0].vlan, sources))
    if stt_port is None:
        problems.append(
            Problem(
                Kind.STT_PORT,
                f"the STT port {host.stt_port} is missing, so tenants reach only this host; add it with "
                f"`ovs-vsctl add-port BRIDGE {host.stt_port} -- set interface {host.stt_port} type=stt`",
            )
        )
    problems += _member_problems(members)
    if missing := sorted(set(config.port_index.named_ports(host.name)).difference(ports.values())):
        problems.append(
            Problem(Kind.PORT_MISSING, f"the file lists {name_some(missing)}, which the bridge lacks")
        )
    kept = {name: tuple(found[:MAX_PORTS_PER_NETWORK]) for name, found in sorted(members.items())}
    return Attached(stt_port, kept, problems)


def _find_refusal(config: Config, entries: list[Attachment]) -> str | None:
    # A label is the last entry, and the only one that has no line. One that is of no use still keeps
    # a pattern from giving the port to a tenant whom the label does not name.
    if entries and not entries[-1].line:
        name = entries[-1].network
        if name not in config.networks:
            return f"its label {NETWORK_LABEL} names {quote(name)}, which the file lacks"
        if not config.networks[name].join:
            return f"its label {NETWORK_LABEL} names {name}, which lacks `join: true`"
    if clash := find_clash(entries):
        return "both {0.text} of {0.network} and {1.text} of {1.network} claim it; remove one".format(*clash)
    return None


def _sources(entries: list[Attachment], label: Label) -> Sources:
    macs = {mac for entry in entries for mac in entry.macs}
    # A virtual router's address comes on top of the port's own; any other takes its place.
    if label.mac and all(mac >> 8 in _VRRP_PREFIXES for mac in macs):
        macs.add(label.mac)
    listed = [entry.ips for entry in entries if entry.ips is not None]
    ips = tuple(dict.fromkeys(ip for each in listed for ip in each)) if listed else None
    return Sources(tuple(sorted(macs)), ips)


def _member_problems(members: Mapping[str, list[TenantPort]]) -> Iterator[Problem]:
    for name, ports in members.items():
        if len(ports) > MAX_PORTS_PER_NETWORK:
            yield Problem(
                Kind.LIMIT_REACHED,
                f"only the first {MAX_PORTS_PER_NETWORK} ports of network {name} are attached",
            )
        for port in ports:
            if port.sources and not port.sources.macs:
                yield Problem(
                    Kind.MAC_UNKNOWN,
                    f"port {port.name} may send nothing, because network {name} has port security and the "
                    f"port's MAC address is unknown; give `mac` in the file, or external_ids:{MAC_LABEL} "
                    "on a host with `ovsdb`",
                    port.name,
                )
