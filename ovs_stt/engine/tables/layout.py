"""The bytes of the engine's tables, mirroring the headers in bpf/common/ and bpf/ports/."""

from __future__ import annotations

import enum
import socket
import struct
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Final, NamedTuple

from ovs_stt.engine.spec import Address
from ovs_stt.linux.routes import RouteQuery

# Rises with any change to a table that a running engine hands to its successor.
STATE_FORMAT: Final = 1

_MAPPED_PREFIX: Final = bytes(10) + b"\xff\xff"
NO_ADDRESS: Final = bytes(16)

INDEX: Final = struct.Struct("=I")
FIRST: Final = INDEX.pack(0)
PRESENT: Final = b"\1"
TX_PORT_KEY: Final = struct.Struct("=II")
CUT_KEY: Final = struct.Struct("=II")
PEER_PORT: Final = struct.Struct("=Q16s")
# Behind a tunnel: ifindex, MTU, MAC, UDP port, attachment, flags, the switch's two addresses.
PORT_TAIL: Final = struct.Struct("=II6sHII16s16s")
# Source, next hop, ifindex, MTU, is local, refusal.
PATH: Final = struct.Struct("=16s16sIIII")
SENDER: Final = struct.Struct("=8xI4x")
# Until when, and the MTU.
REPORTED_MTU: Final = struct.Struct("=QQ")
# Packets, bytes and the time of the last one: received, then sent.
PEER_COUNTERS: Final = struct.Struct("=6Q")
# Packets, and the time of the last one.
REFUSAL: Final = struct.Struct("=QQ")
COUNT: Final = struct.Struct("=Q")
PORT_COUNTERS: Final = struct.Struct("=6Q")
COUNTER_SLOTS: Final = 16
TOTALS: Final = struct.Struct(f"={COUNTER_SLOTS + 64}Q")
# Ethernet addresses and type, start of the packet, kind, ifindex, VLAN tag and priority.
# A path key and a tunnel follow.
UPCALL_HEADER: Final = struct.Struct("=12xHHII8x")
UPCALL_ETHERTYPE: Final = 0x88B5

_PATH_KEY: Final = struct.Struct("=16s16sIH2x")
_TUNNEL_TAIL: Final = struct.Struct("=8sHHBB2x")
_MATCH: Final = struct.Struct("=16s16s8sHH4x")
_SENDER_KEY: Final = struct.Struct("=16s16sI4x")
_FIREWALL_KEY: Final = struct.Struct("=16s16sIH2x")
TUNNEL_SIZE: Final = _PATH_KEY.size + _TUNNEL_TAIL.size
UPCALL_SIZE: Final = UPCALL_HEADER.size + _PATH_KEY.size + TUNNEL_SIZE


class TunnelFlag(enum.IntFlag):
    KEY_FROM_FLOW = 1 << 0
    REMOTE_FROM_FLOW = 1 << 1
    LOCAL_FROM_FLOW = 1 << 2
    INHERIT_TOS = 1 << 3
    INHERIT_TTL = 1 << 4
    DONT_FRAGMENT = 1 << 5
    SET_MARK = 1 << 6
    LOCAL_BYPASS = 1 << 7


class PortFlag(enum.IntFlag):
    DOWN = 1 << 0
    IN_OTHER_NAMESPACE = 1 << 1
    # Reserved: format 1 sets it on every GeneveBacking, and no program reads it.
    KEEP_DESTINATION = 1 << 2
    ALL_FIXED = 1 << 3
    THROUGH_HELPER = 1 << 4
    IPV6_ONLY = 1 << 5


class DeviceFlag(enum.IntFlag):
    TUNNEL = 1 << 0
    VETH = 1 << 1


class UnderlayRole(enum.IntEnum):
    NAMED = 1
    SPARE = 2


class Rank(enum.IntFlag):
    """What a port leaves open. The lowest sum wins a frame."""

    LOCAL_UNSET = 1
    LOCAL_ANY = 2
    ANY_REMOTE = 4
    ANY_KEY = 8


class UpcallKind(enum.IntEnum):
    NEW_SENDER = 2
    NEW_PATH = 3
    ASK_FIREWALL = 7


