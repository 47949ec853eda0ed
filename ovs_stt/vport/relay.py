"""The thread that moves messages between clients of the relay's socket and the database."""

from __future__ import annotations

import logging
import select
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ovs_stt.engine.wakeup import Wakeup
from ovs_stt.vport.channel import MAX_MESSAGE_BYTES, Channel, ProtocolError
from ovs_stt.vport.keeper import Keeper, take_over
from ovs_stt.vport.listener import DATABASE_SOCKET, Listener, connect, credentials
from ovs_stt.vport.session import Backend, Session

MAX_CLIENTS: Final = 16

_RECONNECT_INTERVAL: Final = 0.25
_BUSY_LIMIT: Final = 30.0
_log = logging.getLogger(__name__)


@dataclass
class _Client:
    session: Session
    uid: int
    # A client that comes before the database is kept waiting. Sent away, it would back off for 8 s.
    next_attempt: float | None = 0.0
    keeper: Keeper | None = None


class Relay:
    def __init__(self, rundir: Path, backend: Backend) -> None:
        self._rundir = rundir
        self._backend = backend
        self._listener = Listener(rundir)
        self._wakeup = Wakeup()
        self._clients: list[_Client] = []
        self._stopping = False
        self._busy_since: float | None = None
        # Held while sessions change, so that other threads can read them.
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)

    def start(self) -> None:
        if sock := take_over(self._rundir):
            self._add_client(sock).session.resume()
        self._thread.start()

    def notify(self) -> None:
        """Tells the relay, from any thread, that the backend has a new answer."""
        self._wakeup.set()

    def healthy(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.monotonic() - since < _BUSY_LIMIT)

    def _switch(self) -> Session | None:
        return next((c.session for c in self._clients if c.session.in_charge and c.session.view), None)

    def errors(self) -> dict[str, str] | None:
        """By interface name. None while no switch is being served."""
        with self._lock:
            session = self._switch()
            return session.view.errors() if session and session.view else None

    def settled(self) -> bool:
        """Whether a switch is being served and has applied all that it was shown."""
        with self._lock:
            session = self._switch()
            return session is not None and session.settled

    def close(self, keep_switch: bool = True) -> None:
        """With `keep_switch`, its connection stays open for the next daemon."""
        self._stopping = True
        self._wakeup.set()
        self._thread.join()
        for client in list(self._clients):
            if keep_switch:
                client.keeper = None
            self._drop(client)
        self._listener.close()
        self._wakeup.close()

    def _run(self) -> None:
        while not self._stopping:
            ready = self._wait()
            self._busy_since = time.monotonic()
            with self._lock:
                news = self._wakeup.fileno() in ready
                if news:
                    self._wakeup.clear()
                for client in list(self._clients):
                    self._serve_guarded(client, ready, news)
                if self._listener.socket.fileno() in ready:
                    self._accept()
                if self._listener.changes.descriptor in ready:
                    self._listener.follow()
            self._busy_since = None

    def _wait(self) -> dict[int, int]:
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        poller.register(self._listener.socket, select.POLLIN)
        if self._listener.changes.descriptor is not None:
            poller.register(self._listener.changes.descriptor, select.POLLIN)
        deadlines = []
        for client in self._clients:
            session = client.session
            deadlines += [when for when in (session.deadline(), client.next_attempt) if when is not None]
            for channel, other in ((session.client, session.database), (session.database, session.client)):
                if channel.socket:
                    # Reading stops while the other end is behind, which bounds our memory.
                    events = select.POLLIN if other.backlog < MAX_MESSAGE_BYTES else 0
                    if channel.backlog and not channel.corked:
                        events |= select.POLLOUT
                    poller.register(channel.socket, events)
        timeout = max(0.0, min(deadlines) - time.monotonic()) * 1000 if deadlines else None
        return dict(poller.poll(timeout))

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.socket.accept()
        except OSError as error:
            _log.warning("cannot accept a client of the relay: %s", error)
            # Out of descriptors, most likely, and the socket stays readable.
            time.sleep(_RECONNECT_INTERVAL)
            return
        if len(self._clients) >= MAX_CLIENTS:
            _log.warning("the relay refuses a client: it serves at most %d", MAX_CLIENTS)
            sock.close()
        else:
            self._add_client(sock)

    def _add_client(self, sock: socket.socket) -> _Client:
        sock.setblocking(False)
        pid, uid = credentials(sock)
        self._clients.append(_Client(Session(Channel(sock), Channel(), pid, self._backend), uid))
        return self._clients[-1]

    def _serve_guarded(self, client: _Client, ready: dict[int, int], news: bool) -> None:
        """Whatever goes wrong costs one connection. A switch reconnects, and forwards meanwhile."""
        try:
            self._serve(client, ready, news)
        except (EOFError, ConnectionError):
            if client.session.in_charge:
                _log.info("the switch or its database has closed its connection")
        except (ProtocolError, OSError) as error:
            _log.warning("closing a connection to the relay: %s", error)
        except Exception as error:
            _log.error(
                "closing a connection to the relay: a message has an unexpected form (%r)",
                error,
                exc_info=_log.isEnabledFor(logging.DEBUG),
            )
        else:
            return
        self._drop(client)

    def _drop(self, client: _Client) -> None:
        self._clients.remove(client)
        if client.keeper:
            client.keeper.stop()
        client.session.client.close()
        client.session.database.close()

    def _serve(self, client: _Client, ready: dict[int, int], news: bool) -> None:
        session = client.session
        for channel, handle in (
            (session.client, session.from_client),
            (session.database, session.from_database),
        ):
            if channel.socket and ready.get(channel.socket.fileno(), 0) & ~select.POLLOUT:
                for message in channel.receive():
                    handle(message)
        if news:
            session.on_answer()
        now = time.monotonic()
        if (deadline := session.deadline()) is not None and deadline <= now:
            session.on_deadline()
        if client.next_attempt is not None and client.next_attempt <= now:
            self._connect(client)
        session.client.flush()
        session.database.flush()
        if session.in_charge and not client.keeper:
            assert session.client.socket and session.database.socket
            client.keeper = Keeper(self._rundir, session.client.socket, session.database.socket)
        elif client.keeper and not session.in_charge:
            client.keeper.stop()
            client.keeper = None

    def _connect(self, client: _Client) -> None:
        try:
            client.session.database.socket = connect(self._rundir / DATABASE_SOCKET)
        except OSError:
            client.next_attempt = time.monotonic() + _RECONNECT_INTERVAL
            return
        client.next_attempt = None
        if not self._listener.admits(client.uid):
            raise ProtocolError(f"user {client.uid} came in before the database's permissions changed")
