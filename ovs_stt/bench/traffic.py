"""The kinds of traffic. Each sends one round along a route and says what it reached."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from ovs_stt.bench.end import GENERATOR, TRAFFIC_PORTS, Route
from ovs_stt.bench.settings import Settings
from ovs_stt.errors import SttError
from ovs_stt.lab.namespace import Argument

PORT, SECOND_PORT = TRAFFIC_PORTS
# How long a round may overrun before it counts as stuck.
GRACE_SECONDS = 30


@dataclass
class Sample:
    value: float = 0.0
    # What the CPU time is divided by, in the unit that `Traffic.cpu_unit` names.
    work: float = 0.0
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    retransmissions: int | None = None
    commands: list[str] = field(default_factory=list)


class Traffic:
    unit: ClassVar[str]
    cpu_unit: ClassVar[str] = ""
    is_bound_by_cpu: ClassVar[bool] = True

    def pace(self, settings: Settings) -> Settings:
        """The length and the number of rounds that suit this traffic."""
        return settings

    def measure(self, route: Route, settings: Settings) -> Sample:
        raise NotImplementedError


def _longer(settings: Settings) -> Settings:
    """For TCP that must go through many cycles of its window, and now and then waits out a timeout."""
    return replace(settings, seconds=math.ceil(settings.seconds * 10), rounds=math.ceil(settings.rounds / 2))


def _finer(settings: Settings) -> Settings:
    """For traffic that is at full speed at once, and whose contenders lie close together."""
    if settings.rounds == 1:
        return settings
    return replace(settings, seconds=settings.seconds / 2, rounds=settings.rounds * 2 + 1)


@dataclass(frozen=True)
class Bulk(Traffic):
    """TCP streams, counted as they are received. iperf3 makes those of whole seconds."""

    unit = "Gbit/s"
    cpu_unit = "ms/Gbit"
    streams: int = 1

    def measure(self, route: Route, settings: Settings) -> Sample:
        sample = Sample()
        by_iperf = settings.seconds == int(settings.seconds)
        _forget_tcp_metrics(route, route.address)
        route.receiver.start_sink("tcp" if by_iperf else "stream", route.address, PORT, self.streams)
        with _timing_cpu(route, sample):
            received, seconds = (self._iperf if by_iperf else self._generate)(route, settings, sample)
        route.receiver.stop_sink(PORT)
        sample.value, sample.work = received * 8 / seconds / 1e9, received * 8 / 1e9 / 1000
        return sample

    def _iperf(self, route: Route, settings: Settings, sample: Sample) -> tuple[int, float]:
        options = ("-P", self.streams, "-t", int(settings.seconds))
        end = _iperf(route, settings, sample, route.address, PORT, *options)
        sample.retransmissions = end["sum_sent"].get("retransmits")
        return end["sum_received"]["bytes"], end["sum_received"]["seconds"]

    def _generate(self, route: Route, settings: Settings, sample: Sample) -> tuple[int, float]:
        return _generate(route, settings, sample, "stream", self.streams, settings.congestion)


@dataclass(frozen=True)
class LongBulk(Bulk):
    """For a ratio that is close to its target: a round's rate depends on where the two CPUs happen to run."""

    def pace(self, settings: Settings) -> Settings:
        if settings.rounds == 1:
            return settings
        return replace(settings, rounds=4 * settings.rounds, trials=3 * settings.trials)


@dataclass(frozen=True)
class LossyBulk(Bulk):
    def pace(self, settings: Settings) -> Settings:
        return _longer(settings)


@dataclass(frozen=True)
class ShapedBulk(LossyBulk):
    is_bound_by_cpu = False


@dataclass(frozen=True)
class BulkCost(Traffic):
    """The CPU time that the route's own number of TCP streams takes."""

    unit = "ms/Gbit"

    def measure(self, route: Route, settings: Settings) -> Sample:
        sample = Bulk(route.streams).measure(route, settings)
        if not sample.work:
            raise SttError(f"nothing reached {route.address}")
        return replace(sample, value=sum(sample.cpu_seconds.values()) / sample.work, cpu_seconds={})


@dataclass(frozen=True)
class Share(Traffic):
    """One TCP stream along the route and a plain one beside it: the first one's share of both."""

    unit = "%"
    is_bound_by_cpu = False

    def pace(self, settings: Settings) -> Settings:
        return _longer(settings)

    def measure(self, route: Route, settings: Settings) -> Sample:
        sample = Sample()
        seconds = math.ceil(settings.seconds)
        flows = {PORT: route.address, SECOND_PORT: route.plain_address}
        for port, address in flows.items():
            _forget_tcp_metrics(route, address)
            route.receiver.start_sink("tcp", address, port, 1)
        with ThreadPoolExecutor(len(flows)) as pool:
            ends = pool.map(lambda at: _iperf(route, settings, sample, flows[at], at, "-t", seconds), flows)
            ours, plain = (end["sum_received"]["bits_per_second"] for end in ends)
        for port in flows:
            route.receiver.stop_sink(port)
        sample.value = 100 * ours / (ours + plain) if ours else 0.0
        return sample


