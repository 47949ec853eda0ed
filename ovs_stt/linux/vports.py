"""Ports of Open vSwitch's kernel datapath, for when no ovs-vswitchd is there to remove one."""

from __future__ import annotations

from contextlib import closing

from pyroute2.netlink import NETLINK_GENERIC

from ovs_stt.errors import SttError
from ovs_stt.linux.netlink import GENERIC_HEADER, Netlink, attribute, generic_family

# From linux/openvswitch.h.
_DELETE_VPORT, _VPORT_NAME = 2, 3


def remove(name: str) -> None:
    """An internal port's device goes with it. `ip link delete` cannot remove one."""
    any_datapath = bytes(4)
    request = (
        GENERIC_HEADER.pack(_DELETE_VPORT, 1) + any_datapath + attribute(_VPORT_NAME, name.encode() + b"\0")
    )
    try:
        with closing(Netlink(NETLINK_GENERIC)) as netlink:
            netlink.request(generic_family(netlink, "ovs_vport"), request)
    except OSError as error:
        raise SttError(f"cannot remove {name} ({error}); try `ovs-dpctl del-if ovs-system {name}`") from None


def has_kernel_datapath() -> bool:
    with closing(Netlink(NETLINK_GENERIC)) as netlink:
        try:
            generic_family(netlink, "ovs_datapath")
        except FileNotFoundError:
            return False
    return True
