"""Facts about the machine that this process runs on, and its CPU time."""

from __future__ import annotations

import os
import platform
import time
from pathlib import Path

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def busy_seconds() -> float:
    """CPU time used by the whole machine, softirqs included. Only differences have a meaning."""
    return busy_in(Path("/proc/stat").read_text(), time.monotonic())


def busy_in(stat: str, now: float) -> float:
    # Most kernels only sample the busy columns at each timer tick, but they clock idle time exactly.
    # So take what is left after idle, iowait and the time that a hypervisor stole.
    total, *cores = (line.split() for line in stat.splitlines() if line.startswith("cpu"))
    idle, iowait, steal = int(total[4]), int(total[5]), int(total[8])
    return now * len(cores) - (idle + iowait + steal) / TICKS_PER_SECOND


def background_load(seconds: float = 0.3) -> float:
    """How many cores other work keeps busy."""
    before = busy_seconds()
    time.sleep(seconds)
    return max(0.0, (busy_seconds() - before) / seconds)


def settle(most_seconds: float) -> None:
    """Wait while the kernel still works on devices that were just made or removed."""
    deadline = time.monotonic() + most_seconds
    while background_load(0.1) > 0.3 and time.monotonic() < deadline:
        pass


def process_seconds(pid: int) -> float:
    """CPU time used by all threads of a process, to the nanosecond."""
    # The kernel's encoding of a process's CPU clock, as clock_getcpuclockid(3) returns it.
    return time.clock_gettime(~pid << 3 | 2)


def describe() -> dict[str, str | int]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": os.cpu_count() or 1,
        "kernel": platform.release(),
    }
