"""Keeps the switch's routes, neighbours, flows and ports as backing ports on its datapath need them."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from ipaddress import IPv6Network
from pathlib import Path
from typing import Final

from ovs_stt.engine.spec import FLOW, Attachment, GeneveBacking, PortSpec
from ovs_stt.errors import SttError
from ovs_stt.linux import links
from ovs_stt.linux.netlink import Notifications
from ovs_stt.ovs import openflow
from ovs_stt.relay.plan import HiddenBridge, HiddenPort, Request, ShownType, Wanted, WantedPort
from ovs_stt.vport.datapath import DatapathSupport, UdpPorts, backing_type
from ovs_stt.vport.userspace import devices, disable_ipv6
from ovs_stt.vport.userspace.devices import HELPER_BRIDGE, HELPER_MAC, HELPER_OFPORT, HELPER_PORT, HostAddress
from ovs_stt.vport.userspace.flows import guard_flows, helper_flows
from ovs_stt.vport.userspace.routes import ROUTE_MARK, SwitchControl, wanted_routes

# The switch forgets an idle neighbour after 15 minutes.
_REFRESH_INTERVAL: Final = 300.0
# The types of ports that are someone else's devices, such as a tenant's veth.
_SYSTEM_TYPES: Final = frozenset({"", "system", "afxdp", "afxdp-nonpmd"})
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Programmed:
    flows: frozenset[openflow.FlowEntry]
    # Kept while there are flows, to hear of their deletion.
    connection: openflow.Connection | None


class UserspaceSupport(DatapathSupport):
    # Without our routes, the switch would send a backing port's Geneve packets to the network.
    must_configure_first = True

    def __init__(self, rundir: Path) -> None:
        self._rundir = rundir
        self._connection: int | None = None
        # The next two are read again after an event.
        self._events: Notifications | None = None
        self._addresses: frozenset[HostAddress] | None = None
        self._host_ipv6: frozenset[IPv6Network] | None = None
        self._bridge_addresses = 0
        self._without_ipv6 = disable_ipv6.PortsWithoutIpv6()
        self._system_ports: Set[str] = frozenset()
        # By the UUID of the bridge, and the helper by its name.
        self._bridges: dict[str, _Programmed] = {}
        # Whether unmarked packets follow our routes too, as `local_ip=flow` needs.
        self._steering = False
        self._routed: tuple[bool, Set[IPv6Network]] | None = None

    def udp_port(self, spec: PortSpec) -> int | None:
        return spec.attachment.udp_port if isinstance(spec.attachment, GeneveBacking) else None

    def descriptors(self) -> list[int]:
        sources = [self._events, *(bridge.connection for bridge in self._bridges.values())]
        return [source.fileno() for source in sources if source]

    def notice(self) -> None:
        if self.next_pass and self.next_pass <= time.monotonic():
            self._routed = self.next_pass = None
        if self._events and self._events.drain() != []:
            self._addresses = self._host_ipv6 = None
        for key, bridge in list(self._bridges.items()):
            with contextlib.suppress(OSError):
                if not (bridge.connection and bridge.connection.needs_repair()):
                    continue
            _log.debug("the flows of bridge %s need repair", key)
            self._forget(key)

    def attachments(
        self, wanted: Wanted, previous: Mapping[str, PortSpec], udp_ports: UdpPorts
    ) -> Mapping[str, Attachment | SttError]:
        tunnel = min((name for name, tunnel in wanted.tunnels.items() if tunnel.userspace), default=None)

        def choose(port: WantedPort, before: PortSpec | None) -> Attachment | SttError:
            if port.spec.local is FLOW and tunnel:
                return SttError(
                    f"on the userspace datapath, local_ip=flow needs the routes that tunnel {tunnel} uses; "
                    "set a fixed local_ip, or remove that tunnel"
                )
            try:
                devices.create_link()
                return devices.backing(udp_ports.claim(self.udp_port(before) if before else None))
            except SttError as error:
                return error

        ports = {
            name: port for name, port in wanted.ports.items() if port.userspace and port.needs_backing_port
        }
        return {name: choose(port, previous.get(name)) for name, port in ports.items()}

    def shown_type(self, spec: PortSpec) -> ShownType:
        # The switch routes a packet with a chosen source only under mark 0.
        mark = 0 if spec.local is FLOW else ROUTE_MARK
        return backing_type(spec, self.udp_port(spec) or 0, egress_pkt_mark=str(mark))

    def hidden_bridges(self, ports: Mapping[str, PortSpec]) -> Iterable[HiddenBridge]:
        if ports:
            device = ShownType("system", ifindex=links.index_of(HELPER_PORT) or 0)
            yield HiddenBridge(
                HELPER_BRIDGE, "netdev", (HiddenPort(HELPER_PORT, device, HELPER_OFPORT),), HELPER_MAC
            )

    def configure(self, request: Request, ports: Mapping[str, PortSpec], blocked: Set[int]) -> bool:
        if not ports or request.connection != self._connection:
            self.close()
            self._connection = request.connection
        if not ports:
            return True
        self._events = self._events or devices.host_events()
        bridges = {uuid: bridge for uuid, bridge in request.wanted.bridges.items() if bridge.userspace}
        addresses = self._host_addresses(request)
        unmarked = {self.udp_port(spec) or 0 for spec in ports.values() if spec.local is FLOW}
        self._steering |= bool(unmarked)
        for key in self._bridges.keys() - {HELPER_BRIDGE, *bridges}:
            self._forget(key)
        for uuid, bridge in bridges.items():
            flows = guard_flows(bridge.interfaces.keys(), addresses, blocked, unmarked)
            # A bridge that is still to be made gets its flows when the switch confirms.
            with contextlib.suppress(FileNotFoundError, ConnectionError):
                self._program(uuid, bridge.name, flows)
        try:
            self._program(HELPER_BRIDGE, HELPER_BRIDGE, helper_flows(addresses))
        except (FileNotFoundError, ConnectionError):
            return False
        self._route(request.switch_pid)
        return True

    def tidy(self, request: Request, ports: Mapping[str, PortSpec]) -> None:
        if not ports:
            self._steering = False
            self.remove(request.switch_pid)
        elif self._steering and not any(spec.local is FLOW for spec in ports.values()):
            self._steering = False
            self._route(request.switch_pid)

    def _host_addresses(self, request: Request) -> frozenset[HostAddress]:
        """Those that are left with IPv6 off on tenants' links, and without the helper bridge's."""
        ports = {
            name
            for bridge in request.wanted.bridges.values()
            for name, kind in bridge.interfaces.items()
            if kind in _SYSTEM_TYPES
        }
        if self._addresses is None or ports != self._system_ports:
            found = devices.host_addresses()
            own = {host for host in found if host.device == HELPER_BRIDGE}
            if self._routed and len(own) < self._bridge_addresses:
                _log.warning("%s has lost an address that flow ports need; restoring it", HELPER_BRIDGE)
                self._routed = None
            self._addresses, self._system_ports = self._without_ipv6.disable(ports, found - own), ports
        if request.applied:
            self._without_ipv6.release()
        return self._addresses

    def _program(self, key: str, name: str, flows: frozenset[openflow.FlowEntry]) -> None:
        if key in self._bridges and self._bridges[key].flows == flows:
            return
        self._forget(key)
        _log.debug("giving bridge %s %d flows", name, len(flows))
        connection = openflow.Connection(self._rundir / f"{name}.mgmt", wants_packets=key == HELPER_BRIDGE)
        try:
            connection.replace_flows(flows)
        except OSError:
            connection.close()
            raise
        if not flows:
            connection.close()
        self._bridges[key] = _Programmed(flows, connection if flows else None)

    def _route(self, pid: int) -> None:
        if self._steering and self._host_ipv6 is None:
            self._host_ipv6 = devices.host_ipv6_prefixes()
        goal = (self._steering, self._host_ipv6 if self._steering and self._host_ipv6 else frozenset())
        if goal == self._routed:
            return
        self._routed = self.next_pass = None
        has_ipv6 = devices.address_bridge()
        self._bridge_addresses = 1 + has_ipv6
        with contextlib.closing(SwitchControl(self._rundir, pid)) as control:
            control.set_gateways()
            control.set_routes(wanted_routes(has_ipv6, *goal))
            control.prefer_main_table(self._steering)
        self._routed, self.next_pass = goal, time.monotonic() + _REFRESH_INTERVAL

    def _forget(self, key: str) -> None:
        bridge = self._bridges.pop(key, None)
        if bridge and bridge.connection:
            bridge.connection.close()
        if key == HELPER_BRIDGE:
            self._routed = self.next_pass = None

    def has_traces(self) -> bool:
        return devices.any_exists()

    def close(self) -> None:
        for key in list(self._bridges):
            self._forget(key)
        if self._events:
            self._events.close()
        self._events = self._addresses = self._host_ipv6 = None

    def remove(self, pid: int = 0) -> list[str]:
        """Takes everything out of the switch, if one runs, and off the host."""
        self.close()
        if not devices.any_exists():
            return []
        with contextlib.suppress(SttError), contextlib.closing(SwitchControl(self._rundir, pid)) as control:
            control.set_routes(frozenset())
            control.prefer_main_table(False)
        for path in self._rundir.glob("*.mgmt"):
            with contextlib.suppress(OSError), contextlib.closing(openflow.Connection(path)) as connection:
                connection.replace_flows(())
        disable_ipv6.restore()
        self._without_ipv6 = disable_ipv6.PortsWithoutIpv6()
        return [f"device {name}" for name in devices.remove()]
