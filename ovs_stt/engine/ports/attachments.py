"""Makes, finds and removes the device of each kind of port."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable
from typing import Final

from ovs_stt.engine.spec import Attachment, Device, GeneveBacking, MetadataBacking
from ovs_stt.engine.tables import internal_devices
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.port_tables import Endpoint
from ovs_stt.errors import SttError
from ovs_stt.linux import links, tc
from ovs_stt.linux.links import Link
from ovs_stt.linux.offloads import Offloads, set_offloads
from ovs_stt.linux.sockets import is_device_name
from ovs_stt.linux.view import HostView

_HIDDEN_NAME: Final = re.compile(r"stt\d+_sys")
# A metadata device must have a UDP port, though nothing passes it. These lie above the ephemeral range.
_LAST_STAND_IN_PORT: Final = 65535


def hidden_name(slot: int) -> str:
    return f"stt{slot}_sys"


def is_hidden_end(link: Link) -> bool:
    return link.kind == "veth" and bool(_HIDDEN_NAME.fullmatch(link.name))


def is_made_by_engine(attachment: Attachment) -> bool:
    return isinstance(attachment, Device) or (isinstance(attachment, MetadataBacking) and attachment.create)


def is_for_switch(attachment: Attachment) -> bool:
    return isinstance(attachment, Device) and attachment.switch_only


def tx_device_name(attachment: Attachment, slot: int) -> str:
    """The device on which the engine takes the port's frames."""
    return hidden_name(slot) if isinstance(attachment, Device) else attachment.name


def check_name(name: str) -> None:
    if not is_device_name(name):
        raise SttError(f"{name!r} cannot name a device: use 1 to 15 bytes, with no space, '/', ':' or '%'")
    if _HIDDEN_NAME.fullmatch(name):
        raise SttError(f"the engine keeps the name {name} for a device of its own: choose another")


class Attachments:
    def __init__(self, host: HostView, datapath: BpfObject) -> None:
        self._host = host
        self._netlink = host.netlink
        self._programs = datapath.programs

    def create(self, attachment: Attachment, slot: int, mtu: int) -> None:
        """Makes the device, if it is the engine's to make. The host's view is left to catch up later.

        A switch's device is connected and up at once: the programs drop its frames until it is in the
        tables. Any other stays down, since the host would speak on it.
        """
        if isinstance(attachment, Device):
            internal_devices.add_veth(self._host, hidden_name(slot), attachment.name, mtu)
            try:
                self._prepare_device(attachment, hidden_name(slot))
            except Exception:
                self.remove([hidden_name(slot)])
                raise
        elif is_made_by_engine(attachment):
            self._add_metadata_device(attachment.name, slot, mtu)

    def connect(self, attachment: Attachment, slot: int) -> None:
        """Puts the programs on the device. Repeating it does no harm."""
        link = self._host.named(tx_device_name(attachment, slot))
        if link is None:
            return
        if isinstance(attachment, Device):
            self._connect_hidden_end(attachment, link.name, link.ifindex)
            visible = self._host.links.get(link.peer or 0) if link.peer_namespace is None else None
            if attachment.switch_only and visible:
                self._guard(visible.name, visible.ifindex)
        elif isinstance(attachment, GeneveBacking):
            self._attach(link, tc.Hook.INGRESS, "stt_geneve")
        else:
            self._attach(link, tc.Hook.INGRESS, "stt_backing_in")
            self._attach(link, tc.Hook.EGRESS, "stt_backing_out")

    def bring_up(self, attachment: Attachment, endpoint: Endpoint) -> None:
        links.set_up(self._netlink, endpoint.ifindex)
        if isinstance(attachment, Device) and not endpoint.in_other_namespace:
            links.set_up(self._netlink, endpoint.visible_ifindex, arp=not attachment.switch_only)

    def observe(self, attachment: Attachment, slot: int) -> Endpoint:
        link = self._host.named(tx_device_name(attachment, slot))
        if link is None:
            return Endpoint()
        if not isinstance(attachment, Device):
            return Endpoint(link.ifindex, link.is_up)
        # The hidden end's last notification may be older than the other end's move, either way.
        visible = self._host.links.get(link.peer or 0)
        if not visible or visible.peer != link.ifindex or visible.peer_namespace is not None:
            link = links.current(self._netlink, link.ifindex) or link
            visible = self._host.links.get(link.peer or 0) if link.peer_namespace is None else None
        if visible:
            return Endpoint(link.ifindex, visible.is_up, visible.ifindex, visible.mtu, visible.mac)
        if visible := links.current(self._netlink, link.peer, link.peer_namespace):
            moved = link.peer_namespace is not None
            return Endpoint(link.ifindex, visible.is_up, 0, visible.mtu, visible.mac, moved)
        return Endpoint(link.ifindex)

    def remove(self, devices: Iterable[str]) -> None:
        links.remove(self._netlink, [index for name in devices if (index := links.index_of(name))])
        self._host.update()

    def _prepare_device(self, device: Device, hidden: str) -> None:
        links.disable_ipv6(hidden)
        set_offloads(self._netlink, device.name, Offloads.TSO)
        if device.switch_only:
            ifindex, visible = map(socket.if_nametoindex, (hidden, device.name))
            self._connect_hidden_end(device, hidden, ifindex)
            self._guard(device.name, visible)
            self.bring_up(device, Endpoint(ifindex, visible_ifindex=visible))

    def _connect_hidden_end(self, device: Device, name: str, ifindex: int) -> None:
        tc.add_qdisc(self._netlink, ifindex, internal_devices.SENDING_BLOCK, egress=False)
        set_offloads(self._netlink, name, Offloads.ALL if device.offloads else Offloads.NONE)

    def _guard(self, name: str, ifindex: int) -> None:
        links.disable_ipv6(name)
        tc.add_qdisc(self._netlink, ifindex, internal_devices.GUARD_BLOCK)

    def _attach(self, link: Link, hook: tc.Hook, program: str) -> None:
        tc.attach(self._netlink, link.ifindex, hook, program, self._programs[program])

    def _add_metadata_device(self, name: str, slot: int, mtu: int) -> None:
        try:
            links.add_metadata_device(self._netlink, name, _LAST_STAND_IN_PORT - slot, mtu)
        except OSError as error:
            raise SttError(
                f"cannot make the metadata device {name} ({error.strerror}): the kernel needs CONFIG_VXLAN"
            ) from None
