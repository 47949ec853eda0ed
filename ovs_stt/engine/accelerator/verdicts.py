"""Decides with which peers this host may exchange STT, by its lists and its IPsec policies."""

from __future__ import annotations

import socket
from collections.abc import Collection, Iterable
from ipaddress import IPv4Network, IPv6Network
from typing import TypeAlias

from ovs_stt.engine.accelerator.status import Peer, Reason
from ovs_stt.engine.spec import DEFAULT_DST_PORT
from ovs_stt.linux.ipsec import OUTBOUND, Policy

Network: TypeAlias = IPv4Network | IPv6Network


def judge_peer(
    peer: Peer, networks: Collection[Network], allow: Collection[Network], policies: Iterable[Policy]
) -> Reason | None:
    if not networks:
        return Reason.OFF
    if not any(peer.remote in network for network in networks):
        return Reason.NOT_LISTED
    if allow and not any(peer.remote in network for network in allow):
        return Reason.NOT_ALLOWED
    covering = [policy for policy in policies if peer.remote in policy.peers]
    services = (socket.IPPROTO_UDP, peer.udp_port), (socket.IPPROTO_TCP, DEFAULT_DST_PORT)
    return Reason.IPSEC if any(_is_protected(covering, *service) for service in services) else None


def admitted(networks: Collection[Network], allow: Collection[Network]) -> set[Network]:
    """The addresses that are in both lists. Of two networks that overlap, one lies within the other."""
    if not allow:
        return set(networks)
    pairs = ((a, b) for a in networks for b in allow if a.version == b.version and a.overlaps(b))
    return {max(pair, key=lambda network: network.prefixlen) for pair in pairs}


def _is_protected(policies: Collection[Policy], protocol: int, port: int) -> bool:
    """Protection counts if it may apply, in either direction, and an exemption only if it must."""
    applying = [each for each in policies if each.protocol in (0, protocol) and each.dst_port.matches(port)]
    exemptions = [policy for policy in applying if not policy.protects]
    return any(
        policy.protects and not any(_exempts(exemption, policy) for exemption in exemptions)
        for policy in applying
    )


def _exempts(exemption: Policy, policy: Policy) -> bool:
    """Whether it wins for every packet of one peer, protocol and port that the policy would protect."""
    wide, narrow = (
        each.source if each.direction == OUTBOUND else each.destination for each in (exemption, policy)
    )
    return (
        exemption.direction == policy.direction
        and exemption.priority < policy.priority
        and not (exemption.source_port.mask or exemption.mark.mask)
        and narrow.network_address in wide
        and wide.prefixlen <= narrow.prefixlen
    )
