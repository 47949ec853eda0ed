"""What a checked file says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import Final

from .patterns import PatternSet, is_literal

Address = IPv4Address | IPv6Address
Prefix = IPv4Network | IPv6Network

# Open vSwitch cuts a packet's actions off at 64 KB, which a broadcast to 565 IPv6 hosts exceeds.
MAX_HOSTS_PER_NETWORK: Final = 500


@dataclass(frozen=True)
class Endpoint:
    address: Address
    port: int

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if self.address.version == 6 else f"{self.address}:{self.port}"


@dataclass(frozen=True)
class TlsFiles:
    private_key: Path
    certificate: Path
    ca_cert: Path


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    dpid: int | None  # None lets the database or the switch's origin tell which bridge it is
    address: Address
    stt_port: str
    ovsdb: str | None = None
    # Addresses beside `address` from which its switch may connect.
    connects_from: tuple[Address, ...] = ()


@dataclass(frozen=True, slots=True)
class Attachment:
    """One entry of a network's `ports`."""

    network: str
    text: str
    hosts: frozenset[str]
    port_pattern: str
    vlan: int | None
    line: int = field(compare=False)
    macs: tuple[int, ...] = ()
    ips: tuple[Prefix, ...] | None = None  # None allows any

    def clashes_with(self, other: Attachment) -> bool:
        """Whether no port can obey both entries.

        Networks can share a port only under different tags. An untagged network carries its
        tenant's own tags, which would otherwise be a way into the port's other networks.
        """
        if self.network == other.network:
            return self.vlan != other.vlan
        return self.vlan is None or other.vlan is None or self.vlan == other.vlan


def find_clash(entries: Iterable[Attachment]) -> tuple[Attachment, Attachment] | None:
    """Two of a port's entries that it cannot both obey. A trunk has thousands, so this is one pass."""
    by_network: dict[str, Attachment] = {}
    by_vlan: dict[int | None, Attachment] = {}
    first = None
    for entry in entries:
        first = first or entry
        same_network = by_network.setdefault(entry.network, entry)
        same_vlan = by_vlan.setdefault(entry.vlan, entry)
        # An untagged entry clashes with every different one, so with the first, or it is the first.
        for earlier in (first, same_network, same_vlan):
            if earlier is not entry and earlier.clashes_with(entry):
                return earlier, entry
    return None


class PortIndex:
    def __init__(self, attachments: Iterable[Attachment]) -> None:
        self._entries: dict[str, dict[str, list[Attachment]]] = defaultdict(lambda: defaultdict(list))
        for entry in attachments:
            for host in entry.hosts:
                self._entries[host][entry.port_pattern].append(entry)
        self._patterns = PatternSet(text for by_pattern in self._entries.values() for text in by_pattern)

    def find(self, host: str, port: str) -> list[Attachment]:
        """The entries that match a port of a host, in the order of the file."""
        by_pattern = self._entries.get(host, {})
        found = [entry for text in self._patterns.find(port) for entry in by_pattern.get(text, ())]
        return sorted(found, key=lambda entry: (entry.line, entry.text))

    def patterns(self, host: str) -> Iterable[str]:
        return self._entries.get(host, {}).keys()

    def named_ports(self, host: str) -> list[str]:
        """The ports that the file gives to just this host, with no pattern."""
        return [
            text
            for text, entries in self._entries.get(host, {}).items()
            if is_literal(text) and any(entry.text == f"{host}/{text}" for entry in entries)
        ]


@dataclass(frozen=True)
class Learning:
    mac_age: int = 300
    # Addresses that a switch learns from the network's other hosts, and from each of its ports.
    mac_limit: int = 4096
    port_mac_limit: int = 1024


@dataclass(frozen=True, slots=True)
class Network:
    name: str
    key: int
    hosts: tuple[str, ...]  # those that `attachments` name
    attachments: tuple[Attachment, ...]
    learning: Learning
    join: bool = False
    port_security: bool = False


@dataclass(frozen=True)
class Config:
    listen: Endpoint
    status: Endpoint | None
    tls: TlsFiles | None
    drop_unlisted_ports: bool
    hosts: Mapping[str, Host]
    networks: Mapping[str, Network]
    warnings: tuple[str, ...] = field(default=(), compare=False)
    # If so, the controller does without it should the port be taken.
    is_status_default: bool = False

    @cached_property
    def hosts_by_dpid(self) -> Mapping[int, Host]:
        return {host.dpid: host for host in self.hosts.values() if host.dpid is not None}

    @cached_property
    def port_index(self) -> PortIndex:
        return PortIndex(entry for network in self.networks.values() for entry in network.attachments)
