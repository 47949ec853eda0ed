"""One run of the benchmark, from the checks before it to its report."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from ovs_stt import __version__
from ovs_stt.bench import machine
from ovs_stt.bench.counted import CountedRow, Counter
from ovs_stt.bench.end import End
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.report import Report
from ovs_stt.bench.rows import Row, run_rows
from ovs_stt.bench.settings import Settings
from ovs_stt.errors import SttError
from ovs_stt.lab import Lab, require_tools


def check_machine(settings: Settings) -> None:
    if os.geteuid():
        raise SttError("the benchmark makes network devices, which needs root; run it with sudo")
    require_tools("ip", "ethtool", "iperf3")
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, settings.congestion.encode())
        except OSError:
            raise SttError(
                f"this kernel has no congestion control {settings.congestion!r};"
                " give --congestion one of `sysctl net.ipv4.tcp_available_congestion_control`"
            ) from None


def describe_lab() -> dict[str, dict[str, Any]]:
    with Lab() as lab:
        host = lab.hosts[0]
        description = End(host).describe(host.underlay)
    # They differ from row to row, as its profile says.
    del description["offloads"]
    return {"lab": description}


def run_benchmark(
    rows: Sequence[Row],
    settings: Settings,
    progress_stream: TextIO,
    machines: dict[str, dict[str, Any]] | None = None,
    counter: Counter | None = None,
) -> Report:
    """`machines` describes the hosts of the timed rows, unless they are the lab's."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    timed = [row for row in rows if not isinstance(row, CountedRow)]
    counted = [row for row in rows if isinstance(row, CountedRow)]
    machines = machines or (describe_lab() if timed else {})
    # Other work does not disturb a count.
    load = machine.background_load() if timed else 0.0
    progress = Progress(len(timed) + bool(counted), progress_stream)
    results = run_rows(timed, settings, progress)
    if counter and counted:
        machines = machines | counter.describe(counted)
        results += counter.measure(counted, settings.rounds, progress)
    progress.clear()
    return Report(__version__, started, settings, machines, load, results)
