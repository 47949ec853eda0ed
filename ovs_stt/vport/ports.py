"""Makes the engine's ports match the wanted ones, and chooses how each attaches to the switch."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import logging
import secrets
import socket
from collections.abc import Callable, Collection, Iterator, Set
from typing import TYPE_CHECKING, Final

from ovs_stt.engine.spec import FLOW, Attachment, Device, GeneveCarrier, MetadataCarrier, PortSpec
from ovs_stt.errors import SttError
from ovs_stt.vport.disguise import HELPER_PORT, KERNEL_CARRIER_PREFIX, carrier_port
from ovs_stt.vport.firewall import Firewall
from ovs_stt.vport.options import OWNER
from ovs_stt.vport.plan import Wanted, WantedPort, needs_carrier
from ovs_stt.vport.userspace import devices

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

# Above the ports that Linux hands out to clients.
CARRIER_PORTS: Final = range(61440, 65536)

# Between batches the engine is free for others, and the relay sees that we are not stuck.
_BATCH: Final = 50
_log = logging.getLogger(__name__)


def _batches(names: list[str]) -> Iterator[list[str]]:
    return (names[start : start + _BATCH] for start in range(0, len(names), _BATCH))


def _is_free(udp_port: int) -> bool:
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind(("", udp_port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
    return True


def _explain(name: str, error: Exception) -> str:
    if not isinstance(error, SttError):
        _log.error("the engine failed on port %s", name, exc_info=error)
        return f"{name}: the STT engine failed ({error!r}); see the log of `ovs-stt run`"
    return str(error) if str(error).startswith(f"{name}: ") else f"{name}: {error}"


class Ports:
    def __init__(
        self,
        engine: Engine,
        firewall: Firewall,
        on_progress: Callable[[], None],
        on_prepared: Callable[[frozenset[str]], None],
    ) -> None:
        self._engine = engine
        self._firewall = firewall
        self._on_progress = on_progress
        self._on_prepared = on_prepared
        self.active = {name: spec for name, spec in engine.ports().items() if spec.owner == OWNER}
        self.sources = {
            name: dataclasses.replace(spec, attachment=Device(name)) for name, spec in self.active.items()
        }
        self.errors: dict[str, str] = {}
        # What each active port was last made from. An adopted port is not in here.
        self._done: dict[str, tuple[WantedPort, bool]] = {}
        # Going round keeps a number out of use for long after its port has gone.
        self._candidates = itertools.cycle(CARRIER_PORTS)
        # Of the devices of ours that the switch opens, by name.
        self.device_indexes: dict[str, int] = {}
        self.check_devices()

    def carrier_ports(self) -> set[int]:
        return {port for spec in self.active.values() if (port := carrier_port(spec))}

    def check_devices(self) -> bool:
        """Notes devices that were made anew. Returns whether one is missing, for `reconcile` to make."""
        self.device_indexes = {}
        missing = [name for name, spec in self.active.items() if not self._note_device(spec)]
        for name in missing:
            self._done.pop(name, None)
        return bool(missing)

    def _note_device(self, spec: PortSpec) -> bool:
        if isinstance(spec.attachment, MetadataCarrier):
            return True
        name = spec.name if isinstance(spec.attachment, Device) else HELPER_PORT
        try:
            self.device_indexes[name] = socket.if_nametoindex(name)
        except OSError:
            return False
        return True

    def reconcile(self, wanted: Wanted) -> None:
        """Afterwards every wanted port is in `active` or in `errors`, never in both."""
        previous_errors, self.errors = self.errors, {}
        # Removals first: they may free a name or a match for another port.
        self._remove(self.active.keys() - wanted.ports.keys())
        specs = self._changed_specs(wanted)
        self._prepare_carriers(specs)
        self._remove(self.errors.keys() & self.active.keys())
        failed = self._set_devices_first(specs, wanted)
        if failed.keys() & self.active.keys():
            self._step_aside(failed.keys() & self.active.keys())
            failed = self._set({name: specs[name] for name in failed}, wanted)
        self.errors |= failed
        # A port must not go on under options that its row no longer has.
        self._remove(failed.keys() & self.active.keys())
        for name, error in self.errors.items():
            if previous_errors.get(name) != error:
                _log.warning("%s", error)

    def _changed_specs(self, wanted: Wanted) -> dict[str, PortSpec]:
        specs = {}
        taken = self._firewall.ports | self.carrier_ports() | wanted.tunnel_ports
        for name, port in wanted.ports.items():
            try:
                if port.userspace and port.spec.local is FLOW and wanted.userspace_tunnels:
                    raise SttError(
                        "on the userspace datapath, local_ip=flow needs the routes that tunnel "
                        f"{min(wanted.userspace_tunnels)} uses; set a fixed local_ip, or remove that tunnel"
                    )
                kept = carrier_port(self.active[name]) if name in self.active else None
                if kept in wanted.tunnel_ports:
                    kept = None
                elif self._done.get(name) == (port, wanted.userspace_tso):
                    continue
                attachment = self._attachment(port, wanted.userspace_tso, kept, taken)
                specs[name] = dataclasses.replace(port.spec, attachment=attachment)
            except SttError as error:
                self.errors[name] = _explain(name, error)
        return specs

    def _attachment(self, port: WantedPort, tso: bool, kept: int | None, taken: Set[int]) -> Attachment:
        if not needs_carrier(port.spec):
            return Device(port.spec.name, offloads=tso or not port.userspace, switch_only=True)
        fresh = (n for n in itertools.islice(self._candidates, len(CARRIER_PORTS)) if n not in taken)
        udp_port = kept or next(filter(_is_free, fresh), None)
        if udp_port is None:
            raise SttError(f"no UDP port from {CARRIER_PORTS[0]} up is free for the port's carrier")
        if port.userspace:
            return devices.carrier(udp_port)
        return MetadataCarrier(f"{KERNEL_CARRIER_PREFIX}{udp_port}", loop_wide_keys=True)

    def _prepare_carriers(self, specs: dict[str, PortSpec]) -> None:
        """Moves the ports whose carriers cannot be made safe from `specs` to `errors`."""
        carriers = {name: port for name, spec in specs.items() if (port := carrier_port(spec))}
        try:
            if carriers:
                self._firewall.block(self._firewall.ports | set(carriers.values()))
            if any(isinstance(spec.attachment, GeneveCarrier) for spec in specs.values()):
                devices.create_link()
        except SttError as error:
            for name in carriers:
                del specs[name]
                self.errors[name] = _explain(name, error)

    def _set_devices_first(self, specs: dict[str, PortSpec], wanted: Wanted) -> dict[str, str]:
        """The switch takes long to add many devices, and can do so while the engine writes its tables."""
        new = sorted(specs.keys() - self.active.keys())
        if len(new) <= _BATCH:
            return self._set(specs, wanted)
        try:
            prepared = self._engine.prepare_ports([specs[name] for name in new], self._on_progress)
            self._on_prepared(frozenset(prepared))
            return self._set(specs, wanted)
        finally:
            self._engine.drop_prepared()

    def _set(self, specs: dict[str, PortSpec], wanted: Wanted) -> dict[str, str]:
        failed = {}
        # Live ports first, so that in a clash with a new row it is the new one that fails.
        names = sorted(specs, key=lambda name: (name not in self.active, name))
        for batch in _batches(names):
            errors: dict[str, Exception]
            try:
                errors = dict(self._engine.set_ports([specs[name] for name in batch]))
            except Exception as error:
                errors = dict.fromkeys(batch, error)
            for name in batch:
                if name in errors:
                    failed[name] = _explain(name, errors[name])
                else:
                    self.active[name], self.sources[name] = specs[name], wanted.ports[name].spec
                    self._done[name] = (wanted.ports[name], wanted.userspace_tso)
                    self.device_indexes.pop(name, None)
                    self._note_device(specs[name])
            self._on_progress()
        return failed

    def _step_aside(self, names: Collection[str]) -> None:
        """Frees these ports' old matches, as when two swap keys, without taking their devices away."""
        parked = [dataclasses.replace(self.active[name], in_key=secrets.randbits(64)) for name in names]
        try:
            self._engine.set_ports(parked)
        except Exception:
            _log.exception("the engine failed on ports %s", ", ".join(names))

    def _remove(self, names: Collection[str]) -> None:
        for batch in _batches(sorted(names)):
            self._engine.remove_ports(batch)
            for name in batch:
                del self.active[name], self.sources[name]
                self._done.pop(name, None)
                self.device_indexes.pop(name, None)
            if not any(isinstance(spec.attachment, GeneveCarrier) for spec in self.active.values()):
                self.device_indexes.pop(HELPER_PORT, None)
            self._on_progress()
