"""Chooses the Geneve device of each backing port. The switch makes one device for each UDP port."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, NamedTuple

from ovs_stt.engine.spec import FLOW, Attachment, MetadataBacking, PortSpec
from ovs_stt.errors import SttError
from ovs_stt.relay.plan import Wanted, WantedPort
from ovs_stt.vport.datapath import UdpPorts

# Followed by the UDP port.
DEVICE_PREFIX: Final = "genev_sys_"


def udp_port_of(device: str) -> int:
    return int(device.removeprefix(DEVICE_PREFIX))


class _Group(NamedTuple):
    """Ports that may share a device. A device has one bridge, since that decides the form of wide keys."""

    bridge: str
    shared: bool
    likeness: tuple[object, ...]


def _group(port: WantedPort) -> _Group:
    """OVN makes a port for each peer, and leaves the key to flows.

    Such ports share a device if they differ in nothing else that picks a receiving port. The switch and the
    engine then both pick by the peer alone, and agree even while one of them is behind.
    """
    spec = port.spec
    if spec.remote is not FLOW and spec.in_key is FLOW and spec.out_key is FLOW:
        return _Group(port.bridge, True, (spec.local, spec.dst_port, spec.ptap))
    return _Group(port.bridge, False, (spec.name,))


class Devices:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}

    def choose(
        self, wanted: Wanted, previous: Mapping[str, PortSpec], udp_ports: UdpPorts
    ) -> dict[str, Attachment | SttError]:
        """A port keeps its device where it can, since a change interrupts its traffic."""
        ports = {
            n: port for n, port in wanted.ports.items() if port.needs_backing_port and not port.userspace
        }
        chosen: dict[str, Attachment | SttError] = {}
        before, self._groups = self._groups, {}
        by_group: dict[_Group, MetadataBacking] = {}
        for name, port in ports.items():
            old = previous[name].attachment if name in previous else None
            if not isinstance(old, MetadataBacking) or udp_port_of(old.name) in wanted.tunnel_ports:
                continue
            group = _group(port) if old.shared else _Group(port.bridge, False, (name,))
            # A new daemon knows no groups, so the first port speaks for its device.
            owner = self._groups.get(old.name) or before.get(old.name, group)
            if owner == group and group.shared == old.shared:
                udp_ports.claim(udp_port_of(old.name))
                self._groups[old.name], by_group[group], chosen[name] = group, old, old
        for name in [name for name in ports if name not in chosen]:
            group = _group(ports[name])
            try:
                if group not in by_group:
                    device = f"{DEVICE_PREFIX}{udp_ports.claim()}"
                    self._groups[device] = group
                    by_group[group] = MetadataBacking(device, loop_wide_keys=True, shared=group.shared)
                chosen[name] = by_group[group]
            except SttError as error:
                chosen[name] = error
        return chosen
