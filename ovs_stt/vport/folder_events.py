"""Tells when a file has appeared in a folder, or changed its owner or mode, but not which."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
from pathlib import Path
from typing import Final

# From linux/inotify.h, for which the standard library has nothing.
_IN_ATTRIB, _IN_MOVED_TO, _IN_CREATE = 0x04, 0x80, 0x100
_libc: Final = ctypes.CDLL(None, use_errno=True)
_log = logging.getLogger(__name__)


class FolderEvents:
    """A host may have used up its watches. That is only logged, and `descriptor` is None."""

    def __init__(self, folder: Path) -> None:
        descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.descriptor: int | None = descriptor if descriptor >= 0 else None
        events = _IN_ATTRIB | _IN_MOVED_TO | _IN_CREATE
        if descriptor < 0 or _libc.inotify_add_watch(descriptor, bytes(folder), events) < 0:
            _log.warning("cannot watch %s with inotify: %s", folder, os.strerror(ctypes.get_errno()))
            self.close()

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.descriptor is not None:
                os.read(self.descriptor, 1 << 16)

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
