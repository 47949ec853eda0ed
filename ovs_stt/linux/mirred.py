"""Filters that pass marked packets from one device's ingress to another's.

Unlike eBPF's redirect, the mirred action leaves a packet its tunnel metadata. The mark is the other
device's ifindex.
"""

from __future__ import annotations

import contextlib
import socket
from typing import Final

from pyroute2.netlink import NLM_F_CREATE, NLM_F_REPLACE
from pyroute2.netlink.rtnl import RTM_DELTFILTER, RTM_NEWTFILTER
from pyroute2.netlink.rtnl.tcmsg import cls_fw, tcmsg

from ovs_stt.errors import SttError
from ovs_stt.linux import tc
from ovs_stt.linux.netlink import Netlink, message
from ovs_stt.linux.sockets import ETH_P_ALL

PRIORITY: Final = 7400
# The filters' priority remembers, across restarts, whether the qdisc is ours to remove.
_ON_OUR_QDISC: Final = PRIORITY << 16 | socket.htons(ETH_P_ALL)
_ON_THEIR_QDISC: Final = _ON_OUR_QDISC - (1 << 16)


def _place(ifindex: int, info: int, target: int) -> dict[str, int]:
    return {"index": ifindex, "parent": tc.Hook.INGRESS, "info": info, "handle": target}


def is_ours(entry: tc.Filter) -> bool:
    return entry.info in (_ON_OUR_QDISC, _ON_THEIR_QDISC) and bool(entry.handle) and not entry.is_bpf


def _filters(netlink: Netlink, ifindex: int) -> list[tc.Filter]:
    return list(filter(is_ours, tc.filters(netlink, ifindex, tc.Hook.INGRESS)))


def targets(netlink: Netlink, ifindex: int) -> set[int]:
    return {each.handle for each in _filters(netlink, ifindex)}


def put(netlink: Netlink, ifindex: int, target: int, program: str, program_fd: int) -> None:
    """A replacement is atomic.

    The program runs first. With TC_ACT_PIPE it lets the packet be redirected. With TC_ACT_UNSPEC it
    leaves it alone, provided that this is the action's default too.
    """
    actions = [
        {"kind": "bpf", "fd": program_fd, "name": program, "action": "unspec"},
        {"kind": "mirred", "direction": "ingress", "action": "redirect", "ifindex": target},
    ]
    options = cls_fw.get_parameters({"action": actions})
    if tc.add_qdisc(netlink, ifindex):
        info = _ON_OUR_QDISC
    else:
        info = next((each.info for each in _filters(netlink, ifindex)), _ON_THEIR_QDISC)
    request = message(tcmsg, [("TCA_KIND", "fw"), ("TCA_OPTIONS", options)], **_place(ifindex, info, target))
    try:
        netlink.request(RTM_NEWTFILTER, request, NLM_F_CREATE | NLM_F_REPLACE)
    except FileNotFoundError:
        raise SttError(
            "this kernel lacks a tc module: boot one with CONFIG_NET_CLS_FW, CONFIG_NET_ACT_BPF "
            "and CONFIG_NET_ACT_MIRRED"
        ) from None


def remove(netlink: Netlink, ifindex: int, unwanted: set[int]) -> None:
    """Also removes the qdisc, if we made it and that leaves it empty."""
    leaving = [each for each in _filters(netlink, ifindex) if each.handle in unwanted] if unwanted else []
    for each in leaving:
        with contextlib.suppress(FileNotFoundError):
            place = _place(ifindex, each.info, each.handle)
            netlink.request(RTM_DELTFILTER, message(tcmsg, [("TCA_KIND", "fw")], **place))
    if any(each.info == _ON_OUR_QDISC for each in leaving):
        tc.remove_empty_qdisc(netlink, ifindex)
