"""Keeps our flows on a bridge, where anyone may delete them."""

from __future__ import annotations

import contextlib
from collections.abc import Set
from pathlib import Path

from ovs_stt.ovs import openflow


class KeptFlows:
    """`fileno` is readable when `notice` has something to look at. Every failure is an OSError."""

    def __init__(self, rundir: Path, bridge: str, wants_packets: bool = False) -> None:
        self._connection = openflow.Connection(rundir / f"{bridge}.mgmt", wants_packets, wants_ports=True)
        self._in_force: tuple[Set[openflow.FlowEntry], bool] | None = None

    def fileno(self) -> int:
        return self._connection.fileno()

    def put(self, flows: Set[openflow.FlowEntry], keep_others: bool = False) -> None:
        """`keep_others` spares the earlier flows with our cookie."""
        if self._in_force != (flows, keep_others):
            self._in_force = None
            self._connection.replace_flows(flows, keep_others)
            self._in_force = flows, keep_others

    def notice(self) -> bool:
        """False if a flow was deleted, a port has changed, or the bridge has gone. Then make a new one."""
        with contextlib.suppress(OSError):
            return self._in_force is not None and not self._connection.needs_repair()
        return False

    def close(self) -> None:
        self._connection.close()
