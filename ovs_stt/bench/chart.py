"""The bulk TCP rows as an SVG bar chart."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from ovs_stt.bench.counted import FAST_GENEVE, FLOW, GENEVE
from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, STT, VXLAN
from ovs_stt.bench.table import number
from ovs_stt.errors import SttError
from ovs_stt.lab import PROFILES

TIMED, COUNTED = "tcp1", "count-tcp"
# Told apart by lightness too, for readers who do not see the hues.
GREY, BLUE, ORANGE = "#b6bdc6", "#0b5cad", "#e69f00"
_TIMED_BARS = {BARE: GREY, STT: BLUE, FAST_VXLAN: BLUE, VXLAN: ORANGE}
_COUNTED_BARS = {BARE: GREY, FLOW: BLUE, FAST_GENEVE: BLUE, GENEVE: ORANGE, VXLAN: ORANGE}
_WIDTH, _MARGIN, _BARS_LEFT, _LONGEST_BAR = 760, 20, 156, 400
_LINE, _BAR = 21, 17
FAINT = 'fill="#57606a"'


def is_charted(row_name: str) -> bool:
    return _belongs(row_name, TIMED) or _belongs(row_name, COUNTED)


def as_svg(report: Report) -> str:
    counted, timed = (
        [row for row in report.rows if _belongs(row.name, workload) and not row.error]
        for workload in (COUNTED, TIMED)
    )
    lines: list[str] = []
    if counted:
        title = "Instructions for each byte of one TCP stream: less is better"
        note = "Both hosts, on Open vSwitch's kernel datapath. Counted in an emulator: no NIC's throughput."
        lines += _section(title, counted, _COUNTED_BARS, note)
    if timed:
        machine = next(iter(report.machines.values()))
        note = (
            f"Medians of {report.settings.rounds} alternating rounds over {machine['driver']}."
            f" {machine['cpu']}, {machine['cores']} cores, Linux {machine['kernel']}."
        )
        lines += _section(f"One TCP stream, {timed[0].unit}: more is better", timed, _TIMED_BARS, note)
    if not lines:
        raise SttError(
            f"the chart shows {TIMED} and {COUNTED}, and this result has neither; add {TIMED} to the rows"
        )
    placed = (
        f'<g transform="translate(0 {_MARGIN + _LINE * place})">{line}</g>'
        for place, line in enumerate(lines)
        if line
    )
    return svg_document(
        "One TCP stream through STT and other tunnels", _WIDTH, _LINE * len(lines) + _MARGIN, placed
    )


def svg_document(title: str, width: int, height: int, elements: Iterable[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" role="img" font-family="Helvetica, Arial, sans-serif"'
            ' font-size="13" fill="#1f2328">',
            f"<title>{title}</title>",
            # Its own background keeps it readable on a dark page.
            f'<rect width="{width}" height="{height}" rx="6" fill="#ffffff"/>',
            *elements,
            "</svg>\n",
        ]
    )


def _belongs(row_name: str, workload: str) -> bool:
    return f"{row_name}-".startswith(f"{workload}-")


def _section(title: str, rows: Sequence[Result], colours: Mapping[str, str], note: str) -> Iterator[str]:
    longest = max((one.median for row in rows for one in row.series if one.contender in colours), default=0)
    yield _text(_MARGIN, title, 'font-size="17" font-weight="bold"')
    yield _text(_MARGIN, note, f'font-size="12" {FAINT}')
    for row in rows:
        link = row.name.rpartition("-")[2]
        summary = PROFILES[link].summary if link in PROFILES else row.title
        yield _text(_MARGIN, link, 'font-weight="bold" font-size="14"') + _text(_BARS_LEFT, summary, FAINT)
        for contender, colour in colours.items():
            if series := row.of(contender):
                length = series.median * _LONGEST_BAR / (longest or 1)
                label = number(series.median)
                if colour == BLUE and (ratio := row.ratio(contender, VXLAN)):
                    label += f"  ({ratio:.2f} times VXLAN)"
                yield (
                    _text(_MARGIN, contender)
                    + f'<rect x="{_BARS_LEFT}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
                    + _text(round(_BARS_LEFT + length + 6), label, 'font-weight="bold"' * (colour == BLUE))
                )
    yield ""


def _text(x: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="13"{f" {style}" if style else ""}>{escape(text)}</text>'
