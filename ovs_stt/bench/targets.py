"""The kinds of target that a row's figures are held against."""

from __future__ import annotations

from ovs_stt.bench.results import Result, Target
from ovs_stt.bench.rounds import BARE, STT, VXLAN

# No tunnel outruns the link beneath it, so this much of the bare link meets any ratio to VXLAN.
AS_GOOD_AS_BARE = 0.95
MOST_SLOW_PATH_PERCENT = 0.1


class Judge:
    """Makes the targets of one row."""

    def __init__(self, result: Result, profile: str) -> None:
        self.profile = profile
        self._result = result

    def ratio(self, reference: str, at_least: float, contender: str = STT) -> Target:
        return Target(f"{contender} / {reference}", self._result.ratio(contender, reference), at_least)

    def cost_ratio(self, contender: str, reference: str, at_most: float) -> Target:
        return Target(f"{contender} / {reference}", self._result.ratio(contender, reference), at_most=at_most)

    def against_vxlan(self, at_least: float) -> Target:
        share = self._result.ratio(STT, BARE) or 0
        excuse = f"{share:.2f} of the bare link" if share >= AS_GOOD_AS_BARE else ""
        return Target(f"{STT} / {VXLAN}", self._result.ratio(STT, VXLAN), at_least, met_because=excuse)

    def between(self, at_least: float, at_most: float | None = None) -> Target:
        series = self._result.of(STT)
        return Target(f"{STT}, {self._result.unit}", series.median if series else None, at_least, at_most)

    def slow_path(self, contender: str = STT) -> Target:
        series = self._result.of(contender)
        share = series.slow_path_share if series else None
        percent = None if share is None else 100 * share
        return Target(f"{contender}, % on the slow path", percent, at_most=MOST_SLOW_PATH_PERCENT)