@dataclass(frozen=True)
class RequestResponse(Traffic):
    """TCP connections that each keep one one-byte request under way."""

    unit = "k/s"
    cpu_unit = "us/request"
    flows: int = 1

    def pace(self, settings: Settings) -> Settings:
        return _finer(settings)

    def measure(self, route: Route, settings: Settings) -> Sample:
        sample = Sample()
        route.receiver.start_sink("rr", route.address, PORT, self.flows)
        with _timing_cpu(route, sample):
            answered, seconds = _generate(route, settings, sample, "ask", self.flows)
        route.receiver.stop_sink(PORT)
        sample.value, sample.work = answered / seconds / 1e3, answered / 1e6
        return sample


@dataclass(frozen=True)
class Datagrams(Traffic):
    """UDP as fast as one socket sends it. Only what the receiving socket gets is counted."""

    unit = "k/s"
    cpu_unit = "us/datagram"
    size: int = 64

    def pace(self, settings: Settings) -> Settings:
        return _finer(settings)

    def measure(self, route: Route, settings: Settings) -> Sample:
        sample = Sample()
        route.receiver.start_sink("udp", route.address, PORT, 1)
        with _timing_cpu(route, sample):
            sent, seconds = _generate(route, settings, sample, "send", self.size)
        received = route.receiver.stop_sink(PORT)
        sample.value, sample.work = self.value(sent, received, seconds), received / 1e6
        return sample

    def value(self, sent: int, received: int, seconds: float) -> float:
        return received / seconds / 1e3


@dataclass(frozen=True)
class Flood(Datagrams):
    """The same, measured as the share of the datagrams that arrives."""

    unit = "%"
    is_bound_by_cpu = False

    def pace(self, settings: Settings) -> Settings:
        return replace(settings, rounds=min(settings.rounds, 3))

    def value(self, sent: int, received: int, seconds: float) -> float:
        return 100 * received / sent


@contextmanager
def _timing_cpu(route: Route, sample: Sample) -> Iterator[None]:
    clocks = {"machine": route.sender.busy_seconds}
    if route.apart:
        clocks = {"sender": route.sender.busy_seconds, "receiver": route.receiver.busy_seconds}
    before = {place: clock() for place, clock in clocks.items()}
    yield
    sample.cpu_seconds = {place: max(0.0, clock() - before[place]) for place, clock in clocks.items()}


def _forget_tcp_metrics(route: Route, address: str) -> None:
    """Or a round would start from the window and the reordering that the one before it left."""
    route.sender.shell.run("ip", "tcp_metrics", "delete", address, check=False)


def _iperf(
    route: Route, settings: Settings, sample: Sample, address: str, port: int, *options: Argument
) -> Any:
    argv = route.sender.pinned(
        *("iperf3", "-c", address, "-p", port, "-C", settings.congestion, *options),
        *("-i", "0", "--connect-timeout", "15000", "--json"),
    )
    sample.commands.append(shlex.join(argv))
    done = route.sender.shell.run(*argv, check=False, timeout=settings.seconds * 2 + GRACE_SECONDS)
    try:
        # After a failure iperf3 may print more than one object.
        report, _ = json.JSONDecoder().raw_decode(done.stdout)
    except ValueError:
        report = {"error": done.stderr.strip() or f"status {done.returncode}"}
    if "error" in report:
        raise SttError(f"iperf3 to {address} failed: {report['error']}")
    return report["end"]


def _generate(
    route: Route, settings: Settings, sample: Sample, role: str, amount: int, *rest: str
) -> tuple[int, float]:
    arguments: tuple[Argument, ...] = (role, route.address, PORT, amount, f"{settings.seconds:g}", *rest)
    sample.commands.append(shlex.join(route.sender.pinned("python3", Path(GENERATOR[-1]).name, *arguments)))
    argv = route.sender.pinned(*GENERATOR, *arguments)
    report = json.loads(route.sender.shell.run(*argv, timeout=settings.seconds + GRACE_SECONDS).stdout)
    if role == "stream":
        sample.retransmissions = report["retransmissions"]
    return report["count"], report["seconds"]
