"""Keeps the receiving program on the devices where STT may arrive, and tells it the host's addresses."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Collection, Iterable
from typing import Final

from ovs_stt.engine.spec import Address
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.linux import tc
from ovs_stt.linux.links import USUAL_GSO_MAX_SIZE
from ovs_stt.linux.view import HostView

log = logging.getLogger(__name__)

# On a host with no more underlays than this, each peer is judged on all of them in advance.
_FEW: Final = 4
# The outer Ethernet, IPv6 and TCP headers, and the frame header.
MOST_OVERHEAD: Final = 92


class Underlays:
    """Unless the operator names them: the devices that have an address or lead to a peer."""

    def __init__(
        self, host: HostView, datapath: BpfObject, named: Collection[str], is_tunnel: Callable[[int], bool]
    ) -> None:
        self._host = host
        self._programs = datapath.programs
        self._addresses = datapath["stt_addresses"]
        self._is_tunnel = is_tunnel
        self.named = set(named)
        self.attached: set[int] = set()
        self.uses_tcx = False
        # Once a device has led to a peer it stays, since the peer may still send that way.
        # That ends when it loses its addresses, as it does on its way into a bridge.
        self._leading_to_peers: set[int] = set()
        self._addressed: set[int] = set()
        self._failures: dict[int, str] = {}
        self._unpublished: set[Address] = set()

    @property
    def likely(self) -> set[int]:
        """Those on which a peer may turn up when a link fails."""
        return self.attached if len(self.attached) <= _FEW else self._leading_to_peers

    @property
    def gso_max_size(self) -> int:
        """The longest frame that every device towards a peer takes whole, once it is wrapped."""
        links = filter(None, map(self._host.links.get, self._leading_to_peers))
        least = min((link.gso_max_size for link in links), default=USUAL_GSO_MAX_SIZE)
        return least - MOST_OVERHEAD if least < USUAL_GSO_MAX_SIZE else USUAL_GSO_MAX_SIZE

    def faults(self) -> list[str]:
        faults = list(self._failures.values())
        if self._unpublished:
            faults.append(
                f"this host has more than {self._addresses.capacity} addresses, and no tunnel can end at "
                f"the last {len(self._unpublished)}: remove some"
            )
        return faults

    def include(self, devices: set[int]) -> None:
        if not devices <= self._leading_to_peers:
            self._leading_to_peers |= devices
            self.refresh()

    def concerned_by(self, devices: set[int | str]) -> bool:
        return any(not devices.isdisjoint(own) for own in (self.attached, self.named, self._leading_to_peers))

    def follow_addresses(self, changed: Iterable[Address]) -> None:
        changed, self._unpublished = self._unpublished.union(changed), set()
        for address in sorted(changed, key=self._host.owns):
            if not self._host.owns(address):
                self._addresses.discard(layout.pack_address(address))
                continue
            try:
                self._addresses.put(layout.pack_address(address), layout.PRESENT)
            except OSError as error:
                if error.errno != errno.E2BIG:
                    raise
                self._unpublished.add(address)

    @property
    def lags_behind_addresses(self) -> bool:
        return self._addressed != self._host.addressed.keys()

    def refresh(self, detached: Collection[int] = ()) -> None:
        host = self._host
        lost_addresses, self._addressed = self._addressed - host.addressed.keys(), set(host.addressed)
        self._leading_to_peers = {
            each for each in self._leading_to_peers - lost_addresses if each in host.links
        }
        wanted = {ifindex for ifindex in self._candidates() if not self._is_tunnel(ifindex)}
        for ifindex in self.attached - wanted:
            tc.detach(host.netlink, ifindex)
            log.debug("no longer listening for STT on device %d", ifindex)
        self.attached = (self.attached & wanted).difference(detached)
        failures = {ifindex: text for ifindex in wanted - self.attached if (text := self._attach(ifindex))}
        for text in set(failures.values()) - set(self._failures.values()):
            log.warning("%s", text)
        self._failures = failures

    def check(self) -> None:
        """Mends what the kernel announces no change of."""
        self._host.poll(self._leading_to_peers)
        if self._failures:
            self.refresh()
        for ifindex in self.attached if self.uses_tcx else ():
            try:
                tc.put_first_in_tcx(ifindex, self._programs[self._program_for(ifindex)])
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise

    def _program_for(self, ifindex: int) -> str:
        link = self._host.links.get(ifindex)
        return "stt_underlay_ip" if link and not link.has_ethernet_header else "stt_underlay"

    def _attach(self, ifindex: int) -> str | None:
        """The filter stays beside the tcx program: `tc` shows it, and the kernel announces its loss."""
        name, program = self._host.links[ifindex].name, self._program_for(ifindex)
        try:
            self.uses_tcx = tc.put_first_in_tcx(ifindex, self._programs[program])
            tc.attach(self._host.netlink, ifindex, tc.Hook.INGRESS, program, self._programs[program])
        except OSError as error:
            if error.errno == errno.ENODEV:
                return None
            return f"cannot listen for STT on {name} ({error.strerror}): see `tc qdisc show dev {name}`"
        self.attached.add(ifindex)
        log.debug("listening for STT on %s", name)
        return None

    def _candidates(self) -> set[int]:
        links = self._host.links
        # The loopback device counts only where a tunnel ends on this host.
        chosen = {
            ifindex for ifindex in self._leading_to_peers if not self.named or links[ifindex].is_loopback
        }
        if self.named:
            return chosen | {link.ifindex for name in self.named if (link := self._host.named(name))}
        return chosen | {each for each in self._addressed if each in links and not links[each].is_loopback}
