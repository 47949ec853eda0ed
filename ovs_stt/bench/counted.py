"""The counted rows: their names, contenders and targets. A checkout's `tools.counted` measures them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Target
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, VXLAN
from ovs_stt.errors import SttError

GENEVE = "Geneve"
FIXED, FLOW, WIDE = "STT fixed port", "STT flow port", "STT wide key"
FAST_GENEVE = "Geneve, accelerated"
OVN_GENEVE, OVN_STT, OVN_FAST = "OVN, Geneve", "OVN, STT", "OVN, accelerated"
HOSTS, LINK = "host to host", "STT link device"
HOSTS_WITH_PORT, HOSTS_WITH_ACCELERATOR = "beside an STT port", "beside the accelerator"
DEVICE, FAST_DEVICE = "VXLAN device", "VXLAN device, accelerated"
# By the names that `--only` takes.
_COMPARED = ("geneve", "flow", "fast-geneve")
_EVERY_TUNNEL = (
    *("bare", "geneve", "vxlan", "fixed", "flow", "wide", "fast-geneve", "fast-vxlan"),
    *("ovn-geneve", "ovn-stt", "ovn-fast", "device", "fast-device"),
)

_CHECKOUT = Path(__file__).parents[2]
RELEASES = ("12", "13", "testing")
USUAL_RELEASE = "12"
# Stands in the place of a NIC's model. The guest has netem, which many kernels lack.
LATE_LINK = "veth"
# Each accelerated contender, and the same tunnel with no daemon.
ACCELERATED = {FAST_GENEVE: GENEVE, FAST_VXLAN: VXLAN, OVN_FAST: OVN_GENEVE, FAST_DEVICE: DEVICE}
ANSWER_KILOBYTES = (1, 4, 8, 32, 256)
FILE_KILOBYTES = (2, 64, 1024)


@dataclass(frozen=True)
class Nic:
    name: str
    model: str
    most_over_bare: float | None = None
    least_gain_under_ovn: float | None = None


@dataclass(frozen=True)
class CountedRow:
    workload: str
    summary: str
    nic: Nic
    judge: Callable[[Result, Nic], list[Target]]
    contenders: tuple[str, ...] = _COMPARED
    release: str = USUAL_RELEASE
    # The bytes in an answer, where the row has requests.
    size: int = 1

    @property
    def name(self) -> str:
        return f"count-{self.workload}-{self.nic.name}"

    @property
    def title(self) -> str:
        return f"{self.summary}, kernel datapath on an emulated {self.nic.model}"

    def targets(self, result: Result) -> list[Target]:
        """Those whose contenders were measured."""
        return [target for target in self.judge(result, self.nic) if target.value is not None]


def _ratio(result: Result, contender: str, reference: str, least: float | None, most: float | None) -> Target:
    return Target(f"{contender} / {reference}", result.ratio(contender, reference), least, most)


def _never_slower(result: Result, _: Nic) -> list[Target]:
    return [
        *(_ratio(result, port, GENEVE, None, 1) for port in (FLOW, WIDE)),
        *(_ratio(result, ours, theirs, None, 1.05) for ours, theirs in ACCELERATED.items()),
    ]


def _gain_targets(result: Result, nic: Nic) -> list[Target]:
    return [_ratio(result, OVN_GENEVE, OVN_FAST, nic.least_gain_under_ovn, None)]


def _overhead_targets(result: Result, nic: Nic) -> list[Target]:
    return [_ratio(result, FLOW, BARE, None, nic.most_over_bare)]


def _host_targets(result: Result, _: Nic) -> list[Target]:
    return [_ratio(result, ours, HOSTS, None, 1.02) for ours in (HOSTS_WITH_PORT, HOSTS_WITH_ACCELERATOR)]


def _rate_targets(result: Result, _: Nic) -> list[Target]:
    return [_ratio(result, port, HOSTS, 0.5, None) for port in (FIXED, FLOW, LINK)]


NICS = (Nic("e1000", "e1000", 1.05, 1.7), Nic("virtio", "virtio-net", 1.15, 3.8))


def _rows_on(nic: Nic) -> Iterator[CountedRow]:
    yield CountedRow("tcp", "1 TCP stream at 800 Mbit/s", nic, _gain_targets, _EVERY_TUNNEL)
    # Geneve and VXLAN would saturate the guest at this rate, which makes them look worse than they are.
    yield CountedRow("fast", "1 TCP stream at 2 Gbit/s", nic, _overhead_targets, ("bare", "fixed", "flow"))
    on_taps = ("tap-geneve", "tap-flow", "tap-fast")
    yield CountedRow("tap", "1 TCP stream between tenants on TAP devices", nic, _never_slower, on_taps)
    yield CountedRow("ping", "a ping and its answer", nic, _never_slower, _EVERY_TUNNEL)
    yield CountedRow("rr", "a one-byte TCP request and its answer", nic, _never_slower)
    for size in ANSWER_KILOBYTES:
        summary = f"a TCP request and its answer of {size} KB"
        yield CountedRow(f"answer-{size}k", summary, nic, _never_slower, size=size << 10)
    yield CountedRow("mixed", "50 TCP answers of 1 KB, but for one of 16 KB", nic, _never_slower)
    for size in FILE_KILOBYTES:
        yield CountedRow(
            f"nginx-{size}k", f"a file of {size} KB from nginx", nic, _never_slower, size=size << 10
        )
    yield CountedRow("udp", "a UDP datagram of 1,300 bytes", nic, _never_slower)
    yield CountedRow("gso", "40 UDP datagrams of 1,300 bytes in one send", nic, _never_slower)
    beside = ("hosts", "hosts-port", "hosts-fast")
    yield CountedRow("host", "the hosts' own one-byte request and its answer", nic, _host_targets, beside)


COUNTED_ROWS = (
    *(row for same_work in zip(*map(_rows_on, NICS), strict=True) for row in same_work),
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
