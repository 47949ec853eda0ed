"""Attaches the engine's programs beside other software's: by tcx, or before Linux 6.6 as tc filters."""

from __future__ import annotations

import contextlib
import enum
import errno
import functools
import socket
from collections.abc import Collection, Iterable
from typing import Any, Final, NamedTuple

from pyroute2.netlink import NLM_F_CREATE, NLM_F_ECHO, NLM_F_EXCL, NLM_F_REPLACE, nla, nlmsg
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

_LOOPBACK: Final = 1
# Of the engine's programs, and of all of ovs-stt's.
_NAME_PREFIX: Final = "stt_"
_PROJECT_PREFIX: Final = "stt"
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

    @property
    def tcx_side(self) -> int:
        return libbpf.TCX_INGRESS if self is Hook.INGRESS else libbpf.TCX_EGRESS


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


def _has_classic_qdisc(netlink: Netlink, ifindex: int) -> bool:
    """The qdisc `ingress` has only that hook, and the kernel takes a request for egress to mean that one."""
    try:
        replies = netlink.request(RTM_GETQDISC, message(_Message, index=ifindex, **_CLSACT), NLM_F_ECHO)
    except OSError as error:
        # The device has neither qdisc, or has gone.
        if error.errno not in (errno.ENOENT, errno.EINVAL, errno.ENODEV):
            raise
        return False
    return any(raw.decode(_Message).get_attr("TCA_KIND") == "ingress" for raw in replies)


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


def _our_filters(netlink: Netlink, ifindex: int, hook: Hook) -> list[Filter]:
    ours = [each for each in filters(netlink, ifindex, hook) if each.is_ours]
    return [] if ours and hook is Hook.EGRESS and _has_classic_qdisc(netlink, ifindex) else ours


def upgrade_to_clsact(netlink: Netlink, ifindex: int) -> bool:
    """Replaces a classic qdisc that only ovs-stt uses. Says whether the device had one."""
    present = [each for each in filters(netlink, ifindex, Hook.INGRESS) if each.handle]
    if not any(each.is_ours and each.handle == _ON_OUR_QDISC for each in present):
        return False
    if not all(each.name.startswith(_PROJECT_PREFIX) for each in present) or not _has_classic_qdisc(
        netlink, ifindex
    ):
        return False
    with contextlib.ExitStack() as opened:
        programs = [opened.enter_context(libbpf.opened_program(each.program_id or 0)) for each in present]
        netlink.request(RTM_DELQDISC, message(_Message, index=ifindex, **_CLSACT))
        add_qdisc(netlink, ifindex)
        for each, fd in zip(present, programs, strict=True):
            put_filter(
                netlink, each.name, fd, index=ifindex, parent=Hook.INGRESS, info=each.info, handle=each.handle
            )
    return True


def _require_egress_hook(netlink: Netlink, ifindex: int) -> None:
    if _has_classic_qdisc(netlink, ifindex) and not upgrade_to_clsact(netlink, ifindex):
        name = socket.if_indextoname(ifindex)
        raise SttError(
            f"the `ingress` qdisc of {name} leaves no room for an egress filter: if Open vSwitch made it, "
            f"turn policing and hw-offload off; otherwise run `tc qdisc del dev {name} ingress`"
        )


def has_tcx() -> bool:
    return libbpf.tcx_programs(_LOOPBACK, libbpf.TCX_INGRESS) is not None


def attach(
    netlink: Netlink, ifindex: int, hook: Hook, name: str, program_fd: int, *, classic_qdisc: bool = False
) -> None:
    """Replaces our program at this hook, if there is one. With tcx, it adds no qdisc and no filter.

    Without tcx it adds `clsact`, or with `classic_qdisc` the qdisc `ingress`, which Open vSwitch may replace.
    """
    ours = next(iter(_our_filters(netlink, ifindex, hook)), None)
    if ours:
        # The filter comes first: it sees what tcx passes on, and an old program may take that for its own.
        put_filter(netlink, name, program_fd, index=ifindex, parent=hook, info=ours.info, handle=ours.handle)
        # A filter that an earlier daemon left stays the only place, or a packet could meet both.
        if has_tcx() and _ours_in_tcx(ifindex, hook):
            put_first_in_tcx(ifindex, program_fd, hook)
    elif has_tcx():
        put_first_in_tcx(ifindex, program_fd, hook)
    else:
        if hook is Hook.EGRESS:
            _require_egress_hook(netlink, ifindex)
        is_our_qdisc = add_qdisc(netlink, ifindex, egress=not classic_qdisc) or any(
            each.is_ours and each.handle == _ON_OUR_QDISC
            for side in Hook
            for each in filters(netlink, ifindex, side)
        )
        info = first_priority(filters(netlink, ifindex, hook)) << 16 | ALL_PROTOCOLS
        handle = _ON_OUR_QDISC if is_our_qdisc else _ON_THEIR_QDISC
        put_filter(netlink, name, program_fd, index=ifindex, parent=hook, info=info, handle=handle)


