"""One client's conversation with the database, as a state machine with no I/O and no clock.

Updates go to the switch at once, but without their new STT rows, for which the planner is asked meanwhile.
What waits is the way back: the switch's transactions, which tell `ovs-vsctl` that a change is in force. They
are released when the planner has answered, the switch has applied the answer, and the planner has done what
had to follow that. `TRANSITIONS` has every change of state.

The behaviour of ovs-vswitchd that this relies on, none of it a documented interface:

1. It asks for the lock "ovs_vswitchd" before it monitors the database. No other client does.
2. When `monitor_cond_since` and `monitor_cond` are refused as unknown methods, it falls back on `monitor`,
   whose updates carry whole rows.
3. It takes "old" in an update only as the sign of a modification, and keeps the columns that are not named.
4. It stops reading at an echo request, replies at once, and reconfigures before it reads on.
5. Each reconfiguration's transaction sets `datapath_types` if its copy of that column is wrong. We leave the
   column out of its monitor, so the column marks those transactions.
6. Such a transaction is a difference from its copy of the database, and names rows by UUID. It writes
   `ofport` and `error` until the database has them, and a port's other columns only as it adds the port.
7. It goes on reconfiguring while a transaction is unanswered, but reports no new status or statistics.
8. `monitor_canceled` makes it begin again with `get_schema`, without giving up the lock or its ports. Its
   monitor is called ["monid", "Open_vSwitch"].
9. It numbers its requests in order, and ignores a reply to none of them.
"""

from __future__ import annotations

import enum
import itertools
import json
import logging
from collections.abc import Iterable
from typing import Final, Protocol

from ovs_stt.ovs.jsonrpc import MAX_MESSAGE_BYTES, Json, Message, ProtocolError
from ovs_stt.relay.plan import Answer, Plan, Request, Wanted
from ovs_stt.relay.view import View, target_row


class State(enum.Enum):
    PASS_THROUGH = "not known to be a switch: messages pass unchanged"
    RESUMING = "taken over from the last daemon: waiting for the switch to begin again"
    AWAITING_SNAPSHOT = "waiting for the reply to the switch's monitor request"
    HOLDING_SNAPSHOT = "holding that reply back, so that the switch first sees its STT ports ready"
    IDLE = "nothing is under way: transactions pass at once"
    AWAITING_ENGINE = "waiting for the planner's answer: transactions are held"
    AWAITING_SWITCH = "waiting for the switch to apply what it was shown: transactions are held"
    STALLED = "the planner is late: transactions pass, and rows that wait for it get an error"


class Event(enum.Enum):
    HANDSHAKE = "the client asks for the switch's lock, or a resumed switch for the schema"
    SNAPSHOT = "the database sends its whole contents"
    ASKED = "we send the planner a request"
    ANSWERED = "the planner answers the latest request, or none was needed"
    SHOWN = "we send the switch an update of our own"
    APPLIED = "the switch has applied all that it was shown"
    TIMEOUT = "the state's time is up"
    CANCELED = "the database cancels the monitor, as when its schema is converted"


TRANSITIONS: Final = {
    State.PASS_THROUGH: {Event.HANDSHAKE: State.AWAITING_SNAPSHOT},
    # Here a timeout ends the connection.
    State.RESUMING: {Event.HANDSHAKE: State.AWAITING_SNAPSHOT},
    State.AWAITING_SNAPSHOT: {Event.SNAPSHOT: State.HOLDING_SNAPSHOT},
    State.HOLDING_SNAPSHOT: {
        Event.ASKED: State.HOLDING_SNAPSHOT,
        Event.ANSWERED: State.AWAITING_SWITCH,
        Event.TIMEOUT: State.AWAITING_ENGINE,
    },
    State.IDLE: {
        Event.ASKED: State.AWAITING_ENGINE,
        Event.SHOWN: State.AWAITING_SWITCH,
        Event.CANCELED: State.AWAITING_SNAPSHOT,
    },
    State.AWAITING_ENGINE: {
        Event.ASKED: State.AWAITING_ENGINE,
        Event.ANSWERED: State.AWAITING_SWITCH,
        Event.SHOWN: State.AWAITING_ENGINE,
        Event.TIMEOUT: State.STALLED,
        Event.CANCELED: State.AWAITING_SNAPSHOT,
    },
    State.AWAITING_SWITCH: {
        Event.ASKED: State.AWAITING_ENGINE,
        Event.SHOWN: State.AWAITING_SWITCH,
        Event.APPLIED: State.IDLE,
        Event.CANCELED: State.AWAITING_SNAPSHOT,
    },
    State.STALLED: {
        Event.ASKED: State.STALLED,
        Event.ANSWERED: State.AWAITING_SWITCH,
        Event.SHOWN: State.STALLED,
        Event.CANCELED: State.AWAITING_SNAPSHOT,
    },
}

