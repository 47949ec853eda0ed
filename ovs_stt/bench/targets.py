"""The kinds of target that a row's figures are held against."""

from __future__ import annotations

from collections.abc import Mapping

from ovs_stt.bench.results import Result, Target, divide
from ovs_stt.bench.rounds import BARE, STT, VXLAN

# No tunnel outruns the link beneath it, so this much of the bare link meets any ratio to VXLAN.
AS_GOOD_AS_BARE = 0.95
MOST_SLOW_PATH_PERCENT = 0.1


class Judge:
    """Makes the targets of one row. `results` holds every row of the run, by name."""

    def __init__(self, result: Result, profile: str, results: Mapping[str, Result]) -> None:
        self.profile = profile
        self._result = result
        self._results = results

    def ratio(self, reference: str, at_least: float, contender: str = STT) -> Target:
        return Target(f"{contender} / {reference}", self._result.ratio(contender, reference), at_least)

    def against_vxlan(self, at_least: float) -> Target:
        value = self._result.ratio(STT, VXLAN)
        return Target(f"{STT} / {VXLAN}", value, at_least, met_because=self._as_fast_as_bare())

    def against_vxlan_on(self, profile: str, at_least: float) -> Target:
        """This row's STT against the VXLAN of the same work on another profile."""
        other = self._results.get(f"{self._result.name.removesuffix(self.profile)}{profile}")
        ours, theirs = self._result.of(STT), other and other.of(VXLAN)
        value = divide(ours.median, theirs.median) if ours and theirs else None
        return Target(f"{STT} / {VXLAN} on {profile}", value, at_least, met_because=self._as_fast_as_bare())

    def cpu_against_vxlan(self, at_most: float) -> Target:
        efficiency = self._cpu_ratio(BARE, STT)
        excuse = _excuse(efficiency, f"the bare link needs {efficiency or 0:.2f} of STT's CPU")
        return Target(f"CPU of {STT} / {VXLAN}", self._cpu_ratio(STT, VXLAN), None, at_most, excuse)

    def between(self, at_least: float, at_most: float | None = None) -> Target:
        series = self._result.of(STT)
        return Target(f"{STT}, {self._result.unit}", series.median if series else None, at_least, at_most)

    def slow_path(self, contender: str = STT) -> Target:
        series = self._result.of(contender)
        share = series.slow_path_share if series else None
        percent = None if share is None else 100 * share
        return Target(f"{contender}, % on the slow path", percent, at_most=MOST_SLOW_PATH_PERCENT)

    def _as_fast_as_bare(self) -> str:
        share = self._result.ratio(STT, BARE)
        return _excuse(share, f"{share or 0:.2f} of the bare link")

    def _cpu_ratio(self, contender: str, reference: str) -> float | None:
        ours, theirs = self._result.of(contender), self._result.of(reference)
        if not (ours and theirs and ours.cpu):
            return None
        return divide(sum(ours.median_cpu.values()), sum(theirs.median_cpu.values()))


def _excuse(share_of_bare: float | None, text: str) -> str:
    return text if share_of_bare is not None and share_of_bare >= AS_GOOD_AS_BARE else ""
