"""Keeps the accelerator's programs in their places among those of other software, by tcx or as tc filters.

The receiving program outlives a daemon that is killed, since peers go on sending for a while. The others
are tcx links where the kernel has those, and go with the daemon.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from ovs_stt.engine.accelerator.messages import DRAIN_SECONDS
from ovs_stt.engine.accelerator.status import Reason
from ovs_stt.linux import libbpf, links, tc, tcx
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.qdiscs import Qdiscs

RECEIVER: Final = "stta_receive"
CATCHER: Final = "stta_catch"
SKIPPER: Final = "stta_skip"

_PREFIX, _ENGINES_PREFIX = "stta_", "stt_"
_HANDLE: Final = 0x7481
_LAST_PRIORITY: Final = 0xFFFF
# Without CAP_SYS_ADMIN nobody can read a tcx program's name. So the device gets an alternative name that
# holds the receiver's ID, for the next daemon.
_ALTERNATIVE_NAME: Final = re.compile(r"ovs-stt\.\d+\.\d+")


class Place(NamedTuple):
    ifindex: int
    program: str

    @property
    def hook(self) -> tc.Hook:
        return tc.Hook.INGRESS if self.program == RECEIVER else tc.Hook.EGRESS

    @property
    def is_first(self) -> bool:
        return self.program != CATCHER


def _program_name(program_id: int) -> str:
    try:
        with libbpf.opened_program(program_id) as fd:
            return libbpf.program_info(fd).name or f"program {program_id}"
    except (PermissionError, FileNotFoundError):
        return f"program {program_id}"


def _is_foreign(name: str) -> bool:
    return not name.startswith((_PREFIX, _ENGINES_PREFIX))


def has_engines_program(qdiscs: Qdiscs, ifindex: int) -> bool:
    names = [each.name for each in qdiscs.filters(ifindex, tc.Hook.EGRESS)]
    # The doctor asks too, for any user.
    with contextlib.suppress(PermissionError):
        names += map(_program_name, libbpf.tcx_programs(ifindex, libbpf.TCX_EGRESS) or ())
    return any(name.startswith(_ENGINES_PREFIX) for name in names)


class Hooks:
    def __init__(self, netlink: Netlink, programs: Mapping[str, int]) -> None:
        self._netlink = netlink
        self._programs = programs
        # The caller reads them again before it changes anything.
        self.qdiscs = Qdiscs(netlink)
        self._ids = {name: libbpf.program_info(fd).id for name, fd in programs.items()}
        # For each, the descriptor of its tcx link, if it has one.
        self.places: dict[Place, int | None] = {}
        # By ifindex: how often another program has removed one of ours.
        self.removals: Counter[int] = Counter()

    def tcx_chains(self) -> dict[Place, list[int] | None]:
        """The kernel announces no change of these, so the caller compares them from time to time."""
        return {each: libbpf.tcx_programs(each.ifindex, each.hook.tcx_side) for each in self.places}

    def neighbours(self, ifindex: int, hook: tc.Hook) -> list[str]:
        """The names of other software's programs and filters."""
        chain = libbpf.tcx_programs(ifindex, hook.tcx_side) or []
        names = [_program_name(each) for each in chain if each not in self._ids.values()]
        names += [each.name or f"a {each.kind} filter" for each in self.qdiscs.filters(ifindex, hook)]
        return list(dict.fromkeys(filter(_is_foreign, names)))

    def keep(self, place: Place) -> Reason | None:
        """Attaches the program, or moves it back to its place. Returns why it cannot."""
        chain = libbpf.tcx_programs(place.ifindex, place.hook.tcx_side)
        filters = self.qdiscs.filters(place.ifindex, place.hook)
        own_filter = next((each for each in filters if each.name == place.program), None)
        if place in self.places and not own_filter and self._ids[place.program] not in (chain or ()):
            self.removals[place.ifindex] += 1
        others = [each for each in filters if _is_foreign(each.name)]
        # Filters run after all tcx programs.
        if chain is not None and (place.is_first or not others):
            if not self._is_in_place(place, chain):
                self.release(place)
                self._attach_by_tcx(place)
            return None
        order = [each for each in filters if each in others or each is own_filter]
        if own_filter and own_filter is order[0 if place.is_first else -1]:
            return None
        self.release(place)
        return self._attach_as_filter(place, others)

    def release(self, place: Place) -> None:
        if place not in self.places:
            return
        if (link := self.places.pop(place)) is not None:
            os.close(link)
            return
        for each in self.qdiscs.filters(place.ifindex, place.hook):
            if each.name == place.program:
                tc.remove_filter(self._netlink, place.ifindex, place.hook, each)
        if place.program == RECEIVER and libbpf.tcx_programs(place.ifindex, libbpf.TCX_INGRESS) is not None:
            _remove_receiver(self._netlink, place.ifindex, self._alternative_name(place.ifindex))

    def _is_in_place(self, place: Place, chain: list[int]) -> bool:
        own = self._ids[place.program]
        if own not in chain:
            return False
        passed = chain[: chain.index(own)] if place.is_first else chain[chain.index(own) + 1 :]
        return not any(each not in self._ids.values() and _is_foreign(_program_name(each)) for each in passed)

    def _alternative_name(self, ifindex: int) -> str:
        return f"ovs-stt.{ifindex}.{self._ids[RECEIVER]}"

    def _attach_by_tcx(self, place: Place) -> None:
        side, fd = place.hook.tcx_side, self._programs[place.program]
        if place.program == RECEIVER:
            self.places[place] = None
            links.add_alternative_name(self._netlink, place.ifindex, self._alternative_name(place.ifindex))
            libbpf.tcx_attach_first(place.ifindex, side, fd)
        else:
            self.places[place] = tcx.link(place.ifindex, side, fd, first=place.is_first)

    def _attach_as_filter(self, place: Place, others: list[tc.Filter]) -> Reason | None:
        if place.hook is tc.Hook.EGRESS and self.qdiscs.hook_kinds.get(place.ifindex) == "ingress":
            # The ports' engine puts one on the switch's internal ports.
            if not tc.upgrade_to_clsact(self._netlink, place.ifindex):
                return Reason.INGRESS_QDISC
            self.qdiscs.hook_kinds[place.ifindex] = "clsact"
        priorities = [each.priority for each in others]
        priority = tc.first_priority(others) if place.is_first else _LAST_PRIORITY
        if priority > min(priorities, default=priority) if place.is_first else priority in priorities:
            return Reason.NO_HOOK
        # The qdisc stays for good: the kernel pauses a device when that comes or goes.
        self.qdiscs.add_clsact(place.ifindex)
        where = {"index": place.ifindex, "parent": place.hook, "info": priority << 16 | tc.ALL_PROTOCOLS}
        tc.put_filter(self._netlink, place.program, self._programs[place.program], handle=_HANDLE, **where)
        self.places[place] = None
        return None


