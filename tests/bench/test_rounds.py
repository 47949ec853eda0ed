"""Taking turns and calibration, with scripted contenders."""

import io
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import pytest

from ovs_stt.bench import rows
from ovs_stt.bench.calibration import Contender, best_route
from ovs_stt.bench.end import Route
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Series
from ovs_stt.bench.rounds import compare
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.traffic import Sample, Traffic
from ovs_stt.bench.workloads import Workload
from ovs_stt.errors import SttError

pytestmark = pytest.mark.unit


@dataclass
class Scripted(Traffic):
    """Gives each route's values in order, and fails at a None."""

    unit = "Gbit/s"
    values: dict
    order: list = field(default_factory=list)

    def measure(self, route, settings):
        self.order.append(route.address)
        value = self.values[route.address].pop(0)
        if value is None:
            raise SttError("no answer")
        return Sample(value, work=value, cpu_seconds={"machine": 12}, retransmissions=2)


def contender(name, *variants, stt_hosts=()):
    def builder(variant):
        return lambda _: Route(None, None, variant, stt_hosts=list(stt_hosts))

    return Contender(name, {variant: builder(variant) for variant in variants}, can_steer=False)


def run(contenders, traffic, rounds):
    return compare(contenders, traffic, Settings(rounds=rounds), Progress(1, io.StringIO()))


def test_contenders_alternate_and_each_goes_first_once():
    traffic = Scripted({"a": [1, 2, 3], "b": [4, 5, 6], "c": [7, 8, 9]})
    a, b, _ = run([contender(name, name) for name in "abc"], traffic, rounds=3)
    assert "".join(traffic.order) == "abcbcacab"
    assert (a.samples, b.samples) == ([1, 2, 3], [4, 5, 6])
    assert a.cpu == {"machine": [12, 6, 4]}
    assert a.retransmissions == 6


def test_calibration_picks_the_best_variant_and_is_not_counted():
    # The machine is three times as fast in the second round of trials, and stalls once in the third.
    traffic = Scripted({"slow": [4, 12, 4], "broken": [None], "fast": [6, 18, 1, 7, 8, 9]})
    (series,) = run([contender("VXLAN", "slow", "broken", "fast")], traffic, rounds=3)
    assert series.settings == "fast"
    assert series.calibration == {"slow": 4, "broken": 0, "fast": 6}
    assert series.samples == [7, 8, 9]


@pytest.mark.parametrize(("with_rps", "settings", "cpu"), [(9, "s, RPS", 5), (1, "s", None)])
def test_a_contender_gets_rps_only_if_that_is_faster(with_rps, settings, cpu):
    class Host(Traffic):
        cpu = None

        def receive_on(self, cpu):
            self.cpu = cpu

        def measure(self, route, settings):
            return Sample(3 if self.cpu is None else with_rps)

    host = Host()
    (series,) = run([Contender("STT", {"s": lambda _: Route(None, None, "", hosts={host: 5})})], host, 2)
    assert (series.settings, host.cpu, series.samples) == (settings, cpu, [max(with_rps, 3)] * 2)


@pytest.mark.parametrize(("one_at_a_time", "most"), [(False, 2), (True, 1)])
def test_only_the_winner_stays_set_up(one_at_a_time, most):
    standing, counts = set(), []

    def build(variant, stack):
        standing.add(variant)
        stack.callback(standing.remove, variant)
        counts.append(len(standing))
        return Route(None, None, variant)

    both = Contender("VXLAN", {v: partial(build, v) for v in "xy"}, False, one_at_a_time)
    with ExitStack() as stack:
        best_route(both, Scripted({"x": [2, 2], "y": [1, 1]}), Settings(rounds=2), stack)
        assert (standing, max(counts)) == ({"x"}, most)
    assert not standing


def test_a_ratio_compares_within_each_round():
    result = Result("", "", "", [Series("a", [9, 18, 10]), Series("b", [10, 20, 20])])
    assert result.ratio("a", "b") == 0.9


def test_a_contender_with_no_working_variant_is_an_error():
    with pytest.raises(SttError, match="VXLAN: no answer"):
        run([contender("VXLAN", "x", "y")], Scripted({"x": [None], "y": [None]}), rounds=1)


def test_slow_path_share_covers_the_rounds_alone_on_both_hosts():
    class Host:
        def __init__(self, *readings):
            self.readings = [{"rx_segments": rx, "slow_path_segments": slow} for rx, slow in readings]

        def stt_counters(self):
            return self.readings.pop(0)

    hosts = Host((50, 40), (950, 43)), Host((7, 7), (107, 8))
    (series,) = run([contender("STT", "s", stt_hosts=hosts)], Scripted({"s": [1]}), rounds=1)
    assert series.slow_path_share == 4 / 1000


def test_a_failed_row_costs_no_other_its_figures():
    def scripted_row(name, value):
        work = Workload(name, "", Scripted({"s": [value]}), lambda judge: [judge.between(1)])
        return rows.TrafficRow(work, contenders=lambda _: [contender("STT", "s")])

    chosen = [scripted_row("bad", None), scripted_row("good", 3)]
    bad, good = rows.run_rows(chosen, Settings(rounds=1), Progress(2, io.StringIO()))
    assert (bad.error, bad.targets) == ("STT: no answer", [])
    assert [target.verdict for target in good.targets] == ["met"]


@pytest.mark.parametrize(
    ("names", "alone", "expected"),
    [
        (["tcp1"], False, "tcp1-tso tcp1-wire tcp1-split tcp1-modern"),
        (["tcp5-tso", "tcp5-wire"], False, "tcp5-tso tcp5-wire tcp5-split"),
        (["rr1-tso"], False, "rr1-tso rr1-wire rr1-split"),
        (["tcp5-tso"], True, "tcp5-tso"),
        (["rr1", "bypass", "ports"], False, "rr1-wire bypass-tcp bypass-rr ports"),
    ],
)
def test_rows_by_name(names, alone, expected):
    assert [row.name for row in rows.select(names, alone)] == expected.split()


def test_progress_on_a_terminal_shows_the_share_done_and_clears_itself():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    progress = Progress(2, terminal)
    progress.begin_row("first")
    progress.begin_row("second")
    progress.step("round 2", 0.5)
    progress.clear()
    *_, shown, last = terminal.getvalue().split("\r\x1b[K")
    assert shown.startswith("[###############.....]") and shown.endswith("second: round 2")
    assert last == ""