# In seconds. A switch that was left with half a message never resumes; disconnected, it starts afresh.
# The engine gets long, since on a busy host a false error would cost more than the wait.
TIMEOUTS: Final = {State.RESUMING: 10.0, State.HOLDING_SNAPSHOT: 3.0, State.AWAITING_ENGINE: 30.0}
# Added to the last of these for each row that waits for its port.
TIMEOUT_FOR_EACH_ROW: Final = 0.1

_DATABASE: Final = "Open_vSwitch"
_SWITCH_LOCK: Final = ["ovs_vswitchd"]
_SWITCH_MONITOR: Final = ["monid", _DATABASE]
_MARKER_COLUMN: Final = "datapath_types"
# The IDs of our own requests.
_LOCK, _REPORT, _SEEN, _APPLIED = "ovs-stt lock", "ovs-stt report", "ovs-stt seen", "ovs-stt applied"
_UNANSWERED_AT_MOST: Final = 2048
_serials = itertools.count(1)
_log = logging.getLogger(__name__)


class Outputs(Protocol):
    """All that a session does. None of these may call back into it."""

    def to_client(self, text: str) -> None: ...
    def to_database(self, text: str) -> None: ...
    def to_planner(self, request: Request) -> None: ...
    def set_timer(self, seconds: float | None) -> None:
        """Replaces the one timer, which calls `on_timeout`."""


def _encode(body: Json) -> str:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))


def _request(method: str, params: list[Json], request_id: str | None = None) -> str:
    return _encode({"id": request_id, "method": method, "params": params})


def _is_reconfiguration(transaction: Message) -> bool:
    return any(_MARKER_COLUMN in operation.get("row", ()) for operation in transaction.body["params"][1:])


class _Barriers:
    """Counts the pairs of echo requests that follow our updates, and what the switch has made of them.

    A reconfiguration that it reports after the first reply includes the update (4). Where the update causes
    none, the second reply tells, since that follows everything that the switch has made of the update.
    """

    def __init__(self) -> None:
        self.sent = 0
        self.replies = {_SEEN: 0, _APPLIED: 0}
        self._reconfigured = 0

    @property
    def passed(self) -> bool:
        return self.sent in (self.replies[_APPLIED], self._reconfigured)

    def on_reply(self, request_id: str) -> None:
        if self.replies[request_id] == self.sent:
            raise ProtocolError("a reply answers no request")
        self.replies[request_id] += 1

    def on_reconfiguration(self) -> None:
        self._reconfigured = self.replies[_SEEN]


class _HeldTransactions:
    """The switch's transactions during one change. Time is counted in barriers.

    A change can take the switch several reconfigurations, and it reports on each: that a port has failed,
    say, under a type that it no longer has. The last report has every `ofport` and `error` (6), so those of
    the earlier ones must not count. A port's other columns stay, unless its shown type has changed since.
    """

    def __init__(self) -> None:
        self.size = 0
        # When the shown type of each row last changed.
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
        last = max((i for i, (message, _) in enumerate(messages) if _is_reconfiguration(message)), default=0)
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


