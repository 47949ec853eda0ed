"""Reads, makes and removes network devices."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
import struct
import sys
from collections.abc import Collection
from typing import Any, Final, NamedTuple

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL
from pyroute2.netlink.rtnl import RTM_DELLINK, RTM_GETLINK, RTM_NEWLINK
from pyroute2.netlink.rtnl.ifinfmsg import (
    IFF_LOOPBACK,
    IFF_LOWER_UP,
    IFF_NOARP,
    IFF_PROMISC,
    IFF_UP,
    ifinfmsg,
)

from ovs_stt.linux.netlink import (
    Netlink,
    Raw,
    attribute,
    find_attributes,
    for_device,
    message,
    nested,
    number_in,
)

MAX_MTU: Final = 65535
USUAL_GSO_MAX_SIZE: Final = 65536
_ARPHRD_ETHER: Final = 1
# From linux/rtnetlink.h and linux/if_link.h. A device's description has dozens of attributes, and
# decoding them all would take longer than making the device.
_LINK_HEADER: Final = struct.Struct("=2xHiI4x")
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_LINK, _IFLA_LINKINFO, _IFLA_LINK_NETNSID = 1, 3, 4, 5, 18, 37
_IFLA_MASTER, _IFLA_GSO_MAX_SIZE, _IFLA_TARGET_NETNSID = 10, 41, 46
_WANTED: Final = {
    *(_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_LINK),
    *(_IFLA_LINKINFO, _IFLA_LINK_NETNSID, _IFLA_MASTER, _IFLA_GSO_MAX_SIZE),
}
_RTM_GETSTATS: Final = 94
_IFLA_STATS_LINK_64: Final = 1
# struct if_stats_msg, and the two drop counts in struct rtnl_link_stats64.
_STATS_HEADER: Final = struct.Struct("=4xII")
_DROP_COUNTS: Final = struct.Struct("=48xQQ")
_IFLA_INFO_KIND, _IFLA_INFO_DATA = 1, 2
_RTM_NEWLINKPROP, _RTM_DELLINKPROP, _IFLA_PROP_LIST, _IFLA_ALT_IFNAME, _NESTED = 108, 109, 52, 53, 0x8000
# Devices are put in this group to be removed together: one by one, each takes tens of milliseconds.
_DELETE_GROUP: Final = 0x53545400
# These keep room for the longest names in a cached request. No device can be called so.
_NAME_ROOM, _PEER_ROOM = "/" * 15, ":" * 15


class Link(NamedTuple):
    ifindex: int
    name: str
    kind: str | None
    flags: int
    mtu: int
    mac: bytes
    has_ethernet_header: bool
    # A veth's other end or a stacked device's parent, and its namespace if that is not ours.
    peer: int | None
    peer_namespace: int | None
    gso_max_size: int = USUAL_GSO_MAX_SIZE
    # The bond or bridge that it is part of, or 0.
    master: int = 0

    @property
    def is_up(self) -> bool:
        return bool(self.flags & IFF_UP)

    @property
    def has_carrier(self) -> bool:
        return bool(self.flags & IFF_LOWER_UP)

    @property
    def is_loopback(self) -> bool:
        return bool(self.flags & IFF_LOOPBACK)

    @property
    def is_switch_port(self) -> bool:
        """A userspace switch is no master, but makes its ports promiscuous."""
        return bool(self.master or self.flags & IFF_PROMISC)

    @classmethod
    def parse(cls, raw: Raw) -> Link:
        hardware, ifindex, flags = raw.peek(_LINK_HEADER)
        found = raw.attributes(_LINK_HEADER.size, _WANTED)
        kind = find_attributes(found.get(_IFLA_LINKINFO, b""), [_IFLA_INFO_KIND]).get(_IFLA_INFO_KIND)
        mtu, peer, namespace = (
            int.from_bytes(found[number], sys.byteorder, signed=True) if number in found else None
            for number in (_IFLA_MTU, _IFLA_LINK, _IFLA_LINK_NETNSID)
        )
        ethernet = hardware == _ARPHRD_ETHER
        return cls(
            ifindex=ifindex,
            name=os.fsdecode(found[_IFLA_IFNAME].rstrip(b"\0")),
            kind=kind.rstrip(b"\0").decode() if kind else None,
            flags=flags,
            mtu=mtu or 0,
            mac=found.get(_IFLA_ADDRESS, b"") if ethernet else b"",
            has_ethernet_header=ethernet or bool(flags & IFF_LOOPBACK),
            peer=peer,
            peer_namespace=namespace,
            gso_max_size=number_in(found, _IFLA_GSO_MAX_SIZE),
            master=number_in(found, _IFLA_MASTER),
        )


def all_links(netlink: Netlink) -> list[Link]:
    return [Link.parse(raw) for raw in netlink.dump(RTM_GETLINK, message(ifinfmsg))]


class Drops(NamedTuple):
    received: int = 0
    sent: int = 0


def drop_counts(netlink: Netlink) -> dict[int, Drops]:
    """What the kernel has dropped at each device, by ifindex."""
    counts = {}
    for raw in netlink.dump(_RTM_GETSTATS, _STATS_HEADER.pack(0, 1 << _IFLA_STATS_LINK_64 - 1)):
        statistics = raw.attributes(_STATS_HEADER.size, [_IFLA_STATS_LINK_64])[_IFLA_STATS_LINK_64]
        counts[raw.peek(_STATS_HEADER)[0]] = Drops(*_DROP_COUNTS.unpack_from(statistics))
    return counts


def current(netlink: Netlink, ifindex: int | None, namespace: int | None = None) -> Link | None:
    request = _LINK_HEADER.pack(0, ifindex or 0, 0)
    if namespace is not None:
        request += attribute(_IFLA_TARGET_NETNSID, namespace.to_bytes(4, sys.byteorder, signed=True))
    try:
        return Link.parse(netlink.request(RTM_GETLINK, request)[0])
    except OSError:
        return None


def _new_device(name: str, mtu: int) -> list[tuple[str, Any]]:
    return [("IFLA_IFNAME", name), ("IFLA_MTU", mtu), ("IFLA_NUM_TX_QUEUES", 1), ("IFLA_NUM_RX_QUEUES", 1)]


def _creation(name: str, mtu: int, kind: str, data: dict[str, Any]) -> bytes:
    info = nested(("IFLA_INFO_KIND", kind), ("IFLA_INFO_DATA", data))
    return message(ifinfmsg, [*_new_device(name, mtu), ("IFLA_LINKINFO", info)])


@functools.lru_cache
def _veth_creation(peer_mtu: int) -> bytes:
    peer = nested(*_new_device(_PEER_ROOM, peer_mtu))
    return _creation(_NAME_ROOM, MAX_MTU, "veth", nested(("VETH_INFO_PEER", peer)))


def add_veth(netlink: Netlink, name: str, peer: str, peer_mtu: int = MAX_MTU) -> None:
    request = _veth_creation(peer_mtu)
    for room, actual in (_NAME_ROOM, name), (_PEER_ROOM, peer):
        request = request.replace(room.encode(), struct.pack(f"{len(room)}s", actual.encode()))
    netlink.request(RTM_NEWLINK, request, NLM_F_CREATE | NLM_F_EXCL)


def add_metadata_device(netlink: Netlink, name: str, udp_port: int, mtu: int) -> None:
    options = [("IFLA_VXLAN_COLLECT_METADATA", 1), ("IFLA_VXLAN_LEARNING", 0), ("IFLA_VXLAN_PORT", udp_port)]
    netlink.request(RTM_NEWLINK, _creation(name, mtu, "vxlan", nested(*options)), NLM_F_CREATE | NLM_F_EXCL)


@functools.cache
def _setting(flags: int) -> bytes:
    return message(ifinfmsg, flags=flags, change=flags)


def set_up(netlink: Netlink, ifindex: int, *, arp: bool = True) -> None:
    netlink.request(RTM_NEWLINK, for_device(_setting(IFF_UP | (0 if arp else IFF_NOARP)), ifindex))


def set_mtu(netlink: Netlink, ifindex: int, mtu: int) -> None:
    netlink.request(RTM_NEWLINK, message(ifinfmsg, [("IFLA_MTU", mtu)], index=ifindex))


def restore(netlink: Netlink, link: Link, least_mtu: int) -> None:
    """Undoes what another program may have done to a hidden device: taken it down, or lowered its MTU."""
    if link.mtu < least_mtu:
        set_mtu(netlink, link.ifindex, least_mtu)
    if not link.is_up:
        set_up(netlink, link.ifindex)


def release_from_master(netlink: Netlink, ifindex: int) -> None:
    netlink.request(RTM_NEWLINK, message(ifinfmsg, [("IFLA_MASTER", 0)], index=ifindex))


def rename(netlink: Netlink, ifindex: int, name: str) -> None:
    """Leaves the device down, which it must be for this before Linux 6.2."""
    netlink.request(RTM_NEWLINK, message(ifinfmsg, index=ifindex, change=IFF_UP))
    netlink.request(RTM_NEWLINK, message(ifinfmsg, [("IFLA_IFNAME", name)], index=ifindex))


def set_gso_max_size(netlink: Netlink, ifindex: int, size: int) -> None:
    netlink.request(RTM_NEWLINK, message(ifinfmsg, [("IFLA_GSO_MAX_SIZE", size)], index=ifindex))


def disable_ipv6(name: str) -> None:
    """Otherwise the host would announce itself on the device."""
    path = f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6"
    with contextlib.suppress(FileNotFoundError), open(path, "wb", buffering=0) as setting:
        setting.write(b"1")


def remove(netlink: Netlink, ifindexes: Collection[int]) -> None:
    group = message(ifinfmsg, [("IFLA_GROUP", _DELETE_GROUP)])
    requests = [(RTM_NEWLINK, for_device(group, ifindex)) for ifindex in ifindexes]
    if requests:
        requests.append((RTM_DELLINK, group))
    for kind, request in requests:
        try:
            netlink.request(kind, request)
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise


def index_of(name: str) -> int | None:
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return None


def kind_data(netlink: Netlink, ifindex: int) -> bytes:
    """The attributes that are particular to the device's kind."""
    raw = netlink.request(RTM_GETLINK, _LINK_HEADER.pack(0, ifindex, 0))[0]
    info = raw.attributes(_LINK_HEADER.size, [_IFLA_LINKINFO])[_IFLA_LINKINFO]
    return find_attributes(info, [_IFLA_INFO_DATA])[_IFLA_INFO_DATA]


def alternative_names(netlink: Netlink) -> list[tuple[int, str]]:
    """Of all devices, each with its ifindex."""
    dumped = netlink.dump(RTM_GETLINK, message(ifinfmsg))
    return [
        (raw.peek(_LINK_HEADER)[1], name)
        for raw in dumped
        if raw.attributes(_LINK_HEADER.size, [_IFLA_PROP_LIST])
        for name in raw.decode(ifinfmsg).get_attr("IFLA_PROP_LIST").get_attrs("IFLA_ALT_IFNAME")
    ]


def _alternative_name(ifindex: int, name: str) -> bytes:
    names = attribute(_IFLA_PROP_LIST | _NESTED, attribute(_IFLA_ALT_IFNAME, name.encode() + b"\0"))
    return _LINK_HEADER.pack(0, ifindex, 0) + names


def add_alternative_name(netlink: Netlink, ifindex: int, name: str) -> None:
    netlink.request(_RTM_NEWLINKPROP, _alternative_name(ifindex, name))


def remove_alternative_name(netlink: Netlink, ifindex: int, name: str) -> None:
    netlink.request(_RTM_DELLINKPROP, _alternative_name(ifindex, name))
