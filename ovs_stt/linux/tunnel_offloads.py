"""The UDP ports for which NICs offload tunnels, as `ethtool --show-tunnels` lists them."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
from collections.abc import Iterator
from typing import Final, NamedTuple

from pyroute2.netlink import NETLINK_GENERIC

from ovs_stt.linux.netlink import GENERIC_HEADER, Netlink, Raw, attribute, each_attribute, generic_family

# From linux/ethtool_netlink.h.
_GET_TUNNELS: Final = 28
_HEADER, _UDP_PORTS = 1, 2
_DEVICE_NAME: Final = 2
_TABLE_SIZE, _TABLE_ENTRY = 1, 3
_ENTRY_PORT: Final = 1
_NESTED: Final = 0x8000
_PORT: Final = struct.Struct("!H")


class PortTable(NamedTuple):
    """A NIC may have one for each kind of tunnel. The first ports to come keep their places."""

    device: str
    size: int
    ports: frozenset[int]


def tables_in(reply: Raw) -> Iterator[PortTable]:
    found = reply.attributes(GENERIC_HEADER.size, (_HEADER, _UDP_PORTS))
    device = dict(each_attribute(found[_HEADER]))[_DEVICE_NAME].rstrip(b"\0").decode(errors="replace")
    for _, table in each_attribute(found.get(_UDP_PORTS, b"")):
        parts = list(each_attribute(table))
        entries = (dict(each_attribute(value)) for number, value in parts if number == _TABLE_ENTRY)
        ports = frozenset(_PORT.unpack(entry[_ENTRY_PORT])[0] for entry in entries)
        yield PortTable(device, int.from_bytes(dict(parts)[_TABLE_SIZE], sys.byteorder), ports)


def port_tables(device: str) -> list[PortTable]:
    """Empty for a device that has none. A dump would fail whenever the last device is such a one."""
    header = attribute(_NESTED | _HEADER, attribute(_DEVICE_NAME, os.fsencode(device) + b"\0"))
    with contextlib.closing(Netlink(NETLINK_GENERIC)) as netlink:
        try:
            family = generic_family(netlink, "ethtool")
            (reply,) = netlink.request(family, GENERIC_HEADER.pack(_GET_TUNNELS, 1) + header)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOENT, errno.ENODEV):
                return []
            raise
    return list(tables_in(reply))
