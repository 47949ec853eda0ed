"""Measuring fairly: each contender at its best settings, and all of them in turn, round after round."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from ovs_stt.bench.calibration import Contender, best_route, in_turn
from ovs_stt.bench.end import Route
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Series, divide
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.traffic import Sample, Traffic
from ovs_stt.errors import SttError

BARE = "bare link"
STT = "STT"
VXLAN = "VXLAN"
FAST_VXLAN = "VXLAN, accelerated"


def compare(
    contenders: Sequence[Contender], traffic: Traffic, settings: Settings, progress: Progress
) -> list[Series]:
    with ExitStack() as stack:
        entries: list[tuple[Series, Route]] = []
        for contender in contenders:
            progress.step(f"calibrating {contender.name}")
            followed = next((series for series, _ in entries if series.contender == contender.follows), None)
            narrowed = contender.set_up_as(followed) if followed else contender
            entries.append(best_route(narrowed, traffic, settings, stack))
        before = [_stt_counters(route) for _, route in entries]
        for turn, (series, route) in enumerate(in_turn(entries, settings.rounds)):
            doing = f"round {turn // len(entries) + 1} of {settings.rounds}, {series.contender}"
            progress.step(doing, turn / (settings.rounds * len(entries)))
            try:
                record(series, traffic.measure(route, settings))
            except SttError as error:
                raise SttError(f"{series.contender}: {error}") from None
        for (series, route), earlier in zip(entries, before, strict=True):
            counted = _stt_counters(route) - earlier
            series.slow_path_share = divide(counted["slow_path_segments"], counted["rx_segments"])
            series.left_alone_because = route.why_left_alone()
    return [series for series, _ in entries]


def record(series: Series, sample: Sample) -> None:
    series.samples.append(sample.value)
    series.commands = sample.commands
    if sample.work:
        for place, seconds in sample.cpu_seconds.items():
            series.cpu.setdefault(place, []).append(seconds / sample.work)
    if sample.retransmissions is not None:
        series.retransmissions = (series.retransmissions or 0) + sample.retransmissions


def _stt_counters(route: Route) -> Counter[str]:
    return sum((Counter(host.stt_counters()) for host in route.stt_hosts), Counter())
