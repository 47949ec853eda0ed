"""Finds a contender's best settings: its variants, each with and without RPS, tried in turn."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ovs_stt.bench.end import Route
from ovs_stt.bench.results import Series
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.traffic import Traffic
from ovs_stt.errors import SttError

T = TypeVar("T")

# Sets a route up, and leaves its removal to the stack.
Build = Callable[[ExitStack], Route]

LONGEST_TRIAL = 1.0


def in_turn(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Each contender once a round. The first place rotates, so that none always goes first."""
    for number in range(rounds):
        first = number % len(contenders)
        yield from (*contenders[first:], *contenders[:first])


@dataclass(frozen=True)
class Contender:
    name: str
    # The ways to set it up, by a description of their settings.
    variants: Mapping[str, Build]
    # False where there is no link of the lab's to set RPS on.
    can_steer: bool = True
    # True where the variants need the same device, and so cannot stand side by side.
    one_at_a_time: bool = False
    # Set where the row prescribes RPS, or its absence.
    rps: bool | None = None
    # An earlier contender, whose best settings this one takes in place of finding its own.
    follows: str = ""

    def set_up_as(self, other: Series) -> Contender:
        """Only the settings that the calibration of another contender has chosen."""
        chosen = (_Candidate(variant, rps) for variant in self.variants for rps in (False, True))
        same = next(each for each in chosen if each.name == other.settings)
        return replace(self, variants={same.variant: self.variants[same.variant]}, rps=same.rps)


@dataclass
class _Candidate:
    variant: str
    rps: bool = False
    values: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.variant, "RPS" if self.rps else "")))


class _Routes:
    """A contender's routes, each set up when it is first needed."""

    def __init__(self, contender: Contender, congestion: str, stack: ExitStack) -> None:
        self._contender = contender
        self._congestion = congestion
        self._stacks = {variant: stack.enter_context(ExitStack()) for variant in contender.variants}
        self._built: dict[str, Route] = {}

    def of(self, candidate: _Candidate) -> Route:
        variant = candidate.variant
        if self._contender.one_at_a_time:
            self.keep_only(variant)
        if variant not in self._built:
            self._built[variant] = self._contender.variants[variant](self._stacks[variant])
            self._built[variant].use_congestion_control(self._congestion)
        self._built[variant].steer(candidate.rps)
        return self._built[variant]

    def keep_only(self, variant: str) -> None:
        for other in self._stacks.keys() - {variant}:
            self._stacks[other].close()
            self._built.pop(other, None)


def best_route(
    contender: Contender, traffic: Traffic, settings: Settings, stack: ExitStack
) -> tuple[Series, Route]:
    """The route at its best settings, held by `stack`, and an empty series that names them.

    The trials stay out of the series: the best of several noisy figures is a lucky one.
    """
    routes = _Routes(contender, settings.congestion, stack)
    trial = replace(
        settings, seconds=min(settings.seconds, LONGEST_TRIAL), rounds=min(settings.rounds, settings.trials)
    )
    failures: dict[str, SttError] = {}
    candidates = [_Candidate(variant, bool(contender.rps)) for variant in contender.variants]
    # One round cannot tell so small a difference as RPS makes.
    if traffic.is_bound_by_cpu and trial.rounds > 1 and contender.can_steer and contender.rps is None:
        candidates += [_Candidate(variant, rps=True) for variant in contender.variants]
    for candidate in in_turn(candidates, trial.rounds if len(candidates) > 1 else 0):
        try:
            if candidate.name not in failures:
                candidate.values.append(traffic.measure(routes.of(candidate), trial).value)
        except SttError as error:
            failures[candidate.name] = error
    working = [candidate for candidate in candidates if candidate.name not in failures]
    if not working:
        raise SttError(f"{contender.name}: {next(iter(failures.values()))}")
    scores = _scores(working)
    best = max(working, key=lambda candidate: scores.get(candidate.name, 0))
    routes.keep_only(best.variant)
    calibration = dict.fromkeys(failures, 0.0) | scores
    return Series(contender.name, settings=best.name, calibration=calibration), routes.of(best)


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
