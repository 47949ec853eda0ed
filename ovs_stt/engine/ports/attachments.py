"""Makes, finds and removes the device of each kind of port."""

from __future__ import annotations

import errno
import re
import socket
from collections.abc import Iterable
from typing import Final

from ovs_stt.engine.spec import (
    GENEVE_BACKING_MTU,
    SWITCH_TUNNEL_MTU,
    Attachment,
    Device,
    GeneveBacking,
    MetadataBacking,
)
from ovs_stt.engine.tables import internal_devices
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.port_tables import Endpoint, Port
from ovs_stt.errors import SttError
from ovs_stt.linux import links, tc
from ovs_stt.linux.links import Link
from ovs_stt.linux.offloads import Offloads, set_offloads
from ovs_stt.linux.sockets import is_device_name, is_udp_port_free
from ovs_stt.linux.view import HostView

_HIDDEN_NAME: Final = re.compile(r"stt\d+_sys")
# A metadata device must have a UDP port, though nothing passes it. These lie above the ephemeral range.
_STAND_IN_PORTS: Final = range(65535, 61000, -1)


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
            self._add_metadata_device(attachment.name, mtu)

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

    def has_lost_programs(self, port: Port) -> bool:
        attachment, ifindex = port.spec.attachment, port.endpoint.ifindex
        if isinstance(attachment, Device) or not ifindex:
            return False
        hooks = [tc.Hook.INGRESS] if isinstance(attachment, GeneveBacking) else tc.Hook
        return tc.is_lost_from_tcx(self._netlink, ifindex, hooks)

    def bring_up(self, attachment: Attachment, endpoint: Endpoint) -> None:
        links.set_up(self._netlink, endpoint.ifindex)
        if isinstance(attachment, Device) and not endpoint.in_other_namespace:
            links.set_up(self._netlink, endpoint.visible_ifindex, arp=not attachment.switch_only)

    def restore_name(self, port: Port) -> None:
        """The name of a hidden end is all that ties it to its port."""
        link, name = self._host.links.get(port.endpoint.ifindex), hidden_name(port.slot)
        if link and isinstance(port.spec.attachment, Device) and link.name != name:
            links.rename(self._netlink, link.ifindex, name)
            self._host.update()

    def restore_settings(self, attachment: Attachment, endpoint: Endpoint) -> None:
        """Undoes what another program, such as a network manager, has done to the port's hidden devices."""
        link = self._host.links.get(endpoint.ifindex)
        if link is None:
            return
        if isinstance(attachment, Device):
            links.restore(self._netlink, link, links.MAX_MTU)
            if link.master:
                links.release_from_master(self._netlink, link.ifindex)
        elif isinstance(attachment, GeneveBacking):
            switch_end = self._host.links.get(link.peer or 0) if link.peer_namespace is None else None
            for end in filter(None, (link, switch_end)):
                links.restore(self._netlink, end, GENEVE_BACKING_MTU)
        # Until the switch has taken its new device, it is still setting that up.
        elif attachment.loop_wide_keys and link.master:
            links.restore(self._netlink, link, SWITCH_TUNNEL_MTU)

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

    def _add_metadata_device(self, name: str, mtu: int) -> None:
        for udp_port in filter(is_udp_port_free, _STAND_IN_PORTS):
            try:
                links.add_metadata_device(self._netlink, name, udp_port, mtu)
                return
            except OSError as error:
                # A device that is down holds no socket, but the kernel keeps its port for it.
                if error.errno != errno.EEXIST or links.index_of(name):
                    raise SttError(
                        f"cannot make the metadata device {name} ({error.strerror}): "
                        "the kernel needs CONFIG_VXLAN"
                    ) from None
        raise SttError(
            f"cannot make the metadata device {name}: it needs a UDP port above {_STAND_IN_PORTS.stop}, "
            "and `ss -uanp` shows who holds them all"
        )
