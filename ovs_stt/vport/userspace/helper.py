"""Keeps the switch's routes, neighbours, flows and ports as the carriers need them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Set
from dataclasses import dataclass
from ipaddress import IPv6Network
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.vport.disguise import HELPER_BRIDGE, HELPER_BRIDGE_ID
from ovs_stt.vport.host_events import HostEvents
from ovs_stt.vport.plan import Request
from ovs_stt.vport.userspace import devices, openflow, silence
from ovs_stt.vport.userspace.flows import guard_flows, helper_flows
from ovs_stt.vport.userspace.routes import SwitchControl, wanted_routes

# The switch forgets an idle neighbour after 15 minutes.
_REFRESH_INTERVAL: Final = 300.0


@dataclass(frozen=True)
class _Programmed:
    flows: frozenset[openflow.Flow]
    # Kept while there are flows, to hear of their deletion.
    connection: openflow.Connection | None


class Helper:
    def __init__(self, rundir: Path) -> None:
        self._rundir = rundir
        self._events: HostEvents | None = None
        self._addresses: frozenset[devices.HostAddress] | None = None
        self._host_ipv6: frozenset[IPv6Network] | None = None
        self._silent = silence.SilentPorts()
        self._system_ports: Set[str] = frozenset()
        self._connection: int | None = None
        # By the UUID of the bridge.
        self._bridges: dict[str, _Programmed] = {}
        self._routed: tuple[bool, Set[IPv6Network]] | None = None
        self.refresh_time: float | None = None

    def descriptors(self) -> list[int]:
        """When one of these is readable, call `notice` and then `configure`."""
        sources = [self._events, *(bridge.connection for bridge in self._bridges.values())]
        return [source.fileno() for source in sources if source]

    def notice(self, readable: Collection[int]) -> None:
        if self.refresh_time and self.refresh_time <= time.monotonic():
            self._routed = self.refresh_time = None
        if self._events and self._events.happened():
            self._addresses = self._host_ipv6 = None
        for uuid, bridge in list(self._bridges.items()):
            if bridge.connection and bridge.connection.fileno() in readable:
                with contextlib.suppress(OSError):
                    if not bridge.connection.needs_repair():
                        continue
                self._forget(uuid)

    def configure(self, request: Request, udp_ports: Set[int], unmarked: Set[int], steering: bool) -> bool:
        """Returns False if the switch has not made the helper bridge yet."""
        if request.connection != self._connection:
            self.close()
            self._connection = request.connection
        self._events = self._events or HostEvents()
        addresses = self._silence_ports(request)
        for uuid in self._bridges.keys() - {b.uuid for b in request.wanted.userspace_bridges}:
            if uuid != HELPER_BRIDGE_ID:
                self._forget(uuid)
        for bridge in request.wanted.userspace_bridges:
            flows = guard_flows(bridge.interfaces, addresses, udp_ports, unmarked)
            # A bridge that is still to be made gets its flows when the switch confirms.
            with contextlib.suppress(FileNotFoundError, ConnectionError):
                self._program(bridge.uuid, bridge.name, flows)
        try:
            self._program(HELPER_BRIDGE_ID, HELPER_BRIDGE, helper_flows(addresses))
        except (FileNotFoundError, ConnectionError):
            return False
        self._route(request.switch_pid, steering)
        return True

    def _silence_ports(self, request: Request) -> frozenset[devices.HostAddress]:
        """Returns the addresses that the host has then."""
        ports = {name for bridge in request.wanted.userspace_bridges for name in bridge.system_ports}
        if self._addresses is None or ports != self._system_ports:
            before = devices.host_addresses() if self._addresses is None else self._addresses
            self._addresses, self._system_ports = self._silent.silence(ports, before), ports
        if request.applied:
            self._silent.release()
        return self._addresses

    def _socket(self, bridge: str) -> Path:
        return self._rundir / f"{bridge}.mgmt"

    def _program(self, uuid: str, name: str, flows: frozenset[openflow.Flow]) -> None:
        if uuid in self._bridges and self._bridges[uuid].flows == flows:
            return
        self._forget(uuid)
        connection = openflow.Connection(self._socket(name), wants_packets=uuid == HELPER_BRIDGE_ID)
        try:
            connection.replace_flows(flows)
        except OSError:
            connection.close()
            raise
        if not flows:
            connection.close()
        self._bridges[uuid] = _Programmed(flows, connection if flows else None)

    def _route(self, pid: int, steering: bool) -> None:
        if steering and self._host_ipv6 is None:
            self._host_ipv6 = devices.host_ipv6_prefixes()
        goal = (steering, self._host_ipv6 if steering and self._host_ipv6 else frozenset())
        if goal == self._routed:
            return
        self._routed = self.refresh_time = None
        has_ipv6 = devices.address_bridge()
        with contextlib.closing(SwitchControl(self._rundir, pid)) as control:
            control.set_gateways()
            control.set_routes(wanted_routes(has_ipv6, *goal))
        self._routed, self.refresh_time = goal, time.monotonic() + _REFRESH_INTERVAL

    def _forget(self, uuid: str) -> None:
        bridge = self._bridges.pop(uuid, None)
        if bridge and bridge.connection:
            bridge.connection.close()
        if uuid == HELPER_BRIDGE_ID:
            self._routed = self.refresh_time = None

    def close(self) -> None:
        """Forgets what the switch has, and leaves it there."""
        for uuid in list(self._bridges):
            self._forget(uuid)
        if self._events:
            self._events.close()
        self._events = self._addresses = self._host_ipv6 = None

    def remove(self, pid: int) -> list[str]:
        """Takes everything out of the switch, if one runs, and off the host. Returns the devices' names."""
        self.close()
        if not devices.any_exists():
            return []
        with contextlib.suppress(SttError), contextlib.closing(SwitchControl(self._rundir, pid)) as control:
            control.set_routes(frozenset())
        for path in self._rundir.glob("*.mgmt"):
            with contextlib.suppress(OSError), contextlib.closing(openflow.Connection(path)) as connection:
                connection.replace_flows(())
        silence.restore()
        self._silent = silence.SilentPorts()
        return devices.remove()
