"""Keeps the programs on the overlays' devices, and their tables in step with the spec and the host.

The programs ask peers, answer them and choose each frame's way by themselves. The daemon gives them the
verdicts, and a sign of life each second: without that, all traffic returns to the real tunnels.
"""

from __future__ import annotations

import dataclasses
import errno
import logging
import time
from collections.abc import Callable, Collection
from typing import Final

from ovs_stt.engine.accelerator.layout import (
    LEASE_SECONDS,
    Verdict,
    pack_overlay,
    unpack_overlay,
    unpack_prefix,
)
from ovs_stt.engine.accelerator.peers import OverlayPeers
from ovs_stt.engine.accelerator.spec import AcceleratorSpec, AcceleratorStatus, Network, Overlay
from ovs_stt.engine.accelerator.verdicts import judge
from ovs_stt.engine.key_path import KeyForm, KeyPath
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.underlay.peers import Peers
from ovs_stt.linux import tc
from ovs_stt.linux.links import Link
from ovs_stt.linux.view import Changes, HostView
from ovs_stt.protocol import OverlayKind

log = logging.getLogger(__name__)

_ALIVE_NANOSECONDS: Final = 3 * 10**9
# Long enough for a peer that misses the revocation.
_DRAIN_SECONDS: Final = LEASE_SECONDS + 0.5
_SWEEP_SECONDS: Final = 60


