"""The rows that the switch is shown although the database lacks them.

What the switch writes to them matches no row in the database, and so is lost.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final
from uuid import NAMESPACE_OID, uuid5

from ovs_stt.ovs.jsonrpc import Json
from ovs_stt.relay.plan import HiddenBridge, HiddenPort, ShownType

# Each with its table.
Rows = list[tuple[str, dict[str, Json]]]

_RESERVED_VLAN: Final = 4095


def type_columns(shown: ShownType) -> dict[str, Json]:
    return {"type": shown.type, "options": ["map", shown.options]}


def row_id(table: str, name: str) -> str:
    """The same in every daemon, so that the switch keeps the row across a restart of ours."""
    return str(uuid5(NAMESPACE_OID, f"ovs-stt {table} {name}"))


def references(real: Iterable[str], table: str, names: Iterable[str]) -> Json:
    """A column that refers to the real rows with these UUIDs, and to the hidden ones with these names."""
    return ["set", [["uuid", uuid] for uuid in (*real, *(row_id(table, name) for name in names))]]


def _port_rows(name: str, interface: dict[str, Json], **port: Json) -> Rows:
    return [
        ("Port", {"name": name, "interfaces": ["uuid", row_id("Interface", name)], **port}),
        ("Interface", {"name": name, **interface}),
    ]


def port_rows(port: HiddenPort) -> Rows:
    """With that VLAN, the action NORMAL neither floods to the port nor takes frames from it."""
    interface = {**type_columns(port.shown), "ofport_request": port.ofport}
    return _port_rows(port.name, interface, trunks=_RESERVED_VLAN)


def bridge_rows(bridge: HiddenBridge) -> Rows:
    settings = [["disable-in-band", "true"]] + ([["hwaddr", bridge.mac]] if bridge.mac else [])
    bridge_row = {
        "name": bridge.name,
        "datapath_type": bridge.datapath_type,
        "fail_mode": "secure",
        "protocols": bridge.protocols,
        "other_config": ["map", settings],
        "ports": references((), "Port", [bridge.name, *(port.name for port in bridge.ports)]),
    }
    return [
        ("Bridge", bridge_row),
        *_port_rows(bridge.name, {"type": "internal"}),
        *(row for port in bridge.ports for row in port_rows(port)),
    ]


def write_changes(tables: Json, rows: Rows, leaving: bool) -> None:
    """Adds their insertion or deletion to a <table-updates>."""
    for table, row in rows:
        tables.setdefault(table, {})[row_id(table, row["name"])] = {"old": {}} if leaving else {"new": row}
