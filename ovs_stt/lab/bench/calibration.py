"""Finds a contender's best settings: its variants, each with and without RPS, tried in turn."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ovs_stt.errors import SttError
from ovs_stt.lab.bench.end import Route
from ovs_stt.lab.bench.results import Series
from ovs_stt.lab.bench.settings import Settings
from ovs_stt.lab.bench.traffic import Traffic

T = TypeVar("T")

# Sets a route up, and leaves its removal to the stack.
Build = Callable[[ExitStack], Route]

MOST_TRIALS = 4
LONGEST_TRIAL = 1.0


def in_turn(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Each contender once a round. The first place rotates, so that none always goes first."""
    for number in range(rounds):
        first = number % len(contenders)
        yield from (*contenders[first:], *contenders[:first])


@dataclass
class _Candidate:
    variant: str
    rps: bool
    route: Route
    # Holds the route, which the candidates of one variant share.
    stack: ExitStack
    values: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.variant, "RPS" if self.rps else "")))


def best_route(
    name: str, variants: Mapping[str, Build], traffic: Traffic, settings: Settings, stack: ExitStack
) -> tuple[Series, Route]:
    """The route at its best settings, held by `stack`, and an empty series that names them.

    The trials stay out of the series: the best of several noisy figures is a lucky one.
    """
    failures: dict[str, SttError] = {}
    candidates = _build_all(variants, traffic, settings, stack, failures)
    working = _try_in_turn(candidates, traffic, settings, failures) if len(candidates) > 1 else candidates
    if not working:
        raise SttError(f"{name}: {next(iter(failures.values()))}")
    scores = _scores(working)
    best = max(working, key=lambda candidate: scores.get(candidate.name, 0))
    for candidate in candidates:
        if candidate.stack is not best.stack:
            candidate.stack.close()
    best.route.steer(best.rps)
    return Series(name, settings=best.name, calibration=dict.fromkeys(failures, 0.0) | scores), best.route


def _build_all(
    variants: Mapping[str, Build],
    traffic: Traffic,
    settings: Settings,
    stack: ExitStack,
    failures: dict[str, SttError],
) -> list[_Candidate]:
    candidates = []
    for variant, build in variants.items():
        own = stack.enter_context(ExitStack())
        try:
            route = build(own)
            route.use_congestion_control(settings.congestion)
        except SttError as error:
            failures[variant] = error
            own.close()
            continue
        # One round cannot tell so small a difference.
        try_rps = route.hosts and traffic.is_bound_by_cpu and settings.rounds > 1
        candidates += [
            _Candidate(variant, rps, route, own) for rps in ((False, True) if try_rps else (False,))
        ]
    return candidates


def _try_in_turn(
    candidates: list[_Candidate], traffic: Traffic, settings: Settings, failures: dict[str, SttError]
) -> list[_Candidate]:
    """Returns those that got through every trial."""
    trial = replace(settings, seconds=min(settings.seconds, LONGEST_TRIAL))
    for candidate in in_turn(candidates, min(settings.rounds, MOST_TRIALS)):
        if candidate.name not in failures:
            try:
                candidate.route.steer(candidate.rps)
                candidate.values.append(traffic.measure(candidate.route, trial).value)
            except SttError as error:
                failures[candidate.name] = error
    return [candidate for candidate in candidates if candidate.name not in failures]


def _scores(candidates: list[_Candidate]) -> dict[str, float]:
    """Each one's usual figure, with the machine's drift from round to round taken out."""
    levels = [statistics.fmean(values) for values in zip(*(each.values for each in candidates), strict=True)]
    if not levels:
        return {}
    return {
        each.name: statistics.median(levels)
        * statistics.median(value / (level or 1) for value, level in zip(each.values, levels, strict=True))
        for each in candidates
    }
