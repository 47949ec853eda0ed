"""This machine as one end of a benchmark between two hosts. It removes whatever it made."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ovs_stt.bench.end import TRAFFIC_PORTS, End
from ovs_stt.bench.tunnels import KEY, VXLAN_PORT, Vxlan, add_stt, bring_up
from ovs_stt.daemon import client
from ovs_stt.errors import SttError
from ovs_stt.lab import STT_COMMAND, Process
from ovs_stt.lab.namespace import Argument
from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from ovs_stt.lab.waiting import DEFAULT_TIMEOUT
from ovs_stt.ovs.rundir import find_rundir

DEVICES = {"stt": "sttbench", "vxlan": "vxbench", "accelerated": "vxbenchfast"}
# The sender's and the receiver's address in each tunnel, a /30 each.
ADDRESSES = {
    "stt": ("203.0.113.249", "203.0.113.250"),
    "vxlan": ("203.0.113.253", "203.0.113.254"),
    "accelerated": ("203.0.113.245", "203.0.113.246"),
}
_VNIS = {"vxlan": KEY, "accelerated": KEY + 1}
# The second is for hosts whose switch has the usual one.
VXLAN_PORTS = (VXLAN_PORT, 7472)


class _OwnShell:
    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._spawned = 0

    def run(
        self, *argv: Argument, check: bool = True, timeout: float = DEFAULT_TIMEOUT
    ) -> subprocess.CompletedProcess[str]:
        return run_command(_resolve(argv), check=check, timeout=timeout)

    def spawn(self, *argv: Argument) -> Process:
        self._spawned += 1
        words = _resolve(argv)
        return Process(words, f"`{shlex.join(words)}`", self._log_folder / f"{self._spawned}.log", os.environ)


def _resolve(argv: tuple[Argument, ...]) -> list[str]:
    return [find_tool(str(argv[0])), *map(str, argv[1:])]


class RealHost(End):
    """All that the other host can ask of this one. It never supplies a command, a name or an address."""

    def __init__(self, log_folder: Path, own_address: str, peer_address: str, *, receives: bool) -> None:
        super().__init__(_OwnShell(log_folder))
        self._own_address = own_address
        self._peer_address = peer_address
        self._inner = {kind: pair[receives] for kind, pair in ADDRESSES.items()}
        self._tunnels: set[str] = set()
        self._is_in_trial = False

    def describe_path(self) -> dict[str, Any]:
        (route,) = json.loads(self.shell.run("ip", "-json", "route", "get", self._peer_address).stdout)
        return self.describe(route["dev"])

    def serves_ports(self) -> bool:
        """Fails if the daemon does not run."""
        return bool(self.daemon_report()["serves_ports"])

    def start_trial(self) -> None:
        """Has the daemon accelerate one of our VXLAN devices and not the other, whatever its setting."""
        self._is_in_trial = True
        client.call(
            find_rundir(), "stt/trial-start", self._peer_address, DEVICES["accelerated"], DEVICES["vxlan"]
        )

    def end_trial(self) -> None:
        if self._is_in_trial:
            with suppress(client.NoDaemonError):
                client.call(find_rundir(), "stt/trial-end")

    def add_stt(self) -> None:
        add_stt(self.shell, DEVICES["stt"], self._peer_address, "local", self._own_address)
        self._adopt("stt")

    def add_vxlan(self, kind: str, udpcsum: bool, mtu: int, port: int) -> None:
        if port not in VXLAN_PORTS:
            raise SttError(f"UDP port {port} is not one of the benchmark's own")
        Vxlan(bool(udpcsum), int(mtu), port).add(self.shell, DEVICES[kind], self._peer_address, _VNIS[kind])
        self._adopt(kind)

    def remove_tunnel(self, kind: str) -> None:
        if kind in self._tunnels:
            self._tunnels.remove(kind)
            self.shell.run(*(STT_COMMAND if kind == "stt" else ["ip"]), "link", "del", DEVICES[kind])

    def start_sink(self, kind: str, address: str, port: int, flows: int) -> None:
        if address not in (self._own_address, *self._inner.values()) or port not in TRAFFIC_PORTS:
            raise SttError(f"{address} port {port} is not one of the benchmark's own")
        super().start_sink(kind, address, port, int(flows))

    def _adopt(self, kind: str) -> None:
        self._tunnels.add(kind)
        bring_up(self.shell, DEVICES[kind], f"{self._inner[kind]}/30")


@contextmanager
def this_host(own_address: str, peer_address: str, *, receives: bool) -> Iterator[RealHost]:
    with ExitStack() as stack:
        # These would otherwise end the process with its devices still in place.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        log_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stt-bench-")))
        host = RealHost(log_folder, own_address, peer_address, receives=receives)
        stack.callback(host.end_trial)
        for kind in DEVICES:
            stack.callback(host.remove_tunnel, kind)
        for port in TRAFFIC_PORTS:
            stack.callback(host.stop_sink, port)
        yield host
