"""Keeps the switch from noticing that the daemon has gone.

ovs-vswitchd holds a lock in its database, and while it has lost the connection its main loop stands
still: no OpenFlow, no BFD, and on the userspace datapath no forwarding. So a small process holds a copy
of the connection. The next daemon takes it over, and asks the switch to read the database afresh.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Final

from ovs_stt.linux.sockets import credentials
from ovs_stt.ovs.rundir import KEEPER_SOCKET, connect, listen
from ovs_stt.relay import keeper_process

_TIMEOUT: Final = 10.0
_RESTART_INTERVAL: Final = 1.0
_log = logging.getLogger(__name__)


class Keeper:
    """Runs the keeper's process for one connection, and starts it again if it ends."""

    def __init__(self, rundir: Path, *connections: socket.socket) -> None:
        """The connections are the switch's and the database's."""
        self.fault: str | None = None
        self._path = rundir / KEEPER_SOCKET
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._process: subprocess.Popen[bytes] | None = None
        # Reads as ended when the process has.
        self._lifeline: socket.socket | None = None
        self._restart: asyncio.TimerHandle | None = None
        self._start()

    def _start(self) -> None:
        try:
            self._lifeline, far_end = socket.socketpair()
            with far_end, listen(self._path) as listener:
                descriptors = [sock.fileno() for sock in (listener, *self._connections)]
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", keeper_process.__file__, *map(str, descriptors)],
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

    def _on_failure(self, cause: str) -> None:
        self.stop()
        self.fault = f"the keeper {cause}, so ovs-vswitchd would pause if the daemon stopped; trying again"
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


def take_over(rundir: Path) -> socket.socket | None:
    """The switch's connection, if a keeper has it. That keeper ends, and the database's lock is freed."""
    path = rundir / KEEPER_SOCKET
    handover, descriptors = b"", list[int]()
    with contextlib.suppress(OSError), connect(path, _TIMEOUT) as keeper:
        if credentials(keeper)[1] == os.geteuid():
            handover, descriptors, _, _ = socket.recv_fds(keeper, 256, 2)
    with contextlib.suppress(OSError):
        path.unlink()
    connections = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    switch = connections.pop(0) if connections and handover == keeper_process.HANDOVER else None
    for connection in connections:
        with connection, contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    if switch:
        switch.set_inheritable(False)
    return switch
