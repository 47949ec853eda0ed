"""The database as one switch is allowed to see it, and the switch's writes as the database gets them.

An STT row is withheld until the engine has dealt with it, or has prepared its device, and then shown in
disguise; one with a head start is shown at once. Every other row passes unchanged.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Final

from ovs_stt.engine.spec import GeneveCarrier
from ovs_stt.vport.channel import Json
from ovs_stt.vport.configuration import STT, Configuration, Interface, members
from ovs_stt.vport.disguise import (
    HELPER_BRIDGE_ID,
    HELPER_PORT,
    REFUSED,
    SYSTEM,
    Disguise,
    disguise,
    helper_rows,
    needs_helper,
)
from ovs_stt.vport.held import target_row
from ovs_stt.vport.plan import Answer

_WITHHELD: Final = Disguise("")
_EMPTY: Final = (["set", []], ["map", []])


def _without_defaults(row: dict[str, Json]) -> dict[str, Json]:
    """Most columns are empty, and the switch takes a whole round of its loop for each 200 kB."""
    return {name: value for name, value in row.items() if value not in _EMPTY or name == "options"}


def _modify(columns: dict[str, Json]) -> dict[str, Json]:
    # The switch takes "old" only as the sign of a modification, and keeps the columns not named.
    return {"old": {}, "new": columns}


class View:
    def __init__(self, connection: int, answer: Answer) -> None:
        self.configuration = Configuration()
        self.answer = answer
        self._connection = connection
        self._disguises: dict[str, Disguise] = {}
        # The real columns of rows in disguise: all while withheld, else the ones that we replace.
        self._real: dict[str, dict[str, Json]] = {}
        self._reported: dict[str, tuple[Mapping[str, str], str | None]] = {}
        # Rows that were shown before their devices existed, and that the switch has not reported as up.
        self.early_rows: set[str] = set()
        self._root: tuple[str, list[Json]] | None = None
        self._helper_shown = False
        self._devices = answer.plan.devices

    def errors(self) -> dict[str, str]:
        rows = self.configuration.interfaces.values()
        return {row.name: error for row in rows if (error := self._error(row))}

    def _error(self, row: Interface) -> str | None:
        return row.error or self.answer.plan.errors.get(row.name) if row.type == STT else None

    def _error_to_report(self, uuid: str, engine_stalled: bool) -> str | None:
        row = self.configuration.interfaces[uuid]
        error = self._error(row)
        dealt_with = self._disguises[uuid] is not _WITHHELD and (error or row.name in self.answer.plan.ports)
        if engine_stalled and not dealt_with:
            return f"{row.name}: the STT engine is not answering; see the log of `ovs-stt run`"
        return error

    def _status(self, row: Interface) -> Mapping[str, str]:
        status = self.answer.status.get(row.name, {})
        if row.options and row.options.warnings:
            return {**status, "warning": "; ".join(row.options.warnings)}
        return status

    def _choose(self, row: Interface) -> Disguise | None:
        if self._error(row):
            return REFUSED
        plan = self.answer.plan
        source = plan.sources.get(row.name)
        if row.options and (source is row.options.spec or source == row.options.spec):
            spec = plan.ports[row.name]
            routed = plan.connection == self._connection and row.name in plan.routed
            shown = disguise(spec)
            if (routed or not isinstance(spec.attachment, GeneveCarrier)) and not self._is_taken(shown):
                return shown
        if row.name in self.answer.prepared:
            return SYSTEM if row.type == STT else _WITHHELD
        # A row that is no longer STT waits too, until the engine has let go of the name.
        return _WITHHELD if row.type == STT or source else None

    def rewrite_update(self, tables: Json, early_rows: Set[str] = frozenset()) -> bool:
        """Edits a <table-updates> that `configuration` has seen. Returns whether it had to."""
        edited = self._rewrite_root(tables.get("Open_vSwitch", {}))
        changes = tables.get("Interface", {})
        for uuid, change in list(changes.items()):
            row = self.configuration.interfaces.get(uuid)
            before = self._disguises.get(uuid)
            # A row in disguise keeps it for now; `refresh` moves it on.
            now = row and (before or self._choose(row))
            if now is _WITHHELD and uuid in early_rows:
                now = SYSTEM
                self.early_rows.add(uuid)
            if not now and not before:
                continue
            edited = True
            if not now:
                self._forget(uuid)
                if before is _WITHHELD:
                    del changes[uuid]
            elif now is _WITHHELD:
                self._disguises[uuid], self._real[uuid] = now, _without_defaults(change["new"])
                if "old" in change and not before:
                    changes[uuid] = {"old": {}}
                else:
                    del changes[uuid]
            else:
                changes[uuid] = self._disguise(uuid, change, now)
        return self._yield_udp_ports(changes) or edited

    def _is_taken(self, shown: Disguise) -> bool:
        return int(dict(shown.options).get("dst_port", 0)) in self.configuration.tunnel_ports

    def _yield_udp_ports(self, changes: Json) -> bool:
        """A carrier leaves in the very update in which a real tunnel comes to its UDP port."""
        if not self.configuration.tunnel_ports:
            return False
        rows = [uuid for uuid, shown in self._disguises.items() if shown.options and self._is_taken(shown)]
        for uuid in rows:
            self._disguises[uuid] = REFUSED
            changes.setdefault(uuid, _modify({}))["new"].update(REFUSED.columns())
        return bool(rows)

    def _disguise(self, uuid: str, change: Json, shown: Disguise) -> Json:
        row = change["new"]
        self._disguises[uuid] = shown
        self._real[uuid] = {"type": row["type"], "options": row["options"]}
        if "old" not in change:
            return {"new": row | shown.columns()}
        # The switch keeps its own idea of `status`; otherwise it would write it again and again.
        return _modify({name: row[name] for name in change["old"] if name != "status"} | shown.columns())

    def _forget(self, uuid: str) -> None:
        del self._disguises[uuid], self._real[uuid]
        self._reported.pop(uuid, None)
        self.early_rows.discard(uuid)

    def _rewrite_root(self, changes: Json) -> bool:
        for uuid, change in changes.items():
            self._root = None
            if "new" in change:
                self._root = (uuid, members(change["new"]["bridges"]))
                if self._helper_shown:
                    change["new"]["bridges"] = self._bridges()
        return bool(changes) and self._helper_shown

    def _bridges(self) -> Json:
        assert self._root
        return ["set", self._root[1] + [["uuid", HELPER_BRIDGE_ID]] * self._helper_shown]

    def refresh(self) -> Json:
        """The <table-updates> that brings the switch into line with the plan and the options."""
        tables: dict[str, dict[str, Json]] = {}
        for uuid, before in list(self._disguises.items()):
            now = self._choose(self.configuration.interfaces[uuid])
            # A row that the switch has stays as it is while the engine works on its new options.
            if now == before or now is _WITHHELD:
                continue
            real = self._real[uuid]
            replaced = {"type": real["type"], "options": real["options"]}
            columns = now.columns() if now else replaced
            change = {"new": real | columns} if before is _WITHHELD else _modify(columns)
            tables.setdefault("Interface", {})[uuid] = change
            if now:
                self._disguises[uuid], self._real[uuid] = now, replaced
            else:
                self._forget(uuid)
        if self._root and self._helper_shown != needs_helper(self.answer.plan):
            self._toggle_helper(tables)
        return tables

    def _toggle_helper(self, tables: Json) -> None:
        assert self._root
        self._helper_shown = not self._helper_shown
        tables["Open_vSwitch"] = {self._root[0]: _modify({"bridges": self._bridges()})}
        for table, rows in helper_rows().items():
            for uuid, row in rows.items():
                tables.setdefault(table, {})[uuid] = {"new": row} if self._helper_shown else {"old": {}}

    def release_replaced_devices(self) -> Json:
        """A <table-updates> that makes the switch close devices which have been made anew.

        The userspace datapath would go on reading the dead one. `refresh` shows them again.
        """
        before, self._devices = self._devices, self.answer.plan.devices
        replaced = {name for name, index in self._devices.items() if before.get(name, index) != index}
        if not replaced:
            return {}
        changes = {}
        for uuid, shown in self._disguises.items():
            if shown is not _WITHHELD and self.configuration.interfaces[uuid].name in replaced:
                self._disguises[uuid] = REFUSED
                changes[uuid] = _modify(REFUSED.columns())
        tables = {"Interface": changes} if changes else {}
        if HELPER_PORT in replaced and self._helper_shown:
            self._toggle_helper(tables)
        return tables

    def rewrite_snapshot(self, tables: Json) -> None:
        """The helper bridge must be in the first sight of the database, or the switch removes it."""
        self.rewrite_update(tables)
        for table, changes in self.refresh().items():
            for uuid, change in changes.items():
                tables.setdefault(table, {}).setdefault(uuid, {"new": {}})["new"].update(change["new"])

    def note_report(self, params: Json) -> None:
        if self.early_rows:
            up = (op for op in params[1:] if op.get("row", {}).get("link_state") == "up")
            self.early_rows.difference_update(map(target_row, up))

    def rewrite_transaction(self, params: Json, engine_stalled: bool = False) -> tuple[bool, Json]:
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
            elif uuid in self._disguises and not columns.keys().isdisjoint(("status", "error")):
                assert uuid
                row = self.configuration.interfaces[uuid]
                error = self._error_to_report(uuid, engine_stalled)
                if "status" in columns:
                    if self._disguises[uuid] is not _WITHHELD:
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
        for uuid in self._disguises:
            status = self._status(self.configuration.interfaces[uuid])
            error = self._error_to_report(uuid, engine_stalled)
            if self._reported.get(uuid) != (status, error):
                self._reported[uuid] = (status, error)
                columns = {"status": ["map", list(status.items())], **({"error": error} if error else {})}
                where = [["_uuid", "==", ["uuid", uuid]]]
                operations.append({"op": "update", "table": "Interface", "where": where, "row": columns})
        return operations
