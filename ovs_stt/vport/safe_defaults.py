"""Gives a bridge that our controller programs the settings on which its tenants' isolation rests.

By default, a bridge that loses its controller becomes one plain switch (`fail_mode`), and hidden flows pass
ARP and TCP for the controller's address between all ports (`connection_mode`). OpenFlow can neither show
nor change these, so the host must. They are written to the database, and so hold without the daemon too.
A value that the operator has set stays.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

from ovs_stt.ovs.client import request
from ovs_stt.ovs.flow_count import CONTROLLER_FLOW, count_flows
from ovs_stt.ovs.jsonrpc import Framer, Json, ProtocolError
from ovs_stt.ovs.rundir import DATABASE_SOCKET, connect
from ovs_stt.ovs.values import members, uuids

_DATABASE: Final = "Open_vSwitch"
_COLUMNS: Final = {"Bridge": ["name", "fail_mode", "controller"], "Controller": ["target", "connection_mode"]}
_SAFE: Final = {"Bridge": ("fail_mode", "secure"), "Controller": ("connection_mode", "out-of-band")}
# Seconds between looks at the flows of a bridge that has a controller and lacks a setting.
_POLL_INTERVAL: Final = 0.25
_RECONNECT_INTERVAL: Final = 1.0
# Short, because the daemon's exit waits for it.
_SWITCH_TIMEOUT: Final = 2.0

_log = logging.getLogger(__name__)
# Rows by table and UUID.
_Tables = dict[str, dict[str, Json]]
# A row's table and UUID.
_Row = tuple[str, str]


@contextlib.asynccontextmanager
async def keeping_bridges_safe(rundir: Path) -> AsyncIterator[None]:
    with ThreadPoolExecutor(1, "safe-defaults") as worker:
        task = asyncio.create_task(_run(rundir, worker))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])


async def _run(rundir: Path, worker: ThreadPoolExecutor) -> None:
    while True:
        with contextlib.suppress(OSError, ProtocolError):
            await _follow_database(rundir, worker)
        await asyncio.sleep(_RECONNECT_INTERVAL)


async def _follow_database(rundir: Path, worker: ThreadPoolExecutor) -> None:
    """Returns when the connection or its monitor ends."""
    loop, framer = asyncio.get_running_loop(), Framer()
    tables: _Tables = {table: {} for table in _COLUMNS}
    monitor = [_DATABASE, None, {table: {"columns": columns} for table, columns in _COLUMNS.items()}]
    reader, writer = await asyncio.open_unix_connection(sock=connect(rundir / DATABASE_SOCKET))
    with contextlib.closing(writer):
        writer.write(json.dumps({"id": 0, "method": "monitor", "params": monitor}).encode())
        while not reader.at_eof():
            unset = _find_unset(tables)
            for bridge, rows in unset.items():
                await loop.run_in_executor(worker, _set_if_ours, rundir, bridge, rows)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL if unset else None):
                    data = await reader.read(1 << 16)
                for message in framer.feed(data):
                    match message.body:
                        case {"result": dict(changes)} | {"method": "update", "params": [_, changes]}:
                            _apply(tables, changes)
                        case _:
                            return


def _apply(tables: _Tables, changes: Json) -> None:
    for table, rows in changes.items():
        for uuid, change in rows.items():
            if "new" in change:
                tables[table][uuid] = change["new"]
            else:
                tables[table].pop(uuid, None)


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
        if request(rundir / DATABASE_SOCKET, "transact", _DATABASE, update) == [{"count": 1}]:
            _log.info("bridge %s: set %s=%s, which keeps its tenants apart", bridge, column, value)
