"""Asks the kernel how it would route a segment, and prepares the host for eBPF to ask the same.

The messages are packed here, since pyroute2 takes five times as long over one as the kernel does.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import struct
from collections.abc import Collection
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Final, NamedTuple

from pyroute2.netlink.rtnl import RTM_GETROUTE, RTM_GETRULE

from ovs_stt.linux.netlink import Netlink, Raw, attribute, find_attributes, number_in
from ovs_stt.protocol import Address

# From linux/rtnetlink.h and linux/fib_rules.h. The header's fields: family, the two prefix lengths,
# type, flags.
_HEADER: Final = struct.Struct("=BBB4xBI")
_NEXT_HOP: Final = struct.Struct("=H2xi")
_U32: Final = struct.Struct("=I")
_DST, _SRC, _OIF, _GATEWAY, _PREFSRC, _METRICS, _MULTIPATH = 1, 2, 4, 5, 7, 8, 9
_MARK, _VIA, _IP_PROTO, _DPORT = 16, 18, 27, 29
_WANTED: Final = {_OIF, _GATEWAY, _PREFSRC, _METRICS, _MULTIPATH, _VIA}
_RTAX_MTU: Final = 2
_FRA_FWMASK: Final = 16
_RTN_UNICAST: Final = 1
_RTN_LOCAL: Final = 2
_RTM_F_FIB_MATCH: Final = 0x2000
_FAMILIES: Final = {4: socket.AF_INET, 6: socket.AF_INET6}

_SETTINGS: Final = Path("/proc/sys/net")
# Any number but 0 means "on". This one tells a later daemon that the setting is ours to undo.
# It has one digit, because Linux 6.1 reports that one byte was written, and Python then writes the rest.
_ON_FOR_STT: Final = 7


class RouteQuery(NamedTuple):
    """All by which a routing rule can select a segment, but its source port."""

    remote: Address
    local: Address | None
    mark: int
    dst_port: int


class Route(NamedTuple):
    source: Address
    next_hop: Address
    ifindex: int
    # 0 where only the device limits it.
    mtu: int
    is_local: bool


def _ask(
    netlink: Netlink, query: RouteQuery, flags: int = 0, ifindex: int = 0
) -> tuple[int, dict[int, bytes]]:
    """The route's type, which is 0 if there is none, and its attributes."""
    remote, local, bits = query.remote, query.local, query.remote.max_prefixlen
    request = (
        _HEADER.pack(_FAMILIES[remote.version], bits, bits if local else 0, 0, flags)
        + attribute(_DST, remote.packed)
        + attribute(_MARK, _U32.pack(query.mark))
        + attribute(_IP_PROTO, bytes([socket.IPPROTO_TCP]))
        + attribute(_DPORT, query.dst_port.to_bytes(2))
        + (attribute(_SRC, local.packed) if local else b"")
        + (attribute(_OIF, _U32.pack(ifindex)) if ifindex else b"")
    )
    try:
        reply = netlink.request(RTM_GETROUTE, request)[0]
    except OSError as error:
        # Each kind of missing or forbidding route has an error code of its own. These two are no answer.
        if error.errno in (errno.ENOMEM, errno.ENOBUFS):
            raise
        return 0, {}
    return reply.peek(_HEADER)[3], reply.attributes(_HEADER.size, _WANTED)


def find_route(netlink: Netlink, query: RouteQuery) -> Route | None:
    kind, found = _ask(netlink, query)
    if kind not in (_RTN_UNICAST, _RTN_LOCAL) or not (query.local or _PREFSRC in found):
        return None
    # A next hop of the other family comes behind that family's number.
    gateway = found.get(_VIA, b"")[2:] or found.get(_GATEWAY)
    return Route(
        source=query.local or ip_address(found[_PREFSRC]),
        next_hop=ip_address(gateway) if gateway else query.remote,
        ifindex=number_in(found, _OIF),
        mtu=number_in(find_attributes(found.get(_METRICS, b""), [_RTAX_MTU]), _RTAX_MTU),
        is_local=kind == _RTN_LOCAL,
    )


def _devices(found: dict[int, bytes]) -> set[int]:
    devices, hops, offset = {number_in(found, _OIF)}, found.get(_MULTIPATH, b""), 0
    while offset < len(hops):
        length, ifindex = _NEXT_HOP.unpack_from(hops, offset)
        devices.add(ifindex)
        offset += length
    return devices - {0}


