"""Gives a bridge that our controller programs the settings on which its tenants' isolation rests.

By default, a bridge that loses its controller becomes one plain switch (`fail_mode`), and hidden flows pass
ARP and TCP for the controller's address between all ports (`connection_mode`). OpenFlow can neither show
nor change these, so the host must. They are written to the database, and so hold without the daemon too.
A value that the operator has set stays.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

from ovs_stt.ovs.bridge_flows import CONTROLLER_FLOW, count_flows
from ovs_stt.ovs.client import request
from ovs_stt.ovs.jsonrpc import Json
from ovs_stt.ovs.monitor import DATABASE, Monitor
from ovs_stt.ovs.rundir import DATABASE_SOCKET
from ovs_stt.ovs.values import members, uuids

_COLUMNS: Final = {"Bridge": ["name", "fail_mode", "controller"], "Controller": ["target", "connection_mode"]}
_SAFE: Final = {"Bridge": ("fail_mode", "secure"), "Controller": ("connection_mode", "out-of-band")}
# Seconds between looks at the flows of a bridge that has a controller and lacks a setting.
_POLL_INTERVAL: Final = 0.25
# Short, because the daemon's exit waits for it.
_SWITCH_TIMEOUT: Final = 2.0

_log = logging.getLogger(__name__)
# Rows by table and UUID.
_Tables = dict[str, dict[str, Json]]
# A row's table and UUID.
_Row = tuple[str, str]


@contextlib.asynccontextmanager
async def keeping_bridges_safe(rundir: Path) -> AsyncIterator[None]:
    monitor = Monitor(rundir, _COLUMNS)
    with ThreadPoolExecutor(1, "safe-defaults") as worker:
        tasks = [asyncio.create_task(each) for each in (monitor.run(), _watch(rundir, monitor, worker))]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _watch(rundir: Path, monitor: Monitor, worker: ThreadPoolExecutor) -> None:
    while True:
        monitor.changed.clear()
        unset = _find_unset(monitor.tables)
        for bridge, rows in unset.items():
            await asyncio.get_running_loop().run_in_executor(worker, _set_if_ours, rundir, bridge, rows)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_INTERVAL if unset else None):
                await monitor.changed.wait()


def _find_unset(tables: _Tables) -> dict[str, list[_Row]]:
    """Returns the rows that lack their setting, by the name of each bridge that has a controller."""
    found = {}
    for uuid, bridge in tables["Bridge"].items():
        controllers = uuids(bridge["controller"])
        rows = [("Bridge", uuid)] if controllers else []
        # Only these kinds of connection can be in-band.
        rows += [
            ("Controller", each)
            for each in controllers
            if tables["Controller"][each]["target"].startswith(("tcp:", "ssl:"))
        ]
        if unset := [(table, row) for table, row in rows if not members(tables[table][row][_SAFE[table][0]])]:
            found[bridge["name"]] = unset
    return found


def _set_if_ours(rundir: Path, bridge: str, rows: list[_Row]) -> None:
    """Nothing but its flows tells our controller from another."""
    try:
        if count_flows(rundir, bridge, CONTROLLER_FLOW, timeout=_SWITCH_TIMEOUT) == [0]:
            return
    except OSError:
        return
    for table, uuid in rows:
        column, value = _SAFE[table]
        still_unset = [["_uuid", "==", ["uuid", uuid]], [column, "==", ["set", []]]]
        update = {"op": "update", "table": table, "where": still_unset, "row": {column: value}}
        if request(rundir / DATABASE_SOCKET, "transact", DATABASE, update) == [{"count": 1}]:
            _log.info("bridge %s: set %s=%s, which keeps its tenants apart", bridge, column, value)