def pack_address(address: Address | None) -> bytes:
    if address is None:
        return NO_ADDRESS
    return _MAPPED_PREFIX + address.packed if address.version == 4 else address.packed


def unpack_address(packed: bytes) -> Address:
    return IPv4Address(packed[12:]) if packed.startswith(_MAPPED_PREFIX) else IPv6Address(packed)


def unpack_optional(packed: bytes) -> Address | None:
    return None if packed == NO_ADDRESS else unpack_address(packed)


def pack_prefix(network: IPv4Network | IPv6Network) -> bytes:
    return INDEX.pack(128 - network.max_prefixlen + network.prefixlen) + pack_address(network.network_address)


def pack_ends(remote: Address | None, local: Address | None, mark: int, dst_port: int) -> bytes:
    return _PATH_KEY.pack(pack_address(remote), pack_address(local), mark, socket.htons(dst_port))


def pack_tunnel(ends: bytes, key: int, slot: int = 0, flags: int = 0, tos: int = 0, ttl: int = 0) -> bytes:
    return ends + _TUNNEL_TAIL.pack(key.to_bytes(8), slot, flags, tos, ttl)


def tunnel_tos(packed: bytes) -> int:
    return int(_TUNNEL_TAIL.unpack_from(packed, _PATH_KEY.size)[3])


class PathKey(RouteQuery):
    __slots__ = ()

    def pack(self) -> bytes:
        return pack_ends(*self)

    @classmethod
    def unpack(cls, packed: bytes, offset: int = 0) -> PathKey:
        remote, local, mark, dst_port = _PATH_KEY.unpack_from(packed, offset)
        return cls(unpack_address(remote), unpack_optional(local), mark, socket.ntohs(dst_port))


class SenderKey(NamedTuple):
    """With no local address and device, it says only that some port names this peer."""

    remote: Address
    local: Address | None = None
    ifindex: int = 0

    def pack(self) -> bytes:
        return _SENDER_KEY.pack(pack_address(self.remote), pack_address(self.local), self.ifindex)

    @classmethod
    def unpack(cls, packed: bytes) -> SenderKey:
        remote, local, ifindex = _SENDER_KEY.unpack(packed)
        return cls(unpack_address(remote), unpack_optional(local), ifindex)


class FirewallKey(NamedTuple):
    remote: Address
    local: Address
    ifindex: int
    dst_port: int

    @classmethod
    def unpack(cls, packed: bytes) -> FirewallKey:
        remote, local, ifindex, dst_port = _FIREWALL_KEY.unpack(packed)
        return cls(unpack_address(remote), unpack_address(local), ifindex, socket.ntohs(dst_port))


def pack_firewall_question(key: FirewallKey, device_mac: bytes) -> bytes:
    header = UPCALL_HEADER.pack(socket.htons(UPCALL_ETHERTYPE), 0, UpcallKind.ASK_FIREWALL, key.ifindex)
    ends = pack_ends(key.remote, key.local, 0, key.dst_port)
    return device_mac + header[len(device_mac) :] + ends + pack_tunnel(ends, 0)


class Match(NamedTuple):
    remote: Address | None
    local: Address | None
    key: int
    dst_port: int
    rank: int

    def pack(self) -> bytes:
        addresses = pack_address(self.remote), pack_address(self.local)
        return _MATCH.pack(*addresses, self.key.to_bytes(8), socket.htons(self.dst_port), self.rank)

    @classmethod
    def unpack(cls, packed: bytes) -> Match:
        remote, local, key, dst_port, rank = _MATCH.unpack(packed)
        addresses = unpack_optional(remote), unpack_optional(local)
        return cls(*addresses, int.from_bytes(key), socket.ntohs(dst_port), rank)


class Settings(NamedTuple):
    tso_ifindex: int
    plain_ifindex: int
    slow_ifindex: int
    exit_ifindex: int
    ranks_in_use: int
    allow_all: int
    ipsec_stamp: int
    routing_marks: int
    cpu_bits: int
    hash_seed: int
    generation: int

    def pack(self) -> bytes:
        return struct.pack(f"={len(self)}I", *self)

    @classmethod
    def unpack(cls, packed: bytes) -> Settings:
        return cls(*struct.unpack(f"={len(cls._fields)}I", packed))
