"""Turns what the database wants into the engine's ports, and those into what the switch may be shown.

Each pass starts from the latest request and does whatever is not yet so. It blocks, so the adapter runs it in
a worker thread. Keeping the ports alive and retrying refused ones is the engine's job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final

from ovs_stt.engine.spec import FLOW, Attachment, Device, PortSpec
from ovs_stt.errors import Fault, FaultCode, SttError
from ovs_stt.linux import links
from ovs_stt.linux.nftables import UdpBlock
from ovs_stt.relay.options import OWNER
from ovs_stt.relay.plan import Answer, HiddenBridge, Plan, PlannedPort, Request, ShownType, Wanted
from ovs_stt.vport.datapath import DatapathSupport, UdpPorts
from ovs_stt.vport.kernel.support import KernelSupport
from ovs_stt.vport.userspace.support import UserspaceSupport

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

_RETRY_INTERVAL: Final = 2.0
_log = logging.getLogger(__name__)


def _about(name: str, problem: object) -> str:
    return str(problem) if str(problem).startswith(f"{name}: ") else f"{name}: {problem}"


class Planner:
    def __init__(self, engine: Engine, rundir: Path) -> None:
        self._engine = engine
        self._block = UdpBlock()
        self._udp_ports = UdpPorts()
        self._userspace = UserspaceSupport(engine, rundir)
        self._datapaths: tuple[DatapathSupport, ...] = KernelSupport(engine, rundir), self._userspace
        # What the engine was last asked for, and whether it has taken that in. At first, the adopted ports.
        self._specs = self._live_ports()
        self._engine_has_specs = False
        # These two are kept until the engine has news, so that one more port costs no look at the others.
        self._ifindexes: dict[str, int] = {}
        self._status_by_path: dict[tuple[object, ...], dict[str, str]] = {}
        self._failures: list[str] = []
        self._retry_time: float | None = 0.0
        self.answer = Answer(0, Plan())
        self.answer = Answer(0, self._adopted_plan())

    def descriptors(self) -> list[int]:
        """A pass is due when one of these is readable, and at `next_pass`."""
        own = [descriptor for descriptor in [self._block.fileno()] if descriptor is not None]
        return own + [descriptor for datapath in self._datapaths for descriptor in datapath.descriptors()]

    @property
    def next_pass(self) -> float | None:
        times = self._retry_time, *(datapath.next_pass for datapath in self._datapaths)
        return min((when for when in times if when is not None), default=None)

    def close(self) -> None:
        """Ports, backing ports and their block all stay."""
        for datapath in self._datapaths:
            datapath.close()
        self._block.close()

    def run_pass(self, request: Request | None, engine_changed: bool) -> Answer:
        """There is no request while no switch is connected."""
        before, self._failures = self.answer, []
        if engine_changed:
            self._ifindexes, self._status_by_path = {}, {}
        with self._attempt():
            self._block.repair()
            # Someone may have flushed the block while no daemon ran.
            self._block.block(self._block.ports | self._backing_udp_ports(self._specs))
        for datapath in self._datapaths:
            with self._attempt():
                datapath.notice()
        if request:
            with self._attempt():
                self._serve(request)
        faults = [Fault(FaultCode.PORTS, failure) for failure in self._failures]
        faults += (fault for datapath in self._datapaths for fault in datapath.faults())
        serial = request.serial if request else 0
        self.answer = dataclasses.replace(self.answer, serial=serial, faults=tuple(dict.fromkeys(faults)))
        self._retry_time = time.monotonic() + _RETRY_INTERVAL if self._failures else None
        _log_changes(before, self.answer)
        return self.answer

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """A failure is noted, and costs only the rest of the block."""
        try:
            yield
        except (SttError, OSError) as error:
            self._failures.append(str(error))
        except Exception as error:
            self._failures.append(f"internal error ({error!r}); see the log of `ovs-stt run`")
            if Fault(FaultCode.PORTS, self._failures[-1]) not in self.answer.faults:
                _log.exception("a pass over the ports failed")

    def _serve(self, request: Request) -> None:
        errors: dict[str, str] = {}
        confirms = request.applied is not None and request.serial != self.answer.serial
        with self._attempt():
            # The switch may just have let go of a refused port's name.
            retry = confirms and bool(self.answer.plan.errors)
            self._apply(self._choose_specs(request.wanted, errors), errors, retry)
            if confirms:
                # The switch has made its Geneve devices, and `ovs-vsctl` waits until the engine has them.
                self._engine.sync()
        live = self._live_ports()
        ports = self._plan_ports(request, live, errors)
        hidden = self._hidden_bridges(live)
        if (applied := request.applied) and (applied.ports, applied.hidden_bridges) == (ports, hidden):
            with self._attempt():
                for datapath in self._datapaths:
                    datapath.tidy(request, self._backed_by(datapath, live))
                if self._engine_has_specs:
                    self._block.block(self._udp_ports.claimed)
        unfinished = errors or hidden or self._block.ports or any(p.has_traces() for p in self._datapaths)
        receiving = self._userspace.receiving(self._backed_by(self._userspace, live))
        plan = Plan(ports, errors, hidden)
        self.answer = Answer(request.serial, plan, self._statuses(live), bool(unfinished), (), receiving)

    def _choose_specs(self, wanted: Wanted, errors: dict[str, str]) -> dict[str, PortSpec]:
        self._udp_ports.begin_pass(wanted.tunnel_ports, self._block.ports)
        backing: dict[str, Attachment | SttError] = {}
        had_specs, self._engine_has_specs = self._engine_has_specs, False
        for datapath in self._datapaths:
            backing |= datapath.attachments(wanted, self._specs, self._udp_ports)
        try:
            self._block.block(self._block.ports | self._udp_ports.claimed)
        except SttError as error:
            self._failures.append(str(error))
            unsafe = backing.keys() - self._specs.keys() if self._block.ports else backing.keys()
            backing |= dict.fromkeys(unsafe, error)
        specs = {}
        for name, port in wanted.ports.items():
            offloads = wanted.userspace_tso or not port.userspace
            device = Device(name, offloads, switch_only=True, two_tags=wanted.two_tags)
            attachment = backing[name] if port.needs_backing_port else device
            if isinstance(attachment, SttError):
                errors[name] = _about(name, attachment)
            else:
                specs[name] = dataclasses.replace(port.spec, attachment=attachment)
        self._engine_has_specs = had_specs and specs == self._specs
        return specs

    def _apply(self, specs: dict[str, PortSpec], errors: dict[str, str], retry: bool) -> None:
        if self._engine_has_specs and not retry:
            refusals = self._engine.refusals(OWNER)
        else:
            self._specs = specs
            refusals = self._engine.apply(OWNER, list(specs.values()))
            self._engine_has_specs = True
        errors.update({name: _about(name, error) for name, error in refusals.items()})

    def _live_ports(self) -> dict[str, PortSpec]:
        return {name: spec for name, spec in self._engine.ports().items() if spec.owner == OWNER}

    def _backed_by(self, datapath: DatapathSupport, specs: Mapping[str, PortSpec]) -> dict[str, PortSpec]:
        return {name: spec for name, spec in specs.items() if datapath.udp_port(spec)}

    def _backing_udp_ports(self, specs: Mapping[str, PortSpec]) -> set[int]:
        return {port for path in self._datapaths for spec in specs.values() if (port := path.udp_port(spec))}

    def _hidden_bridges(self, live: Mapping[str, PortSpec]) -> frozenset[HiddenBridge]:
        return frozenset(
            bridge for path in self._datapaths for bridge in path.hidden_bridges(self._backed_by(path, live))
        )

    def _adopted_plan(self) -> Plan:
        """Keeps the switch's ports in place even if the first pass is late."""
        shown: dict[str, ShownType] = self._show_devices(self._specs)
        for datapath in self._datapaths:
            if not datapath.must_configure_first:
                shown |= _show_backing_ports(datapath, self._backed_by(datapath, self._specs))
        ports = {name: PlannedPort(_source(spec), shown.get(name)) for name, spec in self._specs.items()}
        return Plan(ports, {}, self._hidden_bridges(self._specs))

    def _plan_ports(
        self, request: Request, live: Mapping[str, PortSpec], errors: dict[str, str]
    ) -> dict[str, PlannedPort]:
        """Afterwards every wanted port has the wanted options in the engine, or an error."""
        ports, wanted = {}, request.wanted.ports
        shown = self._show_devices(live)
        engine_failure = self._failures[-1] if self._failures else "its device has gone"
        for datapath in self._datapaths:
            shown |= self._configure(datapath, request, self._backed_by(datapath, live), errors)
        for name, spec in live.items():
            is_current = self._engine_has_specs and name in wanted
            ports[name] = PlannedPort(wanted[name].spec if is_current else _source(spec), shown.get(name))
        if not self._engine_has_specs:
            for name, port in wanted.items():
                if name not in ports or ports[name].source != port.spec:
                    errors.setdefault(name, _about(name, engine_failure))
        return ports

    def _show_devices(self, live: Mapping[str, PortSpec]) -> dict[str, ShownType]:
        known, self._ifindexes = self._ifindexes, {}
        for name, spec in live.items():
            if isinstance(spec.attachment, Device):
                self._ifindexes[name] = known.get(name) or links.index_of(name) or self._last_ifindex(name)
        return {name: ShownType("system", ifindex=ifindex) for name, ifindex in self._ifindexes.items()}

    def _last_ifindex(self, name: str) -> int:
        """A device that is missing is about to be made again, and the engine then has news."""
        port = self.answer.plan.ports.get(name)
        return port.shown.ifindex if port and port.shown else 0

    def _configure(
        self, datapath: DatapathSupport, request: Request, ports: dict[str, PortSpec], errors: dict[str, str]
    ) -> dict[str, ShownType]:
        """Returns the backing ports that the switch may be shown."""
        ready, failures = False, len(self._failures)
        with self._attempt():
            ready = datapath.configure(request, ports)
            hidden = set(datapath.hidden_bridges(ports))
            # At any other time, the switch is more likely to be stopping.
            was_faulty = any(fault.code is FaultCode.PORTS for fault in self.answer.faults)
            overdue = request.serial != self.answer.serial or was_faulty
            if (
                not ready
                and overdue
                and request.applied
                and hidden
                and hidden <= request.applied.hidden_bridges
            ):
                names = " and ".join(sorted(bridge.name for bridge in hidden))
                raise SttError(f"ovs-vswitchd has not made the helper bridge {names}; see its log")
        shown = _show_backing_ports(datapath, ports)
        if not datapath.must_configure_first:
            return shown
        safe = {}
        for name, new in shown.items():
            old = port.shown if (port := self.answer.plan.ports.get(name)) else None
            # Ports that work already are left to work while we try again.
            if ready or (old and old == new and old.connection == request.connection):
                safe[name] = dataclasses.replace(new, connection=request.connection)
            elif len(self._failures) > failures:
                errors[name] = _about(name, self._failures[-1])
        return safe

    def _statuses(self, live: Mapping[str, PortSpec]) -> dict[str, dict[str, str]]:
        """The `status` column of each port with a fixed peer."""
        # The engine has no news of a path that no port uses, so what we knew of one must not be kept.
        known, self._status_by_path = self._status_by_path, {}
        statuses = {}
        for name, spec in live.items():
            if spec.remote is not FLOW:
                key = (spec.remote, spec.local, spec.mark, spec.dst_port)
                if key not in known:
                    known[key] = self._status(name)
                statuses[name] = self._status_by_path[key] = known[key]
        return statuses

    def _status(self, name: str) -> dict[str, str]:
        path = self._engine.port_status(name).path
        if not (path and path.device):
            return {}
        carrier = "up" if path.carrier_up else "down"
        return {"tunnel_egress_iface": path.device, "tunnel_egress_iface_carrier": carrier}


