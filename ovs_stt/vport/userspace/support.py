"""Keeps the switch's routes, neighbours, flows and ports as backing ports on its datapath need them."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Set
from ipaddress import IPv6Network
from pathlib import Path
from typing import TYPE_CHECKING, Final

from ovs_stt.engine.spec import FLOW, Attachment, GeneveBacking, PortSpec
from ovs_stt.errors import Fault, FaultCode, SttError
from ovs_stt.linux import links
from ovs_stt.linux.netlink import Notifications
from ovs_stt.ovs import openflow
from ovs_stt.ovs.kept_flows import KeptFlows
from ovs_stt.relay.plan import HiddenBridge, HiddenPort, Request, ShownType, Wanted, WantedPort
from ovs_stt.relay.receive_flows import ReceiveFlows, Receiving, receiver_name
from ovs_stt.vport.datapath import BACKING_UDP_PORTS, DatapathSupport, UdpPorts, backing_type
from ovs_stt.vport.userspace import devices, flows
from ovs_stt.vport.userspace.cut_keys import CutKeyWatch
from ovs_stt.vport.userspace.devices import HELPER_BRIDGE, HELPER_MAC, HELPER_OFPORT, HELPER_PORT
from ovs_stt.vport.userspace.routes import NEIGHBOURS, ROUTE_MARK, UNROUTED_MARK, SwitchControl, wanted_routes

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

# The switch forgets an idle neighbour after 15 minutes.
_REFRESH_INTERVAL: Final = 300.0
# No Geneve packet has this key.
_UNMATCHED_KEY: Final = hex((1 << 64) - 1)
_LAST_OFPORT: Final = 0xFEFF
_log = logging.getLogger(__name__)


def _is_outdated(spec: PortSpec | None) -> bool:
    """True for a port that version 0.1.0 made, until it has been moved to the secret address."""
    return spec is not None and isinstance(spec.attachment, GeneveBacking) and not spec.attachment.ipv6_only


class UserspaceSupport(DatapathSupport):
    # Without our routes, the switch would send a backing port's Geneve packets to the network.
    must_configure_first = True

    def __init__(self, engine: Engine, rundir: Path) -> None:
        self._engine = engine
        self._rundir = rundir
        self._secret = devices.find_secret()
        self._connection: int | None = None
        self._events: Notifications | None = None
        self._host_changed = False
        self._host_ipv6: frozenset[IPv6Network] | None = None
        self._helper: KeptFlows | None = None
        self._receive_flows = ReceiveFlows(rundir)
        self._cut_keys = CutKeyWatch(rundir)
        # The bridge of each port that has all its flows.
        self._served: dict[str, str] = {}
        # True from the sight of an outdated port until the switch has applied its new form.
        self._upgrading = False
        self._is_swept = False
        # Whether unmarked packets follow our routes too, as `local_ip=flow` needs.
        self._steering = False
        self._routed: tuple[bool, Set[IPv6Network]] | None = None

    def udp_port(self, spec: PortSpec) -> int | None:
        return spec.attachment.udp_port if isinstance(spec.attachment, GeneveBacking) else None

    def descriptors(self) -> list[int]:
        own = [source.fileno() for source in (self._events, self._helper) if source]
        return [*own, *self._receive_flows.descriptors(), *self._cut_keys.descriptors()]

    def notice(self) -> None:
        if self.next_pass and self.next_pass <= time.monotonic():
            self._routed = self.next_pass = None
        if self._events and self._events.drain() != []:
            self._host_changed, self._host_ipv6 = True, None
        if self._helper and not self._helper.notice():
            self._forget_helper()
        self._receive_flows.notice()
        self._cut_keys.notice()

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
                udp_port = udp_ports.claim(self.udp_port(before) if before else None)
                # An outdated port changes once the flows for its new form are there, and so loses nothing.
                waits = _is_outdated(before) and port.spec.name not in self._served
                return devices.backing(udp_port, ipv6_only=not waits)
            except SttError as error:
                return error

        ports = {
            name: port for name, port in wanted.ports.items() if port.userspace and port.needs_backing_port
        }
        return {name: choose(port, previous.get(name)) for name, port in ports.items()}

    def shown_type(self, spec: PortSpec) -> ShownType:
        # The switch routes a packet with a chosen source only under mark 0.
        mark = 0 if spec.local is FLOW else ROUTE_MARK
        udp_port, options = self.udp_port(spec) or 0, {"egress_pkt_mark": str(mark)}
        if not _is_outdated(spec):
            peer = str(flows.secret_peer(self._secret))
            options |= {"in_key": _UNMATCHED_KEY} if spec.remote is FLOW else {"remote_ip": peer}
        shown = backing_type(spec, udp_port, **options)
        if spec.remote is not FLOW:
            return shown
        receiver = backing_type(
            dataclasses.replace(spec, ptap=False),
            udp_port,
            local_ip=str(self._secret),
            # A flood includes this port, which must send nothing.
            egress_pkt_mark=str(UNROUTED_MARK),
        )
        # Far above the numbers that the switch hands out, so that those stay as they were.
        ofport = _LAST_OFPORT - (BACKING_UDP_PORTS[-1] - udp_port)
        return dataclasses.replace(shown, receiver=HiddenPort(receiver_name(udp_port), receiver, ofport))

    def receiving(self, ports: Mapping[str, PortSpec]) -> Receiving:
        ends = {
            name: (self.udp_port(spec) or 0, None if spec.remote is FLOW else str(spec.remote))
            for name, spec in ports.items()
        }
        return Receiving(str(self._secret), ends, NEIGHBOURS)

    def hidden_bridges(self, ports: Mapping[str, PortSpec]) -> Iterable[HiddenBridge]:
        if ports:
            device = ShownType("system", ifindex=links.index_of(HELPER_PORT) or 0)
            yield HiddenBridge(
                HELPER_BRIDGE, "netdev", (HiddenPort(HELPER_PORT, device, HELPER_OFPORT),), HELPER_MAC
            )

    def configure(self, request: Request, ports: Mapping[str, PortSpec]) -> bool:
        if not ports or request.connection != self._connection:
            self.close()
            self._connection = request.connection
        if not ports:
            self._cut_keys.found.clear()
            self._engine.refuse_keys(set())
            return True
        self._events = self._events or devices.host_events()
        self._upgrading |= any(map(_is_outdated, ports.values()))
        self._steering |= any(spec.local is FLOW for spec in ports.values())
        try:
            self._helper = self._helper or KeptFlows(self._rundir, HELPER_BRIDGE, wants_packets=True)
        except (FileNotFoundError, ConnectionError):
            return False
        if self._host_changed and self._routed and not devices.has_addresses(self._secret):
            _log.warning("%s has lost an address that flow ports need; restoring it", HELPER_BRIDGE)
            self._routed = None
        self._host_changed = False
        self._route(request.switch_pid)
        self._put_flows(request, ports)
        self._refuse_cut_keys(request, ports)
        return True

    def tidy(self, request: Request, ports: Mapping[str, PortSpec]) -> None:
        if not ports:
            self._steering = self._upgrading = False
            remove(self._rundir, request.switch_pid)
            return
        if self._steering and not any(spec.local is FLOW for spec in ports.values()):
            self._steering = False
            self._route(request.switch_pid)
        if self._helper and not self._is_swept and not any(map(_is_outdated, ports.values())):
            # Version 0.1.0 guarded its ports with flows on every bridge, and by turning IPv6 off.
            self._upgrading = False
            self._put_flows(request, ports)
            names = {bridge.name for bridge in request.wanted.bridges.values() if bridge.userspace}
            _remove_flows(self._rundir / f"{name}.mgmt" for name in names.difference(self._served.values()))
            devices.restore_ipv6()
            self._is_swept = True

    def faults(self) -> Iterator[Fault]:
        for bridge, found in self._cut_keys.found.items():
            if found:
                flow, key, remainder = found[0]
                harm = "frames may go out under another tenant's key"
                if remainder is not None:
                    harm = f"its flow ports send nothing under key {remainder:#x}"
                yield Fault(
                    FaultCode.WIDE_TUN_ID,
                    f"a flow of bridge {bridge} sets tun_id {key:#x}, which the userspace datapath cuts to "
                    f"24 bits, so {harm}; use the wide-key option in `{flow}`"
                    + (f", and in {len(found) - 1} more" if found[1:] else ""),
                )

    def _put_flows(self, request: Request, ports: Mapping[str, PortSpec]) -> None:
        """The helper passes a port's frames only once the port's own bridge is ready for them."""
        assert self._helper
        receiving, helper_flows = self.receiving(ports), set(flows.SENDING)
        served = self._receive_flows.keep(receiving, request.switch_pid, keep_others=self._upgrading)
        for udp_port, peer in (receiving.ports[name] for name in served):
            helper_flows.update(flows.receiving(self._secret, udp_port, peer is not None, self._upgrading))
        self._helper.put(helper_flows, keep_others=self._upgrading)
        self._served = served
        if any(_is_outdated(ports[name]) for name in served):
            # It changes in the next pass.
            self.next_pass = time.monotonic()

    def _refuse_cut_keys(self, request: Request, ports: Mapping[str, PortSpec]) -> None:
        keyed = {name: bridge for name, bridge in self._served.items() if ports[name].out_key is FLOW}
        self._cut_keys.look(set(keyed.values()), request.switch_pid)
        self._engine.refuse_keys(
            {
                (self.udp_port(ports[name]) or 0, found.remainder)
                for name, bridge in keyed.items()
                for found in self._cut_keys.found.get(bridge, ())
                if found.remainder is not None
            }
        )

    def _route(self, pid: int) -> None:
        if self._steering and self._host_ipv6 is None:
            self._host_ipv6 = devices.host_ipv6_prefixes()
        goal = (self._steering, self._host_ipv6 if self._steering and self._host_ipv6 else frozenset())
        if goal == self._routed:
            return
        self._routed = self.next_pass = None
        devices.address_bridge(self._secret)
        with contextlib.closing(SwitchControl(self._rundir, pid)) as control:
            control.set_gateways()
            control.set_routes(wanted_routes(*goal))
            control.prefer_main_table(self._steering)
        self._routed, self.next_pass = goal, time.monotonic() + _REFRESH_INTERVAL

    def _forget_helper(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper = self._routed = self.next_pass = None

    def has_traces(self) -> bool:
        return devices.any_exists()

    def close(self) -> None:
        self._forget_helper()
        self._receive_flows.close()
        self._cut_keys.close()
        if self._events:
            self._events.close()
        self._events = self._host_ipv6 = None
        self._served = {}


def _remove_flows(sockets: Iterable[Path]) -> None:
    for path in sockets:
        with contextlib.suppress(OSError), contextlib.closing(openflow.Connection(path)) as connection:
            connection.replace_flows(())


def remove(rundir: Path, switch_pid: int = 0) -> list[str]:
    """Takes everything out of the switch, if one runs, and off the host. Returns what it removed."""
    if not devices.any_exists():
        return []
    with contextlib.suppress(SttError), contextlib.closing(SwitchControl(rundir, switch_pid)) as control:
        control.set_routes(frozenset())
        control.prefer_main_table(False)
    _remove_flows(rundir.glob("*.mgmt"))
    devices.restore_ipv6()
    return [f"device {name}" for name in devices.remove()]
