"""The arithmetic, on figures whose answers are known."""

import pytest

from ovs_stt.bench import machine
from ovs_stt.bench.results import Series
from tests.bench.support import judged, row

pytestmark = pytest.mark.unit


def verdicts(*rows):
    return {target.subject: (target.value, target.verdict) for target in judged(*rows).rows[0].targets}


def test_median_and_spread_ignore_one_wild_round():
    series = Series("x", [9, 1000, 10, 11, 8])
    assert series.median == 10
    assert series.spread == pytest.approx(0.1)


def test_one_round_has_no_spread():
    assert Series("x", [5]).spread is None


def test_tso_is_held_against_all_its_targets():
    assert verdicts(row("tcp1-tso", bare=20, vxlan=5, stt=16, slow_path_share=0.002)) == {
        "STT / VXLAN": (3.2, "met"),
        "STT, % on the slow path": (0.2, "missed"),
    }


@pytest.mark.parametrize(
    ("name", "bare", "vxlan", "stt", "verdict"),
    [
        ("tcp1-wire", 200, 100, 100, "met"),
        ("tcp1-modern", 200, 100, 99, "missed"),
        ("tcp5-tso", 100, 90, 95, "met"),
        ("tcp5-tso", 100, 90, 94, "missed"),
        ("rr1-wire", 200, 100, 97, "met"),
        ("rr200-wire", 200, 100, 96, "missed"),
        ("udp64-wire", 200, 100, 100, "met"),
        ("udp1472-wire", 200, 100, 99, "missed"),
        ("udp64-wire", 200, 0, 99, "not measured"),
        ("loss1-wire", 100, 1, 79, "missed"),
        ("loss0.1-wire", 100, 100, 80, "met"),
        ("fairness-wire", 50, 50, 39, "missed"),
        ("fairness-wire", 50, 50, 60, "met"),
        ("fairness-wire", 50, 50, 61, "missed"),
        ("flood1472-wire", 100, 100, 98.9, "missed"),
        ("flood1200-wire", 100, 100, 99, "met"),
    ],
)
def test_verdicts_at_their_bounds(name, bare, vxlan, stt, verdict):
    assert judged(row(name, bare, vxlan, stt)).rows[0].targets[0].verdict == verdict


def test_busy_time_is_all_but_idle_iowait_and_steal():
    def stat(idle, iowait, steal):
        idle, iowait, steal = (round(seconds * machine.TICKS_PER_SECOND) for seconds in (idle, iowait, steal))
        return f"cpu  1 2 3 {idle} {iowait} 4 5 {steal} 0 0\ncpu0 0\ncpu1 0\nintr 7\n"

    busy = machine.busy_in(stat(105, 2, 1.5), now=510) - machine.busy_in(stat(100, 1, 1), now=500)
    assert busy == pytest.approx(2 * 10 - 5 - 1 - 0.5)