class Session:
    """Any exception from its methods means that the connection must be closed."""

    def __init__(self, outputs: Outputs, pid: int, answer: Answer, resumed: bool = False) -> None:
        """A `resumed` switch was talking to an earlier daemon, and believes that it has the lock."""
        self.state = State.RESUMING if resumed else State.PASS_THROUGH
        self.number = next(_serials)
        # Exists from HOLDING_SNAPSHOT on.
        self.view: View | None = None
        # Of several switches, the database gives its lock to one. The others only stand by.
        self.has_lock = False
        self._out = outputs
        self._pid = pid
        self._answer = answer
        self._lock_request: Json = _LOCK
        self._monitor_request: Json = None
        self._monitor: Json = None
        # In HOLDING_SNAPSHOT: the reply to the monitor request, and what the database has sent since.
        self._snapshot: list[Message] = []
        self._wanted: Wanted | None = None
        self._last_request = 0
        # Whether the planner has heard that the switch has applied all that it was shown.
        self._confirmed = False
        self._barriers = _Barriers()
        self._held = _HeldTransactions()
        # In RESUMING: the requests up to this number have been answered.
        self._aborted: int | None = None
        if resumed:
            outputs.to_database(_request("lock", _SWITCH_LOCK, _LOCK))
            self._restart_timer()

    def from_client(self, message: Message) -> None:
        body = message.body
        method, params = body.get("method"), body.get("params")
        if self.state is State.RESUMING:
            self._abort_old_requests(body)
            if not (self.has_lock and method == "get_schema"):
                return
            self._fire(Event.HANDSHAKE)
        if method == "lock" and params == _SWITCH_LOCK:
            self._lock_request = body.get("id")
            if self.state is State.PASS_THROUGH:
                self._fire(Event.HANDSHAKE)
        elif self.state is State.PASS_THROUGH:
            pass
        elif method is None and body["id"] in (_SEEN, _APPLIED):
            self._barriers.on_reply(body["id"])
            return self._proceed()
        elif params and params[0] == _DATABASE:
            if method in ("monitor_cond", "monitor_cond_since"):
                return self._out.to_client(
                    _encode({"id": body["id"], "result": None, "error": "unknown method"})
                )
            if method == "monitor":
                return self._on_monitor_request(body)
            if method == "transact" and self.view:
                return self._on_transaction(message)
        self._out.to_database(message.text)

    def from_database(self, message: Message) -> None:
        body = message.body
        method = body.get("method")
        if self.state is State.PASS_THROUGH:
            self._out.to_client(message.text)
        elif self.state is State.HOLDING_SNAPSHOT:
            self._snapshot.append(message)
        elif method == "update" and self.view and body["params"][0] == self._monitor:
            self._on_update(message, self.view)
        elif method is None and body["id"] == self._monitor_request and body.get("result") is not None:
            self._on_snapshot(message)
        elif body.get("id") != _REPORT:
            self._out.to_client(message.text)
            if method == "monitor_canceled" and self.view and body["params"] == [self._monitor]:
                self.view = None
                self._fire(Event.CANCELED)
                self._release()
            elif method in ("locked", "stolen") and body["params"] == _SWITCH_LOCK:
                self._on_lock(method == "locked")
            elif method is None and body["id"] == self._lock_request:
                self._on_lock(body.get("result") == {"locked": True})

    def on_answer(self, answer: Answer) -> None:
        """The planner has answered a request, or has a change of its own."""
        self._answer = answer
        if not self.view:
            return
        self.view.answer = answer
        if Event.ANSWERED in TRANSITIONS[self.state] and answer.serial >= self._last_request:
            self._fire(Event.ANSWERED)
        elif self.state is State.AWAITING_ENGINE:
            # It is busy, not stuck.
            self._restart_timer()
        if self.state is State.HOLDING_SNAPSHOT:
            return
        if self._snapshot:
            self._send_snapshot(self.view)
        elif not self._show_changes(self.view) and self._must_confirm():
            # The answer needed no update, but the switch may still be at work on the database's own.
            self._send_barrier()
        self._proceed()

    def on_timeout(self) -> None:
        if self.state is State.RESUMING:
            raise ProtocolError("ovs-vswitchd did not resume the connection that it had with the last daemon")
        self._fire(Event.TIMEOUT)
        if self.state is State.STALLED:
            _log.warning("the engine is not answering; changes to other ports no longer wait for it")
        elif self.view:
            self._send_snapshot(self.view)
        self._proceed()

    def _fire(self, event: Event) -> None:
        before, after = self.state, TRANSITIONS[self.state].get(event)
        if after is None:
            raise ProtocolError(f"{event.name} cannot happen in state {before.name}")
        if after is not before:
            _log.debug("connection %d: %s -> %s on %s", self.number, before.name, after.name, event.name)
            self.state = after
            self._restart_timer()

    def _restart_timer(self) -> None:
        seconds = TIMEOUTS.get(self.state)
        if seconds and self.view and self.state is State.AWAITING_ENGINE:
            seconds += TIMEOUT_FOR_EACH_ROW * self.view.withheld_count()
        self._out.set_timer(seconds)

    def _abort_old_requests(self, body: Json) -> None:
        """The last daemon took some transactions with it, and the switch waits for their replies (7, 9)."""
        method, number = body.get("method"), body.get("id")
        if method and isinstance(number, int):
            first = max(0, number - _UNANSWERED_AT_MOST) if self._aborted is None else number
            self._aborted = number
            for old in range(first, number + (method == "transact")):
                self._out.to_client(_encode({"id": old, "result": [{"error": "aborted"}], "error": None}))

    def _on_lock(self, held: bool) -> None:
        _log.debug("connection %d: %s the database's lock", self.number, "has" if held else "does not have")
        self.has_lock, self._wanted = held, None
        if held and self.state is State.RESUMING:
            self._out.to_client(_request("monitor_canceled", [_SWITCH_MONITOR]))
        self._ask_if_changed()

    def _on_monitor_request(self, body: Json) -> None:
        _, self._monitor, tables = body["params"]
        self._monitor_request = body["id"]
        for request in tables.get(_DATABASE, ()):
            request["columns"] = [column for column in request["columns"] if column != _MARKER_COLUMN]
        self._out.to_database(_encode(body))

    def _on_snapshot(self, message: Message) -> None:
        self._fire(Event.SNAPSHOT)
        self.view = View(self.number, self._answer)
        self.view.configuration.update(message.body["result"])
        self._snapshot, self._wanted = [message], None
        if not self._ask_if_changed():
            self._fire(Event.ANSWERED)
            self._send_snapshot(self.view)

    def _send_snapshot(self, view: View) -> None:
        (snapshot, *later), self._snapshot = self._snapshot, []
        view.rewrite_snapshot(snapshot.body["result"])
        self._out.to_client(_encode(snapshot.body))
        self._send_barrier()
        for message in later:
            self.from_database(message)

    def _on_update(self, message: Message, view: View) -> None:
        tables = message.body["params"][1]
        changed = view.configuration.update(tables)
        self._out.to_client(_encode(message.body) if view.rewrite_update(tables) else message.text)
        if changed:
            self._ask_if_changed()
            self._show_changes(view)
            self._proceed()

    def _ask_if_changed(self) -> bool:
        if self.view and self.has_lock and (wanted := self.view.configuration.wanted()) != self._wanted:
            self._ask(wanted, applied=None)
            return True
        return False

    def _ask(self, wanted: Wanted, applied: Plan | None) -> None:
        self._wanted, self._last_request, self._confirmed = wanted, next(_serials), applied is not None
        self._fire(Event.ASKED)
        self._out.to_planner(Request(self._last_request, self.number, self._pid, wanted, applied))

    def _must_confirm(self) -> bool:
        waits = self.state is State.AWAITING_SWITCH
        return waits and self.has_lock and self._answer.wants_confirmation and not self._confirmed

    def _send_update(self, tables: Json) -> None:
        self._out.to_client(_request("update", [self._monitor, tables]))

    def _show_changes(self, view: View) -> bool:
        """Takes two updates where the switch must close something before it opens it again."""
        shown = False
        while tables := view.refresh():
            shown, self._confirmed = True, False
            self._fire(Event.SHOWN)
            self._send_update(tables)
            self._send_barrier()
            self._held.note_change(tables.get("Interface", ()), self._barriers.sent)
        return shown

    def _send_barrier(self) -> None:
        self._barriers.sent += 1
        for request_id in (_SEEN, _APPLIED):
            self._out.to_client(_request("echo", [], request_id))

    def _on_transaction(self, message: Message) -> None:
        self._held.add(message, self._barriers.replies[_SEEN])
        if _is_reconfiguration(message):
            self._barriers.on_reconfiguration()
        if self.state is State.IDLE or self._held.size > MAX_MESSAGE_BYTES:
            self._release()
        else:
            self._proceed()

    def _proceed(self) -> None:
        """Takes the next step if the switch has caught up."""
        if not self._barriers.passed:
            return
        if self._wanted and self._must_confirm():
            self._ask(self._wanted, applied=self._answer.plan)
        elif self.state is State.AWAITING_SWITCH:
            self._fire(Event.APPLIED)
        if self.state in (State.IDLE, State.STALLED):
            self._release(with_reports=self.has_lock)

    def _release(self, with_reports: bool = False) -> None:
        stalled = self.state is State.STALLED
        texts = []
        for message, edited in self._held.take():
            if self.view:
                rewritten, confirmed = self.view.rewrite_transaction(message.body["params"], stalled)
                edited |= rewritten
                if confirmed:
                    self._send_update(confirmed)
            texts.append(_encode(message.body) if edited else message.text)
        # Ahead of the switch's own, so that they are there when `ovs-vsctl` returns.
        if with_reports and self.view and (reports := self.view.reports(stalled)):
            texts.insert(0, _request("transact", [_DATABASE, *reports], _REPORT))
        for text in texts:
            self._out.to_database(text)
