"""The manual's chart: what STT gains over Geneve, against the size of a TCP answer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from ovs_stt.bench.chart import BLUE, FAINT, GREY, ORANGE, svg_document
from ovs_stt.bench.counted import ANSWER_KILOBYTES, FAST_GENEVE, FLOW, GENEVE, NICS
from ovs_stt.bench.results import Result

# A one-byte answer stands one step to the left of 1 KB; the other sizes are on a logarithmic scale.
_STEPS = {"rr": -2.0, **{f"answer-{size}k": math.log2(size) for size in ANSWER_KILOBYTES}}
_LABELS = ("1 byte", *(f"{size} KB" for size in ANSWER_KILOBYTES))
_LINES = {FLOW: ("STT flow port", BLUE), FAST_GENEVE: ("Accelerator", ORANGE)}
_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 720, 80, 345


def gain_chart(rows: Mapping[str, Result]) -> str:
    lines = {
        (contender, nic): gains
        for contender in _LINES
        for nic in reversed(NICS)
        if (gains := _gains(rows, contender, nic.name))
    }
    highest = math.ceil(max((gain for gains in lines.values() for gain in gains.values()), default=1))
    elements = [
        '<text x="20" y="32" font-size="17" font-weight="bold">'
        "TCP requests answered for the same instructions, against plain Geneve</text>",
        f'<text x="20" y="54" font-size="12" {FAINT}>'
        "Both hosts, on Open vSwitch's kernel datapath. Counted in an emulator: no NIC's throughput.</text>",
        *_axes(highest),
        f'<rect x="{_LEFT}" y="{_TOP + 4}" width="220" height="{18 * len(lines) + 6}" fill="#ffffff"/>',
    ]
    for place, ((contender, nic), gains) in enumerate(lines.items()):
        name, colour = _LINES[contender]
        dashes = ' stroke-dasharray="7 5"' if nic is NICS[0] else ""
        stroke = f'fill="none" stroke="{colour}" stroke-width="2.5"{dashes}'
        points = [(_x(step), _y(gain, highest)) for step, gain in gains.items()]
        legend = _TOP + 16 + 18 * place
        elements += [
            f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {stroke}/>',
            *(f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points),
            f'<path d="M{_LEFT + 12} {legend}h31" {stroke}/>',
            f'<text x="{_LEFT + 52}" y="{legend + 4}">{name}, {nic.model}</text>',
        ]
    return svg_document("STT's gain over Geneve against the size of an answer", _WIDTH, _HEIGHT, elements)


def _gains(rows: Mapping[str, Result], contender: str, nic: str) -> dict[float, float]:
    found = {step: rows.get(f"count-{workload}-{nic}") for workload, step in _STEPS.items()}
    return {step: gain for step, row in found.items() if row and (gain := row.ratio(GENEVE, contender))}


def _axes(highest: int) -> Iterator[str]:
    for gain in range(highest + 1):
        y = _y(gain, highest)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{GREY}" stroke-width="{2 if gain == 1 else 0.5}"/>'
        yield f'<text x="{_LEFT - 10}" y="{y + 4}" text-anchor="end">{gain}&#215;</text>'
    yield f'<text x="{_RIGHT}" y="{_y(1, highest) + 16}" text-anchor="end" {FAINT}>plain Geneve</text>'
    for step, label in zip(_STEPS.values(), _LABELS, strict=True):
        yield f'<text x="{_x(step)}" y="{_BOTTOM + 20}" text-anchor="middle">{label}</text>'
    yield f'<text x="{_WIDTH // 2}" y="{_BOTTOM + 42}" text-anchor="middle" {FAINT}>Size of the answer</text>'


def _x(step: float) -> int:
    first, *_, last = _STEPS.values()
    return round(_LEFT + (_RIGHT - _LEFT) * (step - first) / (last - first))


def _y(gain: float, highest: int) -> int:
    return round(_BOTTOM - (_BOTTOM - _TOP) * gain / highest)
