"""Keeps up the kernel's side of the path by which wide keys reach Open vSwitch's tunnel devices.

bpf/ports/helper.h describes the path. The switch makes the devices, the helper's and the targets', and
makes them anew whenever it likes, so they are known here by name.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Final

from ovs_stt.engine.spec import SWITCH_TUNNEL_MTU, WIDE_KEY_ID, WIDE_KEY_OPTION
from ovs_stt.engine.status import KeyProblem, KeyTarget
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import FIRST, INDEX
from ovs_stt.errors import SttError
from ovs_stt.linux import links, mirred, tc
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.view import Changes, HostView

log = logging.getLogger(__name__)

_LOOPBACK: Final = 1
_HELPER: Final = struct.Struct("=I16s")
# Form, a reserved word, name.
_TARGET: Final = struct.Struct("=I4x16s")
# Ethernet header, form, target, key.
_PROBE: Final = struct.Struct("=14sHI8s")
_PROBE_ETHERTYPE: Final = 0x88B5
# Each byte differs, so that one out of place shows.
_PROBE_KEY: Final = 0xF1E2D3C4B5A69788
_PROBE_SECONDS: Final = 1.0


class KeyForm(enum.IntEnum):
    """Where a device's bridge expects a wide key."""

    TUN_ID = 1
    OPTION = 2


@dataclass
class _Target:
    form: KeyForm
    # What is in the kernel for it.
    ifindex: int = 0
    entry: bytes = b""
    # Of the last probe since that changed.
    works: bool | None = None
    probed_at: float = 0.0


def _name(packed: bytes) -> str:
    return packed.rstrip(b"\0").decode()