class Accelerator:
    """The caller holds the engine's lock."""

    def __init__(
        self,
        host: HostView,
        datapath: BpfObject,
        peers: Peers,
        key_path: KeyPath,
        send: Callable[[bytes], None],
    ) -> None:
        self._host = host
        self._datapath = datapath
        self._underlay = peers
        self._key_path = key_path
        self._peers = OverlayPeers(datapath, send)
        self._draining: frozenset[Network] = frozenset()
        self._drained_at = self._next_sweep = 0.0
        # An earlier daemon's work takes frames as before, but no lease is renewed until a spec has come.
        self._is_confirmed = False
        self._verdicts = {unpack_prefix(k): Verdict(v[0]) for k, v in datapath["stt_verdicts"].items()}
        self._entries = dict(datapath["stt_overlays"].items())
        adopted = (unpack_overlay(entry) for entry in self._entries.values())
        self._attached = {overlay: host.links[index] for overlay, index in adopted if index in host.links}
        self._spec = AcceleratorSpec(
            networks=self._prefixes(Verdict.ACCEPTED, Verdict.DRAINING),
            devices={overlay: link.name for overlay, link in self._attached.items()},
            encrypted=self._prefixes(Verdict.COVERED_BY_IPSEC),
        )
        peers.ipsec_followers.append(self._judge)

    @property
    def ifindexes(self) -> set[int]:
        return {link.ifindex for link in self._attached.values()}

    def start(self) -> None:
        self._attach(renew=self.ifindexes)

    def apply(self, spec: AcceleratorSpec) -> None:
        if dropped := self._spec.networks - spec.networks:
            self._draining |= dropped
            self._drained_at = time.monotonic() + _DRAIN_SECONDS
        if spec.networks != self._spec.networks:
            log.info(
                "accelerating Geneve and VXLAN to %s", ", ".join(sorted(map(str, spec.networks))) or "nobody"
            )
        if not spec.networks:
            spec = dataclasses.replace(spec, devices=self._spec.devices if self._draining else {})
        self._spec, self._is_confirmed = spec, True
        self._peers.set_known(spec.peers if spec.networks else frozenset())
        # The verdicts come first: a new UDP port may be one that IPsec covers.
        self._judge()
        self.tick()

    def follow(self, changes: Changes) -> bool:
        if not changes.devices.isdisjoint(self._spec.devices.values()) or changes.detached & self.ifindexes:
            self._attach(renew=changes.detached)
        return False

    def tick(self) -> None:
        now = time.monotonic()
        if self._draining and now >= self._drained_at:
            self._finish_draining()
        self._attach()
        if self._is_confirmed and self._spec.networks:
            self._set_alive_until(time.monotonic_ns() + _ALIVE_NANOSECONDS)
            self._peers.ask_some()
            if now >= self._next_sweep:
                self._next_sweep = now + _SWEEP_SECONDS
                self._peers.forget_idle()

    def close(self) -> None:
        """Leaves the programs to take what is still on its way."""
        self._is_confirmed = False
        self._set_alive_until(0)
        self._peers.revoke(self._attached, otherwise=Verdict.DAEMON_DOWN)
        if self._draining and not self._spec.networks:
            self._finish_draining()
            self._attach()

    def status(self) -> AcceleratorStatus:
        devices = sorted(link.name for link in self._attached.values())
        return AcceleratorStatus(bool(self._draining), devices, self._peers.describe(self._attached))

    def _prefixes(self, *verdicts: Verdict) -> frozenset[Network]:
        return frozenset(prefix for prefix, verdict in self._verdicts.items() if verdict in verdicts)

    def _set_alive_until(self, nanoseconds: int) -> None:
        self._datapath["stt_alive_until"].put(layout.FIRST, layout.COUNT.pack(nanoseconds))

    def _judge(self) -> None:
        verdicts = {}
        if self._spec.networks or self._draining:
            verdicts = judge(self._spec, self._draining, self._underlay.senders.allow, self._host.ipsec)
        if verdicts != self._verdicts:
            entries = {layout.pack_prefix(prefix): bytes([verdict]) for prefix, verdict in verdicts.items()}
            self._datapath["stt_verdicts"].replace_all(entries)
            self._verdicts = verdicts
            self._peers.revoke(self._attached)

    def _finish_draining(self) -> None:
        self._draining = frozenset()
        if not self._spec.networks:
            self._spec = AcceleratorSpec()
        self._judge()
        if not self._spec.networks:
            self._set_alive_until(0)
            self._peers.clear()
            self._underlay.forget_unused()

    def _attach(self, renew: Collection[int] = ()) -> None:
        """A device is in the table only while it has both programs."""
        links = {overlay: self._host.named(name) for overlay, name in self._spec.devices.items()}
        # VXLAN-GPE has no Ethernet header. A device with an address has the underlay's program.
        wanted = {
            overlay: link
            for overlay, link in links.items()
            if link and link.has_ethernet_header and link.ifindex not in self._underlay.underlays.attached
        }
        staying = {
            link.ifindex
            for overlay, link in self._attached.items()
            if overlay in wanted and wanted[overlay].ifindex == link.ifindex
        }
        gone = [(overlay, link) for overlay, link in self._attached.items() if link.ifindex not in staying]
        for overlay, link in gone:
            del self._attached[overlay]
            self._publish()
            if overlay.kind is OverlayKind.GENEVE:
                self._key_path.remove_target(link.name)
            tc.detach(self._host.netlink, link.ifindex)
        for overlay, link in wanted.items():
            try:
                self._connect(overlay, link, is_new=link.ifindex not in staying or link.ifindex in renew)
                self._attached[overlay] = link
            except OSError as error:
                # The news that it has gone is on its way.
                if error.errno != errno.ENODEV:
                    raise
        self._publish()
        if gone:
            self._peers.revoke(self._attached)

    def _connect(self, overlay: Overlay, link: Link, *, is_new: bool) -> None:
        """A filter needs a qdisc, and while that comes or goes the device drops packets. So tcx is better."""
        for hook, name in (tc.Hook.INGRESS, "stt_overlay_in"), (tc.Hook.EGRESS, "stt_overlay_out"):
            program = self._datapath.programs[name]
            if not tc.put_first_in_tcx(link.ifindex, program, hook) and is_new:
                tc.attach(self._host.netlink, link.ifindex, hook, name, program)
        if is_new and overlay.kind is OverlayKind.GENEVE:
            self._key_path.set_target(link.name, KeyForm.OVN_OPTION)

    def _publish(self) -> None:
        entries: dict[bytes, bytes] = {}
        for overlay, link in self._attached.items():
            if link.is_up:
                takes_option = overlay.kind is OverlayKind.GENEVE and self._key_path.works(link.name)
                entries |= pack_overlay(overlay, link.ifindex, takes_option)
        if entries != self._entries:
            self._datapath["stt_overlays"].replace_all(entries)
            self._entries = entries
