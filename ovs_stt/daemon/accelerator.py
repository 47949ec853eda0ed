"""Runs the accelerator while the command line or the switch's database lists networks, and reports on it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from ovs_stt.daemon.setting import SETTING, Network, parse_networks
from ovs_stt.engine.accelerator.hooks import remove_leftovers
from ovs_stt.engine.accelerator.status import PROBLEMS, AcceleratorStatus, PeerStatus
from ovs_stt.engine.tables.bpf_object import explained
from ovs_stt.errors import SttError
from ovs_stt.linux.tunnels import KINDS
from ovs_stt.ovs.client import Client, RefusedError
from ovs_stt.ovs.monitor import DATABASE, Monitor
from ovs_stt.ovs.rundir import DATABASE_SOCKET
from ovs_stt.ovs.values import mapping, uuids

if TYPE_CHECKING:
    from ovs_stt.engine.accelerator.core import Accelerator

log = logging.getLogger(__name__)

_RETRY_SECONDS: Final = 10
_DATABASE_SECONDS: Final = 2.0


class Trial(NamedTuple):
    """Lets the benchmark compare two tunnel devices of its own, while the host's tunnels stay as they are."""

    peer: Network
    accelerated_device: str
    plain_device: str


class AcceleratorService:
    def __init__(
        self, rundir: Path, networks: Sequence[Network], allow: Sequence[Network], underlays: Sequence[str]
    ) -> None:
        self._rundir = rundir
        self._given, self._allow, self._underlays = networks, allow, underlays
        self._monitor = Monitor(rundir, {"Open_vSwitch": ["other_config"]})
        # Starting and draining take seconds, and the reports must not wait for them.
        self._thread = ThreadPoolExecutor(1, "accelerator set-up")
        self._accelerator: Accelerator | None = None
        self._networks: list[Network] = []
        self._trial: Trial | None = None
        self._setting: str | None = None
        self._error: str | None = None
        self._fault: str | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """The daemon does not start if the networks of its command line cannot be accelerated."""
        with self._thread:
            try:
                with explained("remove the last daemon's accelerator"):
                    await self._in_thread(remove_leftovers)
                await self._in_thread(self._apply, list(self._given))
                yield
            finally:
                await self._in_thread(self._switch, [], None)

    def responsive(self) -> bool:
        accelerator = self._accelerator
        return not accelerator or accelerator.healthy()

    def faults(self) -> list[str]:
        return [self._fault] if self._fault else []

    def report(self) -> dict[str, Any] | None:
        """None while it is off, and has drained."""
        accelerator = self._accelerator
        status = accelerator.status() if accelerator else None
        if not (status or self._setting):
            return None
        return {
            "setting": self._setting,
            "error": self._error,
            "networks": [str(network) for network in self._networks],
            "userspace_ports": _userspace_tunnels(self._rundir) if self._networks else [],
            **_describe(status or AcceleratorStatus()),
        }

    def set_trial(self, trial: Trial | None) -> None:
        """Blocks until it is in force. Not for the event loop's thread."""
        self._thread.submit(lambda: self._switch(self._networks, trial)).result()

    async def follow_setting(self) -> None:
        await asyncio.gather(self._monitor.run(), self._apply_changes())

    async def _in_thread(self, work: Callable[..., object], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def _apply_changes(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self._fault else None):
                    await self._monitor.changed.wait()
            self._monitor.changed.clear()
            try:
                wanted = list(dict.fromkeys([*self._given, *self._read_setting()]))
                await self._in_thread(self._apply, wanted)
            except SttError as error:
                if str(error) != self._fault:
                    log.error("%s; trying again", error)
                self._fault = str(error)
            else:
                self._fault = None

    def _read_setting(self) -> list[Network]:
        """A bad value lists nothing: the last good one may be wider than the operator now wants."""
        rows = self._monitor.tables["Open_vSwitch"].values()
        self._setting = next((mapping(row["other_config"]).get(SETTING) for row in rows), None)
        try:
            networks, error = parse_networks(self._setting or ""), None
        except SttError as refusal:
            networks, error = [], f"other_config:{SETTING} is refused, since {refusal}"
        if error and error != self._error:
            log.warning("%s", error)
        self._error = error
        return networks

    def _apply(self, networks: list[Network]) -> None:
        self._switch(networks, self._trial)

    def _switch(self, networks: list[Network], trial: Trial | None) -> None:
        """It is loaded only while it is on, since its tables take some 30 MB."""

        def is_chosen(device: str) -> bool:
            return not trial or (
                device != trial.plain_device if networks else device == trial.accelerated_device
            )

        peers = networks or ([trial.peer] if trial else [])
        if peers and (networks, trial) != (self._networks, self._trial):
            from ovs_stt.engine.accelerator.core import Accelerator

            self._accelerator = self._accelerator or Accelerator(self._allow, self._underlays)
            self._accelerator.set_networks(peers, is_chosen)
        self._networks, self._trial = networks, trial
        if not peers and (accelerator := self._accelerator):
            try:
                accelerator.drain()
            finally:
                self._accelerator = None
                accelerator.close()


def _describe(status: AcceleratorStatus) -> dict[str, Any]:
    return vars(status) | {
        "left_alone": [
            {"device": device, "reason": reason.value, "problem": PROBLEMS[reason]}
            for device, reason in sorted(status.left_alone.items())
        ],
        "neighbours": [neighbour._asdict() for neighbour in status.neighbours],
        "peers": [_describe_peer(peer) for peer in status.peers],
    }


def _describe_peer(status: PeerStatus) -> dict[str, Any]:
    return {
        "remote": str(status.peer.remote),
        "type": status.peer.kind.name.lower(),
        "udp_port": status.peer.udp_port,
        "state": status.state.value,
        "reason": status.reason and status.reason.value,
        "problem": status.reason and PROBLEMS[status.reason],
        "counters": asdict(status.counters),
    }


def _userspace_tunnels(rundir: Path) -> list[str]:
    """The switch's tunnel ports that have no kernel device. None are known while the database is away."""
    with (
        contextlib.suppress(OSError, RefusedError),
        Client(rundir / DATABASE_SOCKET, _DATABASE_SECONDS) as client,
    ):

        def select(table: str, *columns: str) -> Any:
            query = {"op": "select", "table": table, "where": [], "columns": ["_uuid", *columns]}
            return {row["_uuid"][1]: row for row in client.call("transact", DATABASE, query)[0]["rows"]}

        bridges = select("Bridge", "datapath_type", "ports").values()
        ports = {
            port
            for row in bridges
            if row["datapath_type"] not in ("", "system")
            for port in uuids(row["ports"])
        }
        if ports:
            rows = select("Port", "interfaces")
            chosen = {each for port in ports & rows.keys() for each in uuids(rows[port]["interfaces"])}
            interfaces = select("Interface", "name", "type").items()
            return sorted(row["name"] for uuid, row in interfaces if uuid in chosen and row["type"] in KINDS)
    return []
