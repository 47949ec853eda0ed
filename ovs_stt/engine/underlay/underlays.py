"""Keeps the receiving program on the devices where STT may arrive, and tells it the host's addresses."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable, Collection, Iterable
from typing import Final

from ovs_stt.engine.spec import Address
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import UnderlayRole
from ovs_stt.errors import SttError
from ovs_stt.linux import tc
from ovs_stt.linux.links import USUAL_GSO_MAX_SIZE, Link
from ovs_stt.linux.view import HostView

log = logging.getLogger(__name__)

# On a host with no more underlays than this, each peer is judged on all of them in advance.
_FEW: Final = 4
# The outer Ethernet, IPv6 and TCP headers, and the frame header.
MOST_OVERHEAD: Final = 92
# An address on one of these is a tenant's gateway more often than a tunnel's end. WireGuard is not listed.
_TUNNEL_KINDS: Final = {
    *("vxlan", "geneve", "bareudp", "gtp", "ipip", "sit", "ip6tnl"),
    *("gre", "gretap", "erspan", "ip6gre", "ip6gretap", "ip6erspan"),
}
# None is a NIC.
_UPLINK_KINDS: Final = {None, "bond", "team", "vlan"}
# A veth with no address is an uplink in a container, but on most hosts a tenant's link.
_MAX_SPARE_VETHS: Final = 8
# The internal ports of Open vSwitch's two datapaths. To police one, it deletes the qdisc `ingress` and
# adds its own, which fails if ours is back by then.
_INTERNAL_PORT_KINDS: Final = {"openvswitch", "tun"}
_POLICING_PAUSE_SECONDS: Final = 0.5


def _parent_of_ipvlan(link: Link) -> int | None:
    return link.peer if link.kind == "ipvlan" and link.peer_namespace is None else None


class Underlays:
    """Unless the operator names them: the devices that have an address or lead to a peer.

    The program is also on the spares, which are the uplinks to which a route could fail over.
    """

    def __init__(
        self, host: HostView, datapath: BpfObject, named: Collection[str], is_tunnel: Callable[[int], bool]
    ) -> None:
        self._host = host
        self._programs = datapath.programs
        self._addresses = datapath["stt_addresses"]
        self._roles = datapath["stt_underlays"]
        self._is_tunnel = is_tunnel
        self.named = set(named)
        self.attached: set[int] = set()
        self.spares: set[int] = set()
        self.uses_tcx = tc.has_tcx()
        self._published_roles: dict[bytes, bytes] = {}
        # By device: the monotonic time until which it is left to Open vSwitch.
        self._paused: dict[int, float] = {}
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

    def with_parents(self, devices: set[int]) -> set[int]:
        """Those that exist, and the parent of each ipvlan device, on which its packets come in."""
        links = [link for each in devices if (link := self._host.links.get(each))]
        parents = set(map(_parent_of_ipvlan, links))
        return {link.ifindex for link in links} | (self._host.links.keys() & parents)

    def ipvlans_on(self, ifindex: int) -> list[int]:
        links = filter(None, map(self._host.links.get, self.attached))
        return [link.ifindex for link in links if _parent_of_ipvlan(link) == ifindex]

    def include(self, devices: set[int]) -> None:
        if new := devices - self._leading_to_peers:
            self._leading_to_peers |= devices
            for ifindex in () if self.uses_tcx else new & self.attached:
                tc.upgrade_to_clsact(self._host.netlink, ifindex)
            self.refresh()

    def concerned_by(self, devices: set[int | str]) -> bool:
        return any(
            not devices.isdisjoint(own)
            for own in (self.attached, self.spares, self.named, self._leading_to_peers)
        )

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
            self._detach(ifindex)
        lost_filter = set() if self.uses_tcx else self.attached.intersection(detached)
        now = time.monotonic()
        self._paused |= dict.fromkeys(lost_filter & wanted, now + _POLICING_PAUSE_SECONDS)
        self._paused = {
            each: end for each, end in self._paused.items() if end > now and self._may_be_policed(each)
        }
        self.attached = (self.attached & wanted) - lost_filter
        self.spares -= wanted if self.uses_tcx else wanted.union(detached)
        self.publish_roles()
        missing = wanted - self.attached - self._paused.keys()
        failures = {ifindex: text for ifindex in missing if (text := self._attach(ifindex, self.attached))}
        for text in set(failures.values()) - set(self._failures.values()):
            log.warning("%s", text)
        self._failures = failures

    def check(self) -> None:
        """Mends what the kernel announces no change of, and follows the spares."""
        self._host.poll(self._leading_to_peers)
        if self._failures or self._paused or any(map(self._is_tunnel, self.attached)):
            self.refresh()
        self._refresh_spares()
        for ifindex in self.attached | self.spares if self.uses_tcx else ():
            try:
                tc.put_first_in_tcx(ifindex, self._programs[self._program_for(ifindex)])
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise

    def publish_roles(self, spares: Iterable[int] = ()) -> None:
        roles = dict.fromkeys(self.spares.union(spares), UnderlayRole.SPARE)
        if self.named:
            named = (link.ifindex for link in map(self._host.named, self.named) if link)
            roles = dict.fromkeys((0, *named), UnderlayRole.NAMED)
        entries = {layout.INDEX.pack(ifindex): layout.INDEX.pack(role) for ifindex, role in roles.items()}
        if entries != self._published_roles:
            self._roles.replace_all(entries)
            self._published_roles = entries

    def _refresh_spares(self) -> None:
        """Once a tick and not on each change, since a tenant's new veth looks like one for a moment."""
        taken = self.attached | self._failures.keys() | self._paused.keys()
        free = [
            link
            for link in self._host.links.values()
            if link.ifindex not in taken and self._may_be_spare(link)
        ]
        wanted = {link.ifindex for link in free if link.kind in _UPLINK_KINDS}
        # Without tcx, the program would need a qdisc that the tenant's switch or plugin may want.
        if self.uses_tcx:
            # Of a pair with both ends here, one is about to move, and would take the program along.
            veths = (link.ifindex for link in free if link.kind == "veth" and link.peer_namespace is not None)
            wanted.update(sorted(veths)[:_MAX_SPARE_VETHS])
        for ifindex in self.spares - wanted:
            self._detach(ifindex)
        self.spares &= wanted
        self.publish_roles(wanted)
        for ifindex in wanted - self.spares:
            if failure := self._attach(ifindex, self.spares):
                log.debug("%s", failure)

    def _may_be_spare(self, link: Link) -> bool:
        return not (self.named or link.is_switch_port or not link.mac or self._is_tunnel(link.ifindex))

    def _may_be_policed(self, ifindex: int) -> bool:
        """Not one that leads to peers: Open vSwitch deletes the qdisc `ingress` whenever it starts."""
        link = self._host.links.get(ifindex)
        return bool(link and link.kind in _INTERNAL_PORT_KINDS and ifindex not in self._leading_to_peers)

    def _program_for(self, ifindex: int) -> str:
        link = self._host.links.get(ifindex)
        return "stt_underlay_ip" if link and not link.has_ethernet_header else "stt_underlay"

    def _attach(self, ifindex: int, group: set[int]) -> str | None:
        """Adds the device to the group, or returns why it cannot."""
        netlink, name = self._host.netlink, self._host.links[ifindex].name
        program = self._program_for(ifindex)
        fd = self._programs[program]
        try:
            tc.attach(
                netlink, ifindex, tc.Hook.INGRESS, program, fd, classic_qdisc=self._may_be_policed(ifindex)
            )
            # Version 0.1.0 left a qdisc beside tcx. Removing one drops packets, so a peer's device keeps it.
            if self.uses_tcx and ifindex not in self._leading_to_peers:
                tc.put_first_in_tcx(ifindex, fd)
                tc.remove_filters(netlink, ifindex, [tc.Hook.INGRESS])
        except SttError as error:
            return f"cannot listen for STT on {name}: {error}"
        except OSError as error:
            if error.errno == errno.ENODEV:
                return None
            return f"cannot listen for STT on {name} ({error.strerror}): see `tc qdisc show dev {name}`"
        group.add(ifindex)
        log.debug("listening for STT on %s", name)
        return None

    def _detach(self, ifindex: int) -> None:
        # A device that has become a port's has that port's program at this hook.
        if not self._is_tunnel(ifindex):
            tc.detach(self._host.netlink, ifindex, [tc.Hook.INGRESS])
        log.debug("no longer listening for STT on device %d", ifindex)

    def _candidates(self) -> set[int]:
        links = self._host.links
        # The loopback device counts only where a tunnel ends on this host.
        chosen = {
            ifindex for ifindex in self._leading_to_peers if not self.named or links[ifindex].is_loopback
        }
        if self.named:
            return chosen | self.with_parents(
                {link.ifindex for link in map(self._host.named, self.named) if link}
            )
        addressed = filter(None, map(links.get, self._addressed))
        return chosen | self.with_parents(
            {link.ifindex for link in addressed if not link.is_loopback and link.kind not in _TUNNEL_KINDS}
        )
