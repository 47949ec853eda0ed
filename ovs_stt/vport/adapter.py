"""The adapter as the daemon sees it: the relay on an event loop, and the planner in a thread beside it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from ovs_stt.errors import Fault
from ovs_stt.ovs.rundir import DATABASE_SOCKET, is_listening
from ovs_stt.relay.plan import Answer, Request
from ovs_stt.relay.server import Relay
from ovs_stt.vport.planner import Planner
from ovs_stt.vport.safe_defaults import keeping_bridges_safe

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

_STUCK_AFTER: Final = 120.0
# Passes that nobody waits for take at most a twentieth of a core, unless that would delay a repair for long.
_REST_FOR_EACH_SECOND: Final = 20
_LONGEST_REST: Final = 2.0


def _call_from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    # The loop may have closed by now.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


class _Passes:
    """Runs the planner when there is a request, or something else for it to look at."""

    def __init__(self, planner: Planner, publish: Callable[[Answer], None]) -> None:
        self.busy_since: float | None = None
        self._planner = planner
        self._publish = publish
        self._loop = asyncio.get_running_loop()
        self._request: Request | None = None
        self._engine_changed = False
        self._asked = asyncio.Event()
        self._due = asyncio.Event()

    def submit(self, request: Request | None) -> None:
        """Only the latest request counts."""
        self._request = request
        self._asked.set()
        self._due.set()

    def on_engine_news(self) -> None:
        """Called in the engine's thread."""
        self._engine_changed = True
        _call_from_thread(self._loop, self._due.set)

    async def run(self, worker: ThreadPoolExecutor) -> None:
        while True:
            self._asked.clear()
            self._due.clear()
            news, self._engine_changed = self._engine_changed, False
            self.busy_since = time.monotonic()
            answer, cost = await self._loop.run_in_executor(worker, self._pass, self._request, news)
            self.busy_since = None
            self._publish(answer)
            await self._wait(
                self._asked, self._loop.time() + min(_LONGEST_REST, cost * _REST_FOR_EACH_SECOND)
            )
            descriptors = self._planner.descriptors()
            for descriptor in descriptors:
                self._loop.add_reader(descriptor, self._due.set)
            try:
                await self._wait(self._due, self._planner.next_pass)
            finally:
                for descriptor in descriptors:
                    self._loop.remove_reader(descriptor)

    def _pass(self, request: Request | None, news: bool) -> tuple[Answer, float]:
        started = time.thread_time()
        return self._planner.run_pass(request, news), time.thread_time() - started

    async def _wait(self, event: asyncio.Event, deadline: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await event.wait()


class Adapter:
    """Serves `stt.sock` in `rundir`, and gives the switch that connects to it working STT ports."""

    def __init__(self, engine: Engine, rundir: Path) -> None:
        self._engine = engine
        self._rundir = rundir
        self._running: tuple[Relay, _Passes, asyncio.Task[None]] | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            worker = stack.enter_context(ThreadPoolExecutor(1, "planner"))
            planner = await loop.run_in_executor(worker, Planner, self._engine, self._rundir)
            # In the same thread, so that it follows a pass that is under way.
            stack.push_async_callback(loop.run_in_executor, worker, planner.close)
            passes = _Passes(planner, lambda answer: relay.on_answer(answer))
            relay: Relay = Relay(self._rundir, planner.answer, passes.submit, self._engine.listening_sockets)
            await stack.enter_async_context(relay.serving())
            await stack.enter_async_context(keeping_bridges_safe(self._rundir))
            self._engine.subscribe(passes.on_engine_news)
            self._engine.subscribe(lambda: _call_from_thread(loop, relay.on_listening_sockets_changed))
            task = asyncio.create_task(passes.run(worker))
            self._running = relay, passes, task
            try:
                yield
            finally:
                self._running = None
                task.cancel()
                await asyncio.wait([task])

    def responsive(self) -> bool:
        """False where a restart would help."""
        if not (running := self._running):
            return False
        _, passes, task = running
        since = passes.busy_since
        return not task.done() and (since is None or time.monotonic() - since < _STUCK_AFTER)

    def faults(self) -> list[Fault]:
        """What is wrong although the adapter runs."""
        running = self._running
        return [*running[0].faults(), *running[0].answer.faults] if running else []

    def status(self) -> dict[str, Any]:
        running = self._running
        errors = running[0].errors() if running else None
        return {
            "database_connected": errors is not None or is_listening(self._rundir / DATABASE_SOCKET),
            "switch_connected": errors is not None,
            "errors": errors or {},
        }
