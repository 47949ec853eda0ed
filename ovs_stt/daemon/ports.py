"""The half of the daemon that serves STT ports: the engine, and the relay in front of the switch."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovs_stt.daemon.setting import Network
from ovs_stt.daemon.strays import SWEEP_SECONDS, RecentStrays
from ovs_stt.engine import Engine, claim
from ovs_stt.engine.status import EngineStatus
from ovs_stt.engine.tables.bpf_object import check_host
from ovs_stt.engine.tables.drops import COUNTERS, DROP_REASONS
from ovs_stt.engine.tables.internal_devices import EXIT_DEVICE
from ovs_stt.errors import Fault, FaultCode, SttError
from ovs_stt.linux import links
from ovs_stt.ovs.rundir import DATABASE_SOCKET, KEEPER_SOCKET, RELAY_SOCKET, is_listening, listen
from ovs_stt.vport import Adapter

log = logging.getLogger(__name__)


class Start(enum.Enum):
    AT_ONCE = enum.auto()
    # When a switch connects or a link is added. Until then it makes no device and needs no CAP_SYS_ADMIN.
    ON_DEMAND = enum.auto()
    NEVER = enum.auto()


class PortService:
    def __init__(
        self, rundir: Path, allow: Sequence[Network], underlays: Sequence[str], start: Start
    ) -> None:
        self._rundir = rundir
        self._allow, self._underlays = allow, underlays
        self._start = start
        self._strays = RecentStrays()
        self._running: tuple[Engine, Adapter] | None = None
        self._undo = contextlib.AsyncExitStack()
        # What stands in for the engine and the relay until they start.
        self._stand_ins = contextlib.ExitStack()
        self._starting = asyncio.Lock()
        self._is_demanded = asyncio.Event()
        self._failure: str | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        async with self._undo:
            self._undo.enter_context(self._stand_ins)
            if self._start is Start.AT_ONCE or (self._start is Start.ON_DEMAND and self._was_in_use()):
                await self.start()
            else:
                check_host()
                self._stand_in(for_relay=self._start is Start.ON_DEMAND)
            yield

    async def run(self) -> None:
        if not self._running:
            await self._is_demanded.wait()
            with contextlib.suppress(SttError):
                await self.start()
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            try:
                if self._running:
                    await asyncio.to_thread(self._strays.sweep, self._running[0])
            except Exception:
                # The switch depends on this process, so a fault in a chore must not end it.
                log.exception("cannot look at the keys that match no port")

    @property
    def engine(self) -> Engine:
        """Only after `start`."""
        assert self._running
        return self._running[0]

    async def start(self) -> None:
        """Does nothing if it runs already."""
        if self._start is Start.NEVER:
            raise SttError("this daemon only accelerates: for STT ports, run it without --no-relay")
        async with self._starting:
            if self._running:
                return
            self._stand_ins.close()
            try:
                self._running = await self._open()
            except SttError as error:
                if self._start is Start.ON_DEMAND and not self._was_in_use():
                    self._failure = f"cannot serve STT ports: {error}"
                    self._stand_in(for_relay=False)
                raise
            finally:
                self._is_demanded.set()

    def status(self) -> EngineStatus:
        if not self._running:
            allow = [str(network) for network in self._allow]
            return EngineStatus(
                [], [], [], allow, dict.fromkeys(COUNTERS, 0), dict.fromkeys(DROP_REASONS, 0), []
            )
        status = self._running[0].status()
        return replace(status, strays=self._strays.select(status))

    def switch_status(self) -> dict[str, Any]:
        if self._running:
            return self._running[1].status()
        has_database = is_listening(self._rundir / DATABASE_SOCKET)
        return {"database_connected": has_database, "switch_connected": False, "errors": {}}

    def faults(self) -> list[Fault]:
        if not self._running:
            return [Fault(FaultCode.PORTS, self._failure)] if self._failure else []
        engine, adapter = self._running
        return [
            *(Fault(FaultCode.ENGINE, message) for message in engine.faults()),
            *(Fault(FaultCode.FIREWALL, message) for message in engine.firewall_faults()),
            *adapter.faults(),
        ]

    def checks(self) -> dict[str, bool]:
        """By the fault that a restart mends: whether it is absent."""
        if not self._running:
            return {}
        engine, adapter = self._running
        return {
            "the engine's thread is stuck or has ended": engine.healthy(),
            "the thread that sets up Open vSwitch's ports is stuck or has ended": adapter.responsive(),
        }

    def files(self) -> list[Path]:
        return [self._rundir / RELAY_SOCKET] if self._running else []

    def _was_in_use(self) -> bool:
        """Whether an earlier daemon has left ports, or a switch that depends on the relay."""
        is_bypassed = (self._rundir / RELAY_SOCKET).is_symlink()
        return bool(links.index_of(EXIT_DEVICE)) or is_bypassed or is_listening(self._rundir / KEEPER_SOCKET)

    def _stand_in(self, *, for_relay: bool) -> None:
        held = self._stand_ins.enter_context(claim.claim_namespace())
        self._loop.add_reader(held, claim.turn_away, held)
        self._stand_ins.callback(self._loop.remove_reader, held)
        if for_relay:
            # The switch that knocks here connects again, and then finds the relay.
            listener = self._stand_ins.enter_context(listen(self._rundir / RELAY_SOCKET))
            self._stand_ins.callback((self._rundir / RELAY_SOCKET).unlink, missing_ok=True)
            self._loop.add_reader(listener, self._is_demanded.set)
            self._stand_ins.callback(self._loop.remove_reader, listener)

    async def _open(self) -> tuple[Engine, Adapter]:
        async with contextlib.AsyncExitStack() as undo:
            engine = await asyncio.to_thread(Engine.start, self._allow, self._underlays)
            # In the same thread, so that it follows a command that is under way.
            undo.push_async_callback(asyncio.to_thread, engine.close)
            adapter = Adapter(engine, self._rundir)
            await undo.enter_async_context(adapter.serving())
            self._undo.push_async_exit(undo.pop_all())
        return engine, adapter
