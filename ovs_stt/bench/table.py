"""The report as text for a terminal, or as Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ovs_stt.bench.gain import gain_in_words
from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result, Series, Target
from ovs_stt.bench.rounds import BARE, VXLAN

# From this many busy cores on, the figures say more about the other work than about the tunnel.
DISTURBING_LOAD = 0.2
_COLUMNS = ("median", "spread", "/ bare", "/ VXLAN", "CPU")


def as_text(report: Report) -> str:
    lines = _preamble(report)
    for row in report.rows:
        lines += ["", f"{row.name}: {row.title}"]
        if row.error:
            lines.append(f"  failed: {row.error}")
        if not row.series:
            continue
        grid = [["", *_COLUMNS, ""], *([one.contender, *_cells(row, one), _notes(one)] for one in row.series)]
        columns = [column for column in zip(*grid, strict=True) if any(column[1:])]
        widths = [max(map(len, column)) for column in columns]
        for cells in zip(*columns, strict=True):
            padded = (
                cell.rjust(width) if column[0] else cell.ljust(width)
                for cell, width, column in zip(cells, widths, columns, strict=True)
            )
            lines.append(f"  {'  '.join(padded)}".rstrip())
        lines += [
            f"  {_verdict(target)}: {target.subject} = {figure(target.value)}, {bounds(target)}"
            for target in row.targets
        ]
    return "\n".join([*lines, "", _tally(report), *filter(None, [gain_in_words(report)])])


def as_markdown(report: Report) -> str:
    figures = [
        [_label(row) if one is row.series[0] else "", one.contender, *_cells(row, one), _notes(one)]
        for row in report.rows
        for one in row.series
    ]
    targets = [
        [f"`{row.name}`", target.subject, figure(target.value), bounds(target), _verdict(target)]
        for row in report.rows
        for target in row.targets
    ]
    blocks = [
        "\n".join(f"- {line}" for line in _preamble(report)),
        markdown_table(["Row", "Contender", *_COLUMNS, "Notes"], "llrrrrrl", figures),
        markdown_table(["Row", "Measure", "Value", "Target", "Verdict"], "llrll", targets),
        *(f"`{row.name}` failed: {row.error}" for row in report.rows if row.error),
        _tally(report),
        gain_in_words(report),
    ]
    return "\n\n".join(filter(None, blocks))


def describe_machine(machine: dict[str, Any]) -> str:
    if "release" in machine:
        return (
            f"emulated Debian {machine['release']}, Linux {machine['kernel']};"
            " its rows count an emulator's instructions, and are no NIC's throughput"
        )
    offloads = f", {', '.join(machine['offloads']) or 'no offloads'}" if "offloads" in machine else ""
    return (
        f"{machine['cpu']}, {machine['cores']} cores, Linux {machine['kernel']};"
        f" {machine['nic']} ({machine['driver']}), MTU {machine['mtu']},"
        f" {machine['rx_queues']} rx and {machine['tx_queues']} tx queues{offloads}"
    )


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    decimals = 0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{3 if 0 < abs(value) < 0.1 else decimals}f}"


def _preamble(report: Report) -> list[str]:
    settings = report.settings
    lines = [
        f"ovs-stt {report.version}, {report.started}; rounds: {settings.rounds} of {settings.seconds:g} s;"
        f" congestion control: {settings.congestion}",
        *(f"{role}: {describe_machine(machine)}" for role, machine in report.machines.items()),
    ]
    if report.background_load >= DISTURBING_LOAD:
        lines.append(
            f"Other work kept {report.background_load:.1f} cores busy: these figures are unreliable."
        )
    return lines


def _label(row: Result) -> str:
    return f"`{row.name}`: {row.title}"


def _cells(row: Result, series: Series) -> list[str]:
    ratios = (
        row.ratio(series.contender, other) if other != series.contender else None for other in (BARE, VXLAN)
    )
    cpu = " + ".join(
        number(time) if place == "machine" else f"{place} {number(time)}"
        for place, time in series.median_cpu.items()
    )
    return [
        f"{number(series.median)} {row.unit}",
        "" if series.spread is None else f"±{series.spread:.{1 if series.spread < 0.0295 else 0}%}",
        # A share is a ratio already.
        *("" if ratio is None or row.unit == "%" else f"{ratio:.2f}" for ratio in ratios),
        f"{cpu} {row.cpu_unit}" if cpu else "",
    ]


def _notes(series: Series) -> str:
    notes = [series.settings] if series.settings else []
    if series.slow_path_share is not None:
        notes.append(f"slow path {number(100 * series.slow_path_share)}%")
    if series.left_alone_because:
        notes.append(f"left alone, since {series.left_alone_because}")
    if series.retransmissions:
        notes.append(f"{series.retransmissions} retransmitted")
    return "; ".join(notes)


def figure(value: float | None) -> str:
    # One digit more than elsewhere, or a near miss would read the same as its target.
    return "?" if value is None else f"{value:.3f}" if 0 < value < 10 else number(value)


def bounds(target: Target) -> str:
    if target.at_least is not None and target.at_most is not None:
        return f"{target.at_least:.3g} to {target.at_most:.3g}"
    return f"at most {target.at_most:.3g}" if target.at_least is None else f"at least {target.at_least:.3g}"


def _verdict(target: Target) -> str:
    if target.verdict == "met" and not target.within_bounds:
        return f"met ({target.met_because})"
    return "MISSED" if target.verdict == "missed" else target.verdict


def _tally(report: Report) -> str:
    verdicts = Counter(target.verdict for row in report.rows for target in row.targets)
    text = f"Targets: {verdicts['met']} met, {verdicts['missed']} missed"
    if verdicts["not measured"]:
        text += f", {verdicts['not measured']} not measured"
    failed = [row.name for row in report.rows if row.error]
    return f"{text}. Failed to run: {', '.join(failed)}." if failed else f"{text}."


def markdown_table(header: Sequence[str], alignment: str, rows: Sequence[Sequence[str]]) -> str:
    rule = ["---:" if side == "r" else "---" for side in alignment]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
