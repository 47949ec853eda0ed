"""One client's connection through the relay. Only a switch's is edited.

Updates go to the switch at once, and the worker drives the engine meanwhile. What waits is the
switch's way back: its transactions, which tell `ovs-vsctl` that a change is in force. They are let go
when the engine has answered, the switch has applied the answer, and the worker has done what had to
follow that, such as attaching to a carrier.

Each update costs the switch a reconfiguration of all its ports. To save it one, a new flow port's update
waits a moment for the engine's answer, and a new fixed port may get a head start on it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from typing import Final, Protocol

from ovs.jsonrpc import Message as Rpc

from ovs_stt.vport.channel import MAX_MESSAGE_BYTES, Channel, Json, Message, ProtocolError
from ovs_stt.vport.echoes import Echoes, is_echo_reply
from ovs_stt.vport.head_start import rows_to_show_early
from ovs_stt.vport.held import HeldReports, is_reconfiguration, mark_reconfigurations
from ovs_stt.vport.plan import Answer, Plan, Request, Wanted, needs_carrier
from ovs_stt.vport.resumption import Resumption
from ovs_stt.vport.view import View

# How long the worker may show no progress before the switch's reports stop waiting for it.
ENGINE_PATIENCE: Final = 5.0
# How long a connecting switch waits for its ports to be ready, to be shown everything in one piece.
SNAPSHOT_PATIENCE: Final = 3.0
# How long an update with a new flow port waits for its carrier to be ready.
CARRIER_PATIENCE: Final = 0.1

_DATABASE: Final = "Open_vSwitch"
_SWITCH_LOCK: Final = ["ovs_vswitchd"]
_LOCK: Final = "ovs-stt lock"
_REPORT: Final = "ovs-stt report"
_serials = itertools.count(1)


class Backend(Protocol):
    answer: Answer
    progress_time: float

    def submit(self, request: Request) -> None: ...


class Session:
    def __init__(self, client: Channel, database: Channel, pid: int, backend: Backend) -> None:
        self.client = client
        self.database = database
        self.view: View | None = None
        # Of several switches, the database gives its lock to one. The others only stand by.
        self.in_charge = False
        self._pid = pid
        self._backend = backend
        self._connection = next(_serials)
        self._is_switch = False
        self._lock_request: Json = None
        self._monitor_request: Json = None
        self._monitor: Json = None
        # The reply with the whole database, and what came after it, while the engine gets ready.
        self._snapshot: Message | None = None
        self._snapshot_deadline = 0.0
        self._after_snapshot: list[Message] = []
        self._wanted: Wanted | None = None
        self._awaited: int | None = None
        self._asked_at = 0.0
        self._stalled = False
        self._confirmed = False
        self._echoes = Echoes(client)
        self._held = HeldReports()
        self._resumption: Resumption | None = None

    @property
    def settled(self) -> bool:
        return self.view is not None and self._awaited is None and self._echoes.all_applied

    def resume(self) -> None:
        """For a connection taken over from an earlier daemon. The switch believes that it has the lock."""
        self._is_switch, self._lock_request = True, _LOCK
        self._resumption = Resumption(self.client)
        self.database.send(Rpc(Rpc.T_REQUEST, "lock", _SWITCH_LOCK, None, None, _LOCK).to_json())

    def from_client(self, message: Message) -> None:
        if self._resumption:
            if not self._resumption.ends_with(message):
                return
            self._resumption = None
        body = message.body
        method, params = body.get("method"), body.get("params")
        if method == "lock" and params == _SWITCH_LOCK:
            self._is_switch, self._lock_request = True, body.get("id")
        elif self._is_switch and is_echo_reply(body):
            if self._echoes.on_reply(body):
                self._on_applied()
            return
        elif self._is_switch and params and params[0] == _DATABASE:
            if method in ("monitor_cond", "monitor_cond_since"):
                # The switch falls back on plain "monitor", whose updates carry whole rows.
                self.client.send(Rpc.create_error("unknown method", body["id"]).to_json())
                return
            if method == "monitor":
                self._monitor_request, self._monitor = body["id"], params[1]
                mark_reconfigurations(params[2])
                self.database.send(body)
                return
            if method == "transact" and self.view:
                self._on_transaction(message, self.view)
                return
        self.database.forward(message)

    def from_database(self, message: Message) -> None:
        body = message.body
        method = body.get("method")
        if self._snapshot:
            self._after_snapshot.append(message)
        elif not self._is_switch:
            self.client.forward(message)
        elif method == "update" and self.view and body["params"][0] == self._monitor:
            self._on_update(message, self.view)
        elif method is None and body["id"] == self._monitor_request and body.get("result") is not None:
            self._on_snapshot(message)
        elif body.get("id") != _REPORT:
            self.client.forward(message)
            if method == "monitor_canceled" and body["params"] == [self._monitor]:
                self.view = None
                self._release()
            elif method in ("locked", "stolen") and body["params"] == _SWITCH_LOCK:
                self._on_lock(method == "locked")
            elif method is None and body["id"] == self._lock_request:
                self._on_lock(body.get("result") == {"locked": True})

    def on_answer(self) -> None:
        """The worker has news: the answer to a request, or a change of its own."""
        answer = self._backend.answer
        if not self.view:
            return
        self.view.answer = answer
        answered = self._awaited is not None and answer.serial >= self._awaited
        if answered:
            self._awaited, self._stalled, self.client.corked = None, False, False
        if self._snapshot:
            if answered:
                self._send_snapshot()
            return
        self._show(self.view.release_replaced_devices())
        if self._show(self.view.refresh()):
            return
        if answered and not self._confirmed and answer.wants_confirmation:
            self._echoes.send()
        self._release_if_ready()

    def deadline(self) -> float | None:
        if self._resumption:
            return self._resumption.deadline
        if self._snapshot:
            return self._snapshot_deadline
        if self.client.corked:
            return self._asked_at + CARRIER_PATIENCE
        if self._awaited is None or self._stalled:
            return None
        return max(self._asked_at, self._backend.progress_time) + ENGINE_PATIENCE

    def on_deadline(self) -> None:
        if self._resumption:
            raise ProtocolError("the switch did not take up its conversation with the last daemon again")
        if self._snapshot:
            self._send_snapshot()
        elif self.client.corked:
            self.client.corked = False
        else:
            self._stalled = True
            self._release_if_ready()

    def _on_lock(self, held: bool) -> None:
        self.in_charge, self._wanted = held, None
        if held and self._resumption:
            self._resumption.cancel_monitor()
        self._ask_if_changed()

    def _on_snapshot(self, message: Message) -> None:
        self.view = View(self._connection, self._backend.answer)
        self.view.configuration.update(message.body["result"])
        self._snapshot, self._wanted = message, None
        self._snapshot_deadline = time.monotonic() + SNAPSHOT_PATIENCE
        self._ask_if_changed()
        if not (self._wanted and self._wanted.ports):
            self._send_snapshot()

    def _send_snapshot(self) -> None:
        assert self.view and self._snapshot
        body, self._snapshot = self._snapshot.body, None
        self.view.rewrite_snapshot(body["result"])
        self.client.send(body)
        self._echoes.send()
        self._show(self.view.release_replaced_devices())
        self._show(self.view.refresh())
        later, self._after_snapshot = self._after_snapshot, []
        for message in later:
            self.from_database(message)

    def _on_update(self, message: Message, view: View) -> None:
        tables = message.body["params"][1]
        changed = view.configuration.update(tables)
        new_rows = view.configuration.new_stt_rows(tables) if self.in_charge else {}
        idle = self.settled and not self.client.backlog
        early = rows_to_show_early(new_rows, len(view.configuration.interfaces)) if idle else set()
        if view.rewrite_update(tables, early):
            self.client.send(message.body)
        else:
            self.client.forward(message)
        if early:
            self._await_switch(early)
        if not new_rows:
            # The switch can start on it while we look through all the ports.
            self.client.flush()
        if changed:
            self._ask_if_changed()
            if idle and new_rows and self._awaited is not None:
                self.client.corked = all(
                    r.options and needs_carrier(r.options.spec) for r in new_rows.values()
                )
            if "Interface" in tables:
                self._show(view.refresh())
                self._release_if_ready()

    def _ask_if_changed(self) -> None:
        if self.view and self.in_charge and (wanted := self.view.configuration.wanted()) != self._wanted:
            self._wanted = wanted
            self._ask(applied=None)

    def _ask(self, applied: Plan | None) -> None:
        assert self._wanted
        if self._awaited is None:
            self._asked_at = time.monotonic()
        self._awaited, self._confirmed = next(_serials), applied is not None
        self._backend.submit(Request(self._awaited, self._connection, self._pid, self._wanted, applied))

    def _send_update(self, tables: Json) -> None:
        self.client.send(Rpc.create_notify("update", [self._monitor, tables]).to_json())

    def _show(self, tables: Json) -> bool:
        if not tables:
            return False
        self._send_update(tables)
        self._await_switch(tables.get("Interface", ()))
        return True

    def _await_switch(self, changed_rows: Iterable[str]) -> None:
        self._echoes.send()
        self._held.note_change(changed_rows, self._echoes.sent)

    def _on_applied(self) -> None:
        if self.view and self.settled and self._wanted and self.view.answer.wants_confirmation:
            self._ask(applied=self.view.answer.plan)
        self._release_if_ready()

    def _on_transaction(self, message: Message, view: View) -> None:
        self._held.add(message, self._echoes.seen)
        view.note_report(message.body["params"])
        if is_reconfiguration(message) and self._echoes.on_reconfiguration():
            self._on_applied()
        if self._may_release() or self._held.size > MAX_MESSAGE_BYTES:
            self._release()

    def _may_release(self) -> bool:
        return self._echoes.all_applied and (self._awaited is None or self._stalled)

    def _release_if_ready(self) -> None:
        if self.view and self.view.early_rows and self.settled:
            # The switch was quicker than the engine. The devices' notifications make it try again.
            self.view.early_rows.clear()
            self._echoes.send()
        if self._may_release():
            self._release(with_reports=True)

    def _release(self, with_reports: bool = False) -> None:
        held = [(message, self._rewrite(message) or edited) for message, edited in self._held.take()]
        # Ahead of the switch's own, so that they are there when `ovs-vsctl` returns.
        if with_reports and self.view and self.in_charge and (reports := self.view.reports(self._stalled)):
            request = Rpc(Rpc.T_REQUEST, "transact", [_DATABASE, *reports], None, None, _REPORT)
            self.database.send(request.to_json())
        for message, edited in held:
            if edited:
                self.database.send(message.body)
            else:
                self.database.forward(message)

    def _rewrite(self, message: Message) -> bool:
        if not self.view:
            return False
        edited, confirmed = self.view.rewrite_transaction(message.body["params"], self._stalled)
        if confirmed:
            self._send_update(confirmed)
        return edited
