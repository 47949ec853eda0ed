"""scripts/figures: take new results into the manual's data file, and redraw its tables and its chart."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ovs_stt.bench import counted as names
from ovs_stt.bench.contenders import ON_ONE_CPU, ON_TWO_CPUS
from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, STT, VXLAN
from ovs_stt.bench.table import describe_machine, markdown_table, number
from ovs_stt.errors import SttError
from tools.counted.contenders import CONTENDERS
from tools.gain_chart import gain_chart
from tools.guest.root import CHECKOUT

DATA_FILE = CHECKOUT / "docs/performance.json"
_CHART = CHECKOUT / "docs/performance.svg"
_PAGES = (CHECKOUT / "README.md", CHECKOUT / "docs/performance.md")
_BLOCK = re.compile(r"(<!-- scripts/figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

_BULK = {"count-tcp-e1000": "A byte, e1000", "count-tcp-virtio": "A byte, virtio-net"}
_PING = {"count-ping-e1000": "A ping, e1000", "count-ping-virtio": "A ping, virtio-net"}
_KINDS = {
    "rr": "A request with a 1-byte answer",
    "mixed": "Answers of 1 KB, and every fiftieth of 16 KB",
    "udp": "A UDP datagram of 1,300 bytes",
    "gso": "Forty of them in one send, as QUIC does",
    "nginx-2k": "nginx serves a file of 2 KB",
    "nginx-64k": "nginx serves 64 KB",
    "nginx-1024k": "nginx serves 1 MB",
    "tap": "A stream between tenants on TAP devices, as VMs are",
}
_PROFILES = {
    "tso": "One stream; the link offloads TCP but not tunnels",
    "wire": "One stream; no segmentation offload",
    "modern": "One stream; the link offloads tunnels too",
}
_LINKS = {f"tcp1-{profile}": label for profile, label in _PROFILES.items()}
_ACCELERATOR = {f"accelerator-{profile}": label for profile, label in _PROFILES.items()}
_HARDER = {
    "rr1-wire": "One-byte requests",
    "udp64-wire": "64-byte datagrams",
    "loss1mtu-wire": "One stream; 1% loss",
    "spray-wire": "One stream, sprayed over two 200 Mbit/s links",
}


def merged(old: Report, new: Report) -> Report:
    """A new timed row replaces the old one, unless it failed. Counts repeat, so there each contender does."""
    rows = {row.name: row for row in old.rows}
    counted = {row.name: row for row in names.COUNTED_ROWS}
    for row in new.rows:
        if row.name in counted and row.series:
            rows[row.name] = _with_earlier_counts(row, _find(old, row.name), counted[row.name])
        elif not row.error:
            rows[row.name] = row
    machines = dict(sorted((old.machines | new.machines).items(), key=lambda item: "guest" in item[0]))
    # The settings and the load matter to the timed rows alone.
    return replace(new if "lab" in new.machines else old, rows=list(rows.values()), machines=machines)


def _with_earlier_counts(new: Result, old: Result, row: names.CountedRow) -> Result:
    contenders = (CONTENDERS[key].name for key in row.contenders)
    result = replace(
        new, error="", series=[one for name in contenders if (one := new.of(name) or old.of(name))]
    )
    result.targets = row.targets(result)
    return result


def drawn(report: Report) -> dict[Path, str]:
    """What each file that shows figures should hold."""

    def fill(block: re.Match[str]) -> str:
        return f"{block[1]}{_TABLES[block[2]](report)}\n{block[3]}"

    pages = {page: _BLOCK.sub(fill, page.read_text()) for page in _PAGES}
    return {_CHART: gain_chart({row.name: row for row in report.rows}), **pages}


def _find(report: Report, name: str) -> Result:
    return next((row for row in report.rows if row.name == name), Result(name, "", ""))


def _median(row: Result, contender: str) -> str:
    series = row.of(contender)
    if series and row.unit.startswith("thousand"):
        return f"{round(series.median * 1000, -2):,.0f}"
    return number(series.median) if series else ""


def _ratio(row: Result, contender: str, reference: str) -> str:
    ratio = row.ratio(contender, reference)
    return f"{ratio:.2f}" if ratio else ""


def _table(header: Sequence[str], lines: Iterable[Sequence[str]], labels: int = 1) -> str:
    """A line with no figure is left out, and so is a table with no line."""
    measured = [line for line in lines if any(line[labels:])]
    return markdown_table(header, ("l" * labels).ljust(len(header), "r"), measured) if measured else ""


def _counted(report: Report, columns: Mapping[str, str], *contenders: str) -> str:
    rows = [_find(report, name) for name in columns]
    lines = (
        ["No tunnel" if one == BARE else one, *(_median(row, one) for row in rows)] for one in contenders
    )
    return _table(["Instructions for", *columns.values()], lines)


def _kinds(report: Report) -> str:
    ways = {
        "Flow port": (names.FLOW, names.HOSTS_WITH_PORT),
        "Accelerator": (names.FAST_GENEVE, names.HOSTS_WITH_ACCELERATOR),
    }
    columns = [(way, nic) for way in ways for nic in names.NICS]

    def line(label: str, workload: str, reference: str) -> list[str]:
        rows = ((way, _find(report, f"count-{workload}-{nic.name}")) for way, nic in columns)
        return [label, *(_ratio(row, ways[way][reference == names.HOSTS], reference) for way, row in rows)]

    lines = [line(label, workload, names.GENEVE) for workload, label in _KINDS.items()]
    lines.append(line("The hosts' own request, outside any tunnel, over no daemon", "host", names.HOSTS))
    return _table(["Instructions over Geneve's", *(f"{way}, {nic.model}" for way, nic in columns)], lines)


def _timed(report: Report, labels: Mapping[str, str], ours: str, heading: str) -> str:
    rows = {label: _find(report, name) for name, label in labels.items()}
    lines = (
        [label, row.unit, *(_median(row, one) for one in (BARE, VXLAN, ours)), _ratio(row, ours, VXLAN)]
        for label, row in rows.items()
    )
    return _table(["Timed over veth", "Unit", "No tunnel", VXLAN, heading, "Over VXLAN"], lines, labels=2)


def _accelerator(report: Report) -> str:
    return _timed(report, _ACCELERATOR, FAST_VXLAN, FAST_VXLAN)


def _queues(report: Report) -> str:
    row, works = _find(report, "queues-wire"), (ON_ONE_CPU, ON_TWO_CPUS)
    lines = (
        [label, *(_median(row, work.format(contender)) for work in works)]
        for contender, label in ((BARE, "No tunnel"), (STT, "STT device"))
    )
    return _table(["CPU time in ms for a Gbit", *(work.removeprefix("{}, ") for work in works)], lines)


def _one_below_another(*tables: str) -> str:
    return "\n\n".join(filter(None, tables))


_HEADLINE = (BARE, names.GENEVE, names.FAST_GENEVE, names.FLOW, names.OVN_GENEVE, names.OVN_FAST)
_TABLES: dict[str, Callable[[Report], str]] = {
    "headline": lambda report: _one_below_another(_counted(report, _BULK, *_HEADLINE), _accelerator(report)),
    "counted": lambda report: _counted(
        report, _BULK | _PING, *(series.contender for series in _find(report, "count-tcp-virtio").series)
    ),
    "kinds": _kinds,
    "timed": lambda report: _one_below_another(
        _accelerator(report), _timed(report, _LINKS | _HARDER, STT, "STT device"), _queues(report)
    ),
    "machines": lambda report: "\n".join(
        f"- The {role}: {describe_machine(machine)}."
        for role, machine in report.machines.items()
        if role in ("lab", "guest")
    ),
}


def main(*results: str) -> None:
    report = Report.load(DATA_FILE)
    for path in results:
        report = merged(report, Report.load(Path(path)))
    for target, text in {DATA_FILE: f"{report.to_json()}\n", **drawn(report)}.items():
        target.write_text(text)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except SttError as error:
        sys.exit(f"scripts/figures: {error}")
