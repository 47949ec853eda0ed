"""The engine's thread: sleeps until a descriptor is readable or a deadline has come."""

from __future__ import annotations

import contextlib
import logging
import selectors
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Final, Protocol

from ovs_stt.engine.wakeup import Wakeup

log = logging.getLogger(__name__)

# A turn may wait for a caller that is making thousands of ports.
_STUCK_AFTER_SECONDS: Final = 120
_PAUSE_AFTER_FAILURE_SECONDS: Final = 0.1


class Readable(Protocol):
    def fileno(self) -> int: ...


class Worker:
    def __init__(self, turn: Callable[[set[object]], float | None]) -> None:
        """`turn` gets the readable sources, and returns the monotonic time at which it is next due."""
        self._turn = turn
        self._stopping = False
        self._bell = Wakeup()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self, sources: Iterable[Readable | None]) -> None:
        for source in filter(None, sources):
            self._selector.register(source, selectors.EVENT_READ)
        self._thread.start()

    @contextlib.contextmanager
    def muted(self, source: Readable) -> Iterator[None]:
        """Meanwhile the source does not wake the thread."""
        self._selector.unregister(source)
        try:
            yield
        finally:
            self._selector.register(source, selectors.EVENT_READ)

    def wake(self) -> None:
        self._bell.set()

    def healthy(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.monotonic() - since < _STUCK_AFTER_SECONDS)

    def close(self) -> None:
        self._stopping = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join()
        self._selector.close()
        self._bell.close()

    def _run(self) -> None:
        due: float | None = None
        while True:
            events = self._selector.select(None if due is None else due - time.monotonic())
            ready: set[object] = {key.fileobj for key, _ in events}
            if self._bell in ready:
                self._bell.clear()
            if self._stopping:
                return
            self._busy_since = time.monotonic()
            try:
                due = self._turn(ready)
            except Exception:
                # One bad packet or vanished device must not end the slow path for all.
                log.exception("the engine's thread met an error and goes on")
                time.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
            self._busy_since = None
