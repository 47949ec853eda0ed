"""The relay's sockets: moves messages between each client, its session and the database."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple, cast

from ovs_stt.errors import Fault, FaultCode, SttError
from ovs_stt.linux.sockets import credentials
from ovs_stt.ovs.client import connect_to_database_server, connect_to_switch
from ovs_stt.ovs.jsonrpc import MAX_MESSAGE_BYTES, Framer, ProtocolError
from ovs_stt.ovs.rundir import DATABASE_SOCKET, RELAY_SOCKET, connect, is_listening, relay_is_served
from ovs_stt.relay import saved_plan
from ovs_stt.relay.keeper import Keeper, take_over
from ovs_stt.relay.listener import Listener, accept
from ovs_stt.relay.plan import Answer, Request
from ovs_stt.relay.session import Session, State

MAX_CLIENTS: Final = 16
# A switch stands still while it has no database. So after this many failed sessions within this many seconds,
# its next connection gets no session, and its bytes pass unchanged.
MAX_FAILURES: Final = 3
FAILURE_WINDOW: Final = 120.0

_RECONNECT_INTERVAL: Final = 0.25
_HANDOVER_TIMEOUT: Final = 2.0
_POLL_INTERVAL: Final = 0.005
_log = logging.getLogger(__name__)


class _Failure(NamedTuple):
    pid: int
    time: float
    cause: str


class _End(asyncio.Protocol):
    """One of a connection's two sockets. What is written before it is connected waits for that."""

    other: _End

    def __init__(self, connection: _Connection) -> None:
        self.framer = Framer()
        self.transport: asyncio.Transport | None = None
        self._connection = connection
        self._unsent = bytearray()

    @property
    def between_messages(self) -> bool:
        return not self.framer.inside_message and not (
            self.transport and self.transport.get_write_buffer_size()
        )

    def write(self, data: bytes) -> None:
        if not self.transport:
            self._unsent += data
            if len(self._unsent) > MAX_MESSAGE_BYTES:
                raise ProtocolError("it sent too much while the database was away")
        elif not self.transport.is_closing():
            self.transport.write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(MAX_MESSAGE_BYTES)
        self.transport.write(bytes(self._unsent))
        self._unsent.clear()

    def data_received(self, data: bytes) -> None:
        self._connection.receive(self, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.on_hangup(self)

    # Reading stops while the other end is behind, which bounds our memory.
    def pause_writing(self) -> None:
        if self.other.transport:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other.transport:
            self.other.transport.resume_reading()


class _Connection:
    """A client, its own connection to the database, and the session between them."""

    def __init__(self, relay: Relay, sock: socket.socket, resumed: bool) -> None:
        self.pid, self._uid = credentials(sock)
        self.client, self.database = _End(self), _End(self)
        self.client.other, self.database.other = self.database, self.client
        self.to_planner = relay.submit
        self.keeper: Keeper | None = None
        self._relay = relay
        self._sockets = [sock]
        self._timer: asyncio.TimerHandle | None = None
        self.closed = asyncio.Event()
        self.lost_database = False
        # If set, there is no session, and this is why.
        self.bypass_cause = None if resumed else relay.repeated_failure(self.pid)
        self.session = None if self.bypass_cause else Session(self, self.pid, relay.answer, resumed)
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> None:
        loop = asyncio.get_running_loop()
        with self.guarded():
            await loop.connect_accepted_socket(lambda: self.client, self._sockets[0])
            # A client that comes before the database is kept waiting. Sent away, it would back off for 8 s.
            while len(self._sockets) == 1:
                try:
                    self._sockets.append(connect(self._relay.rundir / DATABASE_SOCKET))
                except OSError:
                    await asyncio.sleep(_RECONNECT_INTERVAL)
            if self._relay.listener and not self._relay.listener.admits(self._uid):
                raise ProtocolError(f"user {self._uid} came in before the database's permissions changed")
            await loop.create_unix_connection(lambda: self.database, sock=self._sockets[1])

    def to_client(self, text: str) -> None:
        self.client.write(text.encode(errors="surrogateescape"))

    def to_database(self, text: str) -> None:
        self.database.write(text.encode(errors="surrogateescape"))

    def set_timer(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timeout)

    def _on_timeout(self) -> None:
        with self.guarded():
            assert self.session
            self.session.on_timeout()

    def receive(self, end: _End, data: bytes) -> None:
        with self.guarded():
            if not self.session:
                return end.other.write(data)
            for message in end.framer.feed(data):
                (self.session.from_client if end is self.client else self.session.from_database)(message)
            if self.session.has_lock and not self.keeper and self._relay.listener:
                _log.info("ovs-vswitchd (pid %d) is connected through the relay", self.pid)
                self.keeper = self._relay.start_keeper(self._sockets)
            elif self.keeper and not self.session.has_lock:
                _log.info("ovs-vswitchd (pid %d) has lost the database's lock to another", self.pid)
                self.keeper.stop()
                self.keeper = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong costs one connection. A switch reconnects."""
        try:
            yield
        except (ProtocolError, OSError) as error:
            _log.warning("closing the relay's connection with pid %d: %s", self.pid, error)
            self.close(failure=str(error))
        except Exception as error:
            _log.exception("closing the relay's connection with pid %d after an internal error", self.pid)
            self.close(failure=repr(error))

    def on_hangup(self, end: _End) -> None:
        if self.closed.is_set():
            return
        self.lost_database = end is self.database
        if self.lost_database and not self._relay.listener and not self.client.between_messages:
            # The switch's connection will be used again, so it must not end in half a message.
            asyncio.get_running_loop().call_later(_POLL_INTERVAL, self.on_hangup, end)
        else:
            who = f"pid {self.pid}" if end is self.client else f"the database, for pid {self.pid},"
            level = logging.INFO if self.keeper or self.bypass_cause else logging.DEBUG
            _log.log(level, "%s has closed its connection with the relay", who)
            # A switch that hangs up and lives on could not use what we sent it.
            # In another PID namespace it has the number 0, and cannot be told from its successor.
            blamed = end is self.client and self.pid != 0
            self.close(failure="ovs-vswitchd closed the connection" if blamed else None)

    def close(self, failure: str | None = None, leave_keeper: bool = False) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._opening.cancel()
        self.set_timer(None)
        if self.keeper:
            self.keeper.stop(leave_running=leave_keeper)
        for end, sock in zip((self.client, self.database), self._sockets, strict=False):
            if end.transport:
                end.transport.abort()
            else:
                # A transport that is just being made lets go of the socket as its task is cancelled.
                self._opening.add_done_callback(lambda _, sock=sock: sock.close())  # type: ignore[misc]
        was_switch = self.session is not None and self.session.state is not State.PASS_THROUGH
        self._relay.on_closed(self, failure if was_switch else None)


def _make_switch_reconnect(rundir: Path) -> None:
    """A switch may have followed the link to the database, and has no command to connect again."""
    try:
        connect_to_switch(rundir).close()
    except SttError:
        return
    try:
        with connect_to_database_server(rundir) as server:
            server.call("ovsdb-server/reconnect")
    except (SttError, OSError) as error:
        if is_listening(rundir / DATABASE_SOCKET):
            _log.warning("cannot move ovs-vswitchd back to the relay (%s); restart it", error)


class Relay:
    """Lives on an event loop. Other threads may call `errors` and `faults`."""

    def __init__(
        self,
        rundir: Path,
        answer: Answer,
        submit: Callable[[Request | None], None],
        listening_sockets: Callable[[], list[socket.socket]] = list,
    ) -> None:
        """`listening_sockets` gives duplicates of the sockets that the keeper is to hold."""
        self.rundir = rundir
        self.answer = answer
        # None in the keeper's standby.
        self.listener: Listener | None = None
        self._to_planner = submit
        self._listening_sockets = listening_sockets
        self._request: Request | None = None
        self._saved_plan: bytes | None = None
        self._connections: list[_Connection] = []
        self._failures: list[_Failure] = []

    @contextlib.asynccontextmanager
    async def serving(self, keep_switch: bool = True) -> AsyncIterator[None]:
        """With `keep_switch`, the switch's connection stays open afterwards, for the next daemon."""
        if relay_is_served(self.rundir):
            raise SttError(
                f"another relay is serving {self.rundir / RELAY_SOCKET}; stop that `ovs-stt run` first"
            )
        # The keeper must end first: it takes a socket that is not yet listening for a dead daemon's.
        handover = await asyncio.to_thread(take_over, self.rundir)
        listener = self.listener = Listener(self.rundir)
        accepting = None
        try:
            if handover:
                _log.info("resuming the connection that ovs-vswitchd had with the last daemon")
                self._saved_plan = handover.plan
                self._connections.append(_Connection(self, handover.switch, resumed=True))
            elif listener.replaced_link and keep_switch:
                await asyncio.to_thread(_make_switch_reconnect, self.rundir)
            accepting = asyncio.create_task(self._accept(listener))
            yield
        finally:
            if accepting:
                accepting.cancel()
                await asyncio.wait([accepting])
            uses_database = bool(self._connections) or (self.rundir / DATABASE_SOCKET).exists()
            await self._close_connections(leave_keeper=keep_switch)
            listener.close(leave_link=keep_switch and uses_database)

    async def stand_in(self, switch: socket.socket) -> None:
        """Serves a connection that the keeper holds, through restarts of the database, until it fails."""
        try:
            while True:
                while not is_listening(self.rundir / DATABASE_SOCKET):
                    await asyncio.sleep(_RECONNECT_INTERVAL)
                connection = _Connection(self, switch.dup(), resumed=True)
                self._connections.append(connection)
                await connection.closed.wait()
                if not connection.lost_database:
                    # The switch then connects anew, and reaches the database itself.
                    return switch.shutdown(socket.SHUT_RDWR)
                await asyncio.sleep(_RECONNECT_INTERVAL)
        finally:
            await self._close_connections(leave_keeper=True)

    async def _accept(self, listener: Listener) -> None:
        while True:
            sock = await accept(listener.socket)
            if len(self._connections) >= MAX_CLIENTS:
                _log.warning("the relay refuses a client: it serves at most %d", MAX_CLIENTS)
                sock.close()
                continue
            self._connections.append(_Connection(self, sock, resumed=False))
            if self._connections[-1].bypass_cause:
                _log.error("%s", self.faults()[-1].message)

    async def _close_connections(self, leave_keeper: bool) -> None:
        # Half a message, in either direction, would cost the next relay the switch's connection.
        deadline = time.monotonic() + _HANDOVER_TIMEOUT
        while time.monotonic() < deadline and any(
            (connection.keeper or not self.listener) and not connection.client.between_messages
            for connection in self._connections
        ):
            await asyncio.sleep(_POLL_INTERVAL)
        for connection in list(self._connections):
            connection.close(leave_keeper=leave_keeper)
        # Transports close their sockets in the loop's next turn.
        await asyncio.sleep(0)

    def start_keeper(self, connections: list[socket.socket]) -> Keeper:
        return Keeper(self.rundir, connections, self._saved_plan, self._listening_sockets)

    def _keepers(self) -> list[Keeper]:
        return [connection.keeper for connection in self._connections if connection.keeper]

    def on_listening_sockets_changed(self) -> None:
        for keeper in self._keepers():
            keeper.refresh_sockets()

    def submit(self, request: Request | None) -> None:
        self._request = request
        if not request:
            self._saved_plan = None
        self._to_planner(request)

    def on_answer(self, answer: Answer) -> None:
        if answer != self.answer:
            self.answer = answer
            if self._request and answer.serial and self.listener:
                self._saved_plan = saved_plan.save(self._request, answer)
                for keeper in self._keepers():
                    keeper.save_plan(self._saved_plan)
            for connection in list(self._connections):
                if connection.session:
                    with connection.guarded():
                        connection.session.on_answer(answer)

    def on_closed(self, connection: _Connection, failure: str | None) -> None:
        self._connections.remove(connection)
        if connection.keeper and not self.switch():
            self.submit(None)
        if failure:
            self._failures = self._failures[-MAX_FAILURES * MAX_CLIENTS :]
            self._failures.append(_Failure(connection.pid, time.monotonic(), failure))

    def repeated_failure(self, pid: int) -> str | None:
        since = time.monotonic() - FAILURE_WINDOW
        causes = [failure.cause for failure in self._failures if failure.pid == pid and failure.time > since]
        return causes[-1] if len(causes) >= MAX_FAILURES else None

    @property
    def bypassed(self) -> bool:
        return any(connection.bypass_cause for connection in list(self._connections))

    def switch(self) -> Session | None:
        """The session of the switch that is being served."""
        sessions = [connection.session for connection in list(self._connections)]
        return next((session for session in sessions if session and session.has_lock and session.view), None)

    def errors(self) -> dict[str, str] | None:
        """By interface name. None while no switch is being served."""
        view = session.view if (session := self.switch()) else None
        return view.errors() if view else None

    def faults(self) -> list[Fault]:
        faults = []
        for connection in list(self._connections):
            if (keeper := connection.keeper) and keeper.fault:
                faults.append(Fault(FaultCode.KEEPER, keeper.fault))
            if connection.bypass_cause:
                message = (
                    f"the relay failed {MAX_FAILURES} times ({connection.bypass_cause}), so ovs-vswitchd now "
                    "sees the database unchanged and its STT ports are down; restart ovs-stt to try again"
                )
                faults.append(Fault(FaultCode.RELAY, message))
        return faults
