"""Ports of Open vSwitch's kernel datapath, for when no ovs-vswitchd is there to remove one."""

from __future__ import annotations

import struct
from contextlib import closing
from typing import Final

from pyroute2.netlink import GENL_ID_CTRL, NETLINK_GENERIC

from ovs_stt.errors import SttError
from ovs_stt.linux.netlink import Netlink, attribute, number_in

# From linux/genetlink.h: a command and a version. A vport's header goes on with the datapath's ifindex.
_HEADER: Final = struct.Struct("=BB2x")
_GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 3, 1, 2
# From linux/openvswitch.h.
_DELETE_VPORT, _VPORT_NAME = 2, 3


def _family(netlink: Netlink, name: bytes) -> int:
    """Asking for a family loads its module, if the kernel has it."""
    (reply,) = netlink.request(
        GENL_ID_CTRL, _HEADER.pack(_GET_FAMILY, 1) + attribute(_FAMILY_NAME, name + b"\0")
    )
    return number_in(reply.attributes(_HEADER.size, [_FAMILY_ID]), _FAMILY_ID)


def remove(name: str) -> None:
    """An internal port's device goes with it. `ip link delete` cannot remove one."""
    request = _HEADER.pack(_DELETE_VPORT, 1) + bytes(4) + attribute(_VPORT_NAME, name.encode() + b"\0")
    try:
        with closing(Netlink(NETLINK_GENERIC)) as netlink:
            netlink.request(_family(netlink, b"ovs_vport"), request)
    except OSError as error:
        raise SttError(f"cannot remove {name} ({error}); try `ovs-dpctl del-if ovs-system {name}`") from None


def has_kernel_datapath() -> bool:
    with closing(Netlink(NETLINK_GENERIC)) as netlink:
        try:
            _family(netlink, b"ovs_datapath")
        except FileNotFoundError:
            return False
    return True
