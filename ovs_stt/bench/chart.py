"""The bulk TCP rows as an SVG bar chart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from ovs_stt.bench.counted import FAST_GENEVE, FLOW, GENEVE
from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result
from ovs_stt.bench.rounds import BARE, STT, VXLAN
from ovs_stt.bench.table import number
from ovs_stt.errors import SttError
from ovs_stt.lab import PROFILES

TIMED, COUNTED = "tcp1", "count-tcp"
# Told apart by lightness too, for readers who do not see the hues.
_GREY, _BLUE, _ORANGE = "#b6bdc6", "#0b5cad", "#e69f00"
_TIMED_BARS = {BARE: _GREY, STT: _BLUE, VXLAN: _ORANGE}
_COUNTED_BARS = {BARE: _GREY, FLOW: _BLUE, FAST_GENEVE: _BLUE, GENEVE: _ORANGE, VXLAN: _ORANGE}
_WIDTH, _MARGIN, _BARS_LEFT, _LONGEST_BAR = 760, 20, 156, 400
_LINE, _BAR = 21, 17
_FAINT = 'fill="#57606a"'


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
    height = _LINE * len(lines) + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
            f' viewBox="0 0 {_WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif"'
            ' font-size="13" fill="#1f2328">',
            "<title>One TCP stream through STT and other tunnels</title>",
            # Its own background keeps it readable on a dark page.
            f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
            *(
                f'<g transform="translate(0 {_MARGIN + _LINE * place})">{line}</g>'
                for place, line in enumerate(lines)
                if line
            ),
            "</svg>\n",
        ]
    )


def _belongs(row_name: str, workload: str) -> bool:
    return f"{row_name}-".startswith(f"{workload}-")


def _section(title: str, rows: Sequence[Result], colours: Mapping[str, str], note: str) -> Iterator[str]:
    longest = max((one.median for row in rows for one in row.series if one.contender in colours), default=0)
    yield _text(_MARGIN, title, 'font-size="17" font-weight="bold"')
    yield _text(_MARGIN, note, f'font-size="12" {_FAINT}')
    for row in rows:
        link = row.name.rpartition("-")[2]
        summary = PROFILES[link].summary if link in PROFILES else row.title
        yield _text(_MARGIN, link, 'font-weight="bold" font-size="14"') + _text(_BARS_LEFT, summary, _FAINT)
        for contender, colour in colours.items():
            if series := row.of(contender):
                length = series.median * _LONGEST_BAR / (longest or 1)
                label = number(series.median)
                if colour == _BLUE and (ratio := row.ratio(contender, VXLAN)):
                    label += f"  ({ratio:.2f} times VXLAN)"
                yield (
                    _text(_MARGIN, contender)
                    + f'<rect x="{_BARS_LEFT}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
                    + _text(round(_BARS_LEFT + length + 6), label, 'font-weight="bold"' * (colour == _BLUE))
                )
    yield ""


def _text(x: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="13"{f" {style}" if style else ""}>{escape(text)}</text>'
