"""Ports of Open vSwitch's kernel datapath, for when no ovs-vswitchd is there to remove one."""

from __future__ import annotations

from contextlib import closing
from typing import Final

from pyroute2.netlink import GENL_ID_CTRL, NETLINK_GENERIC, NLM_F_ACK, NLM_F_REQUEST, genlmsg
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.generic import GenericNetlinkSocket

from ovs_stt.errors import SttError
from ovs_stt.linux.netlink import Netlink, attribute

# From linux/openvswitch.h.
_FAMILY: Final = "ovs_vport"
_DELETE: Final = 2


class _Message(genlmsg):  # type: ignore[misc]
    fields = (*genlmsg.fields, ("dp_ifindex", "i"))
    nla_map = ((3, "OVS_VPORT_ATTR_NAME", "asciiz"),)


def remove(name: str) -> None:
    """An internal port's device goes with it. `ip link delete` cannot remove one."""
    request = _Message()
    request.update(cmd=_DELETE, version=1, attrs=[("OVS_VPORT_ATTR_NAME", name)])
    try:
        with GenericNetlinkSocket() as netlink:
            netlink.bind(_FAMILY, _Message)
            netlink.nlm_request(request, netlink.prid, NLM_F_REQUEST | NLM_F_ACK)
    except NetlinkError as error:
        raise SttError(f"cannot remove {name} ({error}); try `ovs-dpctl del-if ovs-system {name}`") from None


def has_kernel_datapath() -> bool:
    """Asking for the family loads the module, if the kernel has it."""
    get_family, family_name = bytes([3, 1, 0, 0]), 2
    with closing(Netlink(NETLINK_GENERIC)) as netlink:
        try:
            netlink.request(GENL_ID_CTRL, get_family + attribute(family_name, b"ovs_datapath\0"))
        except FileNotFoundError:
            return False
    return True
