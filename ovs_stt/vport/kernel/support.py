"""Gives flow ports on the kernel datapath their Geneve devices, and the helper bridge for wide keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final

from ovs_stt.engine.spec import Attachment, MetadataBacking, PortSpec
from ovs_stt.errors import Fault, FaultCode, SttError
from ovs_stt.linux import links
from ovs_stt.relay.plan import HiddenBridge, HiddenPort, Request, ShownType, Wanted
from ovs_stt.vport.datapath import DatapathSupport, UdpPorts, backing_type
from ovs_stt.vport.kernel.devices import DEVICE_PREFIX, Devices, udp_port_of
from ovs_stt.wide_keys.watcher import HELPER_BRIDGE, DesiredState, Watcher

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

_HELPER_PORT: Final = "stt_key_tun_sys"
# For how long `ovs-vsctl` may be kept waiting until wide keys work.
_SETTLE_SECONDS: Final = 2.0


class KernelSupport(DatapathSupport):
    def __init__(self, engine: Engine, rundir: Path) -> None:
        self._key_path = engine.key_path
        self._rundir = rundir
        self._devices = Devices()
        self._helper_device = self._key_path.helper
        self._watcher: Watcher | None = None
        # The connection whose switch has applied a plan, and so has made its own tunnels' devices.
        self._settled: int | None = None
        self._waits = False

    def udp_port(self, spec: PortSpec) -> int | None:
        return udp_port_of(spec.attachment.name) if isinstance(spec.attachment, MetadataBacking) else None

    def descriptors(self) -> list[int]:
        return [self._watcher.fileno()] if self._watcher else []

    def notice(self) -> None:
        if self._watcher:
            self._watcher.take_news()

    def attachments(
        self, wanted: Wanted, previous: Mapping[str, PortSpec], udp_ports: UdpPorts
    ) -> Mapping[str, Attachment | SttError]:
        chosen = self._devices.choose(wanted, previous, udp_ports)
        if chosen:
            before = udp_port_of(self._helper_device) if self._helper_device else None
            self._helper_device = f"{DEVICE_PREFIX}{udp_ports.claim(before)}"
        else:
            self._helper_device = None
        return chosen

    def shown_type(self, spec: PortSpec) -> ShownType | None:
        return None if self._waits else backing_type(spec, self.udp_port(spec) or 0)

    def hidden_bridges(self, ports: Mapping[str, PortSpec]) -> Iterable[HiddenBridge]:
        if self._helper_device and not self._waits:
            by_flow = dict.fromkeys(("remote_ip", "local_ip", "key"), "flow")
            options = {"dst_port": str(udp_port_of(self._helper_device)), **by_flow}
            port = HiddenPort(_HELPER_PORT, ShownType("geneve", tuple(options.items())), 1)
            yield HiddenBridge(HELPER_BRIDGE, "system", (port,))

    def configure(self, request: Request, ports: Mapping[str, PortSpec]) -> bool:
        """The ports work without the helper, for keys that do not need it. So nothing waits for it."""
        if request.applied:
            self._settled = request.connection
        # A NIC may offload Geneve on only one UDP port, the first to come. That should be a real tunnel's.
        self._waits = (
            self._settled != request.connection
            and any(each.type == "geneve" and not each.userspace for each in request.wanted.tunnels.values())
            and not links.index_of(self._helper_device or "")
        )
        if not self._watcher and not self._helper_device and not self._key_path.helper:
            return True
        devices: dict[str, set[str]] = {}
        for name, spec in ports.items():
            port = request.wanted.ports.get(name)
            if port and (bridge := request.wanted.bridges.get(port.bridge)):
                devices.setdefault(bridge.name, set()).add(spec.attachment.name)
        self._watcher = self._watcher or Watcher(self._key_path, self._rundir)
        self._watcher.set_desired(DesiredState(request.connection, self._helper_device, devices))
        return True

    def tidy(self, request: Request, ports: Mapping[str, PortSpec]) -> None:
        if self._watcher:
            self._watcher.wait_for_desired(_SETTLE_SECONDS)

    def faults(self) -> list[Fault]:
        fault = self._watcher and self._watcher.fault
        return [Fault(FaultCode.WIDE_KEYS, fault)] if fault else []

    def has_traces(self) -> bool:
        return bool(self._key_path.helper)

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None
