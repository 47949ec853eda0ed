"""How long the controller takes to program many networks on simulated switches.

The clock runs from the start of `ovs-stt controller` until every switch has confirmed its flows.
"""

from __future__ import annotations

import random
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Final

from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Series, Target
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.simulated_switch import SimulatedSwitch
from ovs_stt.errors import SttError
from ovs_stt.lab import Host, Lab
from ovs_stt.lab.controller import STATUS_PORT, Controller
from ovs_stt.lab.waiting import DEFAULT_TIMEOUT

HOSTS: Final = 200
NETWORKS: Final = 1000
HOSTS_PER_NETWORK: Final = 10
_OPENFLOW_ADDRESS: Final = ("127.0.0.1", 6653)


@dataclass(frozen=True)
class Site:
    text: str
    switches: list[SimulatedSwitch]


def measure(settings: Settings, progress: Progress) -> list[Result]:
    few, many = (Series(f"{count} networks") for count in (NETWORKS // 10, NETWORKS))
    rounds = min(settings.rounds, 3)
    with Lab(hosts=1) as lab:
        for index in range(rounds):
            for series, count in ((few, NETWORKS // 10), (many, NETWORKS)):
                progress.step(series.contender, index / rounds)
                series.samples.append(time_programming(lab.hosts[0], make_site(HOSTS, count)))
    targets = [
        Target(f"seconds for {many.contender}", many.median, at_most=10),
        Target(f"{many.contender} / {few.contender}", many.median / few.median, at_most=10),
    ]
    title = f"controller, from its start: {HOSTS} simulated switches, networks of {HOSTS_PER_NETWORK} hosts"
    return [Result("controller", title, "s", [few, many], targets)]


def make_site(hosts: int, networks: int) -> Site:
    """Each network has one port on each of its hosts, and every other network has a wide key."""
    chooser = random.Random(0)
    ports: dict[int, list[str]] = {dpid: ["stt0"] for dpid in range(1, hosts + 1)}
    lines = [f"status: {STATUS_PORT}", "hosts:"]
    lines += [f"  h{dpid}: {{dpid: {dpid}, address: 192.0.2.{dpid}}}" for dpid in ports]
    lines.append("networks:")
    for number in range(1, networks + 1):
        members = chooser.sample(list(ports), HOSTS_PER_NETWORK)
        for dpid in members:
            ports[dpid].append(f"vm{number}")
        key = number << 40 if number % 2 else number
        lines.append(
            f"  n{number}: {{key: {key:#x}, ports: [{', '.join(f'h{m}/vm{number}' for m in members)}]}}"
        )
    return Site(
        "\n".join(lines) + "\n",
        [SimulatedSwitch(dpid, names, f"192.0.2.{dpid}") for dpid, names in ports.items()],
    )


def time_programming(host: Host, site: Site) -> float:
    controller = Controller(host)
    controller.path.write_text(site.text)
    with ExitStack() as stack:
        stack.callback(controller.kill)
        selector = stack.enter_context(selectors.DefaultSelector())
        started = time.monotonic()
        controller.start()
        for switch in site.switches:
            connection = stack.enter_context(host.socket())
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(_OPENFLOW_ADDRESS)
            connection.sendall(switch.connect())
            selector.register(connection, selectors.EVENT_READ, (connection, switch))
        serve_until(selector, lambda: all(switch.is_settled for switch in site.switches))
        elapsed = time.monotonic() - started
        # The report asks the switches, so they must go on answering.
        status = stack.enter_context(ThreadPoolExecutor(1)).submit(controller.status)
        serve_until(selector, status.done)
        _check_complete(status.result(), site.switches)
    return elapsed


def serve_until(selector: selectors.BaseSelector, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DEFAULT_TIMEOUT
    while not is_done():
        if time.monotonic() > deadline:
            raise SttError(f"the controller did not program the switches within {DEFAULT_TIMEOUT:g} s")
        for key, _ in selector.select(timeout=0.1):
            connection, switch = key.data
            data = connection.recv(1 << 20)
            if not data:
                raise SttError(f"the controller hung up on simulated switch {switch.dpid}")
            connection.sendall(switch.receive(data))


def _check_complete(status: Any, switches: Sequence[SimulatedSwitch]) -> None:
    """The clock must not have stopped early: the switches hold what the controller means them to."""
    for switch, reported in zip(switches, status["switches"], strict=True):
        if reported["flows"] != len(switch.flows) or reported["problems"] or not reported["in_sync"]:
            raise SttError(f"simulated switch {switch.dpid} is not fully programmed: {reported['problems']}")