def attach_to_block(netlink: Netlink, block: int, name: str, program_fd: int) -> None:
    info = _USUAL_PRIORITY << 16 | ALL_PROTOCOLS
    put_filter(netlink, name, program_fd, index=SHARED_BLOCK, parent=block, info=info, handle=_ON_OUR_QDISC)


def _ours_in_tcx(ifindex: int, hook: Hook) -> list[int]:
    ours = []
    for program_id in libbpf.tcx_programs(ifindex, hook.tcx_side) or ():
        with contextlib.suppress(FileNotFoundError), libbpf.opened_program(program_id) as fd:
            if libbpf.program_info(fd).name.startswith(_NAME_PREFIX):
                ours.append(program_id)
    return ours


def our_programs(netlink: Netlink, ifindex: int, hook: Hook) -> list[int]:
    """The IDs of those in tcx, or else of those in filters."""
    return _ours_in_tcx(ifindex, hook) or [
        each.program_id or 0 for each in filters(netlink, ifindex, hook) if each.is_ours
    ]


def is_lost_from_tcx(netlink: Netlink, ifindex: int, hooks: Iterable[Hook] = Hook) -> bool:
    """For polling: the kernel announces the loss of a filter, but not that of a tcx program."""
    try:
        return has_tcx() and not all(our_programs(netlink, ifindex, hook) for hook in hooks)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return False


def put_first_in_tcx(ifindex: int, program_fd: int, hook: Hook = Hook.INGRESS) -> None:
    """Another program may end the search, so ours goes ahead of all. It replaces any other of ours."""
    side, own = hook.tcx_side, libbpf.program_info(program_fd).id
    first = (libbpf.tcx_programs(ifindex, side) or [])[:1]
    if first == [own]:
        return
    ours = _ours_in_tcx(ifindex, hook)
    if own in ours:
        ours.remove(own)
        libbpf.tcx_detach(ifindex, side, program_fd)
    if first and first == ours[:1]:
        with libbpf.opened_program(ours.pop(0)) as old_fd:
            libbpf.tcx_replace(ifindex, side, old_fd, program_fd)
    else:
        libbpf.tcx_attach_first(ifindex, side, program_fd)
    _detach_from_tcx(ifindex, hook, ours)


def _detach_from_tcx(ifindex: int, hook: Hook, program_ids: list[int]) -> None:
    for program_id in program_ids:
        with contextlib.suppress(FileNotFoundError), libbpf.opened_program(program_id) as fd:
            libbpf.tcx_detach(ifindex, hook.tcx_side, fd)


def remove_filter(netlink: Netlink, ifindex: int, hook: Hook, bpf_filter: Filter) -> None:
    place = {"index": ifindex, "parent": hook, "info": bpf_filter.info, "handle": bpf_filter.handle}
    netlink.request(RTM_DELTFILTER, message(_Message, [("TCA_KIND", "bpf")], **place))


def remove_empty_qdisc(netlink: Netlink, ifindex: int) -> None:
    if not any(filters(netlink, ifindex, hook) for hook in Hook):
        with contextlib.suppress(FileNotFoundError):
            netlink.request(RTM_DELQDISC, message(_Message, index=ifindex, **_CLSACT))


def remove_filters(netlink: Netlink, ifindex: int, hooks: Iterable[Hook] = Hook) -> bool:
    """Removes ours, and our qdisc if that leaves it empty. Says whether there were any."""
    removed = []
    for hook in hooks:
        for each in _our_filters(netlink, ifindex, hook):
            remove_filter(netlink, ifindex, hook, each)
            removed.append(each.handle)
    if _ON_OUR_QDISC in removed:
        remove_empty_qdisc(netlink, ifindex)
    return bool(removed)


def detach(netlink: Netlink, ifindex: int, hooks: Collection[Hook] = tuple(Hook)) -> bool:
    """Removes our programs from tcx and from filters. Says whether there were any."""
    try:
        in_tcx = {hook: _ours_in_tcx(ifindex, hook) for hook in hooks}
        for hook, program_ids in in_tcx.items():
            _detach_from_tcx(ifindex, hook, program_ids)
        return remove_filters(netlink, ifindex, hooks) or any(in_tcx.values())
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return False


def devices_with_programs(netlink: Netlink, ifindexes: Iterable[int]) -> set[int]:
    """Those that may have programs of their own, which a shared block's are not."""
    qdiscs = (raw.decode(_Message) for raw in netlink.dump(RTM_GETQDISC, message(_Message)))
    found = {
        q["index"] for q in qdiscs if q["parent"] == _CLSACT["parent"] and not q.get_attr("TCA_INGRESS_BLOCK")
    }
    for ifindex in ifindexes:
        # The device may have gone.
        with contextlib.suppress(OSError):
            if any(libbpf.tcx_programs(ifindex, hook.tcx_side) for hook in Hook):
                found.add(ifindex)
    return found
