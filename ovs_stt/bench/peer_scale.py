"""Many peers behind one flow port: a new peer amid changes of the host, and a failover.

The second host has no engine. It turns each segment round, so an answer has passed both sides of the first.
"""

from __future__ import annotations

import itertools
import select
import socket
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ovs_stt.bench import machine
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Series, Target
from ovs_stt.bench.settings import Settings
from ovs_stt.errors import SttError
from ovs_stt.lab import Host, Lab
from ovs_stt.lab.tools import find_tool

PEERS_PER_PORT = 10
CHANGES_PER_SECOND = 100
MOST_MILLISECONDS = 100
MOST_CPU_PERCENT = 10
_OWN_ADDRESS = "2001:db8:e::1"
_PEERS = "2001:db8:5::/48"
_GATEWAYS = {"eth0": "2001:db8::2", "eth1": "2001:db8:b::2"}
_IPV4, _IPV6 = 0x0800, 0x86DD
# Below what the engine asks the daemon for in a burst, and what a socket holds.
_BATCH = 100
_TIMEOUT = 10


def _tenant_address(peer: int) -> str:
    return f"10.1.{peer // 250}.{peer % 250 + 1}"


class _Mirror:
    """Sends frames through the flow port, and turns them round at the far ends of both links."""

    def __init__(self, stack: ExitStack, near: Host, far: Host) -> None:
        def listen(host: Host, device: str, protocol: int) -> socket.socket:
            listener = stack.enter_context(host.socket(socket.AF_PACKET, socket.SOCK_RAW))
            listener.bind((device, protocol))
            return listener

        self._sender = stack.enter_context(near.socket(type=socket.SOCK_DGRAM))
        self._port = listen(near, "flow0", _IPV4)
        self._links = [listen(far, device, _IPV6) for device in _GATEWAYS]

    def reach(self, peers: Iterable[int]) -> float:
        """Seconds until every one of them has answered. A lost frame is sent again after 10 ms."""
        started, waiting = time.monotonic(), set(peers)
        while waiting:
            if time.monotonic() > started + _TIMEOUT:
                raise SttError(f"{len(waiting)} peers did not answer in {_TIMEOUT} s")
            for peer in waiting:
                self._sender.sendto(peer.to_bytes(4), (_tenant_address(peer), 9))
            while waiting and (ready := select.select([self._port, *self._links], [], [], 0.01)[0]):
                for listener in ready:
                    frame = listener.recv(2048)
                    if listener is self._port:
                        waiting.discard(int.from_bytes(frame[42:46]))
                    elif frame[20] == socket.IPPROTO_TCP:
                        # Swapping the addresses leaves the checksum as it is.
                        link, addresses = frame[6:12] + frame[:6], frame[38:54] + frame[22:38]
                        # The link may have gone down since the frame came.
                        with suppress(OSError):
                            listener.send(link + frame[12:22] + addresses + frame[54:])
        return time.monotonic() - started

    def reach_all(self, count: int) -> None:
        for first in range(0, count, _BATCH):
            self.reach(range(first, min(first + _BATCH, count)))


def _build(lab: Lab, peers: int) -> None:
    near, far = lab.hosts
    lab.connect(near, "eth1", far, "eth1")
    for host in lab.hosts:
        host.add_addresses("eth1", f"2001:db8:b::{host.number}/64")
    near.add_addresses("lo", f"{_OWN_ADDRESS}/128")
    for metric, (device, gateway) in enumerate(_GATEWAYS.items(), 1):
        near.ip(f"route add {_PEERS} via {gateway} dev {device} src {_OWN_ADDRESS} metric {metric}")
    near.daemon.start()
    near.stt("link", "add", "flow0", "external")
    near.ip(
        "link set flow0 arp off",
        "address add 10.0.0.1/32 dev flow0",
        "link add other up type veth peer name other-peer",
        "link set other-peer up",
        *(
            f"route add {_tenant_address(peer)} encap ip6 id 1 dst 2001:db8:5::{peer + 1:x} dev flow0"
            for peer in range(peers)
        ),
    )


