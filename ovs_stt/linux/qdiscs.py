"""The host's qdiscs at one moment, and the filters on them."""

from __future__ import annotations

import struct
from typing import Final

from pyroute2.netlink.rtnl import RTM_GETQDISC

from ovs_stt.linux import tc
from ovs_stt.linux.netlink import Netlink

# struct tcmsg: ifindex, handle, parent.
_HEADER: Final = struct.Struct("=4xiII4x")
_TCA_KIND: Final = 1
_HOOKS_PARENT: Final = 0xFFFFFFF1


class Qdiscs:
    """One dump serves all devices. A request for a single qdisc would be announced to every listener."""

    def __init__(self, netlink: Netlink) -> None:
        self._netlink = netlink
        # By ifindex: "clsact" or "ingress".
        self.hook_kinds: dict[int, str] = {}
        self._queues: dict[int, list[int]] = {}
        for raw in netlink.dump(RTM_GETQDISC, bytes(_HEADER.size)):
            ifindex, handle, parent = raw.peek(_HEADER)
            if parent == _HOOKS_PARENT:
                kind = raw.attributes(_HEADER.size, [_TCA_KIND])[_TCA_KIND]
                self.hook_kinds[ifindex] = kind.rstrip(b"\0").decode()
            elif handle:
                self._queues.setdefault(ifindex, []).append(handle)

    def filters(self, ifindex: int, hook: tc.Hook) -> list[tc.Filter]:
        """Those that packets meet, in that order. A classic ingress qdisc has no egress."""
        kind = self.hook_kinds.get(ifindex)
        if not kind or (kind == "ingress" and hook is tc.Hook.EGRESS):
            return []
        return [each for each in tc.filters(self._netlink, ifindex, hook) if each.handle and not each.chain]

    def classifiers(self, ifindex: int) -> set[str]:
        """The kinds of filter that sort the device's packets into queues."""
        handles = self._queues.get(ifindex, ())
        return {each.kind for handle in handles for each in tc.filters(self._netlink, ifindex, handle)}

    def add_clsact(self, ifindex: int) -> None:
        if ifindex not in self.hook_kinds:
            tc.add_qdisc(self._netlink, ifindex)
            self.hook_kinds[ifindex] = "clsact"
