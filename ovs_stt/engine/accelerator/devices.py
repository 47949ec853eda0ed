"""Keeps the programs on the tunnels and on the devices below them, as those come and go."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable, Collection, Mapping
from typing import Final

from ovs_stt.engine.accelerator import layout, survey
from ovs_stt.engine.accelerator.hooks import CATCHER, RECEIVER, SKIPPER, Hooks, Place
from ovs_stt.engine.accelerator.messages import DRAIN_SECONDS
from ovs_stt.engine.accelerator.status import PROBLEMS, Neighbour, Peer, Reason
from ovs_stt.engine.accelerator.survey import Tunnel, Underlay
from ovs_stt.engine.tables.layout import INDEX
from ovs_stt.linux import tc, tunnels
from ovs_stt.linux.libbpf import Map
from ovs_stt.linux.qdiscs import Qdiscs
from ovs_stt.linux.view import HostView

log = logging.getLogger(__name__)

# With any other reason, a device has no socket here that takes what the receiver rebuilds.
_STILL_RECEIVING: Final = (None, Reason.NO_TSO, Reason.NO_GRO)


class Devices:
    def __init__(self, host: HostView, programs: Mapping[str, int], served: Map) -> None:
        self._host = host
        self._hooks = Hooks(host.netlink, programs)
        self._served = served
        self._tunnels: list[Tunnel] = []
        self._underlays: dict[int, Underlay] = {}
        # The tunnels' ports that peers may send to, each with its IP version and kind.
        self._open_ports: set[tuple[int, int, int]] = set()
        self._chains: object = None
        # By ifindex: until when a device that is no underlay any more still takes frames.
        self._leaving: dict[int, float] = {}
        self.left_alone: dict[str, Reason] = {}
        # Given a tunnel device's name. The others are as good as absent.
        self.is_chosen: Callable[[str], bool] = lambda _: True

    @property
    def names(self) -> list[str]:
        return sorted(each.link.name for each in self._tunnels if each.link.name not in self.left_alone)

    @property
    def underlay_names(self) -> list[str]:
        return sorted(each.link.name for each in self._underlays.values())

    def has_changed(self) -> bool:
        """In ways that the kernel does not announce."""
        with survey.unless_gone():
            is_due = min(self._leaving.values(), default=float("inf")) <= time.monotonic()
            return is_due or self._chains != self._hooks.tcx_chains()
        return True

    def refresh(self, underlays: Collection[int]) -> None:
        """Serves the tunnels over these devices. With none, it serves no tunnel."""
        host = self._host
        reasons: dict[str, Reason] = {}
        self._hooks.qdiscs = Qdiscs(host.netlink)
        found = survey.find_tunnels(host.netlink, self._hooks.qdiscs, host.links)
        self._tunnels = [each for each in found if self.is_chosen(each.link.name)]
        self._publish_ports()
        self._choose_underlays(underlays, reasons)
        wanted = [Place(ifindex, RECEIVER) for ifindex in (*self._underlays, *self._leaving)]
        # Where nothing can move, the host only receives, and its own frames pass no program.
        is_sending = any(not each.reason for each in self._underlays.values())
        for ifindex in self._underlays if is_sending else ():
            wanted.append(Place(ifindex, CATCHER))
            with survey.unless_gone():
                wanted += [Place(ifindex, SKIPPER)] * bool(self._hooks.neighbours(ifindex, tc.Hook.EGRESS))
        for tunnel in self._tunnels:
            if tunnel.reason:
                reasons[tunnel.link.name] = tunnel.reason
            elif is_sending:
                wanted.append(Place(tunnel.link.ifindex, f"stta_{tunnel.link.kind}"))
        self._attach(wanted, reasons)
        for name, reason in reasons.items() - self.left_alone.items():
            level = logging.DEBUG if reason is Reason.DOWN else logging.INFO
            log.log(level, "%s is left alone, since %s", name, PROBLEMS[reason])
        self.left_alone = reasons
        with survey.unless_gone():
            self._chains = self._hooks.tcx_chains()

    def judge_receiving(self, peer: Peer, ifindex: int) -> Reason | None:
        if ifindex not in self._underlays:
            return Reason.OFF
        return (
            None if (peer.udp_port, peer.remote.version, peer.kind) in self._open_ports else Reason.NO_DEVICE
        )

    def judge_sending(self, ifindex: int, ip_version: int, has_udp_checksum: bool) -> Reason | None:
        underlay = self._underlays.get(ifindex)
        if not underlay:
            return Reason.OFF
        return underlay.judge(ip_version, has_udp_checksum) or self.left_alone.get(underlay.link.name)

    def idle_underlays(self) -> dict[str, Reason]:
        return {each.link.name: each.reason for each in self._underlays.values() if each.reason}

    def neighbours(self) -> list[Neighbour]:
        found = []
        for ifindex, hook in sorted({(place.ifindex, place.hook) for place in self._hooks.places}):
            with survey.unless_gone():
                names = self._hooks.neighbours(ifindex, hook)
                found += [Neighbour(self._name(ifindex), hook.name.lower(), name) for name in names]
        return found

    def removals(self) -> dict[str, int]:
        counts = self._hooks.removals
        return {
            self._name(ifindex): count for ifindex, count in counts.items() if ifindex in self._host.links
        }

    def close(self) -> None:
        self._hooks.qdiscs = Qdiscs(self._host.netlink)
        self._attach([], {})

    def _name(self, ifindex: int) -> str:
        link = self._host.links.get(ifindex)
        return link.name if link else str(ifindex)

    def _publish_ports(self) -> None:
        """Devices can share a port, and a frame for it may be for any of them."""

        def ports(*reasons: Reason | None) -> set[tuple[int, int, int]]:
            chosen = (each for each in self._tunnels if each.reason in reasons)
            return {(each.udp_port, version, each.kind) for each in chosen for version in each.ip_versions}

        receiving = ports(*_STILL_RECEIVING)
        self._open_ports = receiving - ports(Reason.NO_GRO)
        self._served.replace_all(
            {
                layout.SERVED_PORT.pack(port, layout.ETHERTYPES[version]): INDEX.pack(kind)
                for port, version, kind in receiving
            }
        )

    def _choose_underlays(self, candidates: Collection[int], reasons: dict[str, Reason]) -> None:
        host, now, chosen = self._host, time.monotonic(), {}
        for link in filter(None, map(host.links.get, candidates)):
            if not link.has_ethernet_header:
                reasons[link.name] = Reason.NOT_ETHERNET
            elif not link.is_loopback and link.kind not in tunnels.KINDS:
                with survey.unless_gone():
                    chosen[link.ifindex] = survey.describe_underlay(
                        host.netlink, self._hooks.qdiscs, host.links, link
                    )
        leaving = self._leaving | dict.fromkeys(self._underlays, now + DRAIN_SECONDS)
        self._leaving = {each: until for each, until in leaving.items() if until > now and each not in chosen}
        self._underlays = chosen

    def _attach(self, wanted: Collection[Place], reasons: dict[str, Reason]) -> None:
        for place in self._hooks.places.keys() - set(wanted):
            with survey.unless_gone():
                self._hooks.release(place)
        for place in wanted:
            try:
                reason = self._hooks.keep(place)
            except OSError as error:
                # A device whose filters are a shared block refuses one of its own, for example.
                reason = None if error.errno == errno.ENODEV else Reason.NO_HOOK
                log.debug("cannot attach %s to %s: %s", place.program, self._name(place.ifindex), error)
            if reason:
                reasons[self._name(place.ifindex)] = reason
                if place.program == RECEIVER:
                    self._underlays.pop(place.ifindex, None)
