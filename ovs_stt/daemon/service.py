"""The daemon from start to end.

One event loop serves the relay, the control socket, the metrics, the watchdog and the signals. It never waits
for the engine: whatever might goes to the loop's one executor thread, or to the adapter's.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Any

from ovs_stt import __version__
from ovs_stt.daemon import systemd, unixctl
from ovs_stt.daemon.commands import Commands
from ovs_stt.daemon.logs import start_logging
from ovs_stt.daemon.report import build_report
from ovs_stt.daemon.server import serve
from ovs_stt.daemon.strays import SWEEP_SECONDS, RecentStrays
from ovs_stt.engine import Engine
from ovs_stt.engine.spec import Address
from ovs_stt.ovs.rundir import RELAY_SOCKET, control_path, listen, pidfile_path
from ovs_stt.vport import Adapter

log = logging.getLogger(__name__)


class Daemon:
    """Its caller owns the run directory."""

    def __init__(self, rundir: Path) -> None:
        self._rundir = rundir
        self._stopping = asyncio.Event()
        self._strays = RecentStrays()

    async def run(
        self,
        allow: Sequence[IPv4Network | IPv6Network],
        underlays: Sequence[str],
        metrics_at: tuple[Address, int] | None,
    ) -> None:
        start_logging(sys.stderr)
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                loop.add_signal_handler(number, self._stopping.set)
        # With one thread, commands and reports never overlap.
        loop.set_default_executor(ThreadPoolExecutor(1, "commands"))
        async with contextlib.AsyncExitStack() as undo:
            jobs: list[Callable[[], Coroutine[None, None, None]]] = [
                functools.partial(systemd.feed_watchdog, self._fatal_faults),
                self._sweep_strays,
            ]
            # What may fail comes first: once the adapter runs, ports appear, and they outlive us.
            if metrics_at:
                # Imported only on request, to keep the daemon small.
                from ovs_stt.daemon.metrics import Metrics, metrics_socket

                listener = undo.enter_context(metrics_socket(*metrics_at))
                jobs.append(functools.partial(serve, listener, Metrics(self._report).handle_connection))
            # Clients take the final name to mean that the daemon is ready.
            hidden, public = control_path(self._rundir, "starting"), control_path(self._rundir, os.getpid())
            control = undo.enter_context(listen(hidden))
            undo.callback(hidden.unlink, missing_ok=True)
            self._engine = await asyncio.to_thread(Engine.start, allow, underlays)
            # In the same thread, so that it follows a command that is under way.
            undo.push_async_callback(asyncio.to_thread, self._engine.close)
            self._adapter = Adapter(self._engine, self._rundir)
            await undo.enter_async_context(self._adapter.serving())

            commands = Commands(self._engine, self._report, self._stopping.set).table
            jobs.append(
                functools.partial(serve, control, functools.partial(unixctl.handle_connection, commands))
            )
            undo.callback(hidden.rename(public).unlink, missing_ok=True)
            systemd.notify("READY=1")
            log.info("ovs-stt %s is ready in %s", __version__, self._rundir)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(job()) for job in jobs]
                await self._stopping.wait()
                for task in tasks:
                    task.cancel()
            systemd.notify("STOPPING=1")
            log.info("exiting; any ports go on forwarding until `ovs-stt cleanup`")

    async def _sweep_strays(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            try:
                await asyncio.to_thread(self._strays.sweep, self._engine)
            except Exception:
                # The switch depends on this process, so a fault in a chore must not end it.
                log.exception("cannot look at the keys that match no port")

    def _report(self) -> dict[str, Any]:
        status = self._engine.status()
        status = replace(status, strays=self._strays.select(status))
        faults = [*self._fatal_faults(), *self._engine.faults(), *self._adapter.faults()]
        return build_report(status, self._adapter.status(), faults)

    def _fatal_faults(self) -> list[str]:
        """Those that a restart mends, and so the watchdog's."""
        files = (pidfile_path(self._rundir), self._rundir / RELAY_SOCKET)
        checks = {
            "the engine's thread is stuck or has ended": self._engine.healthy(),
            "the thread that sets up Open vSwitch's ports is stuck or has ended": self._adapter.responsive(),
            # Some units of Open vSwitch remove the directory when the database stops.
            f"our files in {self._rundir} were removed": all(path.exists() for path in files),
        }
        return [fault for fault, passed in checks.items() if not passed]
