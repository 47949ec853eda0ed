"""Sends one command to the daemon."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.client import Client
from ovs_stt.ovs.rundir import control_path, pidfile_path

_START_SECONDS: Final = 60
_REPLY_SECONDS: Final = 30


class NoDaemonError(SttError):
    def __init__(self, rundir: Path) -> None:
        super().__init__(
            f"no daemon is running in {rundir}: start one with `ovs-stt run`, "
            "or set OVS_RUNDIR to the directory that it uses"
        )


class NoAnswerError(SttError):
    pass


def call(rundir: Path, command: str, *arguments: str) -> str:
    try:
        with _connect(rundir) as client:
            return str(client.call(command, *arguments))
    except PermissionError:
        raise SttError(f"no permission to talk to the daemon in {rundir}: run this as root") from None
    except (TimeoutError, BlockingIOError):
        raise NoAnswerError(
            f"the daemon in {rundir} does not answer: look at its log, or restart it"
        ) from None
    except ConnectionError:
        raise NoAnswerError(f"the daemon in {rundir} hung up without an answer: look at its log") from None


def fetch_report(rundir: Path, name: str | None = None) -> dict[str, Any]:
    """What `ovs-stt show --json` prints."""
    names = [] if name is None else [name]
    report: dict[str, Any] = json.loads(call(rundir, "stt/show-json", *names))
    return report


def _connect(rundir: Path) -> Client:
    """Waits for a daemon that is still starting, so that a script need not."""
    deadline = time.monotonic() + _START_SECONDS
    while (pid := _daemon_pid(rundir)) is not None:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return Client(control_path(rundir, pid), _REPLY_SECONDS)
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    raise NoDaemonError(rundir)


def _daemon_pid(rundir: Path) -> str | None:
    """None unless the pidfile is locked: a killed daemon leaves the file, but not its lock."""
    try:
        with pidfile_path(rundir).open(errors="replace") as pidfile:
            try:
                os.lockf(pidfile.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return pidfile.read().strip()
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None
