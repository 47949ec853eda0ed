"""Keeps the switch from noticing that the daemon has gone.

ovs-vswitchd holds a lock in its database, and while it has lost the connection its main loop stands
still: no OpenFlow, no BFD, and on the userspace datapath no forwarding. So a small process holds a copy
of the connection, and has it served meanwhile. The next daemon takes it over, and asks the switch to read
the database afresh. The keeper holds the engine's listening sockets too, through which the firewall is asked.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final, NamedTuple

from ovs_stt.linux.sockets import credentials
from ovs_stt.ovs.rundir import DATABASE_SOCKET, KEEPER_SOCKET, RELAY_SOCKET, connect, listen
from ovs_stt.relay import keeper_process

_TIMEOUT: Final = 10.0
_RESTART_INTERVAL: Final = 1.0
_log = logging.getLogger(__name__)


class Keeper:
    """Runs the keeper's process for one connection, and starts it again if it ends."""

    def __init__(
        self,
        rundir: Path,
        connections: Iterable[socket.socket],
        plan: bytes | None,
        listening_sockets: Callable[[], list[socket.socket]],
    ) -> None:
        """The connections are the switch's and the database's. `listening_sockets` gives duplicates."""
        self.fault: str | None = None
        self._rundir = rundir.absolute()
        self._path = rundir / KEEPER_SOCKET
        self._plan = plan
        self._listening_sockets = listening_sockets
        # The inodes of the sockets that the process holds.
        self._held: set[int] = set()
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._process: subprocess.Popen[bytes] | None = None
        # Reads as ended when the process has.
        self._lifeline: socket.socket | None = None
        self._restart: asyncio.TimerHandle | None = None
        self._start()

    def _start(self) -> None:
        try:
            self._lifeline, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._lifeline.setblocking(False)
            with far_end, listen(self._path) as listener:
                descriptors = [sock.fileno() for sock in (listener, *self._connections)]
                arguments = self._rundir / RELAY_SOCKET, self._rundir / DATABASE_SOCKET, *descriptors
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", keeper_process.__file__, *map(str, arguments)],
                    # For the standby, which must find this package wherever we did.
                    env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
                    stdin=far_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    cwd="/",
                    start_new_session=True,
                )
        except OSError as error:
            self._on_failure(f"cannot start ({error})")
        else:
            self._loop.add_reader(self._lifeline, self._on_failure, "has ended")
            # One that ends at once, time after time, is no cure.
            self._restart = self._loop.call_later(_RESTART_INTERVAL, setattr, self, "fault", None)
            self._held = set()
            self._send_plan()
            self.refresh_sockets()

    def save_plan(self, plan: bytes) -> None:
        if plan != self._plan:
            self._plan = plan
            self._send_plan()

    def _send_plan(self) -> None:
        if self._plan:
            with open(os.memfd_create("ovs-stt plan"), "wb") as file:
                file.write(self._plan)
                file.flush()
                self._send(keeper_process.PLAN, [file.fileno()])

    def refresh_sockets(self) -> None:
        with contextlib.ExitStack() as stack:
            descriptors = [stack.enter_context(sock).fileno() for sock in self._listening_sockets()]
            if (inodes := {os.fstat(descriptor).st_ino for descriptor in descriptors}) == self._held:
                return
            self._held, most = inodes, keeper_process.MAX_DESCRIPTORS
            while len(descriptors) > most:
                self._send(keeper_process.MORE_SOCKETS, descriptors[:most])
                del descriptors[:most]
            self._send(keeper_process.LAST_SOCKETS, descriptors)

    def _send(self, kind: bytes, descriptors: list[int]) -> None:
        try:
            if self._lifeline:
                socket.send_fds(self._lifeline, [kind], descriptors)
        except OSError as error:
            self._on_failure(f"does not listen ({error})")

    def _on_failure(self, cause: str) -> None:
        self.stop()
        self.fault = f"the keeper {cause}, so STT ports would go down if the daemon stopped; trying again"
        self._restart = self._loop.call_later(_RESTART_INTERVAL, self._retry)

    def _retry(self) -> None:
        # Not logged sooner, since the keeper also ends with the connection.
        _log.warning("%s", self.fault)
        self._start()

    def stop(self, leave_running: bool = False) -> None:
        if self._restart:
            self._restart.cancel()
        if self._lifeline:
            self._loop.remove_reader(self._lifeline)
            self._lifeline.close()
        if self._process and not leave_running:
            self._process.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._lifeline = self._process = None


class Handover(NamedTuple):
    switch: socket.socket
    # None if the keeper was given none.
    plan: bytes | None


def read_plan(descriptor: int) -> bytes:
    """Leaves the file's position alone, which other processes share."""
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def take_over(rundir: Path) -> Handover | None:
    """None unless a keeper runs. That keeper ends, and the database's lock is freed."""
    path = rundir / KEEPER_SOCKET
    greeting, descriptors = b"", list[int]()
    with contextlib.suppress(OSError), connect(path, _TIMEOUT) as keeper:
        if credentials(keeper)[1] == os.geteuid():
            greeting, descriptors, _, _ = socket.recv_fds(keeper, 256, 3)
    with contextlib.suppress(OSError):
        path.unlink()
    try:
        if greeting != keeper_process.HANDOVER or len(descriptors) < 2:
            return None
        switch, database, *plan = descriptors
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(database)) as connection:
            connection.shutdown(socket.SHUT_RDWR)
        return Handover(socket.socket(fileno=os.dup(switch)), read_plan(plan[0]) if plan else None)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
