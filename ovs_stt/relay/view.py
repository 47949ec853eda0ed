"""The database as one switch is allowed to see it, and the switch's writes as the database gets them.

An STT row is withheld until the planner has dealt with it, and then shown under a type that the switch has.
Hidden bridges and ports are added. Every other row passes unchanged.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from ovs_stt.ovs.jsonrpc import Json
from ovs_stt.ovs.values import members, uuids
from ovs_stt.relay import hidden
from ovs_stt.relay.configuration import STT, Configuration, Interface
from ovs_stt.relay.hidden import type_columns
from ovs_stt.relay.plan import Answer, HiddenBridge, HiddenPort, ShownType

# No switch has this type, so the port fails and gets no ofport. We supply the reason.
_REFUSED: Final = ShownType("stt-refused")
_WITHHELD: Final = ShownType("")
_EMPTY: Final = (["set", []], ["map", []])


def target_row(operation: Json) -> str | None:
    """The row of an operation as the switch writes them: by UUID."""
    match operation.get("where"):
        case [["_uuid", "==", ["uuid", str(uuid)]]]:
            return uuid
    return None


def _without_defaults(row: dict[str, Json]) -> dict[str, Json]:
    """Most columns are empty, and the switch takes a whole round of its loop for each 200 kB."""
    return {name: value for name, value in row.items() if value not in _EMPTY or name == "options"}


def _modify(columns: dict[str, Json]) -> dict[str, Json]:
    return {"old": {}, "new": columns}


class View:
    def __init__(self, connection: int, answer: Answer) -> None:
        self.configuration = Configuration()
        self.answer = answer
        self._connection = connection
        # By UUID, for the rows that the switch does not see as they are.
        self._shown: dict[str, ShownType] = {}
        # Their real columns: all while withheld, else the ones that we replace.
        self._real: dict[str, dict[str, Json]] = {}
        # Their `status` and `error`, as last written to the database.
        self._reported: dict[str, tuple[Mapping[str, str], str | None]] = {}
        # The UUID and the real bridges of the Open_vSwitch row.
        self._root: tuple[str, list[str]] | None = None
        self._hidden: set[HiddenBridge] = set()
        # Each with the UUID of its bridge.
        self._receivers: set[tuple[str, HiddenPort]] = set()

    def errors(self) -> dict[str, str]:
        """By interface name. Any thread may ask."""
        rows = list(self.configuration.interfaces.values())
        return {row.name: error for row in rows if (error := self._error(row))}

    def withheld_count(self) -> int:
        return sum(shown is _WITHHELD for shown in self._shown.values())

    def _error(self, row: Interface) -> str | None:
        return row.error or self.answer.plan.errors.get(row.name) if row.type == STT else None

    def _error_to_report(self, uuid: str, engine_stalled: bool) -> str | None:
        row = self.configuration.interfaces[uuid]
        error = self._error(row)
        dealt_with = self._shown[uuid] is not _WITHHELD and (error or row.name in self.answer.plan.ports)
        if engine_stalled and not dealt_with:
            return f"{row.name}: the STT engine is not answering; see the log of `ovs-stt run`"
        return error

    def _status(self, row: Interface) -> Mapping[str, str]:
        status = self.answer.status.get(row.name, {})
        if row.parsed and row.parsed.warnings:
            return {**status, "warning": "; ".join(row.parsed.warnings)}
        return status

    def _choose(self, row: Interface) -> ShownType | None:
        """None for a row that passes unchanged."""
        if self._error(row):
            return _REFUSED
        port = self.answer.plan.ports.get(row.name)
        if row.parsed and port and (port.source is row.parsed.spec or port.source == row.parsed.spec):
            shown = port.shown
            if shown and shown.connection in (None, self._connection) and not self._is_taken(shown):
                return shown
        # A row that is no longer STT waits too, until the engine has let go of the name.
        return _WITHHELD if row.type == STT or port else None

    def _is_taken(self, shown: ShownType) -> bool:
        return shown.udp_port in self.configuration.tunnel_ports

    def rewrite_snapshot(self, tables: Json) -> None:
        """Hidden bridges must be in the first sight of the database, or the switch removes them."""
        self.rewrite_update(tables)
        for table, changes in self.refresh().items():
            for uuid, change in changes.items():
                tables.setdefault(table, {}).setdefault(uuid, {"new": {}})["new"].update(change["new"])

    def rewrite_update(self, tables: Json) -> bool:
        """Edits a <table-updates> that `configuration` has seen. Returns whether it had to."""
        edited = self._rewrite_root(tables.get("Open_vSwitch", {}))
        edited |= self._rewrite_bridges(tables.get("Bridge", {}))
        changes = tables.get("Interface", {})
        for uuid, change in list(changes.items()):
            row = self.configuration.interfaces.get(uuid)
            before = self._shown.get(uuid)
            # A row keeps its shown type for now; `refresh` moves it on.
            now = row and (before or self._choose(row))
            if not now and not before:
                continue
            edited = True
            if not now:
                self._forget(uuid)
                if before is _WITHHELD:
                    del changes[uuid]
            elif now is _WITHHELD:
                self._shown[uuid], self._real[uuid] = now, _without_defaults(change["new"])
                if "old" in change and not before:
                    changes[uuid] = {"old": {}}
                else:
                    del changes[uuid]
            else:
                changes[uuid] = self._replace_type(uuid, change, now)
        if self._yield_udp_ports(changes):
            self._refresh_receivers(tables)
            return True
        return edited

    def _yield_udp_ports(self, changes: Json) -> bool:
        """A backing port leaves in the very update in which a real tunnel comes to its UDP port."""
        if not changes or not self.configuration.tunnel_ports:
            return False
        rows = [uuid for uuid, shown in self._shown.items() if self._is_taken(shown)]
        for uuid in rows:
            self._shown[uuid] = _REFUSED
            changes.setdefault(uuid, _modify({}))["new"].update(type_columns(_REFUSED))
        return bool(rows)

    def _replace_type(self, uuid: str, change: Json, shown: ShownType) -> Json:
        row = change["new"]
        self._shown[uuid] = shown
        self._real[uuid] = {"type": row["type"], "options": row["options"]}
        if "old" not in change:
            return {"new": row | type_columns(shown)}
        # The switch keeps its own idea of `status`; otherwise it would write it again and again.
        return _modify({name: row[name] for name in change["old"] if name != "status"} | type_columns(shown))

    def _forget(self, uuid: str) -> None:
        del self._shown[uuid], self._real[uuid]
        self._reported.pop(uuid, None)

    def _rewrite_root(self, changes: Json) -> bool:
        for uuid, change in changes.items():
            self._root = None
            if "new" in change:
                self._root = (uuid, uuids(change["new"]["bridges"]))
                if self._hidden:
                    change["new"]["bridges"] = self._with_hidden(self._root[1])
        return bool(changes and self._hidden)

    def _with_hidden(self, bridges: list[str]) -> Json:
        return hidden.references(bridges, "Bridge", (bridge.name for bridge in self._hidden))

    def _rewrite_bridges(self, changes: Json) -> bool:
        edited = changes.keys() & {bridge for bridge, _ in self._receivers}
        for bridge in edited:
            if "new" in changes[bridge]:
                changes[bridge]["new"]["ports"] = self._with_receivers(bridge)
        return bool(edited)

    def _with_receivers(self, bridge: str) -> Json:
        names = (port.name for home, port in self._receivers if home == bridge)
        return hidden.references(self.configuration.ports_of(bridge) or (), "Port", names)

    def refresh(self) -> Json:
        """The next <table-updates> that brings the switch into line with the plan. Empty when it is."""
        tables: dict[str, dict[str, Json]] = {}
        for uuid, before in list(self._shown.items()):
            now = self._choose(self.configuration.interfaces[uuid])
            # A row that the switch has stays as it is while the engine works on its new options.
            if now is _WITHHELD or now == before:
                continue
            if now and now.type == before.type == "system":
                # The device was made anew, and the userspace datapath would go on reading the dead one.
                now = _REFUSED
            real = self._real[uuid]
            replaced = {"type": real["type"], "options": real["options"]}
            columns = type_columns(now) if now else replaced
            change = {"new": real | columns} if before is _WITHHELD else _modify(columns)
            tables.setdefault("Interface", {})[uuid] = change
            if now:
                self._shown[uuid], self._real[uuid] = now, replaced
            else:
                self._forget(uuid)
        self._refresh_hidden_bridges(tables)
        self._refresh_receivers(tables)
        return tables

    def _refresh_receivers(self, tables: Json) -> None:
        """A receiver comes and goes with the type that its row is shown under."""
        ports = {uuid: shown.receiver for uuid, shown in self._shown.items() if shown.receiver}
        bridges = self.configuration.bridges_of_interfaces() if ports else {}
        wanted = {(bridges[uuid], port) for uuid, port in ports.items() if uuid in bridges}
        leaving = self._receivers - wanted
        changed = leaving or wanted - self._receivers
        self._receivers ^= changed
        for _, port in changed:
            hidden.write_changes(tables, hidden.port_rows(port), bool(leaving))
        for bridge in {bridge for bridge, _ in changed}:
            if self.configuration.ports_of(bridge) is not None:
                change = tables.setdefault("Bridge", {}).setdefault(bridge, _modify({}))
                change["new"]["ports"] = self._with_receivers(bridge)

    def _refresh_hidden_bridges(self, tables: Json) -> None:
        planned = self.answer.plan.hidden_bridges
        wanted = {
            bridge for bridge in planned if not any(self._is_taken(port.shown) for port in bridge.ports)
        }
        if not self._root or wanted == self._hidden:
            return
        # Removals get an update of their own, since the same rows may come back.
        leaving = self._hidden - wanted
        for bridge in leaving or wanted - self._hidden:
            hidden.write_changes(tables, hidden.bridge_rows(bridge), bool(leaving))
        self._hidden = self._hidden - leaving if leaving else wanted
        tables["Open_vSwitch"] = {self._root[0]: _modify({"bridges": self._with_hidden(self._root[1])})}

    def rewrite_transaction(self, params: Json, engine_stalled: bool) -> tuple[bool, Json]:
        """Edits the switch's transaction.

        Returns whether it was edited, and a <table-updates> that confirms to the switch what we kept
        from the database.
        """
        edited = False
        confirmed = {}
        for operation in params[1:]:
            uuid, columns = target_row(operation), operation.get("row", {})
            if "iface_types" in columns:
                columns["iface_types"] = ["set", sorted({STT, *members(columns["iface_types"])})]
                edited = True
            elif uuid and uuid in self._shown and not columns.keys().isdisjoint(("status", "error")):
                row = self.configuration.interfaces[uuid]
                error = self._error_to_report(uuid, engine_stalled)
                if "status" in columns:
                    if self._shown[uuid] is not _WITHHELD:
                        confirmed[uuid] = _modify({"status": columns["status"]})
                    columns["status"] = ["map", list(self._status(row).items())]
                    self._reported[uuid] = (self._status(row), error)
                if error:
                    columns["error"] = error
                edited = True
        return edited, {"Interface": confirmed} if confirmed else {}

    def reports(self, engine_stalled: bool) -> list[Json]:
        """Operations that write the status and errors which the switch has no cause to write."""
        operations = []
        for uuid in self._shown:
            status = self._status(self.configuration.interfaces[uuid])
            error = self._error_to_report(uuid, engine_stalled)
            if self._reported.get(uuid) != (status, error):
                self._reported[uuid] = (status, error)
                columns = {"status": ["map", list(status.items())], **({"error": error} if error else {})}
                where = [["_uuid", "==", ["uuid", uuid]]]
                operations.append({"op": "update", "table": "Interface", "where": where, "row": columns})
        return operations
