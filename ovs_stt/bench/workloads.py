"""Every kind of work that the benchmark measures: its traffic, its contenders and its targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ovs_stt.bench import contenders, switched
from ovs_stt.bench.calibration import Contender
from ovs_stt.bench.contenders import (
    BYPASS,
    COMMON_MTU,
    CROWDED,
    FITTING_MTU,
    FLOW_PATH,
    MTU,
    ON_ONE_CPU,
    ON_TWO_CPUS,
    Link,
)
from ovs_stt.bench.results import Target
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, STT, VXLAN
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.targets import Judge
from ovs_stt.bench.traffic import (
    Bulk,
    BulkCost,
    Datagrams,
    Flood,
    LongBulk,
    LossyBulk,
    RequestResponse,
    ShapedBulk,
    Share,
    Traffic,
)
from ovs_stt.bench.tunnels import Vxlan, vxlan_choices
from ovs_stt.lab.middle import rate_limit

# `tso` flatters STT, so these stand beside it.
BESIDE_TSO = ("wire", "split")
TSO_AND_BESIDE = ("tso", *BESIDE_TSO)


def _tunnels(workload: Workload, link: Link, _: Settings) -> list[Contender]:
    return [contenders.bare(link), contenders.vxlan(link, workload.vxlan), contenders.stt(link)]


def _tunnels_at_one_mtu(workload: Workload, link: Link, _: Settings) -> list[Contender]:
    return [contenders.bare(link), contenders.vxlan(link, workload.vxlan), contenders.stt(link, COMMON_MTU)]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    traffic: Traffic
    targets: Callable[[Judge], list[Target]]
    # Each gives a row NAME-PROFILE. With none, the work has no link and its one row is NAME.
    profiles: tuple[str, ...] = ("wire",)
    link: Link = field(default_factory=Link)
    contenders: Callable[[Workload, Link, Settings], list[Contender]] = _tunnels
    # What calibration chooses from.
    vxlan: list[Vxlan] = field(default_factory=lambda: vxlan_choices(FITTING_MTU, MTU))
    # Whether it can run between two real hosts, where the link is not ours to change.
    portable: bool = False


def _least_gain(judge: Judge) -> float:
    return 3 if judge.profile == "tso" else 1


def _bulk_targets(judge: Judge) -> list[Target]:
    return [judge.against_vxlan(_least_gain(judge)), judge.slow_path()]


def _accelerator_targets(judge: Judge) -> list[Target]:
    # On the other links it stands aside, and the rounds cannot tell 3% from chance.
    return [judge.ratio(VXLAN, _least_gain(judge) if judge.profile == "tso" else 0.97, FAST_VXLAN)]


def _on_tso(contender: str, reference: str, at_least: float) -> Callable[[Judge], list[Target]]:
    def targets(judge: Judge) -> list[Target]:
        ratios = [judge.ratio(reference, at_least, contender)] if judge.profile == "tso" else []
        return [*ratios, judge.slow_path(contender)]

    return targets


def _steered(name: str, title: str, rps: bool) -> Workload:
    return Workload(
        name,
        f"1 TCP stream, every contender {title}",
        Bulk(),
        _bulk_targets,
        contenders=lambda *arguments: [replace(one, rps=rps) for one in _tunnels(*arguments)],
    )


def _request_response(flows: int, title: str) -> Workload:
    return Workload(
        f"rr{flows}",
        f"one-byte request/response, {title}",
        RequestResponse(flows),
        lambda judge: [judge.against_vxlan(0.97)],
        vxlan=vxlan_choices(MTU),
        portable=True,
    )


def _datagrams(size: int) -> Workload:
    return Workload(
        f"udp{size}",
        f"{size}-byte UDP datagrams received",
        Datagrams(size),
        lambda judge: [judge.against_vxlan(1)],
        vxlan=vxlan_choices(MTU),
        portable=True,
    )


def _lossy(percent: float) -> Workload:
    return Workload(
        f"loss{percent:g}",
        f"1 TCP stream, {percent:g}% of the wire's packets lost",
        LossyBulk(),
        lambda judge: [judge.ratio(BARE, 0.8)],
        link=Link(loss=percent / 100),
        vxlan=vxlan_choices(FITTING_MTU),
    )


def _flood(size: int) -> Workload:
    return Workload(
        f"flood{size}",
        f"share that arrives of a {size}-byte UDP flood behind a 200 Mbit/s TBF on the sender",
        Flood(size),
        lambda judge: [judge.between(99)],
        link=Link(sender_rate=200_000_000),
        vxlan=[Vxlan(True, MTU)],
    )


def _bypass(name: str, title: str, traffic: Traffic) -> Workload:
    return Workload(
        f"bypass-{name}",
        f"two tenants of one host, {title}",
        traffic,
        lambda judge: [judge.ratio(STT, 1, BYPASS)],
        profiles=(),
        contenders=lambda *_: contenders.on_one_host(),
    )


WORKLOADS = (
    Workload("tcp1", "1 TCP stream", Bulk(1), _bulk_targets, (*TSO_AND_BESIDE, "modern"), portable=True),
    Workload("tcp5", "5 TCP streams", Bulk(5), _bulk_targets, TSO_AND_BESIDE, portable=True),
    Workload(
        "accelerator",
        "1 TCP stream through a VXLAN device, with the accelerator off and on",
        LongBulk(),
        _accelerator_targets,
        (*TSO_AND_BESIDE, "modern"),
        contenders=lambda workload, link, _: [
            contenders.bare(link),
            contenders.vxlan(link, workload.vxlan),
            contenders.accelerated_vxlan(link, workload.vxlan),
        ],
    ),
    Workload(
        "queues",
        "CPU time of 8 TCP streams on 2 CPUs and 2 queues, beside 1 stream on 1 CPU",
        BulkCost(),
        lambda judge: [judge.cost_ratio(ON_TWO_CPUS.format(STT), ON_ONE_CPU.format(STT), 1.1)],
        contenders=lambda _, link, __: [
            *contenders.on_one_cpu_and_two(contenders.bare(link)),
            *contenders.on_one_cpu_and_two(contenders.stt(link)),
        ],
    ),
    _steered("rps", "with RPS", True),
    _steered("norps", "without RPS", False),
    _request_response(1, "1 flow"),
    _request_response(200, "200 flows"),
    _datagrams(64),
    _datagrams(1472),
    _lossy(0.1),
    _lossy(1),
    Workload(
        "loss1mtu",
        f"1 TCP stream, 1% of the wire's packets lost, both tunnels at MTU {COMMON_MTU}",
        LossyBulk(),
        lambda judge: [judge.ratio(VXLAN, 0.95)],
        link=Link(loss=0.01),
        contenders=_tunnels_at_one_mtu,
        vxlan=vxlan_choices(COMMON_MTU),
    ),
    Workload(
        "spray",
        "1 TCP stream, its packets sprayed in turn over two 200 Mbit/s links",
        ShapedBulk(),
        lambda judge: [judge.ratio(VXLAN, 0.8), judge.slow_path()],
        link=Link(sprayed_over=(rate_limit(200_000_000, queue_ms=5),) * 2),
        contenders=_tunnels_at_one_mtu,
        vxlan=vxlan_choices(COMMON_MTU),
    ),
    Workload(
        "fairness",
        "share of a 200 Mbit/s TBF bottleneck, against one plain TCP stream",
        Share(),
        lambda judge: [judge.between(40, 60)],
        link=Link(bottleneck=200_000_000),
        vxlan=[Vxlan(True, FITTING_MTU)],
    ),
    _flood(1200),
    _flood(1472),
    Workload(
        "flow",
        "1 TCP stream through a flow port, against a fixed one",
        Bulk(),
        _on_tso(FLOW_PATH, STT, 0.9),
        TSO_AND_BESIDE,
        contenders=lambda workload, link, _: [contenders.stt(link), contenders.flow_path(link)],
    ),
    Workload(
        "ovs",
        "1 TCP stream between tenants of OVS's userspace datapath",
        Bulk(),
        _on_tso(STT, switched.OVS_VXLAN, 4),
        TSO_AND_BESIDE,
        contenders=lambda workload, link, _: [
            contenders.bare(link),
            contenders.vxlan(link, workload.vxlan),
            switched.vxlan_port(link),
            switched.stt_port(link),
        ],
        vxlan=vxlan_choices(FITTING_MTU),
    ),
    _bypass("tcp", "1 TCP stream", Bulk()),
    _bypass("rr", "one-byte request/response", RequestResponse()),
    Workload(
        "crowded",
        "1 TCP stream with many other ports beside it",
        Bulk(),
        _on_tso(CROWDED, STT, 0.95),
        TSO_AND_BESIDE,
        contenders=lambda workload, link, settings: [
            *_tunnels(workload, link, settings),
            contenders.crowded(link, settings.ports),
        ],
        vxlan=vxlan_choices(FITTING_MTU),
    ),
)
