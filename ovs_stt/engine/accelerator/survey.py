"""Finds the host's tunnels and the devices below them, and says which the accelerator can serve."""

from __future__ import annotations

import contextlib
import errno
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Final, NamedTuple

from ovs_stt.engine.accelerator.hooks import has_engines_program
from ovs_stt.engine.accelerator.status import Reason
from ovs_stt.linux import nftables, offloads, tunnels
from ovs_stt.linux.links import Link
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.qdiscs import Qdiscs
from ovs_stt.protocol import OverlayKind

_TUNNEL_OFFLOADS: Final = {False: "tx-udp_tnl-segmentation", True: "tx-udp_tnl-csum-segmentation"}
_TCP_OFFLOADS: Final = {4: "tx-tcp-segmentation", 6: "tx-tcp6-segmentation"}
# These read a packet's mark or socket, which STT keeps.
_BLIND_CLASSIFIERS: Final = {"fw", "cgroup", "matchall"}


class Tunnel(NamedTuple):
    link: Link
    kind: OverlayKind
    udp_port: int
    ip_versions: tuple[int, ...]
    reason: Reason | None


class Underlay(NamedTuple):
    link: Link
    nics: list[Link]
    # By IP version.
    has_tso: Mapping[int, bool]
    # Whether the NICs cut a tunnel's packets themselves: those without a UDP checksum, and those with one.
    offloads_tunnel: Mapping[bool, bool]
    is_classified: bool

    def judge(self, ip_version: int, has_udp_checksum: bool) -> Reason | None:
        """Why such a tunnel's frames keep the real tunnel here."""
        if self.offloads_tunnel[has_udp_checksum]:
            return Reason.OFFLOADED
        if not self.has_tso[ip_version]:
            return Reason.NO_NIC_TSO
        return Reason.CLASSIFIED if self.is_classified else None

    @property
    def reason(self) -> Reason | None:
        """The same, if that is so for every tunnel."""
        reasons = [self.judge(*tunnel) for tunnel in itertools.product(_TCP_OFFLOADS, _TUNNEL_OFFLOADS)]
        return reasons[0] if all(reasons) else None


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """The news that a device has gone may still be on its way."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def find_tunnels(netlink: Netlink, qdiscs: Qdiscs, host: Mapping[int, Link]) -> list[Tunnel]:
    """Leaves out the backing devices of STT ports, whose UDP packets never reach a wire."""
    candidates = [link for link in host.values() if link.kind in tunnels.KINDS]
    backing_ports = nftables.blocked_ports() if candidates else frozenset()
    found = []
    for link in candidates:
        with unless_gone():
            settings = tunnels.udp_tunnel(netlink, link)
            if settings.udp_port not in backing_ports and not has_engines_program(qdiscs, link.ifindex):
                kind = OverlayKind[(link.kind or "").upper()]
                reason = _judge_tunnel(link, settings, offloads.features(netlink, link.name))
                found.append(Tunnel(link, kind, settings.udp_port, settings.ip_versions, reason))
    return found


def _judge_tunnel(link: Link, settings: tunnels.UdpTunnel, features: Collection[str]) -> Reason | None:
    checks = {
        Reason.DOWN: link.is_up,
        Reason.NOT_ETHERNET: link.has_ethernet_header,
        Reason.OTHER_NAMESPACE: link.peer_namespace is None,
        Reason.REMOTE_CHECKSUM: not settings.offloads_checksums_to_peer,
        # Only GRO points a decapsulated packet's transport offset at its TCP header again.
        Reason.NO_GRO: "rx-gro" in features,
        Reason.NO_TSO: "tx-tcp-segmentation" in features,
    }
    return next((reason for reason, passed in checks.items() if not passed), None)


def describe_underlay(netlink: Netlink, qdiscs: Qdiscs, host: Mapping[int, Link], link: Link) -> Underlay:
    nics = tunnels.nics_below(link, host)
    common = set.intersection(*(offloads.features(netlink, nic.name) for nic in nics))
    classifiers = set().union(*(qdiscs.classifiers(each.ifindex) for each in {link, *nics}))
    return Underlay(
        link,
        nics,
        has_tso={version: name in common for version, name in _TCP_OFFLOADS.items()},
        offloads_tunnel={key: name in common for key, name in _TUNNEL_OFFLOADS.items()},
        is_classified=bool(classifiers - _BLIND_CLASSIFIERS),
    )
