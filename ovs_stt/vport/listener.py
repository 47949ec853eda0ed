"""The relay's socket, which must be no more open than the database's."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.vport.folder_events import FolderEvents

RELAY_SOCKET: Final = "stt.sock"
DATABASE_SOCKET: Final = "db.sock"


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    # A socket address holds 107 bytes. Through a descriptor, the directory's name does not count.
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield str(path) if len(bytes(path)) < 108 else f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def bind(sock: socket.socket, path: Path) -> None:
    with _address(path) as address:
        sock.bind(address)


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def connect(path: Path, timeout: float = 0.0) -> socket.socket:
    """A connected Unix socket, non-blocking unless there is a timeout."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        with _address(path) as address:
            sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def is_listening(path: Path) -> bool:
    try:
        connect(path).close()
    except OSError:
        return False
    return True


class Listener:
    def __init__(self, rundir: Path) -> None:
        self._path = rundir / RELAY_SOCKET
        self._database = rundir / DATABASE_SOCKET
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            if is_listening(self._path):
                raise SttError(f"another relay is serving {self._path}; stop that `ovs-stt run` first")
            self._path.unlink(missing_ok=True)
            bind(self.socket, self._path)
            # Nobody can connect before listen(), so the umask's permissions are never in force.
            self._copy_permissions()
            self.socket.listen()
            self.socket.setblocking(False)
        except OSError as error:
            self.socket.close()
            raise SttError(
                f"cannot listen on {self._path}: {error.strerror or error}; "
                "set OVS_RUNDIR to Open vSwitch's run directory"
            ) from None
        except SttError:
            self.socket.close()
            raise
        self.changes = FolderEvents(rundir)
        self._changed = False
        self.follow()

    def follow(self) -> None:
        """Call when `changes` is readable.

        A switch that is not root could never connect otherwise, if its database started after us.
        """
        self.changes.drain()
        # Without a database, the permissions stay those of the last.
        with contextlib.suppress(OSError):
            self._changed |= self._database.exists() and self._copy_permissions()

    def _copy_permissions(self) -> bool:
        """Returns whether they had to change."""
        try:
            model = self._database.stat()
            mode = stat.S_IMODE(model.st_mode)
        except FileNotFoundError:
            # Whoever owns the directory could put a database there anyway.
            model, mode = self._path.parent.stat(), 0o600
        # The directory may belong to the switch's user, who must not steer us with a symbolic link.
        handle = os.open(self._path, os.O_PATH | os.O_NOFOLLOW)
        try:
            ours = os.fstat(handle)
            if not stat.S_ISSOCK(ours.st_mode):
                raise OSError(f"{self._path} is not a socket")
            if (ours.st_uid, ours.st_gid, stat.S_IMODE(ours.st_mode)) == (model.st_uid, model.st_gid, mode):
                return False
            path = f"/proc/self/fd/{handle}"
            os.chmod(path, 0)
            os.chown(path, model.st_uid, model.st_gid)
            os.chmod(path, mode)
        finally:
            os.close(handle)
        return True

    def admits(self, uid: int) -> bool:
        """Asked as the database is reached. A client let in by outdated permissions must try again."""
        changed, self._changed = self._copy_permissions() or self._changed, False
        return not changed or uid in (0, os.geteuid(), self._path.stat().st_uid)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self.socket.close()
        self.changes.close()
