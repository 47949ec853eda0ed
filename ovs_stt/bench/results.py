"""What the benchmark measured, and how a figure is held against a target."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field


@dataclass
class Series:
    """One contender's figures in one row: a sample for each round."""

    contender: str
    samples: list[float] = field(default_factory=list)
    # CPU time for each unit of work and round, by where it was spent: "machine", or "sender" and "receiver".
    cpu: dict[str, list[float]] = field(default_factory=dict)
    # The settings that calibration chose, and what each candidate reached.
    settings: str = ""
    calibration: dict[str, float] = field(default_factory=dict)
    slow_path_share: float | None = None
    # Why the accelerator did not carry this traffic.
    left_alone_because: str = ""
    retransmissions: int | None = None
    # The traffic generator's command lines in the last round.
    commands: list[str] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float | None:
        """Half the distance between the quartiles, as a share of the median."""
        if len(self.samples) < 2 or not self.median:
            return None
        lower, _, upper = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (upper - lower) / 2 / self.median

    @property
    def median_cpu(self) -> dict[str, float]:
        return {place: statistics.median(samples) for place, samples in self.cpu.items()}


@dataclass(frozen=True)
class Target:
    """A measured value and the bounds that it should keep. `value` is None where it was not measured."""

    subject: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None
    # Why the target counts as met even outside its bounds.
    met_because: str = ""

    @property
    def within_bounds(self) -> bool:
        return (
            self.value is not None
            and (self.at_least is None or self.value >= self.at_least)
            and (self.at_most is None or self.value <= self.at_most)
        )

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        return "met" if self.within_bounds or self.met_because else "missed"


@dataclass
class Result:
    """One row of the report."""

    name: str
    title: str
    unit: str
    series: list[Series] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    cpu_unit: str = ""
    # Why the row could not be measured.
    error: str = ""

    def of(self, contender: str) -> Series | None:
        return next((series for series in self.series if series.contender == contender), None)

    def ratio(self, contender: str, reference: str) -> float | None:
        """The median of the rounds' ratios. The machine's speed drifts, but little within a round."""
        ours, theirs = self.of(contender), self.of(reference)
        rounds = zip(ours.samples, theirs.samples, strict=False) if ours and theirs else ()
        ratios = [value / other for value, other in rounds if other]
        return statistics.median(ratios) if ratios else None


def divide(value: float, reference: float) -> float | None:
    return value / reference if reference else None
