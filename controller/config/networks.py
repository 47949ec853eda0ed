"""Reads the `networks` section.

Stored files may hold brackets that were meant as the shell's, and that are ranges of numbers here (see
patterns.py). They must load. So a fault that involves a range is a warning, and the ports or hosts at
fault stay out of the network.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Final

from . import values
from .document import ConfigError, Node, Unique, quote, shorten, suggest
from .model import MAX_HOSTS_PER_NETWORK, Attachment, Host, Learning, Network, PortIndex, find_clash
from .patterns import is_literal, read_pattern

LEARNING_MAXIMA: Final = {"mac_age": 65535, "mac_limit": 1_000_000, "port_mac_limit": 1_000_000}
_FLAGS: Final = ("join", "port_security")
_MAX_ENTRY_LENGTH: Final = 4096
# These bound the memory that a file takes. An entry of `ports` counts once for each host that it names.
MAX_ENTRIES: Final = 2_500_000
MAX_PATTERNS: Final = 100_000


def read_learning(fields: Mapping[str, Node], defaults: Learning) -> Learning:
    given = {
        name: values.number(fields[name], name, 1, highest)
        for name, highest in LEARNING_MAXIMA.items()
        if name in fields
    }
    return replace(defaults, **given) if given else defaults


def _has_range(text: str) -> bool:
    return any(read_pattern(part).ranges for part in text.split("/", 1))


class NetworkReader:
    def __init__(self, hosts: Mapping[str, Host], learning: Learning) -> None:
        self.warnings: dict[str, None] = {}  # an ordered set
        self._hosts = hosts
        self._learning = learning
        self._keys = Unique("key")
        self._hosts_by_pattern = {name: frozenset([name]) for name in hosts}
        self._stt_ports = {host.stt_port for host in hosts.values()}
        self._has_databases = any(host.ovsdb for host in hosts.values())
        self._entries = 0
        self._patterns: set[str] = set()

    def read(self, section: Node) -> dict[str, Network]:
        networks = {name: self._network(name, *entry) for name, entry in section.entries("networks").items()}
        self._refuse_shared_ports([entry for network in networks.values() for entry in network.attachments])
        return networks

    def _warn(self, line: int, cause: str) -> None:
        self.warnings[f"line {line}: {shorten(cause)}"] = None

    def _refuse(self, line: int, cause: str, *entries: str) -> None:
        if not any(map(_has_range, entries)):
            raise ConfigError(line, cause)
        self._warn(line, cause)

    def _network(self, name: str, line: int, node: Node) -> Network:
        what = f"network {values.name(line, name, 'network')}"
        fields = node.fields(what, ["key"], ["ports", *_FLAGS, *LEARNING_MAXIMA])
        join, port_security = (flag in fields and values.flag(fields[flag], flag) for flag in _FLAGS)
        if "ports" not in fields and not join:
            raise ConfigError(node.line, f"{what} needs the field 'ports', or `join: true`")
        if join and not self._has_databases:
            self._warn(line, f"no port can join {what}, because no host has an `ovsdb`")
        key = values.number(fields["key"], "key", 0, values.MAX_64_BITS)
        self._keys.claim(key, what, fields["key"])
        entries = [self._attachment(name, item) for item in fields.get("ports", Node(line, "")).items()]
        if not port_security and any(entry.macs or entry.ips is not None for entry in entries):
            self._warn(line, f"`mac` and `ips` have no effect in {what} without `port_security: true`")
        named = {host for entry in entries for host in entry.hosts}
        members = self._members(line, what, sorted(named), [entry.text for entry in entries])
        if len(members) < len(named):
            entries = [replace(entry, hosts=entry.hosts.intersection(members)) for entry in entries]
        learning = read_learning(fields, self._learning)
        return Network(name, key, tuple(members), tuple(entries), learning, join, port_security)

    def _members(self, line: int, what: str, hosts: list[str], entries: list[str]) -> list[str]:
        if len(hosts) > MAX_HOSTS_PER_NETWORK:
            self._refuse(
                line, f"{what} has {len(hosts)} hosts; the limit is {MAX_HOSTS_PER_NETWORK}", *entries
            )
        by_family = {self._hosts[host].address.version: host for host in hosts}
        if len(by_family) > 1:
            cause = f"{what} cannot join host {by_family[4]} (IPv4) and host {by_family[6]} (IPv6)"
            self._refuse(line, cause, *entries)
            hosts = [host for host in hosts if self._hosts[host].address.version == next(iter(by_family))]
        return hosts[:MAX_HOSTS_PER_NETWORK]

    def _attachment(self, network: str, node: Node) -> Attachment:
        what = f"a port of network {network}"
        fields = {"port": node}
        if isinstance(node.value, dict):
            fields = node.fields(what, ["port"], ["vlan", "mac", "ips"])
        vlan = values.number(fields["vlan"], "vlan", 1, 4094) if "vlan" in fields else None
        for name in ("mac", "ips"):
            if name in fields and fields[name].value == "":
                raise ConfigError(fields[name].line, f"{name} has no value")
        macs = tuple(map(values.mac, fields["mac"].items())) if "mac" in fields else ()
        ips = tuple(map(values.prefix, fields["ips"].items())) if "ips" in fields else None
        line, text = fields["port"].line, fields["port"].text(what)
        host_pattern, slash, port = text.partition("/")
        if not slash or len(text) > _MAX_ENTRY_LENGTH:
            raise ConfigError(line, f"a port is written HOST/PORT, as in a/red0, not {quote(text)}")
        hosts = self._find_hosts(line, host_pattern)
        values.port_name(line, port)
        self._count(line, len(hosts), port)
        if port in self._stt_ports and (own := [h for h in hosts if self._hosts[h].stt_port == port]):
            self._refuse(line, f"{text} is the STT port of host {min(own)}, not a tenant's port", text)
        return Attachment(network, text, hosts, port, vlan, line, macs, ips)

    def _count(self, line: int, hosts: int, port: str) -> None:
        self._entries += hosts
        if self._entries > MAX_ENTRIES:
            raise ConfigError(line, f"the file has over {MAX_ENTRIES:,} ports and patterns on all its hosts")
        if not is_literal(port):
            self._patterns.add(port)
        if len(self._patterns) > MAX_PATTERNS:
            raise ConfigError(line, f"the file has over {MAX_PATTERNS:,} different patterns for ports")

    def _find_hosts(self, line: int, text: str) -> frozenset[str]:
        if text not in self._hosts_by_pattern:
            pattern = read_pattern(text)
            if pattern.is_literal:
                hint = suggest(text, self._hosts) or "; add it under `hosts`"
                raise ConfigError(line, f"unknown host {quote(text)}{hint}")
            self._hosts_by_pattern[text] = frozenset(filter(pattern.matches, self._hosts))
            if not self._hosts_by_pattern[text]:
                self._refuse(line, f"no host matches {quote(text)}", text)
        return self._hosts_by_pattern[text]

    def _refuse_shared_ports(self, entries: list[Attachment]) -> None:
        """Refuses an entry whose plainest match is claimed by another entry too.

        Patterns that meet only in unlikely names, as red* and *-db do, pass. Should such a port
        appear, it joins neither network.
        """
        index = PortIndex(entries)
        for host in sorted(self._hosts):
            by_example: dict[str, set[str]] = {}
            for text in index.patterns(host):
                if is_literal(text):
                    by_example.setdefault(text, set()).add(text)
                elif (pattern := read_pattern(text)).matches(pattern.example):
                    by_example.setdefault(pattern.example, set()).add(text)
            for port, patterns in by_example.items():
                found = index.find(host, port)
                if len(found) > 1 and find_clash(found):
                    self._refuse_clashes(host, [e for e in found if e.port_pattern in patterns], found)

    def _refuse_clashes(self, host: str, plain: list[Attachment], matching: list[Attachment]) -> None:
        """`plain` are those of `matching` whose plainest match the port is."""
        clashes = ((one, other) for one in plain for other in matching if one.clashes_with(other))
        if not (clash := next(clashes, None)):
            return
        first, second = sorted(clash, key=lambda entry: entry.line)
        if first.network == second.network:
            remedy = "a network can be on a port only once"
        else:
            remedy = "a port can be in two networks only with a different `vlan` for each"
        self._refuse(
            second.line,
            f"on host {host}, {second.text} of network {second.network} is also "
            f"{first.text} of network {first.network} on line {first.line}; {remedy}",
            first.text,
            second.text,
        )
