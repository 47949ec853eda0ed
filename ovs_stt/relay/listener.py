"""The relay's socket, which must be no more open than the database's."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import logging
import os
import socket
import stat
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.rundir import DATABASE_SOCKET, RELAY_SOCKET, listen
from ovs_stt.relay.keeper_process import lead_to_database

# From linux/inotify.h, for which the standard library has nothing.
_IN_ATTRIB, _IN_MOVED_TO, _IN_CREATE = 0x04, 0x80, 0x100
_libc: Final = ctypes.CDLL(None, use_errno=True)
_log = logging.getLogger(__name__)


async def accept(listener: socket.socket) -> socket.socket:
    """The next client. One at a time, unlike asyncio's servers, so that a limit on clients holds."""
    listener.setblocking(False)
    while True:
        await asyncio.sleep(0)
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError as error:
            _log.warning("cannot accept a client: %s", error.strerror)
            # Out of descriptors, most likely, and the socket stays readable.
            await asyncio.sleep(0.25)


def _watch(folder: Path) -> int | None:
    """A descriptor that is readable when a file appears in the folder, or changes its owner or mode."""
    descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    events = _IN_ATTRIB | _IN_MOVED_TO | _IN_CREATE
    if descriptor >= 0 and _libc.inotify_add_watch(descriptor, bytes(folder), events) >= 0:
        return descriptor
    # A host may have used up its watches.
    _log.warning("cannot watch %s with inotify: %s", folder, os.strerror(ctypes.get_errno()))
    if descriptor >= 0:
        os.close(descriptor)
    return None


class Listener:
    """Follows the owner and mode of the database's socket.

    A switch that is not root could never connect otherwise, if its database started after us.
    """

    def __init__(self, rundir: Path) -> None:
        self._path = rundir / RELAY_SOCKET
        self._database = rundir / DATABASE_SOCKET
        self.replaced_link = self._path.is_symlink()
        try:
            with contextlib.ExitStack() as undo:
                self.socket = undo.enter_context(listen(self._path))
                self._copy_permissions()
                undo.pop_all()
        except OSError as error:
            raise SttError(
                f"cannot listen on {self._path}: {error.strerror or error}; "
                "set OVS_RUNDIR to Open vSwitch's run directory"
            ) from None
        self._changed = False
        self._events = _watch(rundir)
        if self._events is not None:
            asyncio.get_running_loop().add_reader(self._events, self._follow, self._events)
            self._follow(self._events)

    def _follow(self, events: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(events, 1 << 16)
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

    def close(self, leave_link: bool) -> None:
        """Through the link, a switch that connects while no relay runs reaches the database itself."""
        if leave_link:
            lead_to_database(str(self._path), str(self._database))
        else:
            self._path.unlink(missing_ok=True)
        self.socket.close()
        if self._events is not None:
            asyncio.get_running_loop().remove_reader(self._events)
            os.close(self._events)
