"""How long and how often the benchmark measures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # Many short rounds: whatever else the machine does then hits every contender alike.
    seconds: float = 0.2
    rounds: int = 15
    # Named, since the default differs between distributions. BBR would hardly react to the loss rows.
    congestion: str = "cubic"
    # The size of the rows about many ports.
    ports: int = 1000
    # The most rounds that calibration gives each choice of settings.
    trials: int = 4
