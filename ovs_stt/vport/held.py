"""The switch's transactions, held back while a change is under way.

A change can take the switch several reconfigurations, and it reports on each: that a port has failed,
say, because its device was not there yet. Each report is a difference from the database, which has had
none of them, so the last one has every `ofport` and `error`, and those of the earlier ones must not count.
A port's other columns come only as it is added, so they stay unless its disguise has changed since.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from ovs_stt.vport.channel import Json, Message

_MARK: Final = "datapath_types"


def mark_reconfigurations(monitor_requests: Json) -> None:
    """Hides a column that the switch checks at each reconfiguration, so that each report has it."""
    for request in monitor_requests.get("Open_vSwitch", ()):
        request["columns"] = [column for column in request["columns"] if column != _MARK]


def target_row(operation: Json) -> str | None:
    """The row of an operation as the switch writes them: by UUID."""
    match operation.get("where"):
        case [["_uuid", "==", ["uuid", str(uuid)]]]:
            return uuid
    return None


def is_reconfiguration(message: Message) -> bool:
    return any(_MARK in operation.get("row", ()) for operation in message.body["params"][1:])


class HeldReports:
    """Its clock is the count of echoes: those sent with a change, and those that the switch has seen."""

    def __init__(self) -> None:
        self.size = 0
        # The rows whose disguise has changed meanwhile, and when it last did.
        self._changed: dict[str | None, int] = {}
        self._messages: list[tuple[Message, int]] = []

    def note_change(self, rows: Iterable[str], when: int) -> None:
        self._changed.update(dict.fromkeys(rows, when))

    def add(self, message: Message, when: int) -> None:
        self._messages.append((message, when))
        self.size += len(message.text)

    def take(self) -> list[tuple[Message, bool]]:
        """Each transaction, and whether its body now differs from its text."""
        messages = self._messages
        last = max((i for i, (message, _) in enumerate(messages) if is_reconfiguration(message)), default=0)
        for message, when in messages[:last]:
            self._retract(message.body["params"], when)
        self._messages, self.size, self._changed = [], 0, {}
        return [(message, index < last) for index, (message, _) in enumerate(messages)]

    def _retract(self, params: Json, when: int) -> None:
        for index, operation in enumerate(params[1:], 1):
            row = operation.get("row", {})
            changed = self._changed.get(target_row(operation))
            if changed is None:
                # This is what `ovs-vsctl` waits for.
                row.pop("cur_cfg", None)
            elif when < changed and "statistics" in row:
                # The switch writes these as it adds a port, and next only at its periodic update.
                operation["row"] = {"statistics": row["statistics"]}
            elif when < changed or isinstance(row.get("error"), str) or row.keys() == {"ofport"}:
                params[index] = {"op": "comment", "comment": ""}
