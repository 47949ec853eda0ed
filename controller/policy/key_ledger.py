"""Keeps a key that has passed to another network from joining its old tenant to its new one.

A host that is cut off from the controller goes on using the key for the old network. So the new network
leaves a host out until that host is known to have let go. The controller stores nothing, and therefore
each switch keeps records (see records.py):

- its *uses*: the network for which it has each key
- the *contested* keys among those that it has or had: some host may still use them for another network
- the peers that are *cleared* for a contested key, which stay so when the controller restarts
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Set
from typing import Final, NamedTuple

from ..config import Config, Network
from .layout import digest

# A datapath follows its cached flows for up to half a second after the switch has confirmed a change.
# The clock moves in whole ticks, so this is at least one second.
_DRAIN_TIME: Final = 1.5


class KeyUse(NamedTuple):
    """Digests. A network stays the same one while either its name or its list of ports does."""

    key: int
    name: int
    ports: int


def _describe_use(network: Network) -> KeyUse:
    entries = sorted((entry.text, entry.vlan or 0) for entry in network.attachments)
    # Labels name the network, so its name is part of what chooses the ports.
    ports = (entries, network.name if network.join else "")
    return KeyUse(digest(b"%d" % network.key), digest(network.name.encode()), digest(repr(ports).encode()))


class KeyLedger:
    """Its keys are digests, as in `KeyUse`."""

    def __init__(self) -> None:
        self.uses: dict[str, KeyUse] = {}  # by network, as the file has them
        self._by_key: dict[int, KeyUse] = {}
        self._hosts: dict[str, frozenset[KeyUse]] = {}  # as last seen
        self._unseen: set[str] = set()
        # For each contested key, the hosts that are known to use it for another network.
        self._holders: dict[int, set[str]] = defaultdict(set)
        # Hosts that have just let go of a key, and when their datapaths will have followed.
        self._draining: dict[int, dict[str, float]] = defaultdict(dict)
        self._changed: set[int] = set()

    def config_changed(self, config: Config) -> None:
        self.uses = {name: _describe_use(network) for name, network in config.networks.items()}
        self._by_key = {use.key: use for use in self.uses.values()}
        self._unseen = config.hosts.keys() - self._hosts.keys()
        self._holders = defaultdict(set, {key: set() for key in self._holders})
        for host, uses in self._hosts.items():
            for use in self.outdated(uses):
                self._holders[use.key].add(host)
        self._settle()

    def outdated(self, uses: Iterable[KeyUse]) -> set[KeyUse]:
        """Returns those whose key the file no longer gives to that network."""
        return {
            use
            for use in uses
            if not (now := self._by_key.get(use.key)) or (use.name != now.name and use.ports != now.ports)
        }

    def note(self, host: str, uses: Set[KeyUse], contested: Iterable[int], now: float) -> set[int]:
        """Takes in all that a host's switch may have in force. Returns the keys that are free as a result."""
        before = set(self._holders)
        held = {use.key for use in self.outdated(uses)}
        for key in (*held, *contested):
            self._holders.setdefault(key, set())
        for key, holders in self._holders.items():
            if key not in before or host in self._unseen or (host in holders) != (key in held):
                self._changed.add(key)
            if key in held:
                holders.add(host)
            elif host in holders:
                holders.remove(host)
                self._draining[key][host] = now + _DRAIN_TIME
        self._hosts[host] = frozenset(uses)
        self._unseen.discard(host)
        self._settle()
        return before - self._holders.keys()

    def forget(self, host: str) -> None:
        """For a switch that another controller writes to, from another file."""
        self._hosts.pop(host, None)
        self._unseen.add(host)

    def time_passed(self, now: float) -> set[int]:
        """Returns the keys whose suspects have changed since the last call."""
        for key, hosts in list(self._draining.items()):
            for host in [host for host, until in hosts.items() if until <= now]:
                del hosts[host]
                self._changed.add(key)
            if not hosts:
                del self._draining[key]
        changed, self._changed = self._changed, set()
        return changed

    def is_contested(self, key: int) -> bool:
        return key in self._holders

    def suspects(self, key: int) -> set[str]:
        """Returns the hosts that may use the key for another network than the file's."""
        draining = set(self._draining.get(key, ()))
        return draining | self._holders[key] | self._unseen if key in self._holders else draining

    def _settle(self) -> None:
        if not self._unseen:
            self._holders = defaultdict(set, {key: hosts for key, hosts in self._holders.items() if hosts})
