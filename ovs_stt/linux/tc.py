"""Attaches the engine's programs as tc filters and by tcx, beside those of other software."""

from __future__ import annotations

import contextlib
import enum
import errno
import functools
import socket
from typing import Any, Final, NamedTuple

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, nla, nlmsg
from pyroute2.netlink.rtnl import (
    RTM_DELQDISC,
    RTM_DELTFILTER,
    RTM_GETQDISC,
    RTM_GETTFILTER,
    RTM_NEWQDISC,
    RTM_NEWTFILTER,
)
from pyroute2.netlink.rtnl.tcmsg import tcmsg

from ovs_stt.errors import SttError
from ovs_stt.linux import libbpf
from ovs_stt.linux.netlink import Netlink, for_device, message, nested
from ovs_stt.linux.sockets import ETH_P_ALL

# Stands for the ifindex where a filter belongs to a block that devices share.
SHARED_BLOCK: Final = -1

_NAME_PREFIX: Final = "stt_"
_USUAL_PRIORITY: Final = 7471
ALL_PROTOCOLS: Final = socket.htons(ETH_P_ALL)
_DIRECT_ACTION: Final = 1
_CLSACT: Final = {"handle": 0xFFFF0000, "parent": 0xFFFFFFF1}
# A filter's handle remembers, across restarts, whether the qdisc is ours to remove.
_ON_OUR_QDISC: Final = 0x7471
_ON_THEIR_QDISC: Final = 0x7472


class Hook(enum.IntEnum):
    INGRESS = 0xFFFFFFF2
    EGRESS = 0xFFFFFFF3


class _Message(nlmsg):  # type: ignore[misc]
    """pyroute2's tcmsg, with the attributes that it lacks: shared blocks and a program's ID."""

    fields = tcmsg.fields
    nla_map = (
        (1, "TCA_KIND", "asciiz"),
        (2, "TCA_OPTIONS", "options"),
        (11, "TCA_CHAIN", "uint32"),
        (13, "TCA_INGRESS_BLOCK", "uint32"),
    )

    class options(nla):  # type: ignore[misc]
        nla_map = (
            (6, "TCA_BPF_FD", "uint32"),
            (7, "TCA_BPF_NAME", "asciiz"),
            (8, "TCA_BPF_FLAGS", "uint32"),
            (11, "TCA_BPF_ID", "uint32"),
        )


class Filter(NamedTuple):
    info: int
    handle: int
    is_bpf: bool
    name: str
    program_id: int | None
    chain: int = 0
    kind: str = ""

    @property
    def priority(self) -> int:
        return self.info >> 16

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(_NAME_PREFIX) and self.handle in (_ON_OUR_QDISC, _ON_THEIR_QDISC)


def filters(netlink: Netlink, ifindex: int, hook: int) -> list[Filter]:
    """For SHARED_BLOCK, `hook` is the block's number."""
    found = []
    for raw in netlink.dump(RTM_GETTFILTER, message(_Message, index=ifindex, parent=hook)):
        reply = raw.decode(_Message)
        kind = reply.get_attr("TCA_KIND")
        is_bpf = kind == "bpf"
        options = reply.get_attr("TCA_OPTIONS") if is_bpf else None
        name = options and options.get_attr("TCA_BPF_NAME")
        program_id = options.get_attr("TCA_BPF_ID") if options else None
        chain = reply.get_attr("TCA_CHAIN") or 0
        found.append(Filter(reply["info"], reply["handle"], is_bpf, name or "", program_id, chain, kind))
    return found


def devices_with_filters(netlink: Netlink) -> set[int]:
    """Those that may have filters of their own; a shared block's filters are not."""
    qdiscs = (raw.decode(_Message) for raw in netlink.dump(RTM_GETQDISC, message(_Message)))
    return {
        q["index"] for q in qdiscs if q["parent"] == _CLSACT["parent"] and not q.get_attr("TCA_INGRESS_BLOCK")
    }


@functools.cache
def _qdisc(ingress_block: int | None, egress: bool) -> bytes:
    attributes: list[tuple[str, Any]] = [("TCA_KIND", "clsact" if egress else "ingress")]
    if ingress_block:
        attributes.append(("TCA_INGRESS_BLOCK", ingress_block))
    return message(_Message, attributes, **_CLSACT)


def add_qdisc(
    netlink: Netlink, ifindex: int, ingress_block: int | None = None, *, egress: bool = True
) -> bool:
    """Says whether it made one: the device may have one already.

    The kernel compares each new hook with all others, so a device that is ours alone gets none for egress.
    """
    try:
        netlink.request(
            RTM_NEWQDISC, for_device(_qdisc(ingress_block, egress), ifindex), NLM_F_CREATE | NLM_F_EXCL
        )
    except FileExistsError:
        return False
    except FileNotFoundError:
        raise SttError("this kernel has no clsact qdisc: boot one with CONFIG_NET_SCH_INGRESS") from None
    return True


