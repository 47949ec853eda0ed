"""Finds the flows that set a tun_id of more than 24 bits, which the userspace datapath would cut.

A flow monitor tells when a flow with such a value may have come. Only then is the bridge's table listed,
since that stops the switch for a moment, and the listing names each flow as its operator knows it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Final, NamedTuple

from ovs_stt.engine.spec import WIDE_KEY_ID
from ovs_stt.ovs import openflow
from ovs_stt.ovs.client import connect_to_switch

_NICIRA: Final = rb"\x00\x00\x23\x20\x00"
_WIDE_VALUE: Final = rb"(?!\x00{5})"
# It may also find what is none of these, which costs only a listing.
_MAY_SET_WIDE_ID: Final = re.compile(
    b"|".join(
        (
            # set_field and load: the field's OXM or NXM header, with or without a mask.
            rb"(?:\x80\x00\x4c\x08|\x80\x00\x4d\x10|\x00\x01\x20\x08|\x00\x01\x21\x10)" + _WIDE_VALUE,
            # load, into bits that do not start at 0.
            _NICIRA + rb"\x07(?!\x00[\x00-\x3f])..\x00\x01\x20\x08",
            # set_tunnel and set_tunnel64.
            _NICIRA + rb"\x02\x00\x00[^\x00]",
            _NICIRA + rb"\x09\x00{6}" + _WIDE_VALUE,
        )
    ),
    re.DOTALL,
)
_WRITE: Final = re.compile(
    r"set_tunnel(?:64)?:(?P<id>\w+)"
    r"|set_field:(?P<value>\w+)(?:/(?P<mask>\w+))?->tun_id"
    r"|load:(?P<bits>\w+)->NXM_NX_TUN_ID\[(?:(?P<first>\d+)(?:\.\.(?P<last>\d+))?)?\]"
)
_STATISTICS: Final = re.compile(r"(?:duration|n_\w+)=\w+, ")
_ALL_BITS: Final = (1 << 64) - 1


class CutKey(NamedTuple):
    flow: str
    key: int
    # What is left of the key. None if the flow does not set all of those bits itself.
    remainder: int | None


def _written(write: re.Match[str]) -> tuple[int, int]:
    """The value and the mask of one action."""
    if write["first"]:
        first, last = int(write["first"]), int(write["last"] or write["first"])
        return int(write["bits"], 0) << first, (1 << last + 1) - (1 << first)
    value = int(write["id"] or write["value"] or write["bits"], 0)
    return value, int(write["mask"], 0) if write["mask"] else _ALL_BITS


def cut_keys(listing: str) -> Iterator[CutKey]:
    """Of flows as `bridge/dump-flows` prints them."""
    for flow in listing.splitlines():
        key = known = 0
        for write in _WRITE.finditer(flow):
            value, mask = _written(write)
            key, known = key & ~mask | value, known | mask
            # A key may be put together by several actions in a row.
            if key > WIDE_KEY_ID and not _WRITE.match(flow, write.end() + 1):
                remainder = key & WIDE_KEY_ID if known & WIDE_KEY_ID == WIDE_KEY_ID else None
                yield CutKey(_STATISTICS.sub("", flow), key, remainder)


class CutKeyWatch:
    """Call `look` whenever one of `descriptors` is readable. A failure is an OSError or an SttError."""

    def __init__(self, rundir: Path) -> None:
        # By bridge.
        self.found: dict[str, list[CutKey]] = {}
        self._rundir = rundir
        self._monitors: dict[str, openflow.Connection] = {}
        self._suspects: set[str] = set()

    def descriptors(self) -> list[int]:
        return [monitor.fileno() for monitor in self._monitors.values()]

    def notice(self) -> None:
        for bridge, monitor in list(self._monitors.items()):
            try:
                self._hear(bridge, monitor.waiting_messages())
            except OSError:
                self._monitors.pop(bridge).close()

    def look(self, bridges: Set[str], switch_pid: int) -> None:
        for bridge in self._monitors.keys() - bridges:
            self._monitors.pop(bridge).close()
        self.found = {bridge: found for bridge, found in self.found.items() if bridge in bridges}
        for bridge in bridges - self._monitors.keys():
            monitor = openflow.Connection(self._rundir / f"{bridge}.mgmt")
            try:
                self._hear(bridge, monitor.monitor_flows())
            except OSError:
                monitor.close()
                raise
            self._monitors[bridge] = monitor
        self._suspects &= bridges
        for bridge in sorted(self._suspects):
            with connect_to_switch(self._rundir, switch_pid) as switch:
                self.found[bridge] = list(cut_keys(switch.call("bridge/dump-flows", bridge)))
            self._suspects.remove(bridge)

    def _hear(self, bridge: str, messages: list[bytes]) -> None:
        if any(self.found.get(bridge) or _MAY_SET_WIDE_ID.search(message) for message in messages):
            self._suspects.add(bridge)

    def close(self) -> None:
        while self._monitors:
            self._monitors.popitem()[1].close()
