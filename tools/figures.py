"""scripts/figures: take new results into the manual's data file, and redraw its tables and its chart."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ovs_stt.bench import chart
from ovs_stt.bench import counted as names
from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result, Target
from ovs_stt.bench.rounds import BARE, STT, VXLAN
from ovs_stt.bench.table import bounds, describe_machine, figure, markdown_table, number
from ovs_stt.errors import SttError
from tools.counted.contenders import CONTENDERS
from tools.guest.root import CHECKOUT

DATA_FILE = CHECKOUT / "docs/performance.json"
_CHART = CHECKOUT / "docs/performance.svg"
_PAGES = (CHECKOUT / "README.md", CHECKOUT / "docs/performance.md")
_BLOCK = re.compile(r"(<!-- scripts/figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

_BULK = {"count-tcp-e1000": "A byte, e1000", "count-tcp-virtio": "A byte, virtio-net"}
_PING = {"count-ping-e1000": "A ping, e1000", "count-ping-virtio": "A ping, virtio-net"}
_LINKS = {
    "tcp1-tso": "One stream; the link offloads TCP but not tunnels",
    "tcp1-wire": "One stream; no segmentation offload",
    "tcp1-modern": "One stream; the link offloads tunnels too",
}
_HARDER = {
    "rr1-wire": "One-byte requests",
    "udp64-wire": "64-byte datagrams",
    "loss1mtu-wire": "One stream; 1% loss",
    "spray-wire": "One stream, sprayed over two 200 Mbit/s links",
}


def merged(old: Report, new: Report) -> Report:
    """A new row replaces the old one of its name."""
    rows = {row.name: row for row in (*old.rows, *new.rows)}
    machines = dict(sorted((old.machines | new.machines).items(), key=lambda item: "guest" in item[0]))
    # The settings and the load matter to the timed rows alone.
    return replace(new if "lab" in new.machines else old, rows=list(rows.values()), machines=machines)


def drawn(report: Report) -> dict[Path, str]:
    """What each file that shows figures should hold."""

    def fill(block: re.Match[str]) -> str:
        return f"{block[1]}{_TABLES[block[2]](report)}\n{block[3]}"

    return {_CHART: chart.as_svg(report), **{page: _BLOCK.sub(fill, page.read_text()) for page in _PAGES}}


def _find(report: Report, name: str) -> Result:
    return next((row for row in report.rows if row.name == name), Result(name, "", ""))


def _median(row: Result, contender: str) -> str:
    series = row.of(contender)
    if series and row.unit.startswith("thousand"):
        return f"{round(series.median * 1000, -2):,.0f}"
    return number(series.median) if series else ""


def _counted(report: Report, columns: Mapping[str, str], *contenders: str) -> str:
    rows = [_find(report, name) for name in columns]
    cells = [
        ["No tunnel" if one == BARE else one, *(_median(row, one) for row in rows)] for one in contenders
    ]
    return markdown_table(["Instructions for", *columns.values()], "l" + "r" * len(rows), cells)


def _timed(report: Report, labels: Mapping[str, str]) -> str:
    cells = []
    for name, label in labels.items():
        row = _find(report, name)
        if ratio := row.ratio(STT, VXLAN):
            cells.append(
                [label, row.unit, *(_median(row, one) for one in (BARE, VXLAN, STT)), f"{ratio:.2f}"]
            )
    return markdown_table(
        ["Timed over veth", "Unit", "No tunnel", VXLAN, STT, "STT / VXLAN"], "llrrrr", cells
    )


def _missed(report: Report) -> str:
    targets: list[tuple[str, Target]] = [(row.name, one) for row in report.rows for one in row.targets]
    met = sum(target.verdict == "met" for _, target in targets)
    cells = [
        [f"`{name}`", target.subject, figure(target.value), bounds(target)]
        for name, target in targets
        if target.verdict == "missed"
    ]
    table = markdown_table(["Row", "Measure", "Value", "Target"], "llrl", cells)
    return f"{met} targets are met, and {len(cells)} are missed:\n\n{table}"


_TABLES: dict[str, Callable[[Report], str]] = {
    "headline": lambda report: "\n\n".join(
        [
            _counted(
                report,
                _BULK,
                BARE,
                names.GENEVE,
                names.FAST_GENEVE,
                names.FLOW,
                names.OVN_GENEVE,
                names.OVN_STT,
            ),
            _timed(report, _LINKS),
        ]
    ),
    "counted": lambda report: _counted(
        report, _BULK | _PING, *(CONTENDERS[key].name for key in names.BETWEEN_TENANTS)
    ),
    "timed": lambda report: _timed(report, _LINKS | _HARDER),
    "machines": lambda report: "\n".join(
        f"- The {role}: {describe_machine(machine)}." for role, machine in report.machines.items()
    ),
    "missed": _missed,
}


def main(*results: str) -> None:
    report = Report.load(DATA_FILE)
    for path in results:
        new = Report.load(Path(path))
        # A failed row keeps its old figures.
        report = merged(report, replace(new, rows=[row for row in new.rows if not row.error]))
    for target, text in {DATA_FILE: f"{report.to_json()}\n", **drawn(report)}.items():
        target.write_text(text)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except SttError as error:
        sys.exit(f"scripts/figures: {error}")
