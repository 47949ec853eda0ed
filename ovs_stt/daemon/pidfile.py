"""The pidfile. Its lock makes one process the owner of our files in the run directory."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.rundir import control_path, pidfile_path

# `kill` and `ovs-appctl exit` return before the daemon has gone.
_EXIT_SECONDS: Final = 10
_SIGNAL_SECONDS: Final = 0.5


@contextlib.contextmanager
def own_rundir(rundir: Path) -> Iterator[list[Path]]:
    """Refuses to share `rundir` with a live daemon. Yields the sockets of dead ones, which it removed."""
    path = pidfile_path(rundir)
    made_rundir = not rundir.exists()
    try:
        rundir.mkdir(mode=0o755, parents=True, exist_ok=True)
        descriptor = _lock(path)
    except PermissionError:
        raise SttError(f"no permission to write in {rundir}: run this as root") from None
    except OSError as error:
        raise SttError(
            f"cannot use {rundir} as the run directory ({error.strerror}): check OVS_RUNDIR"
        ) from None
    try:
        stale = sorted(rundir.glob(control_path(rundir, "*").name))
        for socket_path in stale:
            socket_path.unlink(missing_ok=True)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{os.getpid()}\n".encode())
        yield stale
    finally:
        if _is_at(descriptor, path):
            path.unlink()
        os.close(descriptor)
        if made_rundir:
            with contextlib.suppress(OSError):  # Others have put files there since.
                rundir.rmdir()


def _lock(path: Path) -> int:
    started = time.monotonic()
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        try:
            # ovs-appctl trusts a pidfile only under this kind of lock.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            pid = os.read(descriptor, 32).decode(errors="replace").strip()
            serving = control_path(path.parent, pid).exists()
            if time.monotonic() - started > (_SIGNAL_SECONDS if serving else _EXIT_SECONDS):
                os.close(descriptor)
                raise SttError(
                    f"a daemon is already running in {path.parent} (pid {pid}): "
                    "stop it first, with `ovs-appctl -t ovs-stt exit` or `systemctl stop ovs-stt`"
                ) from None
        else:
            # The last owner may have removed the file between our opening and locking it.
            if _is_at(descriptor, path):
                return descriptor
        os.close(descriptor)
        time.sleep(0.05)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
