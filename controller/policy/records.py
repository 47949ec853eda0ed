"""What the controller has learned from hosts, kept in flows that no frame reaches.

The controller stores nothing itself. While a database or a host is out of reach, it plans from these
records, so that neither its own restart nor a second controller's better view changes a membership.
Names are kept as digests.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Final

from ..config import Config, Host
from ..openflow.fields import ETH_SRC, IN_PORT, METADATA, TUN_ID, parse_fields, reg
from ..openflow.messages import Flow, FlowEntry
from .database import Label
from .key_ledger import KeyUse
from .layout import Table, digest

# No network can have this name.
_UNKNOWN_NETWORK: Final = "?"
# Tells the records of key_ledger.py from the rest, and from each other.
_KIND: Final = reg(0)
_USE, _CONTESTED, _CLEARED = 1, 2, 3


@lru_cache(maxsize=65536)
def _digest(name: str) -> int:
    return digest(name.encode())


def _record(match: bytes) -> Flow:
    return Flow(Table.RECORDS, 1, match)


def host_record(host: Host, has_unsafe_stt_port: bool) -> Flow:
    return _record(TUN_ID.equals(_digest(host.name)) + (ETH_SRC.equals(1) if has_unsafe_stt_port else b""))


def label_records(config: Config, ports: Mapping[int, str], labels: Mapping[int, Label]) -> Iterator[Flow]:
    for number, label in sorted(labels.items()):
        match = IN_PORT.equals(number) + TUN_ID.equals(_digest(ports[number]))
        if label.network:
            match += METADATA.equals(
                _digest(label.network if label.network in config.networks else _UNKNOWN_NETWORK)
            )
        yield _record(match + (ETH_SRC.equals(label.mac) if label.mac else b""))


def member_records(network: str, hosts: Iterable[str]) -> Iterator[Flow]:
    in_network = METADATA.equals(_digest(network))
    return (_record(in_network + TUN_ID.equals(_digest(host))) for host in hosts)


def use_record(use: KeyUse) -> Flow:
    return _record(_about(_USE, use.key) + TUN_ID.equals(use.name) + ETH_SRC.equals(use.ports))


def contest_records(key: int, cleared: Iterable[str] = ()) -> list[Flow]:
    peers = (_record(_about(_CLEARED, key) + TUN_ID.equals(_digest(host))) for host in cleared)
    return [_record(_about(_CONTESTED, key)), *peers]


def _about(kind: int, key: int) -> bytes:
    return _KIND.equals(kind) + METADATA.equals(key)


class Names:
    """The file's names, by digest."""

    def __init__(self, config: Config) -> None:
        self.hosts = {_digest(name): name for name in config.hosts}
        self.networks = {_digest(name): name for name in config.networks}


class Records:
    def __init__(self, flows: Iterable[FlowEntry], names: Names) -> None:
        self.host: str | None = None
        self.has_unsafe_stt_port = False
        self.members: dict[str, set[str]] = defaultdict(set)  # the hosts of each network with `join`
        self.key_uses: set[KeyUse] = set()
        self.contested: set[int] = set()
        self.cleared: dict[int, set[str]] = defaultdict(set)  # peers, by key
        self._labels: dict[tuple[int, int], Label] = {}
        for flow in flows:
            match = parse_fields(flow.match)
            subject, network = match.get(TUN_ID.header, 0), None
            if kind := match.get(_KIND.header):
                key = match.get(METADATA.header, 0)
                if kind == _USE:
                    self.key_uses.add(KeyUse(key, subject, match.get(ETH_SRC.header, 0)))
                elif kind == _CONTESTED:
                    self.contested.add(key)
                elif subject in names.hosts:
                    self.cleared[key].add(names.hosts[subject])
                continue
            if METADATA.header in match:
                network = names.networks.get(match[METADATA.header], _UNKNOWN_NETWORK)
            if IN_PORT.header in match:
                self._labels[match[IN_PORT.header], subject] = Label(network, match.get(ETH_SRC.header))
            elif network is None:
                self.host = names.hosts.get(subject)
                self.has_unsafe_stt_port = ETH_SRC.header in match
            elif subject in names.hosts:
                self.members[network].add(names.hosts[subject])

    def labels(self, ports: Mapping[int, str]) -> dict[int, Label]:
        return {
            number: label
            for number, name in ports.items()
            if (label := self._labels.get((number, _digest(name))))
        }
