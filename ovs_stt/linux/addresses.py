"""Reads and adds a device's addresses."""

from __future__ import annotations

import errno
import socket
import struct
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from typing import Final

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL
from pyroute2.netlink.rtnl import RTM_GETADDR, RTM_NEWADDR

from ovs_stt.linux.netlink import Netlink, attribute

Interface = IPv4Interface | IPv6Interface

# From linux/if_addr.h: family, prefix length, ifindex.
_HEADER: Final = struct.Struct("=BB2xI")
_ADDRESS, _LOCAL, _FLAGS = 1, 2, 8
_NOPREFIXROUTE: Final = 0x200
_FAMILIES: Final[dict[int, int]] = {4: socket.AF_INET, 6: socket.AF_INET6}


def of_device(netlink: Netlink, ifindex: int) -> set[Interface]:
    addresses = set()
    for raw in netlink.dump(RTM_GETADDR, bytes(_HEADER.size)):
        family, prefix_length, device = raw.peek(_HEADER)
        if device == ifindex and family in _FAMILIES.values():
            found = raw.attributes(_HEADER.size, (_ADDRESS, _LOCAL))
            addresses.add(ip_interface((found.get(_LOCAL) or found[_ADDRESS], prefix_length)))
    return addresses


def add_without_route(netlink: Netlink, ifindex: int, address: Interface) -> None:
    """An address that is there already is no error."""
    request = _HEADER.pack(_FAMILIES[address.version], address.network.prefixlen, ifindex)
    request += attribute(_LOCAL, address.packed) + attribute(_FLAGS, struct.pack("=I", _NOPREFIXROUTE))
    try:
        netlink.request(RTM_NEWADDR, request, NLM_F_CREATE | NLM_F_EXCL)
    except OSError as error:
        if error.errno != errno.EEXIST:
            raise