@contextmanager
def _unrelated_changes(host: Host) -> Iterator[None]:
    objects = {
        "route": "198.51.100.0/24 dev other",
        "rule": "to 198.51.100.0/24 table 7",
        "address": "203.0.113.9/32 dev other",
        "nexthop": "id 7",
    }
    commands = [
        f"{kind} {verb} {what}{' dev other' * (verb == 'add' and kind == 'nexthop')}\n"
        for kind, what in objects.items()
        for verb in ("add", "delete")
    ]
    done = threading.Event()
    with subprocess.Popen(
        [find_tool("ip"), "-netns", host.netns, "-batch", "-"], stdin=subprocess.PIPE, text=True
    ) as ip:

        def feed() -> None:
            started = time.monotonic()
            for number, command in enumerate(itertools.cycle(commands)):
                if done.wait(started + number / CHANGES_PER_SECOND - time.monotonic()):
                    return
                print(command, end="", file=ip.stdin, flush=True)

        feeder = threading.Thread(target=feed)
        feeder.start()
        try:
            yield
        finally:
            done.set()
            feeder.join()
    if ip.returncode:
        raise SttError("the host's routes could not be changed")


def _fail_over(host: Host, mirror: _Mirror, peers: int) -> float:
    """Milliseconds until twenty peers, spread over all, answer on the other link. Then all must."""
    route = f"{_PEERS} via {_GATEWAYS['eth0']} dev eth0 src {_OWN_ADDRESS} metric 1"
    sample = range(peers - 1, -1, -max(peers // 20, 1))
    mirror.reach(sample)
    host.ip("link set eth0 down")
    seconds = mirror.reach(sample)
    mirror.reach_all(peers)
    host.add_addresses("eth0", f"{host.address6}/64")
    host.ip(f"route add {route}")
    return 1000 * seconds


def measure(settings: Settings, progress: Progress) -> list[Result]:
    peers = settings.ports * PEERS_PER_PORT
    first_frames, cpu = Series("new peer"), Series("daemon")
    running, stopped = Series("daemon running"), Series("daemon stopped")
    with Lab() as lab, ExitStack() as stack:
        near, far = lab.hosts
        progress.step(f"meeting {peers} peers", 0)
        _build(lab, peers + settings.rounds)
        mirror = _Mirror(stack, near, far)
        mirror.reach_all(peers)
        progress.step("new peers amid changes", 0.3)
        with _unrelated_changes(near):
            started, before = time.monotonic(), machine.process_seconds(near.daemon.pid)
            for peer in range(peers, peers + settings.rounds):
                time.sleep(4 * settings.seconds)
                first_frames.samples.append(1000 * mirror.reach([peer]))
            used = machine.process_seconds(near.daemon.pid) - before
            cpu.samples.append(100 * used / (time.monotonic() - started))
        for series in running, stopped:
            progress.step(f"failover, {series.contender}", 0.7)
            series.samples += [_fail_over(near, mirror, peers) for _ in range(min(settings.rounds, 3))]
            near.daemon.stop()
    amid = f"with {peers} peers and {CHANGES_PER_SECOND} changes a second"
    return [
        _against("peers-new", f"a new peer's first answer {amid}", "ms", [first_frames], MOST_MILLISECONDS),
        _against("peers-cpu", f"the daemon's CPU time {amid}", "% of a core", [cpu], MOST_CPU_PERCENT),
        _against(
            "peers-failover", f"a failover with {peers} peers", "ms", [running, stopped], MOST_MILLISECONDS
        ),
    ]


def _against(name: str, title: str, unit: str, series: list[Series], limit: float) -> Result:
    targets = [
        Target(f"{each.contender}, worst, {unit}", max(each.samples), at_most=limit) for each in series
    ]
    return Result(name, title, unit, series, targets)
