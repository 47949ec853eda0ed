"""The little that we need to remember of the database, kept current from the switch's own monitor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from ovs_stt.engine.spec import PortSpec
from ovs_stt.errors import SttError
from ovs_stt.vport.channel import Json
from ovs_stt.vport.options import ParsedOptions, atoi, parse_options
from ovs_stt.vport.plan import UserspaceBridge, Wanted, WantedPort

STT: Final = "stt"

_NATIVE_TUNNELS: Final = frozenset(
    {"geneve", "vxlan", "gre", "ip6gre", "erspan", "ip6erspan", "gtpu", "lisp", "bareudp", "srv6"}
)
_SYSTEM_TYPES: Final = frozenset({"", "system", "afxdp", "afxdp-nonpmd"})
_COLUMNS: Final = {
    "Open_vSwitch": {"other_config"},
    "Bridge": {"name", "datapath_type", "ports"},
    "Port": {"interfaces"},
    "Interface": {"name", "type", "options"},
}


def members(datum: Json) -> list[Json]:
    """OVSDB writes a set of one as the bare element."""
    return list(datum[1]) if isinstance(datum, list) and datum[0] == "set" else [datum]


def _uuids(datum: Json) -> list[str]:
    return [uuid for _, uuid in members(datum)]


@dataclass(frozen=True)
class Interface:
    name: str
    type: str
    # An STT row has one of these two.
    options: ParsedOptions | None = None
    error: str | None = None
    # Of one of the switch's own tunnels.
    dst_port: int | None = None


@dataclass(frozen=True)
class _Bridge:
    name: str
    userspace: bool
    ports: list[str]


def _interface(row: Json) -> Interface:
    if row["type"] != STT:
        port = dict(row["options"][1]).get("dst_port")
        return Interface(row["name"], row["type"], dst_port=atoi(port)[0] & 0xFFFF if port else None)
    try:
        return Interface(row["name"], STT, options=parse_options(row["name"], dict(row["options"][1])))
    except SttError as error:
        return Interface(row["name"], STT, error=str(error))


class Configuration:
    def __init__(self) -> None:
        self.interfaces: dict[str, Interface] = {}
        self._ports: dict[str, list[str]] = {}
        self._bridges: dict[str, _Bridge] = {}
        # The UDP ports that the switch's own tunnels have been given.
        self.tunnel_ports: frozenset[int] = frozenset()
        self._last_wanted: dict[str, WantedPort] = {}
        self._tso_asked = False
        self._tso_in_force = False

    def update(self, tables: Json) -> bool:
        """Takes in an OVSDB <table-updates>. Returns whether anything of interest changed."""
        had_userspace_bridge = any(bridge.userspace for bridge in self._bridges.values())
        changed = False
        for table, columns in _COLUMNS.items():
            for uuid, change in tables.get(table, {}).items():
                # "old" lists the columns that changed; "new" is the whole row.
                if "old" in change and "new" in change and columns.isdisjoint(change["old"]):
                    continue
                self._store(table, uuid, change.get("new"))
                changed = True
        if changed:
            self.tunnel_ports = frozenset(row.dst_port for row in self.interfaces.values() if row.dst_port)
        # The switch settles the format of its packet sockets as it opens the first, and for good.
        if not had_userspace_bridge:
            self._tso_in_force |= self._tso_asked
        return changed

    def _store(self, table: str, uuid: str, row: Json) -> None:
        if table == "Open_vSwitch":
            settings = dict(row["other_config"][1]) if row else {}
            self._tso_asked = settings.get("userspace-tso-enable", "").lower() == "true"
        elif row is None:
            for rows in (self._bridges, self._ports, self.interfaces):
                rows.pop(uuid, None)
        elif table == "Bridge":
            userspace = row["datapath_type"] not in ("", "system")
            self._bridges[uuid] = _Bridge(row["name"], userspace, _uuids(row["ports"]))
        elif table == "Port":
            self._ports[uuid] = _uuids(row["interfaces"])
        else:
            self.interfaces[uuid] = _interface(row)

    def new_stt_rows(self, tables: Json) -> dict[str, Interface]:
        """Those with good options that a <table-updates>, already taken in, has inserted."""
        inserted = (uuid for uuid, change in tables.get("Interface", {}).items() if "old" not in change)
        return {uuid: row for uuid in inserted if (row := self.interfaces[uuid]).options}

    def _wanted_port(self, spec: PortSpec, bridge: str, userspace: bool) -> WantedPort:
        """An unchanged port stays the same object, so that thousands are quick to compare."""
        last = self._last_wanted.get(spec.name)
        if last and last.spec is spec and last.bridge == bridge and last.userspace == userspace:
            return last
        return WantedPort(spec, bridge, userspace)

    def wanted(self) -> Wanted:
        ports: dict[str, WantedPort] = {}
        userspace: dict[str, list[Interface]] = {}
        for uuid, bridge in self._bridges.items():
            rows = [self.interfaces[row] for port in bridge.ports for row in self._ports[port]]
            for row in rows:
                if row.options:
                    ports[row.name] = self._wanted_port(row.options.spec, uuid, bridge.userspace)
            if bridge.userspace:
                userspace[uuid] = rows
        self._last_wanted = ports
        if not any(port.needs_helper for port in ports.values()):
            return Wanted(ports, self._tso_in_force, self.tunnel_ports)
        return Wanted(
            ports,
            self._tso_in_force,
            self.tunnel_ports,
            frozenset(
                UserspaceBridge(
                    uuid,
                    self._bridges[uuid].name,
                    frozenset(row.name for row in rows),
                    frozenset(row.name for row in rows if row.type in _SYSTEM_TYPES),
                )
                for uuid, rows in userspace.items()
            ),
            frozenset(row.name for rows in userspace.values() for row in rows if row.type in _NATIVE_TUNNELS),
        )
