"""The little that we need to remember of the database, kept current from the switch's own monitor."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.jsonrpc import Json
from ovs_stt.ovs.values import mapping, members, uuids
from ovs_stt.relay.options import ParsedOptions, atoi, parse_options
from ovs_stt.relay.plan import NativeTunnel, Wanted, WantedBridge, WantedPort

STT: Final = "stt"

_NATIVE_TUNNELS: Final = frozenset(
    {"geneve", "vxlan", "gre", "ip6gre", "erspan", "ip6erspan", "gtpu", "lisp", "bareudp", "srv6"}
)
_COLUMNS: Final = {
    "Open_vSwitch": {"other_config"},
    "Bridge": {"name", "datapath_type", "ports"},
    "Port": {"interfaces", "vlan_mode"},
    "Interface": {"name", "type", "options"},
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Interface:
    name: str
    type: str
    # An STT row has one of these two.
    parsed: ParsedOptions | None = None
    error: str | None = None
    # Of one of the switch's own tunnels.
    udp_port: int = 0


@dataclass(frozen=True)
class _Bridge:
    name: str
    userspace: bool
    ports: list[str]


def _interface(row: Json) -> Interface:
    name, options = row["name"], mapping(row["options"])
    if row["type"] in _NATIVE_TUNNELS:
        udp_port = atoi(options.get("dst_port", ""))[0] & 0xFFFF
        return Interface(name, row["type"], udp_port=udp_port)
    if row["type"] != STT:
        return Interface(name, row["type"])
    try:
        return Interface(name, STT, parse_options(name, options))
    except SttError as error:
        _log.warning("refused port %s", error)
        return Interface(name, STT, error=str(error))


class Configuration:
    def __init__(self) -> None:
        self.interfaces: dict[str, Interface] = {}
        # The UDP ports that the switch's own tunnels have been given.
        self.tunnel_ports: frozenset[int] = frozenset()
        self._ports: dict[str, list[str]] = {}
        self._dot1q_tunnel_ports: set[str] = set()
        self._bridges: dict[str, _Bridge] = {}
        self._other_config: dict[str, str] = {}
        self._last_wanted: dict[str, WantedPort] = {}
        self._userspace_tso = False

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
            self.tunnel_ports = frozenset(row.udp_port for row in self.interfaces.values() if row.udp_port)
        # The switch settles the format of its packet sockets as it opens the first, and for good.
        if not had_userspace_bridge:
            self._userspace_tso |= self._other_config.get("userspace-tso-enable", "").lower() == "true"
        return changed

    def _store(self, table: str, uuid: str, row: Json) -> None:
        self._dot1q_tunnel_ports.discard(uuid)
        if table == "Open_vSwitch":
            self._other_config = mapping(row["other_config"]) if row else {}
        elif row is None:
            for rows in (self._bridges, self._ports, self.interfaces):
                rows.pop(uuid, None)
        elif table == "Bridge":
            userspace = row["datapath_type"] not in ("", "system")
            self._bridges[uuid] = _Bridge(row["name"], userspace, uuids(row["ports"]))
        elif table == "Port":
            self._ports[uuid] = uuids(row["interfaces"])
            if "dot1q-tunnel" in members(row.get("vlan_mode")):
                self._dot1q_tunnel_ports.add(uuid)
        else:
            self.interfaces[uuid] = _interface(row)

    def _wanted_port(self, parsed: ParsedOptions, bridge: str, userspace: bool) -> WantedPort:
        """An unchanged port stays the same object, so that thousands are quick to compare."""
        last = self._last_wanted.get(parsed.spec.name)
        if last and last.spec is parsed.spec and last.bridge == bridge and last.userspace == userspace:
            return last
        return WantedPort(parsed.spec, bridge, userspace, parsed.options)

    def _rows(self, bridge: _Bridge) -> list[Interface]:
        return [self.interfaces[row] for port in bridge.ports for row in self._ports[port]]

    def ports_of(self, bridge: str) -> list[str] | None:
        """The UUIDs of its Port rows. None if the bridge has gone."""
        return self._bridges[bridge].ports if bridge in self._bridges else None

    def bridges_of_interfaces(self) -> dict[str, str]:
        """Both by UUID."""
        return {
            interface: uuid
            for uuid, bridge in self._bridges.items()
            for port in bridge.ports
            for interface in self._ports[port]
        }

    def wanted(self) -> Wanted:
        ports, tunnels = {}, {}
        for uuid, bridge in self._bridges.items():
            for row in self._rows(bridge):
                if row.parsed:
                    ports[row.name] = self._wanted_port(row.parsed, uuid, bridge.userspace)
                elif row.type in _NATIVE_TUNNELS:
                    tunnels[row.name] = NativeTunnel(row.type, bridge.userspace)
        self._last_wanted = ports
        bridges = {uuid: WantedBridge(each.name, each.userspace) for uuid, each in self._bridges.items()}
        two_tags = bool(self._dot1q_tunnel_ports) or self._other_config.get("vlan-limit", "1") != "1"
        return Wanted(ports, bridges, tunnels, self.tunnel_ports, self._userspace_tso, two_tags)
