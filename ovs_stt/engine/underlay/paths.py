"""The table of what the kernel's route lookup in eBPF cannot say about a peer.

That is the source address, whether the peer is this host, and whether an IPsec policy covers it. An
entry also has a whole route, for the lookups that an older kernel cannot do.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Final, NamedTuple

from ovs_stt.engine.spec import Address
from ovs_stt.engine.status import PathProblem, PathStatus
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.drops import DROP_CODES
from ovs_stt.engine.tables.layout import PathKey
from ovs_stt.linux import ipsec
from ovs_stt.linux.routes import find_route
from ovs_stt.linux.view import HostView

# Beyond those that ports name. The oldest gives way, and is looked up again if it is still in use.
MAX_LEARNED: Final = 16384
_NO_ROUTE, _IPSEC_POLICY, _ROUTING_LOOP, _NOT_UNDERLAY = (
    DROP_CODES[n] for n in ("no_route", "ipsec_policy", "routing_loop", "not_underlay")
)


class PathEntry(NamedTuple):
    # With no route, the last one known: the programs use it as soon as the kernel has a route again.
    source: Address | None = None
    next_hop: Address | None = None
    ifindex: int = 0
    mtu: int = 0
    is_local: bool = False
    refusal: int = _NO_ROUTE

    @property
    def is_under_ipsec(self) -> bool:
        return self.refusal == _IPSEC_POLICY

    def pack(self) -> bytes:
        return layout.PATH.pack(
            layout.pack_address(self.source), layout.pack_address(self.next_hop), *self[2:]
        )

    @classmethod
    def unpack(cls, packed: bytes) -> PathEntry:
        source, next_hop, *numbers = layout.PATH.unpack(packed)
        return cls(layout.unpack_optional(source), layout.unpack_optional(next_hop), *numbers)


class Paths:
    def __init__(
        self,
        host: HostView,
        datapath: BpfObject,
        is_tunnel: Callable[[int], bool],
        underlays: Collection[str],
    ) -> None:
        self._underlays = underlays
        self._host = host
        self._table = datapath["stt_paths"]
        self._reported_mtus = datapath["stt_path_mtus"]
        self._is_tunnel = is_tunnel
        # How many ports name each path.
        self.pins: Counter[PathKey] = Counter()
        self.known = {PathKey.unpack(key): PathEntry.unpack(value) for key, value in self._table.items()}

    def pin(self, key: PathKey) -> PathEntry:
        entry = self.refresh(key)
        self.pins[key] += 1
        return entry

    def unpin(self, key: PathKey) -> None:
        self.pins[key] -= 1
        if not self.pins[key]:
            del self.pins[key]
            self._forget(key)

    def learn(self, key: PathKey) -> PathEntry:
        if key not in self.known and len(self.known) - len(self.pins) >= MAX_LEARNED:
            self._forget(next(old for old in self.known if old not in self.pins))
        return self.refresh(key)

    def refresh(self, key: PathKey) -> PathEntry:
        entry = self.resolve(key)
        if entry != self.known.get(key):
            self._table.put(key.pack(), entry.pack())
            self.known[key] = entry
        return entry

    def follow_ipsec(self) -> None:
        for key, entry in self.known.items():
            if not entry.source or entry.is_under_ipsec != self._is_covered(key, entry.source):
                self.refresh(key)

    def forget_unnamed(self) -> None:
        """Keeps only the paths to peers that some port names."""
        if learned := self.known.keys() - self.pins.keys():
            named = {key.remote for key in self.pins}
            for key in learned:
                if key.remote not in named:
                    self._forget(key)

    def expire_reported_mtus(self) -> None:
        for remote in self._reported_mtus.keys():  # noqa: SIM118
            if not self._reported_mtu(remote):
                self._reported_mtus.discard(remote)

    def resolve(self, key: PathKey) -> PathEntry:
        route = find_route(self._host.netlink, key) if self._has_its_source(key) else None
        link = self._host.links.get(route.ifindex) if route else None
        last_source = key.local or self.known.get(key, PathEntry()).source
        if not route or not link or not link.is_up:
            entry = PathEntry(last_source)
        elif self._underlays and link.name not in self._underlays and not route.is_local:
            entry = PathEntry(last_source, ifindex=link.ifindex, refusal=_NOT_UNDERLAY)
        else:
            mtu = min(link.mtu, route.mtu or link.mtu)
            refusal = _ROUTING_LOOP if self._is_tunnel(link.ifindex) else 0
            entry = PathEntry(route.source, route.next_hop, link.ifindex, mtu, route.is_local, refusal)
        if entry.source and self._is_covered(key, entry.source):
            return entry._replace(refusal=_IPSEC_POLICY)
        return entry

    def describe(self, key: PathKey, entry: PathEntry) -> PathStatus:
        link = self._host.links.get(entry.ifindex)
        if not link:
            return PathStatus(key.remote, key.local, None, False, 0, *self._problem(key, entry))
        if entry.refusal:
            problem = self._problem(key, entry, link.name)
            return PathStatus(key.remote, entry.source, link.name, link.has_carrier, 0, *problem)
        mtu = min(entry.mtu, self._reported_mtu(layout.pack_address(key.remote)) or entry.mtu)
        return PathStatus(key.remote, entry.source, link.name, link.has_carrier, mtu)

    def _problem(self, key: PathKey, entry: PathEntry, device: str | None = None) -> tuple[str, PathProblem]:
        remote = key.remote
        if not self._has_its_source(key):
            text = (
                f"{key.local} is not an IPv{remote.version} address of this host: add it, or choose another"
            )
            return text, PathProblem.LOCAL_IP_MISSING
        if entry.is_under_ipsec:
            return (
                f"an IPsec policy covers {remote}, and STT would pass it by in clear text: "
                "reach the peer through WireGuard, or exempt STT from the policy"
            ), PathProblem.IPSEC_POLICY
        if device and entry.refusal == _ROUTING_LOOP:
            text = f"the route to {remote} leads into the tunnel port {device}: route it by the underlay"
            return text, PathProblem.ROUTING_LOOP
        if device and entry.refusal == _NOT_UNDERLAY:
            text = f"the route to {remote} leaves by {device}, which --underlay does not name"
            return text, PathProblem.NOT_UNDERLAY
        return f"no route to {remote}", PathProblem.NO_ROUTE

    def _has_its_source(self, key: PathKey) -> bool:
        return not key.local or (key.local.version == key.remote.version and self._host.owns(key.local))

    def _is_covered(self, key: PathKey, source: Address) -> bool:
        return self._host.ipsec.cover(ipsec.OUTBOUND, source, key.remote, [key.dst_port], key.mark)

    def _reported_mtu(self, remote: bytes) -> int | None:
        """What a router has said of the way there, while that holds."""
        report = self._reported_mtus.get(remote)
        until, mtu = layout.REPORTED_MTU.unpack(report) if report else (0, 0)
        return mtu if until > time.monotonic_ns() else None

    def _forget(self, key: PathKey) -> None:
        del self.known[key]
        self._table.discard(key.pack())