def _expected_sighting(form: KeyForm) -> bytes:
    tun_id, option, value = {
        KeyForm.TUN_ID: (_PROBE_KEY, (0, 0, 0), 0),
        KeyForm.OPTION: (WIDE_KEY_ID, WIDE_KEY_OPTION, _PROBE_KEY),
    }[form]
    option_class, option_type, length = option
    return struct.pack("!QHBB12s", tun_id, option_class, option_type, length // 4, value.to_bytes(length))


def remove_filters(netlink: Netlink) -> list[str]:
    """For `cleanup`. The helper's own programs go as any device's do."""
    present = mirred.targets(netlink, _LOOPBACK)
    mirred.remove(netlink, _LOOPBACK, present)
    return ["tc filters for wide keys on lo"] if present else []


class KeyPath:
    """Any thread may call it. What it cannot set up becomes its `failure`, and `repair` tries again."""

    def __init__(self, host: HostView, datapath: BpfObject, lock: AbstractContextManager[object]) -> None:
        self._host = host
        self._datapath = datapath
        self._lock = lock
        self._entries = datapath["stt_key_targets"]
        self._helper_ifindex, name = _HELPER.unpack(datapath.single("stt_key_helper"))
        self.helper: str | None = _name(name) or None
        self.failure: str | None = None
        self._targets: dict[str, _Target] = {}
        for key, entry in self._entries.items():
            form, name = _TARGET.unpack(entry)
            self._targets[_name(name)] = _Target(KeyForm(form), INDEX.unpack(key)[0], entry)
        # These have this daemon's programs.
        self._helper_attached = False
        self._filters: set[int] = set()
        self._unfinished = True

    def owns(self, ifindex: int) -> bool:
        return bool(ifindex == self._helper_ifindex)

    def targets(self) -> dict[str, KeyForm]:
        with self._lock:
            return {name: target.form for name, target in self._targets.items()}

    def status(self) -> list[KeyTarget]:
        with self._lock:
            return [
                KeyTarget(name, target.form.name.lower(), bool(target.works), problem, code)
                for name, target in sorted(self._targets.items())
                for code, problem in [self._missing_part(target)]
            ]

    def set_helper(self, name: str | None) -> None:
        """Sets the helper bridge's device. Install the bridge's flows first."""
        with self._lock:
            if name != self.helper:
                self.helper, self._unfinished = name, True
                self.repair()

    def set_target(self, name: str, form: KeyForm) -> None:
        with self._lock:
            target = self._targets.setdefault(name, _Target(form))
            if target.form != form or not target.entry:
                target.form = form
                with self._attempt():
                    self._settle_target(name, target)

    def remove_target(self, name: str) -> None:
        with self._lock, self._attempt():
            if target := self._targets.pop(name, None):
                self._withdraw(target)

    def follow(self, changes: Changes) -> bool:
        lost = changes.detached & {_LOOPBACK, self._helper_ifindex}
        self._helper_attached &= self._helper_ifindex not in lost
        if lost or not changes.devices.isdisjoint([self.helper or "", *self._targets]):
            self._unfinished = True
            self.repair()
        return False

    def check(self) -> None:
        if self._helper_attached and tc.is_lost_from_tcx(self._host.netlink, self._helper_ifindex):
            self.follow(Changes(detached={self._helper_ifindex}))

    def repair(self) -> None:
        """Cheap unless something is left to do."""
        with self._lock:
            if not self._unfinished:
                return
            self._unfinished, self.failure = False, None
            with self._attempt():
                self._settle_helper()
            with self._attempt():
                present = mirred.targets(self._host.netlink, _LOOPBACK)
                if self._filters - present:
                    log.warning("a tc filter for wide keys was removed from lo; restoring it")
                self._filters &= present
                for name, target in self._targets.items():
                    self._settle_target(name, target)
                wanted = {target.ifindex for target in self._targets.values()}
                mirred.remove(self._host.netlink, _LOOPBACK, present - wanted)

    def longest_unprobed(self) -> tuple[str, float] | None:
        """A target whose device exists, with the monotonic time of the last probe that reached it, or 0."""
        with self._lock:
            times = {
                name: target.probed_at if target.works else 0.0
                for name, target in self._targets.items()
                if target.ifindex
            }
        return min(times.items(), key=lambda entry: entry[1], default=None)

    def probe(self, name: str) -> str | None:
        """Sends a frame of our own along the path, as far as the target. Returns why it did not arrive."""
        with self._lock:
            target, helper = self._targets.get(name), self.helper
            if not target:
                return None
            form, ifindex, (_, missing) = target.form, target.ifindex, self._missing_part(target)
        arrived = not missing and self._send_probe(helper or "", ifindex, form)
        with self._lock:
            if (form, ifindex) == (target.form, target.ifindex):
                target.works, target.probed_at = arrived, time.monotonic()
        return None if arrived else missing or "a test frame did not come through the helper bridge and lo"

    def _send_probe(self, helper: str, ifindex: int, form: KeyForm) -> bool:
        sightings, key = self._datapath["stt_key_probes"], INDEX.pack(ifindex)
        sightings.discard(key)
        frame = _PROBE.pack(_PROBE_ETHERTYPE.to_bytes(14), form, ifindex, _PROBE_KEY.to_bytes(8))
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender, contextlib.suppress(OSError):
            sender.sendto(frame, (helper, _PROBE_ETHERTYPE))
        deadline = time.monotonic() + _PROBE_SECONDS
        while not (seen := sightings.get(key)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return seen == _expected_sighting(form)

    def _missing_part(self, target: _Target) -> tuple[KeyProblem, str] | tuple[None, None]:
        loopback = self._host.links.get(_LOOPBACK)
        if self.failure:
            return KeyProblem.NO_FILTERS, self.failure
        if not self._helper_attached:
            return KeyProblem.NO_HELPER, "the helper bridge is not ready"
        if not target.ifindex:
            return KeyProblem.NO_DEVICE, "the switch has not made the device"
        if not (loopback and loopback.is_up):
            return KeyProblem.LOOPBACK_DOWN, "lo is down; run `ip link set lo up`"
        return None, None

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SttError) as error:
            self.failure, self._unfinished = f"cannot set up the tc filters ({error})", True

    def _ifindex(self, name: str | None) -> int:
        link = self._host.named(name or "")
        return link.ifindex if link else 0

    def _attach(self, ifindex: int, ingress: str, egress: str) -> None:
        for hook, program in (tc.Hook.EGRESS, egress), (tc.Hook.INGRESS, ingress):
            tc.attach(self._host.netlink, ifindex, hook, program, self._datapath.programs[program])

    def _settle_helper(self) -> None:
        ifindex = self._ifindex(self.helper)
        if ifindex != self._helper_ifindex:
            self._helper_attached = False
            for target in self._targets.values():
                target.works = None
        if ifindex and not self._helper_attached:
            self._attach(ifindex, "stt_helper_in", "stt_helper_out")
            self._helper_attached = True
        self._datapath["stt_key_helper"].put(FIRST, _HELPER.pack(ifindex, (self.helper or "").encode()))
        self._helper_ifindex = ifindex
        if (link := self._host.links.get(ifindex)) and link.master:
            links.restore(self._host.netlink, link, SWITCH_TUNNEL_MTU)

    def _settle_target(self, name: str, target: _Target) -> None:
        netlink, ifindex = self._host.netlink, self._ifindex(name)
        if ifindex != target.ifindex:
            self._withdraw(target)
        if not ifindex:
            return
        if ifindex not in self._filters:
            mirred.put(netlink, _LOOPBACK, ifindex, "stt_loopback", self._datapath.programs["stt_loopback"])
            self._filters.add(ifindex)
        entry = _TARGET.pack(target.form, name.encode())
        if entry != target.entry:
            self._entries.put(INDEX.pack(ifindex), entry)
            target.ifindex, target.entry, target.works = ifindex, entry, None

    def _withdraw(self, target: _Target) -> None:
        if ifindex := target.ifindex:
            for table in self._entries, self._datapath["stt_key_probes"]:
                table.discard(INDEX.pack(ifindex))
            target.ifindex, target.entry, target.works = 0, b"", None
            self._filters.discard(ifindex)
            mirred.remove(self._host.netlink, _LOOPBACK, {ifindex})
