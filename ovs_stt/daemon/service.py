"""The daemon from start to end.

One event loop serves the relay, the control socket, the metrics, the watchdog and the signals. It never waits
for the engine: whatever might goes to the loop's one executor thread, or to a service's own.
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
from pathlib import Path
from typing import Any

from ovs_stt import __version__
from ovs_stt.daemon import systemd, unixctl
from ovs_stt.daemon.accelerator import AcceleratorService
from ovs_stt.daemon.commands import Commands
from ovs_stt.daemon.logs import start_logging
from ovs_stt.daemon.ports import PortService, Start
from ovs_stt.daemon.report import build_report
from ovs_stt.daemon.server import serve
from ovs_stt.daemon.setting import Network
from ovs_stt.engine.spec import Address
from ovs_stt.errors import Fault, FaultCode
from ovs_stt.ovs.rundir import control_path, listen, pidfile_path

log = logging.getLogger(__name__)


class Daemon:
    """Its caller owns the run directory."""

    def __init__(
        self,
        rundir: Path,
        accelerate: Sequence[Network],
        allow: Sequence[Network],
        underlays: Sequence[str],
        no_relay: bool,
    ) -> None:
        self._rundir = rundir
        self._stopping = asyncio.Event()
        start = Start.NEVER if no_relay else Start.ON_DEMAND if accelerate else Start.AT_ONCE
        self._ports = PortService(rundir, allow, underlays, start)
        self._accelerator = AcceleratorService(rundir, accelerate, allow, underlays)

    async def run(self, metrics_at: tuple[Address, int] | None) -> None:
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
                self._accelerator.follow_setting,
                self._ports.run,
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
            await undo.enter_async_context(self._ports.serving())
            await undo.enter_async_context(self._accelerator.serving())

            commands = Commands(
                self._ports, self._report, self._stopping.set, self._accelerator.set_trial
            ).table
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
            log.info(
                "exiting%s", "; any ports go on forwarding until `ovs-stt cleanup`" * self._ports.is_running
            )

    def _report(self) -> dict[str, Any]:
        ports, accelerator = self._ports, self._accelerator
        status = ports.status()
        faults = [
            *(Fault(FaultCode.NEEDS_RESTART, message) for message in self._fatal_faults()),
            *ports.faults(),
            *(Fault(FaultCode.ACCELERATOR, message) for message in accelerator.faults()),
        ]
        return build_report(status, ports.switch_status(), faults, accelerator.report(), ports.is_running)

    def _fatal_faults(self) -> list[str]:
        """Those that a restart mends, and so the watchdog's."""
        files = (pidfile_path(self._rundir), *self._ports.files())
        checks = {
            **self._ports.checks(),
            "the accelerator's thread is stuck or has ended": self._accelerator.responsive(),
            # Some units of Open vSwitch remove the directory when the database stops.
            f"our files in {self._rundir} were removed": all(path.exists() for path in files),
        }
        return [fault for fault, passed in checks.items() if not passed]
