"""Tells whether an IPsec policy of the host covers a flow. The engine's packets never meet those policies."""

from __future__ import annotations

import contextlib
import errno
import socket
import struct
from collections.abc import Collection, Iterator
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Final, NamedTuple

from ovs_stt.linux.netlink import Netlink, Notifications, Raw
from ovs_stt.protocol import Address

# From linux/xfrm.h.
INBOUND: Final = 0
OUTBOUND: Final = 1
_NETLINK_XFRM: Final = 6
_GET_POLICY: Final = 0x15
_GET_DEFAULT: Final = 0x28
_EXPIRY_AND_POLICY_GROUPS: Final = (2, 4)
_BLOCK: Final = 1
_TEMPLATE, _MARK, _INTERFACE_ID = 5, 21, 31
# struct xfrm_userpolicy_info: the selector's addresses, ports, family, prefix lengths and protocol,
# then the priority, direction and action.
_POLICY: Final = struct.Struct("=16s16s8sHBBB107xI4xBB6x")
# struct xfrm_userpolicy_default: the actions for inbound, forwarded and outbound packets.
_DEFAULTS: Final = struct.Struct("=BxB")
_BEHIND_EVERY_POLICY: Final = 1 << 32
_PORTS_AND_MASKS: Final = struct.Struct("!4H")
_MARK_AND_MASK: Final = struct.Struct("=II")
# STT's source ports all have these bits set.
_SOURCE_PORT_BITS: Final = 0xC000


class Masked(NamedTuple):
    value: int
    mask: int

    def matches(self, value: int, known_bits: int = -1) -> bool:
        return not (value ^ self.value) & self.mask & known_bits


class Policy(NamedTuple):
    priority: int
    # False for a policy that exempts traffic from a broader one.
    protects: bool
    direction: int
    protocol: int
    source: IPv4Network | IPv6Network
    destination: IPv4Network | IPv6Network
    source_port: Masked
    dst_port: Masked
    mark: Masked

    @property
    def peers(self) -> IPv4Network | IPv6Network:
        return self.destination if self.direction == OUTBOUND else self.source

    @property
    def peer(self) -> Address | None:
        """None where it covers more than one."""
        network = self.peers
        return network.network_address if network.prefixlen == network.max_prefixlen else None

    def applies(self, protocol: int, source: Address, destination: Address, dst_port: int, mark: int) -> bool:
        # The source port varies: protection counts if it may match, an exemption only if it must.
        if self.protects:
            known_bits = _SOURCE_PORT_BITS if protocol == socket.IPPROTO_TCP else 0
            source_port_matches = self.source_port.matches(_SOURCE_PORT_BITS, known_bits)
        else:
            source_port_matches = not self.source_port.mask
        return (
            source_port_matches
            and self.protocol in (0, protocol)
            and source in self.source
            and destination in self.destination
            and self.dst_port.matches(dst_port)
            and self.mark.matches(mark)
        )


def _parse(raw: Raw) -> Policy | None:
    destination, source, ports, family, *rest = raw.peek(_POLICY)
    destination_bits, source_bits, protocol, priority, direction, action = rest
    found = raw.attributes(_POLICY.size, (_TEMPLATE, _MARK, _INTERFACE_ID))
    # One with an interface ID applies only to what is routed into that interface.
    if direction not in (INBOUND, OUTBOUND) or any(found.get(_INTERFACE_ID, b"")):
        return None
    size = 4 if family == socket.AF_INET else 16
    dst_port, dst_mask, source_port, source_mask = _PORTS_AND_MASKS.unpack(ports)
    return Policy(
        priority=priority,
        protects=action == _BLOCK or _TEMPLATE in found,
        direction=direction,
        protocol=protocol,
        source=ip_network((source[:size], source_bits), strict=False),
        destination=ip_network((destination[:size], destination_bits), strict=False),
        source_port=Masked(source_port, source_mask),
        dst_port=Masked(dst_port, dst_mask),
        mark=Masked(*_MARK_AND_MASK.unpack(found.get(_MARK, bytes(_MARK_AND_MASK.size)))),
    )


def _blocking_defaults(netlink: Netlink) -> list[Policy]:
    """`ip xfrm policy setdefault ... block` acts as a last policy for all peers."""
    try:
        actions = netlink.request(_GET_DEFAULT, bytes(_DEFAULTS.size))[0].peek(_DEFAULTS)
    except OSError as error:
        # The answer of a kernel that has no default policies.
        if error.errno != errno.EINVAL:
            raise
        return []
    anything = Masked(0, 0)
    return [
        Policy(_BEHIND_EVERY_POLICY, True, direction, 0, everyone, everyone, anything, anything, anything)
        for direction, action in zip((INBOUND, OUTBOUND), actions, strict=True)
        for everyone in (ip_network("0.0.0.0/0"), ip_network("::/0"))
        if action == _BLOCK
    ]


class Policies:
    def __init__(self) -> None:
        # By direction and peer, since a host may have a few for each of thousands of peers.
        self._policies: dict[tuple[int, Address | None], list[Policy]] = {}
        # The bits of a packet's mark by which some policy selects.
        self.marks = 0
        self.notifications: Notifications | None = None
        # A kernel may lack IPsec.
        with contextlib.suppress(OSError):
            self.notifications = Notifications(_NETLINK_XFRM, _EXPIRY_AND_POLICY_GROUPS)

    def __iter__(self) -> Iterator[Policy]:
        return (policy for policies in self._policies.values() for policy in policies)

    def take_notice(self) -> bool:
        """Says whether the kernel has announced a change since the last call."""
        return self.notifications is not None and self.notifications.drain() != []

    def reload(self) -> None:
        if self.notifications is None:
            return
        with contextlib.closing(Netlink(_NETLINK_XFRM)) as netlink:
            policies = [*map(_parse, netlink.dump(_GET_POLICY, b"")), *_blocking_defaults(netlink)]
        self._policies, self.marks = {}, 0
        for policy in filter(None, policies):
            self._policies.setdefault((policy.direction, policy.peer), []).append(policy)
            self.marks |= policy.mark.mask

    def cover(
        self,
        direction: int,
        source: Address,
        destination: Address,
        dst_ports: Collection[int],
        mark: int = 0,
        protocol: int = socket.IPPROTO_TCP,
    ) -> bool:
        if not self._policies:
            return False
        peer = destination if direction == OUTBOUND else source
        candidates = self._policies.get((direction, peer), []) + self._policies.get((direction, None), [])
        for dst_port in dst_ports:
            applying = [
                each for each in candidates if each.applies(protocol, source, destination, dst_port, mark)
            ]
            if applying and min(applying, key=lambda each: (each.priority, not each.protects)).protects:
                return True
        return False

    def close(self) -> None:
        if self.notifications:
            self.notifications.close()
