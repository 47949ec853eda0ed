"""Boots the guest, and gathers its figures into rows."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ovs_stt.bench.counted import USUAL_RELEASE, CountedRow
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Series
from ovs_stt.errors import SttError
from ovs_stt.lab.process import run_command
from tools.counted import inside
from tools.counted.contenders import CONTENDERS
from tools.counted.meters import meter_of
from tools.guest.machine import Machine
from tools.guest.root import Root


@dataclass(frozen=True)
class Counting:
    """The choices that only counted rows have."""

    only: Sequence[str] = tuple(CONTENDERS)
    profile_folder: Path | None = None
    daemon_from: Path | None = None

    def __post_init__(self) -> None:
        if unknown := [name for name in self.only if name not in CONTENDERS]:
            raise SttError(f"there is no contender {unknown[0]!r}; choose from {', '.join(CONTENDERS)}")
        if self.profile_folder and not self.profile_folder.is_dir():
            raise SttError(f"{self.profile_folder} is no folder; make it, or name another for the profiles")
        if self.daemon_from and not (self.daemon_from / "ovs_stt/engine/bpf/engine.o").exists():
            raise SttError(
                f"{self.daemon_from} is no checkout with a built engine;"
                " run `python3 ovs_stt/engine/bpf/build.py` there"
            )

    def describe(self, rows: Sequence[CountedRow]) -> dict[str, dict[str, Any]]:
        def role(release: str) -> str:
            return "guest" if release == USUAL_RELEASE else f"guest of count-rate-{release}"

        return {role(one): {"release": one, "kernel": Root(one).kernel.version} for one in _releases(rows)}

    def measure(self, rows: Sequence[CountedRow], rounds: int, progress: Progress) -> list[Result]:
        progress.begin_row("the counted rows")
        guests = ([row for row in rows if row.release == release] for release in _releases(rows))
        return [result for own in guests for result in _measure_in_guest(own, self, rounds, progress)]


def _releases(rows: Sequence[CountedRow]) -> list[str]:
    return list(dict.fromkeys(row.release for row in rows))


def _measure_in_guest(
    rows: Sequence[CountedRow], counting: Counting, rounds: int, progress: Progress
) -> list[Result]:
    results = {row.name: Result(row.name, row.title, meter_of(row).unit) for row in rows}
    wanted = {key: [row.name for row in rows if key in row.contenders] for key in counting.only}
    other = str(counting.daemon_from.resolve()) if counting.daemon_from else None
    try:
        job = inside.Job(wanted, rounds, bool(counting.profile_folder), other)
        for outcome in _run_job(job, rows[0].release, counting.profile_folder):
            _record(results[outcome["row"]], outcome, progress)
    except SttError as error:
        for result in results.values():
            result.error = result.error or str(error)
    order = [contender.name for contender in CONTENDERS.values()]
    for row in rows:
        result = results[row.name]
        result.series.sort(key=lambda series: order.index(series.contender))
        if not result.series and not result.error:
            result.error = f"its contenders are {', '.join(row.contenders)}; give --only one of those"
        result.targets = row.targets(result)
    return list(results.values())


def _record(result: Result, outcome: dict[str, Any], progress: Progress) -> None:
    if "error" in outcome:
        result.error = result.error or outcome["error"]
        progress.note(f"{result.name} failed: {outcome['error']}")
    else:
        result.series.append(series := Series(**outcome["series"]))
        progress.note(f"  {result.name}, {series.contender}: {series.median:.3f} {result.unit}")


def _run_job(job: inside.Job, release: str, profile_folder: Path | None) -> Iterator[dict[str, Any]]:
    if not any(job.rows.values()):
        return
    root = Root(release, "nginx", *(["linux-perf"] if job.profile else []))
    root.compile_bytecode()
    folders = [Path(job.daemon_from)] if job.daemon_from else []
    for folder in folders:
        run_command([sys.executable, "-m", "compileall", "-q", str(folder / "ovs_stt")])
    with tempfile.TemporaryDirectory(prefix="stt-guest-") as name:
        folder = Path(name)
        (folder / inside.JOB_FILE).write_text(json.dumps(asdict(job)))
        (folder / inside.RESULTS_FILE).touch()
        command = [sys.executable, "-m", inside.__name__]
        machine = Machine(root, folder, command, folders=folders, count_instructions=True)
        try:
            yield from map(json.loads, machine.follow(folder / inside.RESULTS_FILE))
        finally:
            machine.stop()
            for profile in folder.glob("count-*.txt") if profile_folder else ():
                shutil.copy(profile, str(profile_folder))
        if machine.status != 0:
            raise SttError(f"the guest ended early\n{machine.last_words(20)}")