def _show_backing_ports(datapath: DatapathSupport, ports: Mapping[str, PortSpec]) -> dict[str, ShownType]:
    return {name: shown for name, spec in ports.items() if (shown := datapath.shown_type(spec))}


def _source(spec: PortSpec) -> PortSpec:
    return dataclasses.replace(spec, attachment=Device(spec.name))


def _log_changes(before: Answer, after: Answer) -> None:
    old, new = before.plan, after.plan
    for name, port in new.ports.items():
        previous = old.ports.get(name)
        if port.shown and port != previous:
            change = "changed" if previous and previous.shown else "ready"
            udp_port = port.shown.udp_port
            seen_as = f"a Geneve port on UDP {udp_port}" if udp_port else "a system port"
            _log.info("port %s is %s; ovs-vswitchd sees %s", name, change, seen_as)
            _log.debug("port %s is shown as %s", name, port.shown)
    for name in old.ports.keys() - new.ports.keys() - new.errors.keys():
        _log.info("port %s is removed", name)
    for _, error in new.errors.items() - old.errors.items():
        _log.warning("refused port %s", error)
    for fault in set(after.faults) - set(before.faults):
        _log.error("%s", fault.message)
    for fault in set(before.faults) - set(after.faults):
        _log.info("no longer a fault: %s", fault.message)
