"""The rows of the benchmark: choosing them by name, and running them."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ovs_stt.bench.calibration import Contender
from ovs_stt.bench.counted import COUNTED_ROWS, CountedRow
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result
from ovs_stt.bench.rounds import compare
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.targets import Judge
from ovs_stt.bench.workloads import BESIDE_TSO, WORKLOADS, Workload
from ovs_stt.errors import SttError
from ovs_stt.lab import PROFILES

HEADLINE = ("tcp1", "tcp5")


@dataclass(frozen=True)
class TrafficRow:
    workload: Workload
    profile: str = ""
    # Given for a link that is not the lab's.
    contenders: Callable[[Workload], list[Contender]] | None = None

    @property
    def name(self) -> str:
        return f"{self.workload.name}-{self.profile}" if self.profile else self.workload.name

    @property
    def title(self) -> str:
        return self.workload.title

    def measure(self, settings: Settings, progress: Progress) -> list[Result]:
        workload, traffic = self.workload, self.workload.traffic
        if self.contenders:
            contenders = self.contenders(workload)
        else:
            contenders = workload.contenders(workload, replace(workload.link, profile=self.profile), settings)
        series = compare(contenders, traffic, traffic.pace(settings), progress)
        return [Result(self.name, self.title, traffic.unit, series, cpu_unit=traffic.cpu_unit)]


@dataclass(frozen=True)
class ScaleRow:
    """Times the control plane. Its module has `measure(settings, progress)`, and sets its own targets."""

    name: str
    title: str
    module: str

    def measure(self, settings: Settings, progress: Progress) -> list[Result]:
        # Imported only now: the controller's framework is slow to load.
        module = importlib.import_module(f"{__package__}.{self.module}")
        return list(module.measure(settings, progress))


TimedRow = TrafficRow | ScaleRow
Row = TimedRow | CountedRow

TIMED_ROWS: tuple[TimedRow, ...] = (
    *(TrafficRow(workload, profile) for workload in WORKLOADS for profile in workload.profiles or ("",)),
    ScaleRow("ports", "time to add many ports and one more; the daemon's memory and idle CPU", "port_scale"),
    ScaleRow("peers", "a new peer amid changes of routes, and a failover, with many peers", "peer_scale"),
    ScaleRow("controller", "time for the controller to program many networks", "controller_scale"),
)
ALL_ROWS: tuple[Row, ...] = (*TIMED_ROWS, *COUNTED_ROWS)


def select(names: Sequence[str], alone: bool = False) -> list[Row]:
    """The rows that the names stand for. A `tso` row brings `wire` and `split` along, unless `alone`."""
    rows: dict[str, Row] = {}
    for name in names:
        for row in _rows_named(name):
            rows[row.name] = row
            if isinstance(row, TrafficRow) and row.profile == "tso" and not alone:
                rows |= {beside.name: beside for beside in (replace(row, profile=p) for p in BESIDE_TSO)}
    return list(rows.values())


def _rows_named(name: str) -> list[Row]:
    rows = [row for row in ALL_ROWS if row.name == name or row.name.startswith(f"{name}-")]
    rows = rows or [
        TrafficRow(workload, profile)
        for workload in WORKLOADS
        for profile in PROFILES
        if workload.profiles and name == f"{workload.name}-{profile}"
    ]
    if not rows:
        known = [*(workload.name for workload in WORKLOADS), *(row.name for row in ALL_ROWS)]
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {nearest[0]}? " if nearest else ""
        raise SttError(f"there is no row {name!r}; {hint}`ovs-stt bench --list` names them all")
    return rows


def run_rows(rows: Sequence[TimedRow], settings: Settings, progress: Progress) -> list[Result]:
    """Measure the rows and judge them. One that fails is reported as such, and costs no other its figures."""
    results: dict[str, Result] = {}
    try:
        for row in rows:
            progress.begin_row(row.name)
            try:
                results |= {result.name: result for result in row.measure(settings, progress)}
            except (SttError, OSError) as error:
                progress.note(f"{row.name} failed: {error}")
                results[row.name] = Result(row.name, row.title, "", error=str(error))
    finally:
        progress.clear()
    for row in rows:
        if isinstance(row, TrafficRow) and not results[row.name].error:
            results[row.name].targets = row.workload.targets(Judge(results[row.name], row.profile))
    return list(results.values())
