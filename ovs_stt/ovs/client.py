"""A blocking JSON-RPC client, for the database and for the control sockets of the switch and the daemon."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final, Self

from ovs_stt.errors import SttError
from ovs_stt.linux.sockets import credentials
from ovs_stt.ovs.jsonrpc import Framer, Json, ProtocolError
from ovs_stt.ovs.rundir import DATABASE_SOCKET, connect

TIMEOUT: Final = 10.0


class RefusedError(SttError):
    """The program answered with an error, which is this one's text."""


class Client:
    """A failure to connect or to get an answer is an OSError."""

    def __init__(self, path: Path, timeout: float = TIMEOUT) -> None:
        self._socket = connect(path, timeout)
        self._framer = Framer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def call(self, method: str, *params: Json) -> Json:
        """Returns the result, or raises RefusedError."""
        self._socket.sendall(json.dumps({"id": 0, "method": method, "params": params}).encode())
        reply = self._next_reply()
        if (error := reply.get("error")) is not None:
            raise RefusedError(error.strip() if isinstance(error, str) else json.dumps(error))
        return reply.get("result")

    def _next_reply(self) -> dict[str, Json]:
        try:
            while data := self._socket.recv(1 << 18):
                for message in self._framer.feed(data):
                    if "method" not in message.body:
                        return message.body
        except ProtocolError as error:
            raise ConnectionAbortedError(str(error)) from None
        raise ConnectionResetError("the connection was closed without a reply")


def request(path: Path, method: str, *params: Json) -> Json:
    """One call on a connection of its own. None if the program refuses, or does not answer."""
    try:
        with Client(path) as client:
            return client.call(method, *params)
    except (OSError, RefusedError):
        return None


def connect_to_switch(rundir: Path, pid: int = 0, timeout: float = TIMEOUT) -> Client:
    """A client of ovs-vswitchd's control socket. Without a `pid`, that of the switch with bridges."""
    return _connect_to_program("ovs-vswitchd", rundir, pid or _listener_pid(rundir.glob("*.mgmt")), timeout)


def connect_to_database_server(rundir: Path) -> Client:
    """A client of ovsdb-server's control socket."""
    return _connect_to_program("ovsdb-server", rundir, _listener_pid([rundir / DATABASE_SOCKET]), TIMEOUT)


def _connect_to_program(name: str, rundir: Path, pid: int, timeout: float) -> Client:
    for path in _control_sockets(name, rundir, pid):
        # A program that was killed leaves its socket behind.
        with contextlib.suppress(OSError):
            return Client(path, timeout)
    raise SttError(f"cannot reach {name}'s control socket in {rundir}; run both with the same OVS_RUNDIR")


def _listener_pid(paths: Iterable[Path]) -> int:
    """Of the process behind the first of these sockets that has one; 0 if none has."""
    for path in paths:
        with contextlib.suppress(OSError), connect(path) as connection:
            return credentials(connection)[0]
    return 0


def _control_sockets(name: str, rundir: Path, pid: int) -> Iterator[Path]:
    yield rundir / f"{name}.{pid}.ctl"
    with contextlib.suppress(OSError):
        if match := re.search(rb"\0--unixctl[=\0]([^\0]+)", Path(f"/proc/{pid}/cmdline").read_bytes()):
            yield rundir / os.fsdecode(match[1])
    # A program in a container has another number there.
    yield from rundir.glob(f"{name}*.ctl")
