"""A blocking JSON-RPC client, for the database and for the control sockets of the switch and the daemon."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final, Self

from ovs_stt.errors import SttError
from ovs_stt.linux.sockets import credentials
from ovs_stt.ovs.jsonrpc import Framer, Json, ProtocolError
from ovs_stt.ovs.rundir import connect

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
    for path in _control_sockets(rundir, pid):
        # A switch that was killed leaves its socket behind.
        with contextlib.suppress(OSError):
            return Client(path, timeout)
    raise SttError(
        f"cannot reach ovs-vswitchd's control socket in {rundir}; run both with the same OVS_RUNDIR"
    )


def _switch_pid(rundir: Path) -> int:
    """Of the process behind the bridges' OpenFlow sockets; 0 if there is none."""
    for path in rundir.glob("*.mgmt"):
        with contextlib.suppress(OSError), connect(path) as bridge:
            return credentials(bridge)[0]
    return 0


def _control_sockets(rundir: Path, pid: int) -> Iterator[Path]:
    pid = pid or _switch_pid(rundir)
    yield rundir / f"ovs-vswitchd.{pid}.ctl"
    with contextlib.suppress(OSError):
        if match := re.search(rb"\0--unixctl[=\0]([^\0]+)", Path(f"/proc/{pid}/cmdline").read_bytes()):
            yield rundir / os.fsdecode(match[1])
    # A switch in a container has another number there.
    yield from rundir.glob("ovs-vswitchd*.ctl")
