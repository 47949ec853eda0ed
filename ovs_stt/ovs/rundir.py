"""Open vSwitch's run directory, and the Unix sockets there on which the programs find each other."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Final

TARGET: Final = "ovs-stt"
DATABASE_SOCKET: Final = "db.sock"
RELAY_SOCKET: Final = "stt.sock"
KEEPER_SOCKET: Final = "stt-keeper.sock"

_PACKAGED_RUNDIR: Final = Path("/var/run/openvswitch")
_SOURCE_BUILD_RUNDIR: Final = Path("/usr/local/var/run/openvswitch")


def find_rundir() -> Path:
    if configured := os.environ.get("OVS_RUNDIR"):
        return Path(configured).absolute()
    if _SOURCE_BUILD_RUNDIR.is_dir() and not _PACKAGED_RUNDIR.is_dir():
        return _SOURCE_BUILD_RUNDIR
    return _PACKAGED_RUNDIR


def pidfile_path(rundir: Path) -> Path:
    return rundir / f"{TARGET}.pid"


def control_path(rundir: Path, pid: int | str) -> Path:
    return rundir / f"{TARGET}.{pid}.ctl"


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for `path` that fits the 107 bytes of a socket address, however deep it lies."""
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield str(path) if len(bytes(path)) < 108 else f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def listen(path: Path) -> socket.socket:
    """A listening socket that only our own user can reach, in place of whatever had the name."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        # The file takes its mode from the socket, so it is never more open than this.
        os.fchmod(sock.fileno(), 0o600)
        path.unlink(missing_ok=True)
        with socket_address(path) as address:
            sock.bind(address)
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock


def connect(path: Path, timeout: float = 0.0) -> socket.socket:
    """A connected socket, non-blocking unless there is a timeout."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        with socket_address(path) as address:
            sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def relay_is_served(rundir: Path) -> bool:
    """False too while the relay's socket is only a link to the database's."""
    return not (rundir / RELAY_SOCKET).is_symlink() and is_listening(rundir / RELAY_SOCKET)


def is_listening(path: Path) -> bool:
    try:
        connect(path).close()
    except OSError:
        return False
    return True
