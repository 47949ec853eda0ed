"""What the doctor needs from Open vSwitch's database."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from ovs_stt.ovs.client import request
from ovs_stt.ovs.rundir import DATABASE_SOCKET
from ovs_stt.ovs.values import mapping, uuids

_COLUMNS: Final = {
    "Open_vSwitch": ["other_config", "external_ids"],
    "Bridge": ["name", "datapath_type", "fail_mode", "other_config", "controller", "ports"],
    "Controller": ["_uuid", "target", "connection_mode", "is_connected"],
    "Port": ["_uuid", "interfaces"],
    "Interface": ["_uuid", "name", "type", "options"],
}

_Row = Mapping[str, Any]


@dataclass(frozen=True)
class Controller:
    uuid: str
    target: str
    in_band: bool
    connected: bool


@dataclass(frozen=True)
class Bridge:
    name: str
    userspace: bool
    secure: bool
    controllers: list[Controller]
    interfaces: list[str]
    # The options of each interface of type stt, by name.
    stt_ports: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Database:
    other_config: dict[str, str] = field(default_factory=dict)
    external_ids: dict[str, str] = field(default_factory=dict)
    bridges: list[Bridge] = field(default_factory=list)

    @property
    def ovn_bridges(self) -> dict[str, str]:
        """By the key that holds their tunnel types. Where chassis share a switch, it ends in their name."""
        ids, prefix = self.external_ids, "ovn-encap-type"
        usual = ids.get("ovn-bridge", "br-int")
        return {
            key: ids.get(key.replace(prefix, "ovn-bridge"), usual) for key in ids if key.startswith(prefix)
        }

    def bridge_of(self, stt_port: str) -> Bridge | None:
        return next((bridge for bridge in self.bridges if stt_port in bridge.stt_ports), None)


def read_database(rundir: Path) -> Database:
    """Empty where no database answers."""
    tables = _select(rundir)
    if not tables.get("Open_vSwitch"):
        return Database()
    rows = {row["_uuid"][1]: row for name in ("Controller", "Port", "Interface") for row in tables[name]}
    (root,) = tables["Open_vSwitch"]
    bridges = [_bridge(row, rows) for row in tables["Bridge"]]
    return Database(mapping(root["other_config"]), mapping(root["external_ids"]), bridges)


def _bridge(bridge: _Row, rows: Mapping[str, _Row]) -> Bridge:
    def follow(references: list[Any]) -> list[_Row]:
        return [rows[uuid] for uuid in uuids(references)]

    def in_band(controller: _Row) -> bool:
        return (
            controller["connection_mode"] != "out-of-band"
            and controller["target"].startswith(("tcp:", "ssl:"))
            and mapping(bridge["other_config"]).get("disable-in-band") != "true"
        )

    interfaces = [row for port in follow(bridge["ports"]) for row in follow(port["interfaces"])]
    return Bridge(
        name=bridge["name"],
        userspace=bridge["datapath_type"] == "netdev",
        secure=bridge["fail_mode"] == "secure",
        controllers=[
            Controller(row["_uuid"][1], row["target"], in_band(row), row["is_connected"])
            for row in follow(bridge["controller"])
        ],
        interfaces=[row["name"] for row in interfaces],
        stt_ports={row["name"]: mapping(row["options"]) for row in interfaces if row["type"] == "stt"},
    )


def _select(rundir: Path) -> dict[str, list[_Row]]:
    selects = [{"op": "select", "table": name, "where": [], "columns": _COLUMNS[name]} for name in _COLUMNS]
    results = request(rundir / DATABASE_SOCKET, "transact", "Open_vSwitch", *selects)
    return {name: result["rows"] for name, result in zip(_COLUMNS, results, strict=True)} if results else {}
