"""The guest's program: measure what the job asks for, and write each series out as it is done."""

from __future__ import annotations

import itertools
import json
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from ovs_stt.bench.counted import COUNTED_ROWS, LATE_LINK, CountedRow
from ovs_stt.bench.results import Series
from ovs_stt.errors import SttError
from ovs_stt.lab import Host, Lab, Namespace
from tools.counted.contenders import (
    CONTENDERS,
    Contender,
    Daemons,
    Site,
    Tenants,
    accelerated_frames,
    reach,
    report_of,
)
from tools.counted.idle_loop import counting_instructions
from tools.counted.meters import Ends, PacedStream, meter_of
from tools.guest.machine import JOB_FOLDER_IN_GUEST

JOB_FILE = "job.json"
RESULTS_FILE = "results.jsonl"
# OVS 3.1 counts no CPU, and so handles no upcall, if it starts sooner after the boot.
_LEAST_UPTIME = 11
# Each stage starts with the tenants that the last one ended with, since OVN is slow to start.
_STAGES = (
    *((Daemons.NONE, kind) for kind in Tenants),
    *((Daemons.ACCELERATOR, kind) for kind in reversed(Tenants)),
    *((Daemons.PORTS, kind) for kind in Tenants),
)
_INSTRUCTIONS_PER_SAMPLE = 20_011


@dataclass
class Job:
    # By contender, the names of its rows.
    rows: dict[str, list[str]]
    rounds: int
    profile: bool
    # A checkout whose daemon runs instead of ours.
    daemon_from: str | None


def main() -> None:
    job = Job(**json.loads((JOB_FOLDER_IN_GUEST / JOB_FILE).read_text()))
    time.sleep(max(0, _LEAST_UPTIME - time.monotonic()))
    with Lab(profile="wire", middle=True) as lab:
        first, second = lab.hosts
        lab.middle.spray(first, second, "noqueue", "netem delay 20us limit 10000")
        for host in lab.hosts:
            host.environment |= {"PYTHONPATH": job.daemon_from} if job.daemon_from else {}
        site = Site(lab)
        for daemons, tenants in _STAGES:
            for key, nic in itertools.product(CONTENDERS, dict.fromkeys(row.nic for row in COUNTED_ROWS)):
                rows = [row for row in COUNTED_ROWS if row.nic == nic and row.name in job.rows.get(key, ())]
                if rows and (CONTENDERS[key].daemons, CONTENDERS[key].tenants) == (daemons, tenants):
                    site.prepare(daemons, tenants)
                    site.use_nic(Host.underlay if nic.model == LATE_LINK else nic.model)
                    _measure_contender(site, key, rows, job)


def _measure_contender(site: Site, key: str, remaining: list[CountedRow], job: Job) -> None:
    try:
        with CONTENDERS[key].join(site):
            ends = CONTENDERS[key].ends(site)
            reach(ends)
            while remaining:
                _write(remaining[0], series=asdict(_measure(site.lab, ends, remaining[0], key, job)))
                remaining.pop(0)
    except SttError as error:
        for row in remaining:
            _write(row, error=f"{CONTENDERS[key].name}: {error}")


def _measure(lab: Lab, ends: Ends, row: CountedRow, key: str, job: Job) -> Series:
    sender = ends.sender
    series = Series(CONTENDERS[key].name)
    with (
        _checking_the_way(lab, CONTENDERS[key], row, series),
        counting_instructions() as instructions,
        meter_of(row).warmed_up(ends) as one_round,
    ):
        resent = _retransmissions(sender)
        series.samples = meter_of(row).measure(one_round, job.rounds, instructions)
        series.retransmissions = _retransmissions(sender) - resent
        # Apart from the counted rounds, since sampling takes instructions too.
        with _profiling(sender, f"{row.name}-{key}") if job.profile else nullcontext():
            for _ in range(job.rounds if job.profile else 0):
                one_round()
    return series


@contextmanager
def _checking_the_way(lab: Lab, contender: Contender, row: CountedRow, series: Series) -> Iterator[None]:
    """Fails if traffic that should have gone as STT has not."""
    if contender.daemons == Daemons.PORTS and contender.ends is not Site.hosts:
        slow, segments = _segment_counts(lab.hosts)
        yield
        slow_now, segments_now = _segment_counts(lab.hosts)
        if segments_now == segments:
            raise SttError("its traffic did not pass the engine")
        series.slow_path_share = (slow_now - slow) / (segments_now - segments)
    elif contender.daemons == Daemons.ACCELERATOR and isinstance(meter_of(row), PacedStream):
        frames = accelerated_frames(lab)
        yield
        if accelerated_frames(lab) == frames:
            raise SttError("its traffic was not accelerated")
    else:
        yield


def _segment_counts(hosts: list[Host]) -> tuple[int, int]:
    counters = [report_of(host)["counters"] for host in hosts]
    return sum(one["slow_path_segments"] for one in counters), sum(one["rx_segments"] for one in counters)


def _retransmissions(namespace: Namespace) -> int:
    with namespace.entered():
        names, values = re.findall("^Tcp: (.*)", Path("/proc/thread-self/net/snmp").read_text(), re.MULTILINE)
    return int(values.split()[names.split().index("RetransSegs")])


@contextmanager
def _profiling(where: Namespace, name: str) -> Iterator[None]:
    data = where.directory / "perf.data"
    data.unlink(missing_ok=True)
    Path("/proc/sys/kernel/perf_cpu_time_max_percent").write_text("0")
    # The kernel alone, or the idle loop would fill the profile.
    event = ("--all-cpus", "--event=cpu-clock:k", f"--count={_INSTRUCTIONS_PER_SAMPLE}")
    perf = where.spawn("perf", "record", *event, "--no-buildid", f"--output={data}")
    perf.wait_for(lambda: data.exists() and data.stat().st_size, "the recording")
    time.sleep(0.5)
    try:
        yield
    finally:
        perf.send_signal(signal.SIGINT)
        perf.wait()
    report = where.run("perf", "report", "--stdio", "--show-nr-samples", "--sort=symbol", f"--input={data}")
    lines = (line.rstrip() for line in report.stdout.splitlines())
    (JOB_FOLDER_IN_GUEST / f"{name}.txt").write_text("\n".join(lines) + "\n")


def _write(row: CountedRow, **outcome: object) -> None:
    with (JOB_FOLDER_IN_GUEST / RESULTS_FILE).open("a") as results:
        results.write(json.dumps({"row": row.name, **outcome}) + "\n")


if __name__ == "__main__":
    main()
