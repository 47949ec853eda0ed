"""Which ports use a device, and what the programs must know of a device that a route names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from ovs_stt.engine.ports.attachments import is_hidden_end, tx_device_name
from ovs_stt.engine.tables import internal_devices, layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import DeviceFlag
from ovs_stt.engine.tables.port_tables import Port
from ovs_stt.linux.view import HostView

# The engine's, and those of the helper bridges on both of the switch's datapaths.
_OWN_DEVICES: Final = {*internal_devices.DEVICES, "stt_key_sys", "sttbr_sys", "sttsw_sys", "sttgw_sys"}


class DeviceIndex:
    """Devices are known by ifindex, and by name too, since a backing device may not exist yet."""

    def __init__(self, host: HostView, datapath: BpfObject) -> None:
        self._host = host
        self._table = datapath["stt_devices"]
        self._published: dict[int, int] = {}
        self._users: dict[int | str, set[str]] = {}

    def users(self, devices: Iterable[int | str]) -> set[str]:
        return {name for device in devices for name in self._users.get(device, ())}

    def is_tunnel(self, ifindex: int) -> bool:
        link = self._host.links.get(ifindex)
        return ifindex in self._users or bool(link and (link.name in _OWN_DEVICES or is_hidden_end(link)))

    def replace(self, old: Port | None, new: Port | None) -> None:
        if old:
            for device in self._devices(old):
                self._users[device].remove(old.spec.name)
                if not self._users[device]:
                    del self._users[device]
        if new:
            for device in self._devices(new):
                self._users.setdefault(device, set()).add(new.spec.name)
        self.publish(
            each for port in (old, new) if port for each in self._devices(port) if isinstance(each, int)
        )

    def publish(self, ifindexes: Iterable[int]) -> None:
        for ifindex in ifindexes:
            link = self._host.links.get(ifindex)
            flags = (
                DeviceFlag.TUNNEL * self.is_tunnel(ifindex) | DeviceFlag.VETH * (link.kind == "veth")
                if link
                else 0
            )
            if not flags and ifindex in self._published:
                self._table.discard(layout.INDEX.pack(ifindex))
                del self._published[ifindex]
            elif flags != self._published.get(ifindex, 0):
                self._table.put(layout.INDEX.pack(ifindex), layout.INDEX.pack(flags))
                self._published[ifindex] = flags

    @staticmethod
    def _devices(port: Port) -> set[int | str]:
        ifindexes = filter(None, (port.endpoint.ifindex, port.endpoint.visible_ifindex))
        return {tx_device_name(port.spec.attachment, port.slot), *ifindexes}