def devices_of_route(netlink: Netlink, query: RouteQuery) -> set[int]:
    """Those of all the best route's equal-cost next hops."""
    kind, found = _ask(netlink, query, _RTM_F_FIB_MATCH)
    return _devices(found) if kind == _RTN_UNICAST else set()


def has_route_through(netlink: Netlink, query: RouteQuery, ifindex: int) -> bool:
    """Whether some route to the peer, not necessarily the best, leaves by this device."""
    # Without the flag, IPv4 makes up a route for any device that is named.
    kind, found = _ask(netlink, query, _RTM_F_FIB_MATCH, ifindex)
    # A route through a nexthop object may name no device; the kernel has matched it all the same.
    if kind == _RTN_UNICAST and ifindex in (_devices(found) or {ifindex}):
        return True
    # IPv6 keeps to the named device only in a query with no source.
    has_source = query.local is not None and query.local.version == 6
    return has_source and has_route_through(netlink, query._replace(local=None), ifindex)


def devices_towards(netlink: Netlink, networks: Collection[IPv4Network | IPv6Network]) -> set[int]:
    """Those of every route, in any table, that leads to some address of the networks."""
    devices: set[int] = set()
    for version in {network.version for network in networks}:
        wanted = [network for network in networks if network.version == version]
        for raw in netlink.dump(RTM_GETROUTE, _HEADER.pack(_FAMILIES[version], 0, 0, 0, 0)):
            family, length, _, kind, _ = raw.peek(_HEADER)
            if family != _FAMILIES[version] or kind != _RTN_UNICAST:
                continue
            found = raw.attributes(_HEADER.size, (_DST, _OIF, _MULTIPATH))
            if not _devices(found) <= devices:
                destination = ip_network((found.get(_DST, bytes(wanted[0].max_prefixlen // 8)), length))
                # Every device has such a route.
                is_link_local = version == 6 and destination.is_link_local
                if not is_link_local and any(destination.overlaps(each) for each in wanted):
                    devices |= _devices(found)
    return devices


def ipv6_prefixes(netlink: Netlink) -> set[IPv6Network]:
    """The destinations of the unicast routes in all tables."""
    prefixes = set()
    for route in netlink.dump(RTM_GETROUTE, _HEADER.pack(socket.AF_INET6, 0, 0, 0, 0)):
        family, length, _, kind, _ = route.peek(_HEADER)
        if (family, kind) == (socket.AF_INET6, _RTN_UNICAST):
            prefixes.add(IPv6Network((route.attributes(_HEADER.size, [_DST]).get(_DST, 0), length)))
    return prefixes


def marks_of_rule(rule: Raw) -> int:
    return number_in(rule.attributes(_HEADER.size, [_FRA_FWMASK]), _FRA_FWMASK)


def rule_marks(netlink: Netlink) -> int:
    """The bits of a packet's mark by which some routing rule selects."""
    bits = 0
    for rule in netlink.dump(RTM_GETRULE, bytes(_HEADER.size)):
        bits |= marks_of_rule(rule)
    return bits


def _forwarding_settings() -> list[Path]:
    """A host may lack IPv6."""
    return [
        path for family in ("ipv4", "ipv6") if (path := _SETTINGS / family / "conf/lo/forwarding").exists()
    ]


def enable_loopback_forwarding() -> None:
    """eBPF may look up a route only in the name of a forwarding device. This one forwards nothing."""
    for setting in _forwarding_settings():
        if int(setting.read_text()):
            continue
        with contextlib.ExitStack() as undo:
            if "ipv6" in setting.parts:
                # The write deletes the default routes that routers announced, except where accept_ra is 2.
                for accept_ra in _SETTINGS.glob("ipv6/conf/*/accept_ra"):
                    with contextlib.suppress(FileNotFoundError):
                        if int(accept_ra.read_text()) == 1:
                            accept_ra.write_text("2")
                            undo.callback(_write_if_present, accept_ra, "1")
            setting.write_text(str(_ON_FOR_STT))


def _write_if_present(setting: Path, value: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        setting.write_text(value)


def restore_loopback_forwarding() -> None:
    for setting in _forwarding_settings():
        if int(setting.read_text()) == _ON_FOR_STT:
            setting.write_text("0")
