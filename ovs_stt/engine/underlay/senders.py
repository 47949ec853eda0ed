"""The table of who may send to which of our addresses, on which device.

A tenant that shares a network with the host could forge a peer's address. So a sender counts only on
a device that has a route back to it, or on one that the operator has named.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Network, IPv6Network
from typing import Final

from ovs_stt.engine.spec import Address
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.drops import DROP_CODES
from ovs_stt.engine.tables.layout import SenderKey
from ovs_stt.engine.underlay.listeners import Listeners
from ovs_stt.engine.underlay.underlays import Underlays
from ovs_stt.errors import SttError
from ovs_stt.linux import ipsec
from ovs_stt.linux.routes import RouteQuery, find_route, has_route_through
from ovs_stt.linux.view import HostView

MAX_ALLOWED: Final = 4096
# Beyond the peers that ports name. The oldest gives way, and is looked up again if it still sends.
MAX_LEARNED: Final = 16384
_ACCEPTED: Final = 0
# In place of an ifindex: the entry with the sender's budget, and the verdict on all but the device.
_ANY_DEVICE: Final = 0
# How long a sender is still heard on a device that has lost its route back. In a failover, our routes
# and the peer's do not change at the same moment.
_GRACE_SECONDS: Final = 3

Ends = tuple[Address, Address]


class Senders:
    def __init__(
        self,
        host: HostView,
        datapath: BpfObject,
        underlays: Underlays,
        listeners: Listeners,
        allow: Sequence[IPv4Network | IPv6Network],
    ) -> None:
        if len(allow) > MAX_ALLOWED:
            raise SttError(f"--allow takes at most {MAX_ALLOWED} prefixes: merge them into wider ones")
        self._host = host
        self._datapath = datapath
        self._table = datapath["stt_senders"]
        self._underlays = underlays
        self._listeners = listeners
        self.allow = list(allow)
        # The marks with which ports route: a peer may be reachable under one of them only.
        self._marks: Counter[int] = Counter({0: 1})
        self._named: Counter[Address] = Counter()
        self._adopted_names: set[Address] = set()
        # By the sender's address and ours, then by device: a drop code.
        self.known: dict[Ends, dict[int, int]] = {}
        self._entries = 0
        # Rises with every change to a verdict.
        self.version = 0
        # By sender and device: the monotonic time at which its grace period ends.
        self._grace_ends: dict[tuple[Ends, int], float] = {}
        for packed, value in self._table.items():
            remote, local, ifindex = SenderKey.unpack(packed)
            if local:
                self.known.setdefault((remote, local), {})[ifindex] = layout.SENDER.unpack(value)[0]
                self._entries += 1
            else:
                self._adopted_names.add(remote)

    def add_port(self, remote: Address | None, mark: int) -> None:
        self._marks[mark] += 1
        if remote:
            self._named[remote] += 1
            if self._named[remote] == 1:
                self._make_room()
                self._table.put(SenderKey(remote).pack(), layout.SENDER.pack(_ACCEPTED))

    def remove_port(self, remote: Address | None, mark: int) -> None:
        self._marks[mark] -= 1
        if remote:
            self._named[remote] -= 1
            if not self._named[remote]:
                del self._named[remote]
                self._table.discard(SenderKey(remote).pack())

    def is_named(self, remote: Address) -> bool:
        return remote in self._named

    def accepted_on(self, ends: Ends) -> set[int]:
        verdicts = self.known.get(ends, {})
        return {ifindex for ifindex in verdicts.keys() - {_ANY_DEVICE} if verdicts[ifindex] == _ACCEPTED}

    def start(self) -> None:
        """Puts this daemon's allow-list in force, once the adopted ports have named their peers."""
        if not self.allow:
            self._datapath.configure(allow_all=True)
        self._datapath["stt_allowed"].replace_all({layout.pack_prefix(n): layout.PRESENT for n in self.allow})
        self._datapath.configure(allow_all=not self.allow)
        for remote in self._adopted_names - self._named.keys():
            self._table.discard(SenderKey(remote).pack())
        for ends in [ends for ends in self.known if not self._may_send(ends)]:
            self._forget(ends)

    def learn(self, ends: Ends, ifindex: int) -> None:
        """Judges a sender that has been heard on this device."""
        if self._admit(ends) and ifindex in self._underlays.attached:
            self._set(ends, ifindex, self._judge(ends, ifindex))

    def expect(self, ends: Ends, devices: Iterable[int]) -> None:
        """Accepts a sender in advance where it may arrive, so that it need not wait for the daemon."""
        if self._admit(ends):
            for ifindex in self._underlays.attached.intersection(devices):
                is_accepted = self.known[ends].get(ifindex) == _ACCEPTED
                if not is_accepted and self._passes_reverse_path_check(*ends, ifindex):
                    self._set(ends, ifindex, _ACCEPTED)

    def refresh(self, ends: Ends) -> None:
        if not self._may_send(ends):
            self._forget(ends)
            return
        for ifindex in self.known[ends].keys() - {_ANY_DEVICE}:
            self._set(
                ends, ifindex, self._judge(ends, ifindex) if ifindex in self._underlays.attached else None
            )
        self.expect(ends, self._underlays.likely)

    def end_grace_periods(self) -> None:
        now = time.monotonic()
        for ends, ifindex in [key for key, end in self._grace_ends.items() if end <= now]:
            self._set(ends, ifindex, self._judge(ends, ifindex))

    def follow_ipsec(self) -> None:
        for ends in list(self.known):
            if ends in self.known:
                self._judge_ipsec(ends)

    def forget_unnamed(self) -> None:
        for ends in [ends for ends in self.known if ends[0] not in self._named]:
            self._forget(ends)

    def _may_send(self, ends: Ends) -> bool:
        """The programs turn all others away without an entry."""
        remote, local = ends
        return self._host.owns(local) and (not self.allow or any(remote in each for each in self.allow))

    def _admit(self, ends: Ends) -> bool:
        if ends not in self.known:
            if not self._may_send(ends):
                return False
            if len(self.known) >= MAX_LEARNED + len(self._named):
                self._evict()
            self.known[ends] = {}
            self._judge_ipsec(ends)
        return True

    def _judge_ipsec(self, ends: Ends) -> None:
        is_covered = self._host.ipsec.cover(ipsec.INBOUND, *ends, self._listeners.numbers)
        self._set(ends, _ANY_DEVICE, DROP_CODES["ipsec_policy"] if is_covered else _ACCEPTED)

    def _judge(self, ends: Ends, ifindex: int) -> int:
        if self._passes_reverse_path_check(*ends, ifindex):
            self._grace_ends.pop((ends, ifindex), None)
            return _ACCEPTED
        if self.known[ends].get(ifindex) == _ACCEPTED:
            now = time.monotonic()
            if now < self._grace_ends.setdefault((ends, ifindex), now + _GRACE_SECONDS):
                return _ACCEPTED
        return DROP_CODES["wrong_device"]

    def _passes_reverse_path_check(self, remote: Address, local: Address, ifindex: int) -> bool:
        link = self._host.links.get(ifindex)
        if link and link.name in self._underlays.named:
            return True
        # An ipvlan device's packets come in on its parent.
        return self._has_route_back(remote, local, ifindex) or any(
            self._has_route_back(remote, local, each) for each in self._underlays.ipvlans_on(ifindex)
        )

    def _has_route_back(self, remote: Address, local: Address, ifindex: int) -> bool:
        netlink = self._host.netlink
        for mark in +self._marks:
            for dst_port in self._listeners.numbers:
                back = RouteQuery(remote, local, mark, dst_port)
                best = find_route(netlink, back)
                if (best and best.ifindex == ifindex) or has_route_through(netlink, back, ifindex):
                    return True
                # Routes may be asymmetric: the device with the address that we send from is right too.
                if ifindex in self._host.addresses.get(local, ()):
                    usual = find_route(netlink, back._replace(local=None))
                    if usual and not usual.is_local and usual.source == local:
                        return True
        return False

    def _set(self, ends: Ends, ifindex: int, verdict: int | None) -> None:
        verdicts = self.known[ends]
        if verdict == verdicts.get(ifindex):
            return
        key = SenderKey(*ends, ifindex).pack()
        self._grace_ends.pop((ends, ifindex), None)
        self.version += 1
        if verdict is None:
            self._table.discard(key)
            del verdicts[ifindex]
            self._entries -= 1
            return
        self._make_room(ends)
        self._table.put(key, layout.SENDER.pack(verdict))
        self._entries += ifindex not in verdicts
        verdicts[ifindex] = verdict

    def _make_room(self, keep: Ends | None = None) -> None:
        while self._entries + len(self._named) >= self._table.capacity:
            self._evict(keep)

    def _evict(self, keep: Ends | None = None) -> None:
        unnamed = (ends for ends in self.known if ends[0] not in self._named and ends != keep)
        self._forget(next(unnamed, None) or next(ends for ends in self.known if ends != keep))

    def _forget(self, ends: Ends) -> None:
        for ifindex in list(self.known[ends]):
            self._set(ends, ifindex, None)
        del self.known[ends]
