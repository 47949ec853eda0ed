"""The counted rows: their names, contenders and targets. A checkout's `tools.counted` measures them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Target
from ovs_stt.bench.rounds import BARE, VXLAN
from ovs_stt.errors import SttError

GENEVE = "Geneve"
FIXED, FLOW, WIDE = "STT fixed port", "STT flow port", "STT wide key"
FAST_GENEVE, FAST_VXLAN = "Geneve, accelerated", "VXLAN, accelerated"
OVN_GENEVE, OVN_STT, OVN_FAST = "OVN, Geneve", "OVN, STT", "OVN, accelerated"
HOSTS, LINK = "host to host", "STT link device"
# By the names that `--only` takes.
_SWITCHED = ("bare", "geneve", "vxlan", "fixed", "flow", "wide", "fast-geneve", "fast-vxlan")
BETWEEN_TENANTS = (*_SWITCHED, "ovn-geneve", "ovn-stt", "ovn-fast")

_CHECKOUT = Path(__file__).parents[2]
RELEASES = ("12", "13", "testing")
USUAL_RELEASE = "12"
# Stands in the place of a NIC's model. The guest has netem, which many kernels lack.
LATE_LINK = "veth"
# Each accelerated contender, and the same ports with the setting off.
_ACCELERATED = {FAST_GENEVE: GENEVE, FAST_VXLAN: VXLAN, OVN_FAST: OVN_GENEVE}


@dataclass(frozen=True)
class Nic:
    name: str
    model: str
    most_over_bare: float | None = None
    most_for_wide_key: float | None = None
    least_gain: float | None = None


@dataclass(frozen=True)
class CountedRow:
    workload: str
    summary: str
    nic: Nic
    judge: Callable[[Result, Nic], list[Target]]
    contenders: tuple[str, ...] = BETWEEN_TENANTS
    release: str = USUAL_RELEASE

    @property
    def name(self) -> str:
        return f"count-{self.workload}-{self.nic.name}"

    @property
    def title(self) -> str:
        return f"{self.summary}, kernel datapath on an emulated {self.nic.model}"


def _ratio(result: Result, contender: str, reference: str, least: float | None, most: float | None) -> Target:
    return Target(f"{contender} / {reference}", result.ratio(contender, reference), least, most)


def _overhead_targets(result: Result, nic: Nic) -> list[Target]:
    return [
        *(_ratio(result, port, BARE, None, nic.most_over_bare) for port in (FIXED, FLOW)),
        _ratio(result, WIDE, FLOW, None, nic.most_for_wide_key),
    ]


def _gain_targets(result: Result, nic: Nic) -> list[Target]:
    pairs = {OVN_STT: OVN_GENEVE, **_ACCELERATED}
    return [_ratio(result, theirs, ours, nic.least_gain, None) for ours, theirs in pairs.items()]


def _ping_targets(result: Result, _: Nic) -> list[Target]:
    return [
        *(_ratio(result, port, GENEVE, None, 0.85) for port in (FIXED, FLOW)),
        *(_ratio(result, ours, theirs, None, 1.1) for ours, theirs in _ACCELERATED.items()),
    ]


def _rate_targets(result: Result, _: Nic) -> list[Target]:
    return [_ratio(result, port, HOSTS, 0.5, None) for port in (FIXED, FLOW, LINK)]


NICS = (Nic("e1000", "e1000", 1.05, 1.15, 1.7), Nic("virtio", "virtio-net", 1.13, 1.25, 3.7))

COUNTED_ROWS = (
    *(CountedRow("tcp", "1 TCP stream at 800 Mbit/s", nic, _gain_targets) for nic in NICS),
    # Geneve and VXLAN would saturate the guest at this rate, which makes them look worse than they are.
    *(
        CountedRow(
            "fast",
            "1 TCP stream at 2 Gbit/s",
            nic,
            _overhead_targets,
            ("bare", "fixed", "flow", "wide"),
        )
        for nic in NICS
    ),
    *(CountedRow("ping", "a ping and its answer", nic, _ping_targets) for nic in NICS),
    *(CountedRow("rr", "a one-byte TCP request and its answer", nic, lambda *_: []) for nic in NICS),
    CountedRow(
        "late",
        "1 unpaced TCP stream, every other packet 20 microseconds late",
        Nic("wire", LATE_LINK),
        lambda result, _: [_ratio(result, FLOW, VXLAN, 0.8, None)],
        ("bare", "vxlan", "flow"),
    ),
    *(
        CountedRow(
            f"rate-{release}",
            f"1 unpaced TCP stream on Debian {release}",
            nic,
            _rate_targets,
            ("hosts", "fixed", "flow", "link"),
            release,
        )
        for release in RELEASES
        for nic in (*NICS, Nic("vmxnet3", "vmxnet3"))
    ),
)


class Counter(Protocol):
    def describe(self, rows: Sequence[CountedRow]) -> dict[str, dict[str, Any]]:
        """The machines that the rows run on, by role."""

    def measure(self, rows: Sequence[CountedRow], rounds: int, progress: Progress) -> list[Result]: ...


def load_counter(**choices: object) -> Counter:
    if not (_CHECKOUT / "tools/counted").is_dir():
        raise SttError("counted rows need a checkout of ovs-stt; run `scripts/bench count` in one")
    sys.path.append(str(_CHECKOUT))
    counter: Counter = importlib.import_module("tools.counted.outside").Counting(**choices)
    return counter
