"""What the accelerator gains between two real hosts, in one sentence."""

from __future__ import annotations

from ovs_stt.bench.report import Report
from ovs_stt.bench.results import divide
from ovs_stt.bench.rounds import FAST_VXLAN, VXLAN
from ovs_stt.bench.traffic import Bulk

# A few short rounds cannot tell a smaller difference from chance.
_LEAST_DIFFERENCE = 0.1


def gain_in_words(report: Report) -> str:
    """Empty for a run in the lab, and for one that did not measure the accelerator."""
    rows = [row for row in report.rows if row.ratio(FAST_VXLAN, VXLAN) is not None]
    if "sender" not in report.machines or not rows:
        return ""
    row = next((row for row in rows if row.unit == Bulk.unit), rows[0])
    accelerated, plain = row.of(FAST_VXLAN), row.of(VXLAN)
    assert accelerated and plain
    if accelerated.left_alone_because:
        return (
            "You gain nothing: the accelerator left the traffic to the other host alone,"
            f" since {accelerated.left_alone_because}."
        )
    cpu = divide(sum(accelerated.median_cpu.values()), sum(plain.median_cpu.values()))
    return (
        f"With the accelerator, VXLAN between these hosts is {_speed(row.ratio(FAST_VXLAN, VXLAN) or 0)}"
        f"{f' and needs {_cost(cpu)} for the same traffic' if cpu else ''}, measured with {row.title}."
    )


def _speed(ratio: float) -> str:
    if abs(ratio - 1) < _LEAST_DIFFERENCE:
        return "about as fast"
    return f"{ratio:.1f} times as fast" if ratio > 1 else f"{1 - ratio:.0%} slower"


def _cost(ratio: float) -> str:
    if abs(ratio - 1) < _LEAST_DIFFERENCE:
        return "about as much CPU time"
    return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'} CPU time"
