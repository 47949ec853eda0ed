"""Reads and changes the switch's database."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.client import Client
from ovs_stt.ovs.jsonrpc import Json
from ovs_stt.ovs.rundir import DATABASE_SOCKET
from ovs_stt.ovs.values import uuids

ROOT: Final = "Open_vSwitch"
_APPLY_SECONDS: Final = 60

Row = dict[str, Json]


def transact(rundir: Path, *operations: Row) -> list[Row]:
    try:
        with Client(rundir / DATABASE_SOCKET) as client:
            results: list[Row] = client.call("transact", ROOT, *operations)
    except PermissionError:
        raise SttError(f"no permission to use the database in {rundir}: run this as root") from None
    except OSError:
        raise SttError(f"Open vSwitch's database does not answer in {rundir}: start Open vSwitch") from None
    for result in results:
        if result and "error" in result:
            raise SttError(f"the database refused the change: {result.get('details') or result['error']}")
    return results


def select(rundir: Path, table: str, name: str | None = None) -> list[Row]:
    where = [] if name is None else [["name", "==", name]]
    rows: list[Row] = transact(rundir, {"op": "select", "table": table, "where": where})[0]["rows"]
    return rows


def select_controllers(rundir: Path, bridge: str) -> dict[str, Row]:
    """By target."""
    own = [uuid for row in select(rundir, "Bridge", bridge) for uuid in uuids(row["controller"])]
    return {row["target"]: row for row in select(rundir, "Controller") if row["_uuid"][1] in own}


def apply(rundir: Path, *operations: Row) -> None:
    """Makes the changes at once, and waits for ovs-vswitchd, as ovs-vsctl does."""
    results = transact(
        rundir,
        *operations,
        mutate(ROOT, [], ["next_cfg", "+=", 1]),
        {"op": "select", "table": ROOT, "where": [], "columns": ["next_cfg"]},
    )
    deadline = time.monotonic() + _APPLY_SECONDS
    while select(rundir, ROOT)[0]["cur_cfg"] < results[-1]["rows"][0]["next_cfg"]:
        if time.monotonic() > deadline:
            raise SttError(f"ovs-vswitchd has not applied the change in {_APPLY_SECONDS} s; see its log")
        time.sleep(0.05)


def insert(table: str, label: str, **row: Json) -> Row:
    """Other operations of the transaction refer to the row as `new(label)`."""
    return {"op": "insert", "table": table, "uuid-name": label, "row": row}


def new(label: str) -> Json:
    return ["named-uuid", label]


def update(table: str, where: list[Json], **row: Json) -> Row:
    return {"op": "update", "table": table, "where": where, "row": row}


def mutate(table: str, where: list[Json], *mutations: Json) -> Row:
    return {"op": "mutate", "table": table, "where": where, "mutations": mutations}