def put_filter(netlink: Netlink, name: str, program_fd: int, **place: int) -> None:
    """Replacing a filter's program is atomic: each packet meets the old one or the new one."""
    options = nested(("TCA_BPF_FD", program_fd), ("TCA_BPF_NAME", name), ("TCA_BPF_FLAGS", _DIRECT_ACTION))
    request = message(_Message, [("TCA_KIND", "bpf"), ("TCA_OPTIONS", options)], **place)
    try:
        netlink.request(RTM_NEWTFILTER, request, NLM_F_CREATE | NLM_F_REPLACE)
    except FileNotFoundError:
        raise SttError("this kernel has no BPF classifier: boot one with CONFIG_NET_CLS_BPF") from None


def first_priority(others: list[Filter]) -> int:
    """Ahead of the others where possible: one of them may end the search, and ours ends it only for STT."""
    first = min(others, key=lambda other: other.priority, default=None)
    if first is None:
        return _USUAL_PRIORITY
    if first.priority > 1:
        return min(first.priority - 1, _USUAL_PRIORITY)
    # Within one priority of BPF filters, the newest runs first.
    if first.is_bpf and first.info & 0xFFFF == ALL_PROTOCOLS:
        return 1
    return min(set(range(1, len(others) + 2)) - {other.priority for other in others})


def attach(netlink: Netlink, ifindex: int, hook: Hook, name: str, program_fd: int) -> None:
    made_qdisc = add_qdisc(netlink, ifindex)
    present = filters(netlink, ifindex, hook)
    if ours := next((each for each in present if each.is_ours), None):
        info, handle = ours.info, ours.handle
    else:
        info = first_priority(present) << 16 | ALL_PROTOCOLS
        handle = _ON_OUR_QDISC if made_qdisc else _ON_THEIR_QDISC
    put_filter(netlink, name, program_fd, index=ifindex, parent=hook, info=info, handle=handle)


def attach_to_block(netlink: Netlink, block: int, name: str, program_fd: int) -> None:
    info = _USUAL_PRIORITY << 16 | ALL_PROTOCOLS
    put_filter(netlink, name, program_fd, index=SHARED_BLOCK, parent=block, info=info, handle=_ON_OUR_QDISC)


def put_first_in_tcx(ifindex: int, program_fd: int, hook: Hook = Hook.INGRESS) -> bool:
    """A tcx program runs before all filters, and can skip them. Says whether the kernel has tcx."""
    side = libbpf.TCX_INGRESS if hook is Hook.INGRESS else libbpf.TCX_EGRESS
    present = libbpf.tcx_programs(ifindex, side)
    if present is None:
        return False
    own = libbpf.program_info(program_fd).id
    if present[:1] != [own]:
        if own in present:
            libbpf.tcx_detach(ifindex, side, program_fd)
        libbpf.tcx_attach_first(ifindex, side, program_fd)
        _detach_from_tcx(ifindex, side, [each for each in present if each != own])
    return True


def _detach_from_tcx(ifindex: int, side: int, program_ids: list[int]) -> None:
    """Only those among them that are ours."""
    for program_id in program_ids:
        with contextlib.suppress(FileNotFoundError), libbpf.opened_program(program_id) as fd:
            if libbpf.program_info(fd).name.startswith(_NAME_PREFIX):
                libbpf.tcx_detach(ifindex, side, fd)


def detach_from_tcx(ifindex: int) -> None:
    try:
        for side in libbpf.TCX_INGRESS, libbpf.TCX_EGRESS:
            _detach_from_tcx(ifindex, side, libbpf.tcx_programs(ifindex, side) or [])
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def remove_filter(netlink: Netlink, ifindex: int, hook: Hook, bpf_filter: Filter) -> None:
    place = {"index": ifindex, "parent": hook, "info": bpf_filter.info, "handle": bpf_filter.handle}
    netlink.request(RTM_DELTFILTER, message(_Message, [("TCA_KIND", "bpf")], **place))


def remove_empty_qdisc(netlink: Netlink, ifindex: int) -> None:
    if not any(filters(netlink, ifindex, hook) for hook in Hook):
        with contextlib.suppress(FileNotFoundError):
            netlink.request(RTM_DELQDISC, message(_Message, index=ifindex, **_CLSACT))


def detach(netlink: Netlink, ifindex: int) -> bool:
    """Removes our programs, and our qdisc if that leaves it empty. Says whether there were filters."""
    removed = []
    detach_from_tcx(ifindex)
    try:
        for hook in Hook:
            for each in filters(netlink, ifindex, hook):
                if each.is_ours:
                    remove_filter(netlink, ifindex, hook, each)
                    removed.append(each.handle)
        if _ON_OUR_QDISC in removed:
            remove_empty_qdisc(netlink, ifindex)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
    return bool(removed)