def _remove_receiver(netlink: Netlink, ifindex: int, alternative_name: str) -> None:
    tcx.detach_by_id(ifindex, libbpf.TCX_INGRESS, int(alternative_name.rpartition(".")[2]))
    with contextlib.suppress(FileNotFoundError):
        links.remove_alternative_name(netlink, ifindex, alternative_name)


def _leftover_filters(netlink: Netlink) -> Iterator[tuple[int, tc.Hook, tc.Filter]]:
    qdiscs = Qdiscs(netlink)
    for ifindex in qdiscs.hook_kinds:
        for hook in tc.Hook:
            present = qdiscs.filters(ifindex, hook)
            yield from ((ifindex, hook, each) for each in present if each.name.startswith(_PREFIX))


def remove_leftovers() -> list[str]:
    """Removes what a killed daemon left, once no peer sends to it any more. Returns a line for each device.

    A frame's segments must all meet one program, so a new one cannot take over under traffic.
    """
    with contextlib.closing(Netlink()) as netlink:

        def receivers() -> list[tuple[int, str]]:
            return [each for each in links.alternative_names(netlink) if _ALTERNATIVE_NAME.fullmatch(each[1])]

        if not receivers() and not any(_leftover_filters(netlink)):
            return []
        time.sleep(DRAIN_SECONDS)
        devices = set()
        for ifindex, name in receivers():
            _remove_receiver(netlink, ifindex, name)
            devices.add(ifindex)
        for ifindex, hook, each in list(_leftover_filters(netlink)):
            tc.remove_filter(netlink, ifindex, hook, each)
            devices.add(ifindex)
        names = (link.name for link in links.all_links(netlink) if link.ifindex in devices)
        return [f"the accelerator's programs on {name}" for name in sorted(names)]
