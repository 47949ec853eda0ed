"""One end of a measurement: the traffic generator's process there, and what the host reports."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ovs_stt.bench import machine
from ovs_stt.lab import STT_COMMAND, Host, Namespace, Process
from ovs_stt.lab.namespace import Argument
from ovs_stt.lab.waiting import DEFAULT_TIMEOUT

GENERATOR = (sys.executable, "-I", "-S", str(Path(__file__).with_name("generator.py")))
TRAFFIC_PORTS = (7473, 7474)


class Shell(Protocol):
    """Runs commands in a lab's namespace, or on a real host."""

    def run(
        self, *argv: Argument, check: bool = True, timeout: float = DEFAULT_TIMEOUT
    ) -> subprocess.CompletedProcess[str]: ...

    def spawn(self, *argv: Argument) -> Process: ...


class Receiver(Protocol):
    """The receiving end, which may be on another machine. `End` says what the methods do."""

    def start_sink(self, kind: str, address: str, port: int, flows: int) -> None: ...

    def stop_sink(self, port: int) -> int: ...

    def busy_seconds(self) -> float: ...


class SttHost(Protocol):
    def stt_counters(self) -> dict[str, int]: ...


class End:
    def __init__(self, shell: Shell, *cpus: int) -> None:
        self.shell = shell
        self._pin: tuple[Argument, ...] = ("taskset", "-c", ",".join(map(str, cpus))) if cpus else ()
        self._sinks: dict[int, tuple[str, Process]] = {}

    def pinned(self, *argv: Argument) -> list[str]:
        return [str(word) for word in (*self._pin, *argv)]

    def start_sink(self, kind: str, address: str, port: int, flows: int) -> None:
        """Listen for one round of traffic: iperf3's "tcp", or the generator's "stream", "rr" or "udp"."""
        argv: tuple[Argument, ...] = {
            "tcp": ("iperf3", "-s", "-1", "-B", address, "-p", port, "-i", "0", "--forceflush"),
            "stream": (*GENERATOR, "drain", address, port, flows),
            "rr": (*GENERATOR, "answer", address, port, flows),
            "udp": (*GENERATOR, "receive", address, port),
        }[kind]
        self.stop_sink(port)
        process = self.shell.spawn(*self.pinned(*argv))
        self._sinks[port] = kind, process
        process.wait_for_output("listening")

    def stop_sink(self, port: int) -> int:
        """End a sink. Returns the datagrams that it received, if it was one for UDP."""
        if port not in self._sinks:
            return 0
        kind, process = self._sinks.pop(port)
        if kind != "udp":
            process.kill()
            return 0
        process.stop()
        process.wait_for_output("count")
        return int(json.loads(process.output().splitlines()[-1])["count"])

    def busy_seconds(self) -> float:
        return machine.busy_seconds()

    def stt_counters(self) -> dict[str, int]:
        return dict(self.daemon_report()["counters"])

    def daemon_report(self) -> Any:
        return json.loads(self.shell.run(*STT_COMMAND, "show", "--json").stdout)

    def why_left_alone(self, device: str, peer: str, udp_port: int) -> str:
        """Empty if the accelerator sends this VXLAN device's large frames to the peer as STT."""
        accelerator = self.daemon_report()["accelerator"]
        if not accelerator:
            return "it was turned off meanwhile"
        left_alone = {each["device"]: str(each["problem"]) for each in accelerator["left_alone"]}
        if device in left_alone:
            return left_alone[device]
        for each in accelerator["peers"]:
            is_ours = (each["remote"], each["type"], each["udp_port"]) == (peer, "vxlan", udp_port)
            if is_ours and (each["problem"] or each["counters"]["tx_packets"]):
                return str(each["problem"] or "")
        if not accelerator["underlays"]:
            return "it is outside the listed networks"
        if left_alone.keys() >= set(accelerator["underlays"]):
            return left_alone[accelerator["underlays"][0]]
        return "it saw no large TCP frame on a NIC that it serves"

    def describe(self, device: str) -> dict[str, Any]:
        """The machine, and the NIC with its queues and offloads."""
        (link,) = json.loads(self.shell.run("ip", "-json", "-details", "link", "show", device).stdout)
        features = self._ask_ethtool("-k", device)
        channels = self._ask_ethtool("-l", device)

        def queues(direction: str) -> int:
            # ethtool lists the counts in use after the largest ones, so those are what remains here.
            counts = (channels.get(name, "") for name in (direction.upper(), "Combined"))
            in_use = sum(int(count) for count in counts if count.isdigit())
            return in_use or int(link.get(f"num_{direction}_queues", 1))

        return {
            **machine.describe(),
            "nic": device,
            "driver": self._ask_ethtool("-i", device).get("driver", "unknown"),
            "mtu": link["mtu"],
            "rx_queues": queues("rx"),
            "tx_queues": queues("tx"),
            "offloads": [short for name, short in _OFFLOADS.items() if features.get(name, "")[:2] == "on"],
        }

    def _ask_ethtool(self, option: str, device: str) -> dict[str, str]:
        lines = self.shell.run("ethtool", option, device, check=False).stdout.splitlines()
        return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


_OFFLOADS = {
    "tx-checksumming": "checksums",
    "tcp-segmentation-offload": "TSO",
    "tx-udp_tnl-segmentation": "tunnel TSO",
    "generic-receive-offload": "GRO",
}


@dataclass
class Route:
    """The way that one contender's traffic takes."""

    sender: End
    receiver: Receiver
    address: str
    # The receiver's address on the underlay.
    plain_address: str = ""
    # The hosts whose daemons this traffic passes.
    stt_hosts: list[SttHost] = field(default_factory=list)
    # True where the ends are two machines, each with CPUs of its own.
    apart: bool = False
    # The lab's namespaces at the two ends. A real host's routes are not ours to change.
    namespaces: tuple[Namespace, ...] = ()
    # The lab's hosts, each with the CPU of its end.
    hosts: dict[Host, int] = field(default_factory=dict)
    rps: bool = False
    # For the row whose contenders differ in this.
    streams: int = 1
    # For an accelerated route: why its traffic stayed in the real tunnel, if it did.
    why_left_alone: Callable[[], str] = str

    def steer(self, rps: bool) -> None:
        """With RPS each host receives on its own CPU. Without, a veth receives on the CPU that sent."""
        if rps != self.rps:
            for host, cpu in self.hosts.items():
                host.receive_on(cpu if rps else None)
            self.rps = rps

    def use_congestion_control(self, name: str) -> None:
        """Set it on the routes, so that it holds from a connection's start.

        iperf3 sets it only after connecting, and by then a default of BBR has turned pacing on for good.
        """
        for namespace in self.namespaces:
            routes = namespace.ip("route show").replace("linkdown", "").splitlines()
            namespace.ip(*(f"route change {route} congctl {name}" for route in routes))
